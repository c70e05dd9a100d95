package resp

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/resp/wire"
)

// patience bounds every wait, so that a hang fails with a message.
const patience = time.Minute

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func openDB(t testing.TB, options compute.Options) *compute.DB {
	t.Helper()
	if options.Etcd == nil {
		options.Durability = compute.Memory
	}
	db, err := compute.Open(context.Background(), options)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := db.Close(); err != nil {
			t.Error(err)
		}
	})
	return db
}

type testServer struct {
	*Server
	address string
	stop    func()
}

func serveDB(t testing.TB, db *compute.DB, config Config) testServer {
	t.Helper()
	config.Address = "127.0.0.1:0"
	server := must(Listen(config))
	ctx, cancel := context.WithCancel(context.Background())
	ready, done := make(chan struct{}), make(chan error, 1)
	go func() { done <- server.Serve(ctx, db, func() { close(ready) }) }()
	select {
	case <-ready:
	case err := <-done:
		t.Fatal(err)
	}
	stop := sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(stop)
	return testServer{server, server.Addr().String(), stop}
}

func startServer(t testing.TB, config Config) testServer {
	t.Helper()
	return serveDB(t, openDB(t, compute.Options{}), config)
}

func needProgram(t testing.TB, name string) {
	t.Helper()
	if _, err := exec.LookPath(name); err != nil {
		t.Skipf("%s is not installed", name)
	}
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// reply is any RESP2 or RESP3 reply. For an aggregate, text is its length.
type reply struct {
	kind  byte
	text  string
	items []reply
}

// String gives one line, such as *2[+OK $value].
func (r reply) String() string {
	if r.items == nil {
		return string(r.kind) + r.text
	}
	return fmt.Sprintf("%c%s%v", r.kind, r.text, r.items)
}

func readReply(in *bufio.Reader) (reply, error) {
	line, err := in.ReadString('\n')
	if err != nil {
		return reply{}, err
	}
	r := reply{kind: line[0], text: strings.TrimSuffix(line[1:], "\r\n")}
	n, _ := strconv.Atoi(r.text)
	switch {
	case r.kind == '$' && n < 0:
		r.text = "(nil)"
	case r.kind == '$' || r.kind == '=':
		body := make([]byte, n+2)
		_, err = io.ReadFull(in, body)
		r.text = string(body[:n])
	case r.kind == '%':
		n *= 2
		fallthrough
	case r.kind == '*' || r.kind == '~':
		for ; n > 0 && err == nil; n-- {
			var item reply
			item, err = readReply(in)
			r.items = append(r.items, item)
		}
	}
	return r, err
}

// conn is a client that sends exactly what it is told to.
type conn struct {
	net.Conn
	t  testing.TB
	in *bufio.Reader
}

func dial(t testing.TB, address string) *conn {
	t.Helper()
	return wrap(t, must(net.Dial("tcp", address)))
}

func wrap(t testing.TB, c net.Conn) *conn {
	t.Cleanup(func() { _ = c.Close() })
	_ = c.SetDeadline(time.Now().Add(patience))
	return &conn{c, t, bufio.NewReader(c)}
}

func encode(requests ...[]string) []byte {
	var w wire.Writer
	for _, args := range requests {
		w.Array(len(args))
		for _, arg := range args {
			w.String(arg)
		}
	}
	return w.Bytes()
}

func (c *conn) write(b []byte) {
	c.t.Helper()
	if _, err := c.Write(b); err != nil {
		c.t.Fatal(err)
	}
}

func (c *conn) read() reply {
	c.t.Helper()
	r, err := readReply(c.in)
	if err != nil {
		c.t.Fatal(err)
	}
	return r
}

func (c *conn) do(args ...string) reply {
	c.t.Helper()
	c.write(encode(args))
	return c.read()
}

// expect reads replies. A wanted one that ends in "..." is a prefix.
func (c *conn) expect(wanted ...string) {
	c.t.Helper()
	for _, want := range wanted {
		got := c.read().String()
		if prefix, open := strings.CutSuffix(want, "..."); got != want && (!open || !strings.HasPrefix(got, prefix)) {
			c.t.Fatalf("got %.200q, want %.200q", got, want)
		}
	}
}

// check sends a pipeline of inline commands, separated by semicolons, and expects their replies.
func (c *conn) check(commands string, wanted ...string) {
	c.t.Helper()
	c.write([]byte(strings.ReplaceAll(commands, ";", "\r\n") + "\r\n"))
	c.expect(wanted...)
}

func (c *conn) expectEnd() {
	c.t.Helper()
	if rest, err := io.ReadAll(c.in); len(rest) > 0 || err != nil {
		c.t.Fatalf("got %.200q, %v; want the end of the stream", rest, err)
	}
}
