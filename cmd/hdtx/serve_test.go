package main

import (
	"bytes"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
)

// startServe runs hdtx serve on a free port, and returns its address. stop checks that it ends cleanly.
func startServe(t *testing.T, args ...string) (address string, stop func()) {
	t.Helper()
	ctx, cancel := context.WithCancel(context.Background())
	log, stderr := io.Pipe()
	code := make(chan int, 1)
	go func() {
		code <- run(ctx, append([]string{"serve", "--listen", "127.0.0.1:0", "--log-format", "json"}, args...), io.Discard, stderr)
		_ = stderr.Close()
	}()
	var seen bytes.Buffer
	for lines := json.NewDecoder(io.TeeReader(log, &seen)); address == ""; {
		var line struct{ Listen string }
		if err := lines.Decode(&line); err != nil {
			t.Fatalf("serve did not start: %s", &seen)
		}
		address = line.Listen
	}
	go func() { _, _ = io.Copy(io.Discard, log) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if got := <-code; got != exitOK {
			t.Errorf("serve exited with %d", got)
		}
	})
	t.Cleanup(stop)
	return address, stop
}

func redisDo(t *testing.T, options redis.Options, args ...any) (any, error) {
	options.MaxRetries, options.DialerRetries, options.ReadTimeout = -1, 1, time.Minute
	client := redis.NewClient(&options)
	defer func() { _ = client.Close() }()
	return client.Do(t.Context(), args...).Result()
}

func TestServeKeepsDataAcrossARestart(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "data")
	for want := int64(1); want <= 2; want++ {
		address, stop := startServe(t, "--dir", dir)
		if got, err := redisDo(t, redis.Options{Addr: address}, "incr", "n"); got != want {
			t.Fatalf("INCR gave %v, %v; want %d", got, err, want)
		}
		stop()
	}
}

func TestServeRefusesBadSettings(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "data")
	missing := filepath.Join(dir, "missing")
	for flags, want := range map[string]string{
		"--listen 0.0.0.0:0":                              "give --password-file",
		"--password-file " + missing:                      "--password-file: open",
		"--tls-cert " + missing:                           "needs both",
		"--tls-client-ca " + missing:                      "needs both",
		"--tls-cert " + missing + " --tls-key " + missing: "no such file",
		"--max-clients 0":                                 "max-clients",
	} {
		var stderr bytes.Buffer
		args := append([]string{"serve", "--dir", dir, "--listen", "127.0.0.1:0"}, strings.Fields(flags)...)
		if code := run(t.Context(), args, io.Discard, &stderr); code != exitUsage || !strings.Contains(stderr.String(), want) {
			t.Errorf("%s: exit %d, %s", flags, code, &stderr)
		}
	}
	if _, err := os.Stat(dir); err == nil {
		t.Error("a refused command created its store")
	}
}

func TestServeWithTLSAndPassword(t *testing.T) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		t.Fatal(err)
	}
	template := &x509.Certificate{IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, NotAfter: time.Now().Add(time.Hour)}
	der, certErr := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	keyDER, keyErr := x509.MarshalPKCS8PrivateKey(key)
	if certErr != nil || keyErr != nil {
		t.Fatal(certErr, keyErr)
	}
	certPEM := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
	args := []string{"--durability", "memory"}
	for flag, content := range map[string][]byte{
		"tls-cert":      certPEM,
		"tls-client-ca": certPEM,
		"tls-key":       pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}),
		"password-file": []byte("secret\n"),
	} {
		path := filepath.Join(t.TempDir(), flag)
		if err := os.WriteFile(path, content, 0o600); err != nil {
			t.Fatal(err)
		}
		args = append(args, "--"+flag, path)
	}
	address, _ := startServe(t, args...)

	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(certPEM)
	known := &tls.Config{RootCAs: roots, Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}}}
	for name, c := range map[string]struct {
		tls      *tls.Config
		password string
		admitted bool
	}{
		"both":           {known, "secret", true},
		"wrong password": {known, "other", false},
		"no certificate": {&tls.Config{RootCAs: roots}, "secret", false},
		"no TLS":         {nil, "secret", false},
	} {
		_, err := redisDo(t, redis.Options{Addr: address, TLSConfig: c.tls, Password: c.password}, "set", "k", "v")
		if (err == nil) != c.admitted {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestServeReportsToSystemd(t *testing.T) {
	path := filepath.Join(t.TempDir(), "notify")
	systemd, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: path})
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = systemd.Close() }()
	t.Setenv("NOTIFY_SOCKET", path)
	t.Setenv("WATCHDOG_USEC", "100000")
	t.Setenv("WATCHDOG_PID", "")
	next := func() string {
		message := make([]byte, 100)
		_ = systemd.SetReadDeadline(time.Now().Add(time.Minute))
		n, err := systemd.Read(message)
		if err != nil {
			t.Fatal(err)
		}
		return string(message[:n])
	}
	_, stop := startServe(t, "--durability", "memory")
	if first, second := next(), next(); first != "READY=1" || second != "WATCHDOG=1" {
		t.Fatalf("systemd heard %q, then %q", first, second)
	}
	go stop()
	for next() != "STOPPING=1" {
	}
}
