package tcp

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/fabric/fabrictest"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// listen serves host on loopback, under TLS if config is not nil. The test ends only when every Serve has.
func listen(t *testing.T, host fabric.Host, config *tls.Config) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	if config != nil {
		listener = tls.NewListener(listener, config)
	}
	var servers sync.WaitGroup
	servers.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			servers.Go(func() { _ = Serve(conn, host) })
		}
	})
	t.Cleanup(func() {
		must(t, listener.Close())
		servers.Wait()
	})
	return listener.Addr().String()
}

func TestConformance(t *testing.T) {
	fabrictest.Run(t, fabrictest.Fabric{
		Serve:       func(t *testing.T, host fabric.Host) string { return listen(t, host, nil) },
		NewEndpoint: func(*testing.T) fabric.Endpoint { return NewEndpoint(Options{}) },
	})
}

func TestConformanceOverTLS(t *testing.T) {
	public, private, err := ed25519.GenerateKey(nil)
	must(t, err)
	template := &x509.Certificate{DNSNames: []string{"node"}, NotAfter: time.Now().Add(time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	must(t, err)
	leaf, err := x509.ParseCertificate(der)
	must(t, err)
	config := &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}},
		RootCAs:      x509.NewCertPool(),
		ServerName:   "node",
	}
	config.RootCAs.AddCert(leaf)
	dial := func(ctx context.Context, addr string) (net.Conn, error) {
		return (&tls.Dialer{Config: config}).DialContext(ctx, "tcp", addr)
	}
	fabrictest.Run(t, fabrictest.Fabric{
		Serve:       func(t *testing.T, host fabric.Host) string { return listen(t, host, config) },
		NewEndpoint: func(*testing.T) fabric.Endpoint { return NewEndpoint(Options{Dial: dial}) },
	})
}
