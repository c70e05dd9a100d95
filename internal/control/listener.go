package control

import (
	"bytes"
	"cmp"
	"container/list"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// maxStrangers bounds the connections in their handshake. A new one ends the oldest.
	maxStrangers = 512
	// maxConnections bounds those that have passed it.
	maxConnections = 4096
	acceptBackoff  = 10 * time.Millisecond
)

// Service is what a port offers to peers that have proved the secret.
type Service struct {
	// Connect returns a new control connection.
	Connect func() Node
	// ServeData runs a connection of the tcp fabric until it ends. Nil refuses them.
	ServeData func(net.Conn)
}

// Listener is a memory node's TCP port.
type Listener struct {
	listener *net.TCPListener
	options  Options
	tls      *tls.Config
	service  Service
	running  sync.WaitGroup
	refused  atomic.Uint64

	mu        sync.Mutex
	strangers list.List // of net.Conn, oldest first
	admitted  map[net.Conn]struct{}
}

// Listen binds addr, by default a free port on loopback. Any other address needs a secret.
func Listen(addr string, options Options) (*Listener, error) {
	if err := options.check(); err != nil {
		return nil, err
	}
	resolved, err := net.ResolveTCPAddr("tcp", cmp.Or(addr, "127.0.0.1:0"))
	if err == nil {
		err = checkAddress(resolved.AddrPort().Addr(), options.Secret)
	}
	if err != nil {
		return nil, fmt.Errorf("listen on %q: %w", addr, err)
	}
	l := &Listener{options: options, admitted: map[net.Conn]struct{}{}}
	if options.Secret != "" {
		if l.tls, err = serverTLS(); err != nil {
			return nil, err
		}
	}
	network := "tcp"
	if resolved.IP.To4() != nil {
		network = "tcp4" // Otherwise 0.0.0.0 would mean IPv6 too.
	}
	if l.listener, err = net.ListenTCP(network, resolved); err != nil {
		return nil, err
	}
	return l, nil
}

// Addr returns the address that was bound.
func (l *Listener) Addr() string { return l.listener.Addr().String() }

// Refused counts the connections that did not pass the handshake.
func (l *Listener) Refused() uint64 { return l.refused.Load() }

// Start accepts connections in the background. Call it once.
func (l *Listener) Start(service Service) {
	l.service = service
	l.running.Go(l.accept)
}

// Close ends every connection, and waits for their handlers.
func (l *Listener) Close() error {
	err := l.listener.Close()
	l.running.Wait()
	return err
}

func (l *Listener) accept() {
	defer l.hangUpAll()
	for {
		conn, err := l.listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // Most likely there are no descriptors left.
			l.dropStrangers(func(count int) int { return count / 2 })
			time.Sleep(acceptBackoff)
			continue
		}
		l.dropStrangers(func(int) int { return maxStrangers - 1 })
		l.mu.Lock()
		entry := l.strangers.PushBack(conn)
		l.mu.Unlock()
		l.running.Go(func() { l.serve(conn, entry) })
	}
}

// dropStrangers ends the oldest handshakes. keep says how many of them may stay.
func (l *Listener) dropStrangers(keep func(count int) int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for limit := keep(l.strangers.Len()); l.strangers.Len() > limit; {
		hangUp(l.strangers.Remove(l.strangers.Front()).(net.Conn))
	}
}

func (l *Listener) hangUpAll() {
	l.dropStrangers(func(int) int { return 0 })
	l.mu.Lock()
	defer l.mu.Unlock()
	for conn := range l.admitted {
		hangUp(conn)
	}
}

func (l *Listener) serve(raw net.Conn, entry *list.Element) {
	defer func() {
		hangUp(raw)
		l.mu.Lock()
		defer l.mu.Unlock()
		l.strangers.Remove(entry)
		delete(l.admitted, raw)
	}()
	conn, purpose, err := l.handshake(raw, entry)
	switch {
	case err != nil:
		l.refused.Add(1)
	case purpose == purposeData:
		l.service.ServeData(conn)
	default:
		serveControl(newLink(conn, l.options.Heartbeat, maxRequest), l.service.Connect())
	}
}

var errRefused = errors.New("connection refused")

func (l *Listener) handshake(raw net.Conn, entry *list.Element) (conn net.Conn, purpose byte, err error) {
	if err := raw.SetDeadline(time.Now().Add(handshakeTimeout)); err != nil {
		return nil, 0, err
	}
	first := make([]byte, 1)
	if _, err := io.ReadFull(raw, first); err != nil {
		return nil, 0, err
	}
	conn, in := raw, io.MultiReader(bytes.NewReader(first), raw)
	switch {
	case first[0] == tlsHandshakeByte && l.tls == nil:
		return nil, 0, refuseUnread(raw, statusSecret)
	case first[0] == tlsHandshakeByte:
		conn = tls.Server(replayedConn{raw, in}, l.tls)
		in = conn
	case first[0] != helloMagic[0]:
		return nil, 0, errRefused
	}
	purpose, proved, err := readHello(in, conn, l.options.Secret, "client")
	if errors.Is(err, errVersion) || err == nil && !proved {
		// The hello shows the node's version, and its proof is not of the secret.
		return nil, 0, errors.Join(errRefused, sendHello(conn, "", "node", statusSecret))
	}
	if err != nil {
		return nil, 0, err
	}
	status := l.admit(raw, entry, purpose)
	if err := sendHello(conn, l.options.Secret, "node", status); err != nil || status != statusOK {
		return nil, 0, errors.Join(errRefused, err)
	}
	return conn, purpose, raw.SetDeadline(time.Time{})
}

// refuseUnread waits for the client to hang up: closing on unread bytes could reset the connection and lose the reason.
func refuseUnread(conn net.Conn, status byte) error {
	err := sendHello(conn, "", "node", status)
	_, _ = io.CopyN(io.Discard, conn, maxRequest) // It ends with an error either way.
	return errors.Join(errRefused, err)
}

func (l *Listener) admit(raw net.Conn, entry *list.Element, purpose byte) (status byte) {
	if purpose != purposeControl && (purpose != purposeData || l.service.ServeData == nil) {
		return statusUnsupported
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.admitted) >= maxConnections {
		return statusBusy
	}
	l.strangers.Remove(entry)
	l.admitted[raw] = struct{}{}
	return statusOK
}

// replayedConn is a connection whose first byte has been read already.
type replayedConn struct {
	net.Conn
	in io.Reader
}

func (c replayedConn) Read(b []byte) (int, error) { return c.in.Read(b) }
