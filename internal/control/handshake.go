package control

import (
	"context"
	"crypto/ed25519"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"math/big"
	"net"
	"net/netip"
	"syscall"
	"time"
)

// Every connection starts with a hello from each side, the client's first:
//
//	"hdtx" | version u8 | purpose (client) or status (node) u8 | proof, 32 bytes
//
// With a secret the connection is TLS 1.3, and a proof is an HMAC of the secret over the
// session's exported key. That authenticates the session, so certificates are not checked.
// The node proves only after the client has, so connecting to it yields nothing to guess against.
const (
	helloMagic       = "hdtx"
	protocolVersion  = 1
	proofOffset      = len(helloMagic) + 2
	helloSize        = proofOffset + sha256.Size
	handshakeTimeout = 5 * time.Second
	tlsHandshakeByte = 0x16

	// MinSecret is the length of the shortest secret.
	MinSecret = 16
)

const (
	purposeControl byte = iota + 1
	purposeData
)

const (
	statusOK byte = iota
	statusSecret
	statusBusy
	statusUnsupported
)

func checkSecret(secret string) error {
	if secret != "" && len(secret) < MinSecret {
		return fmt.Errorf("the cluster secret has %d bytes and needs at least %d", len(secret), MinSecret)
	}
	return nil
}

func checkAddress(addr netip.Addr, secret string) error {
	if secret == "" && !addr.Unmap().IsLoopback() {
		return errors.New("an address that is not loopback needs the cluster secret")
	}
	return nil
}

// hello returns one side's hello for conn. Without TLS its proof is zero.
func hello(conn net.Conn, secret, side string, code byte) ([]byte, error) {
	b := append([]byte(helloMagic), protocolVersion, code)
	secured, ok := conn.(*tls.Conn)
	if !ok {
		return append(b, make([]byte, sha256.Size)...), nil
	}
	state := secured.ConnectionState()
	key, err := state.ExportKeyingMaterial("EXPORTER-hdtx-"+side, nil, sha256.Size)
	mac := hmac.New(sha256.New, []byte(secret))
	mac.Write(key)
	return mac.Sum(b), err
}

func sendHello(conn net.Conn, secret, side string, code byte) error {
	b, err := hello(conn, secret, side, code)
	if err == nil {
		_, err = conn.Write(b)
	}
	return err
}

var errVersion = errors.New("the peer does not speak this version of the hdtx protocol")

// readHello returns the other side's code, and whether it proved the secret.
func readHello(r io.Reader, conn net.Conn, secret, side string) (code byte, proved bool, err error) {
	got := make([]byte, helloSize)
	if _, err := io.ReadFull(r, got); err != nil {
		return 0, false, err
	}
	if string(got[:len(helloMagic)]) != helloMagic || got[len(helloMagic)] != protocolVersion {
		return 0, false, errVersion
	}
	want, err := hello(conn, secret, side, 0)
	_, secured := conn.(*tls.Conn)
	proved = secured == (secret != "") && hmac.Equal(got[proofOffset:], want[proofOffset:])
	return got[proofOffset-1], proved, err
}

func serverTLS() (*tls.Config, error) {
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{SerialNumber: big.NewInt(1)}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	return &tls.Config{
		MinVersion:             tls.VersionTLS13,
		Certificates:           []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: private}},
		SessionTicketsDisabled: true,
	}, err
}

// DataDialer returns the function with which the tcp fabric reaches a node's port.
func DataDialer(secret string) func(ctx context.Context, addr string) (net.Conn, error) {
	return func(ctx context.Context, addr string) (net.Conn, error) { return dial(ctx, addr, secret, purposeData) }
}

func dial(ctx context.Context, addr, secret string, purpose byte) (net.Conn, error) {
	if err := checkSecret(secret); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	dialer := net.Dialer{Control: func(_, resolved string, _ syscall.RawConn) error {
		target, _ := netip.ParseAddrPort(resolved) // What does not parse is not loopback.
		if err := checkAddress(target.Addr(), secret); err != nil {
			return fmt.Errorf("%w: %w", ErrSecret, err)
		}
		return nil
	}}
	raw, err := dialer.DialContext(ctx, "tcp", addr)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { hangUp(raw) })
	conn, err := greet(raw, secret, purpose)
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		hangUp(raw)
		return nil, err
	}
	return conn, nil
}

func greet(conn net.Conn, secret string, purpose byte) (net.Conn, error) {
	if secret != "" {
		secured := tls.Client(conn, &tls.Config{MinVersion: tls.VersionTLS13, InsecureSkipVerify: true})
		err := secured.Handshake()
		if plain, ok := errors.AsType[tls.RecordHeaderError](err); ok && string(plain.RecordHeader[:len(helloMagic)]) == helloMagic {
			return nil, fmt.Errorf("%w: the node has none", ErrSecret)
		}
		if err != nil {
			return nil, err
		}
		conn = secured
	}
	if err := sendHello(conn, secret, "client", purpose); err != nil {
		return nil, err
	}
	status, proved, err := readHello(conn, conn, secret, "node")
	switch {
	case err != nil:
		return nil, err
	case status == statusSecret || !proved:
		return nil, ErrSecret
	case status == statusBusy:
		return nil, fmt.Errorf("it is at its limit of %d connections", maxConnections)
	case status != statusOK:
		return nil, errors.New("it does not serve the tcp fabric")
	}
	return conn, nil
}

// hangUp closes a connection at once. TLS would first try to say goodbye, which can block.
func hangUp(conn net.Conn) {
	if secured, ok := conn.(*tls.Conn); ok {
		conn = secured.NetConn()
	}
	_ = conn.Close() // It fails only if it is closed already.
}
