//go:build cgo && linux

package verbs

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/fabric/fabrictest"
)

const (
	regionSize = 1 << 20
	// patience is how long anything may take before it counts as stuck.
	patience = time.Minute
)

// client is an endpoint with one connection and one buffer.
type client struct {
	t        testing.TB
	endpoint *endpoint
	conn     *conn
	buffer   fabric.Buffer
}

func newEndpoint(t testing.TB, options Options) *endpoint {
	t.Helper()
	localAddress(t)
	e, err := NewEndpoint(options)
	must(t, err)
	t.Cleanup(func() { must(t, e.Close()) })
	return e.(*endpoint)
}

func dial(t testing.TB, addr string, options Options) *client {
	t.Helper()
	e := newEndpoint(t, options)
	c, err := e.connect(t.Context(), addr, fabrictest.Token)
	must(t, err)
	buffer, err := e.Alloc(64 << 10)
	must(t, err)
	return &client{t, e, c, buffer}
}

func newClient(t testing.TB, options Options) *client {
	t.Helper()
	return dial(t, serve(t, fabrictest.NewHost(t, regionSize), standard).Addr(), options)
}

// repeat returns a batch of count requests for one word.
func (c *client) repeat(op fabric.Op, count int) []fabric.Request {
	return slices.Repeat([]fabric.Request{{Op: op, Operand: 1, Length: 8, Buffer: c.buffer.ID}}, count)
}

// await polls until the connection has completed so many batches, or is broken.
func (c *client) await(batches uint64) error {
	for start := time.Now(); time.Since(start) < patience; c.endpoint.Wait(patience) {
		c.endpoint.Poll()
		if progress := c.conn.Progress(); progress.Err != nil || progress.Completed >= batches {
			return progress.Err
		}
	}
	return errors.New("stuck")
}

func (c *client) do(batch ...fabric.Request) {
	next := c.conn.Progress().Completed + 1
	c.conn.Post(batch)
	must(c.t, c.await(next))
}

func (c *client) wantBroken(reason string) {
	c.t.Helper()
	err := c.await(1 << 62)
	if !errors.Is(err, fabric.ErrBroken) {
		c.t.Fatalf("got %v, want ErrBroken", err)
	}
	wantError(c.t, err, reason)
}

func wantError(t testing.TB, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, want an error with %q", err, text)
	}
}

// gatedHost blocks in Admit or Receive until the gate is closed.
type gatedHost struct {
	*fabrictest.Host
	admitGate, receiveGate chan struct{}
}

func (h gatedHost) Admit(token fabric.Token, revoke func()) (fabric.Session, error) {
	if h.admitGate != nil {
		<-h.admitGate
	}
	_, err := h.Host.Admit(token, revoke)
	return h, err
}

func (h gatedHost) Receive(_ []byte, answer func(error)) {
	if h.receiveGate != nil {
		<-h.receiveGate
	}
	answer(nil)
}
