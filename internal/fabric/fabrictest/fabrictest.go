// Package fabrictest checks an implementation against the contract of package fabric.
//
// HDTX_TEST_SLOW=1 shrinks the tests for an emulated machine.
package fabrictest

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/hdtx/hdtx/internal/fabric"
)

// Fabric is the implementation under test.
type Fabric struct {
	// Serve makes host reachable until the test ends.
	Serve func(t *testing.T, host fabric.Host) (addr string)
	// NewEndpoint returns an endpoint, which the suite closes once.
	NewEndpoint func(t *testing.T) fabric.Endpoint
}

const (
	regionSize = 4 << 20
	bufferSize = 4 << 20
	// patience is how long anything may take before it counts as stuck.
	patience = time.Minute
)

var le = binary.LittleEndian

// Run runs the conformance suite, each part as a subtest with a node of its own.
func Run(t *testing.T, f Fabric) {
	for _, part := range []struct {
		name string
		run  func(*node)
	}{
		{"ReadWrite", testReadWrite},
		{"Buffers", testBuffers},
		{"Atomics", testAtomics},
		{"ContendedAtomics", testContendedAtomics},
		{"Order", testOrder},
		{"Visibility", testVisibility},
		{"WholeWords", testWholeWords},
		{"HugeBatch", testHugeBatch},
		{"ManyBatches", testManyBatches},
		{"TwoNodes", testTwoNodes},
		{"Sends", testSends},
		{"RefusedSend", testRefusedSend},
		{"BadRequests", testBadRequests},
		{"BadConnect", testBadConnect},
		{"Revoke", testRevoke},
		{"RevokeIdle", testRevokeIdle},
		{"Wake", testWake},
		{"Close", testClose},
	} {
		t.Run(part.name, func(t *testing.T) { part.run(newNode(t, f)) })
	}
}

// scaled shrinks a count of repetitions on a slow machine.
func scaled(n int) int {
	if os.Getenv("HDTX_TEST_SLOW") == "1" {
		return n / 20
	}
	return n
}

type node struct {
	*Host
	t      *testing.T
	fabric Fabric
	addr   string
}

func newNode(t *testing.T, f Fabric) *node {
	host := NewHost(t, regionSize)
	return &node{Host: host, t: t, fabric: f, addr: f.Serve(t, host)}
}

// client is a connection, its endpoint and a buffer.
type client struct {
	t        *testing.T
	endpoint fabric.Endpoint
	close    func() error
	conn     fabric.Conn
	fabric.Buffer
	posted uint64
}

func (n *node) newClient() *client {
	c := &client{t: n.t, endpoint: n.fabric.NewEndpoint(n.t)}
	c.close = sync.OnceValue(c.endpoint.Close)
	n.t.Cleanup(func() { must(n.t, c.close()) })
	c = c.connect(n)
	var err error
	c.Buffer, err = c.endpoint.Alloc(bufferSize)
	must(n.t, err)
	return c
}

// connect returns a client with c's endpoint and buffer, and a new connection.
func (c *client) connect(n *node) *client {
	conn, err := c.endpoint.Connect(c.t.Context(), n.addr, Token)
	must(c.t, err)
	return &client{t: c.t, endpoint: c.endpoint, close: c.close, conn: conn, Buffer: c.Buffer}
}

func (c *client) request(op fabric.Op, remote, local, length int) fabric.Request {
	return fabric.Request{Op: op, Remote: uint64(remote), Local: uint32(local), Length: uint32(length), Buffer: c.ID}
}

func (c *client) read(remote, local, length int) fabric.Request {
	return c.request(fabric.Read, remote, local, length)
}

func (c *client) write(remote, local, length int) fabric.Request {
	return c.request(fabric.Write, remote, local, length)
}

func (c *client) send(local, length int) fabric.Request {
	return c.request(fabric.Send, 0, local, length)
}

func (c *client) add(remote, local int, addend uint64) fabric.Request {
	r := c.request(fabric.FetchAdd, remote, local, 8)
	r.Operand = addend
	return r
}

func (c *client) swap(remote, local int, expected, swap uint64) fabric.Request {
	r := c.request(fabric.CompareSwap, remote, local, 8)
	r.Operand, r.Swap = expected, swap
	return r
}

func (c *client) word(local int) uint64 { return le.Uint64(c.Bytes[local:]) }

func (c *client) setWord(local int, value uint64) { le.PutUint64(c.Bytes[local:], value) }

// post overwrites the batch afterwards, as its caller may.
func (c *client) post(batch ...fabric.Request) {
	c.conn.Post(batch)
	clear(batch)
	c.posted++
}

// await polls until done, or until the connection breaks. It sleeps for all of its patience
// at once, so a Wait that misses news fails.
func (c *client) await(done func(fabric.Progress) bool) error {
	for start := time.Now(); time.Since(start) < patience; c.endpoint.Wait(patience) {
		c.endpoint.Poll()
		p := c.conn.Progress()
		if p.Completed > c.posted {
			return fmt.Errorf("%d batches completed, of %d posted", p.Completed, c.posted)
		}
		if done(p) {
			return nil
		}
		if p.Err != nil {
			return p.Err
		}
	}
	return fmt.Errorf("stuck at %+v with %d batches posted", c.conn.Progress(), c.posted)
}

func (c *client) finish() error {
	return c.await(func(p fabric.Progress) bool { return p.Completed == c.posted })
}

func (c *client) try(batch ...fabric.Request) error {
	c.post(batch...)
	return c.finish()
}

func (c *client) do(batch ...fabric.Request) {
	c.t.Helper()
	must(c.t, c.try(batch...))
}

func (c *client) wantWord(what string, local int, want uint64) {
	c.t.Helper()
	if got := c.word(local); got != want {
		c.t.Fatalf("%s: got %#x, want %#x", what, got, want)
	}
}

func (c *client) wantBroken() {
	c.t.Helper()
	if err := c.await(func(fabric.Progress) bool { return false }); !errors.Is(err, fabric.ErrBroken) {
		c.t.Fatalf("got %v, want ErrBroken", err)
	}
}

// together runs each of count clients on a goroutine of its own.
func (n *node) together(count int, run func(i int, c *client) error) {
	n.t.Helper()
	clients, errs := make([]*client, count), make([]error, count)
	for i := range clients {
		clients[i] = n.newClient()
	}
	var group sync.WaitGroup
	for i, c := range clients {
		group.Go(func() { errs[i] = run(i, c) })
	}
	group.Wait()
	must(n.t, errors.Join(errs...))
}
