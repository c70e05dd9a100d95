// Package local is the fabric for memory nodes in the same process: Post runs the
// software NIC on the caller's goroutine.
package local

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"time"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/fabric/softnic"
)

// timerSlack is how late a Go timer may fire in an idle process, which sleeps in whole milliseconds.
const timerSlack = 1200 * time.Microsecond

// Options configures an endpoint.
type Options struct {
	// Hosts finds the node at an address.
	Hosts func(addr string) (fabric.Host, error)
	// RTT models a network: a batch runs at once, and completes this much later.
	RTT time.Duration
}

type endpoint struct {
	Options
	softnic.Endpoint
	conns   []*conn // those not yet seen to be broken
	started time.Time
}

// NewEndpoint returns an endpoint with no connections.
func NewEndpoint(options Options) fabric.Endpoint {
	return &endpoint{Options: options, Endpoint: softnic.Endpoint{Bell: softnic.NewBell()}, started: time.Now()}
}

func (e *endpoint) Connect(ctx context.Context, addr string, token fabric.Token) (fabric.Conn, error) {
	port, err := e.admit(ctx, addr, token)
	if err != nil {
		return nil, fmt.Errorf("connect to %s: %w", addr, err)
	}
	c := &conn{endpoint: e, port: port}
	e.conns = append(e.conns, c)
	return c, nil
}

func (e *endpoint) admit(ctx context.Context, addr string, token fabric.Token) (*softnic.Port, error) {
	if e.Closed {
		return nil, softnic.ErrClosed
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	host, err := e.Hosts(addr)
	if err != nil {
		return nil, err
	}
	return softnic.Admit(host, token, e.Bell.Ring)
}

func (e *endpoint) Poll() {
	var now time.Duration
	if e.RTT > 0 {
		now = time.Since(e.started)
	}
	broken := false
	for _, c := range e.conns {
		c.poll(now)
		broken = broken || c.progress.Err != nil
	}
	if broken {
		e.conns = slices.DeleteFunc(e.conns, func(c *conn) bool { return c.progress.Err != nil })
	}
}

func (e *endpoint) Wait(timeout time.Duration) {
	for _, c := range e.conns {
		if c.arrived > c.progress.Completed {
			return
		}
		if c.flights.Len() > 0 {
			timeout = min(timeout, c.flights.At(0).due-time.Since(e.started)-timerSlack)
		}
	}
	if timeout <= 0 {
		runtime.Gosched() // The caller is about to spin.
	}
	e.Bell.Wait(timeout)
}

func (e *endpoint) Close() error {
	for _, c := range e.conns {
		c.port.Break(softnic.ErrClosed)
	}
	e.Poll()
	return e.Endpoint.Close()
}

// flight is a batch that has run and is waiting out the modelled round trip.
type flight struct {
	due   time.Duration
	sends uint64 // on the connection, up to and including this batch
}

type conn struct {
	endpoint   *endpoint
	port       *softnic.Port
	flights    softnic.Queue[flight]
	arrived    uint64 // batches whose round trip is over
	answerable uint64 // the Sends in them: no answer comes back sooner than its batch
	progress   fabric.Progress
}

func (c *conn) Post(batch []fabric.Request) {
	e := c.endpoint
	if !c.port.Run(batch, e.Buffers) {
		return
	}
	if e.RTT > 0 {
		c.flights.Push(flight{due: time.Since(e.started) + e.RTT, sends: c.port.Received()})
		return
	}
	c.arrived++
	c.answerable = c.port.Received()
}

func (c *conn) poll(now time.Duration) {
	for c.flights.Len() > 0 && c.flights.At(0).due <= now {
		c.arrived++
		c.answerable = c.flights.At(0).sends
		c.flights.Drop(1)
	}
	c.progress = fabric.Progress{Err: c.port.Err(), Completed: c.arrived, Answered: min(c.answerable, c.port.Answered())}
}

func (c *conn) Progress() fabric.Progress { return c.progress }
