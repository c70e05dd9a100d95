package control

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"
)

const secret = "a secret for the tests"

var patient = Heartbeat{Timeout: time.Minute}

// stubNode answers Info, and reports its Close.
type stubNode struct {
	Node
	feed   *Feed
	closed chan<- struct{}
}

func (stubNode) Info(context.Context) (Info, error) {
	return Info{Fabric: "verbs", DataAddr: "0.0.0.0:7"}, nil
}

func (n stubNode) Events() <-chan Event { return n.feed.Events() }

func (n stubNode) Close() error {
	n.feed.End(nil)
	n.closed <- struct{}{}
	return nil
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func listen(t *testing.T, options Options) (l *Listener, closed chan struct{}) {
	l, closed = must(Listen("", options)), make(chan struct{}, 16)
	l.Start(Service{Connect: func() Node { return stubNode{feed: NewFeed(), closed: closed} }})
	t.Cleanup(func() { _ = l.Close() })
	return l, closed
}

func wantService(t *testing.T, l *Listener) {
	t.Helper()
	c := must(Dial(t.Context(), l.Addr(), l.options))
	defer func() { _ = c.Close() }()
	if info := must(c.Info(t.Context())); info.DataAddr != "127.0.0.1:7" {
		t.Fatalf("got %+v", info)
	}
}

func wantHangUp(t *testing.T, conn net.Conn) {
	t.Helper()
	_ = conn.SetDeadline(time.Now().Add(30 * time.Second))
	if _, err := io.Copy(io.Discard, conn); errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatal("the node kept the connection")
	}
	hangUp(conn)
}

func TestSecretsMustMatch(t *testing.T) {
	for _, c := range [][2]string{{secret, secret + "!"}, {secret, ""}, {"", secret}} {
		l, _ := listen(t, Options{Secret: c[0], Heartbeat: patient})
		if _, err := Dial(t.Context(), l.Addr(), Options{Secret: c[1]}); !errors.Is(err, ErrSecret) {
			t.Errorf("node %q, client %q: %v", c[0], c[1], err)
		}
		wantService(t, l)
	}
}

func TestNodeMustProveTheSecret(t *testing.T) {
	l := must(Listen("", Options{Secret: secret}))
	defer func() { _ = l.Close() }()
	go func() {
		conn := tls.Server(must(l.listener.Accept()), l.tls)
		defer hangUp(conn)
		_, _, _ = readHello(conn, conn, "", "client")
		_ = sendHello(conn, "another cluster's secret", "node", statusOK)
	}()
	if _, err := Dial(t.Context(), l.Addr(), l.options); !errors.Is(err, ErrSecret) {
		t.Fatal(err)
	}
}

func TestSettingsAreChecked(t *testing.T) {
	for _, addr := range []netip.Addr{{}, netip.IPv4Unspecified(), netip.MustParseAddr("192.0.2.1")} {
		if checkAddress(addr, "") == nil || checkAddress(addr, secret) != nil {
			t.Errorf("%v must be allowed with a secret, and only then", addr)
		}
	}
	own, err := net.Listen("tcp4", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer own.Close()
	// Any other error would have a compute node wait, and vote against the node.
	if _, err := Dial(t.Context(), strings.Replace(own.Addr().String(), "127.0.0.1", "0.0.0.0", 1), Options{}); !errors.Is(err, ErrSecret) {
		t.Errorf("dialling without a secret gave %v", err)
	}
	for _, options := range []Options{{Secret: "short"}, {Heartbeat: Heartbeat{Interval: time.Hour}}} {
		if _, err := Listen("", options); err == nil {
			t.Errorf("accepted %+v", options)
		}
	}
}

func TestBadInputIsDropped(t *testing.T) {
	l, _ := listen(t, Options{Heartbeat: patient})
	for _, junk := range []string{"GET / HTTP/1.1\r\n", strings.Repeat("h", 100)} {
		conn := must(net.Dial("tcp", l.Addr()))
		must(io.WriteString(conn, junk))
		wantHangUp(t, conn)
	}
	for _, junk := range []string{"\xff\xff\xff\xff", "\x01\x00\x00\x00{"} {
		conn := must(dial(t.Context(), l.Addr(), "", purposeControl))
		must(io.WriteString(conn, junk))
		wantHangUp(t, conn)
	}
	if _, err := DataDialer("")(t.Context(), l.Addr()); err == nil {
		t.Error("a node without the tcp fabric took a data connection")
	}
	wantService(t, l)
}

func TestIdleConnectionsAreBounded(t *testing.T) {
	l, _ := listen(t, Options{Secret: secret, Heartbeat: patient})
	var open []net.Conn
	for range 10_000 {
		if open = append(open, must(net.Dial("tcp", l.Addr()))); len(open) > 2*maxStrangers {
			wantHangUp(t, open[0])
			open = open[1:]
		}
	}
	wantService(t, l)
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.strangers.Len() > maxStrangers {
		t.Errorf("%d handshakes at once", l.strangers.Len())
	}
	for _, conn := range open {
		hangUp(conn)
	}
}

func TestSilentClientIsClosed(t *testing.T) {
	l, closed := listen(t, Options{Heartbeat: Heartbeat{Timeout: 20 * time.Millisecond}})
	defer hangUp(must(dial(t.Context(), l.Addr(), "", purposeControl)))
	<-closed
}

func TestSilentNodeIsReported(t *testing.T) {
	l := must(Listen("", Options{}))
	l.Start(Service{Connect: func() Node {
		<-t.Context().Done()
		return stubNode{feed: NewFeed(), closed: make(chan struct{}, 1)}
	}})
	t.Cleanup(func() { _ = l.Close() })
	c := must(Dial(t.Context(), l.Addr(), Options{Heartbeat: Heartbeat{Timeout: 20 * time.Millisecond}}))
	_, err := c.Info(t.Context())
	if event := <-c.Events(); event.Kind != Broken || !errors.Is(err, ErrClosed) || !strings.Contains(err.Error(), "silent") {
		t.Fatalf("event %+v, error %v", event, err)
	}
}

func TestPingsFollowTheShorterInterval(t *testing.T) {
	l, _ := listen(t, Options{Heartbeat: Heartbeat{Interval: time.Hour, Timeout: 2 * time.Hour}})
	conn := must(dial(t.Context(), l.Addr(), "", purposeControl))
	defer hangUp(conn)
	must(conn.Write(must((&frame{Ping: time.Millisecond}).encode())))
	for range 3 {
		if f := must(readFrame(conn, maxReply)); f.Ping == 0 {
			t.Fatalf("got %+v", f)
		}
	}
}

func TestFeedKeepsTheNewest(t *testing.T) {
	feed := NewFeed()
	for epoch := range uint64(100) {
		feed.Send(Event{Kind: Fenced, Epoch: epoch})
	}
	feed.End(ErrClosed)
	var previous, last Event
	for event := range feed.Events() {
		previous, last = last, event
	}
	if previous.Epoch != 99 || last.Kind != Broken {
		t.Fatalf("ended with %+v and %+v", previous, last)
	}
}

func FuzzFrame(f *testing.F) {
	f.Add(must((&frame{ID: 1, Method: "free", Keep: []int{1}, Grants: []Grant{{}}, Event: &Event{}}).encode()))
	f.Fuzz(func(t *testing.T, b []byte) {
		got, err := readFrame(bytes.NewReader(b), maxRequest)
		if err != nil {
			return
		}
		encoded := must(got.encode())
		if again := must(must(readFrame(bytes.NewReader(encoded), 1<<20)).encode()); !bytes.Equal(encoded, again) {
			t.Fatalf("%q became %q", encoded, again)
		}
	})
}
