package sim

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/fabric/softnic"
	"github.com/hdtx/hdtx/offload"
)

// Endpoint is a simulated [fabric.Endpoint]. Unlike a real one, its Wake is not for other goroutines.
type Endpoint struct {
	network *Network
	yield   func()
	buffers softnic.Buffers
	conns   []*conn                  // those not yet seen to be broken
	cutOff  map[string]time.Duration // until when each address is out of reach

	alarm       time.Duration // when Step ends the current Wait
	pausedUntil time.Duration
	waiting     bool
	woken       bool
	news        bool
	closed      bool
	crashed     bool
}

// NewEndpoint returns an endpoint whose Wait calls yield once. The caller should return
// from yield when the endpoint is [Endpoint.Runnable]. If yield is nil, Wait steps the network itself.
func (n *Network) NewEndpoint(yield func()) *Endpoint {
	e := &Endpoint{network: n, yield: yield, alarm: never, cutOff: map[string]time.Duration{}}
	n.endpoints = append(n.endpoints, e)
	return e
}

// Runnable reports whether the endpoint's owner should run: it is not crashed or paused,
// and not in a Wait that has yet to end.
func (e *Endpoint) Runnable() bool {
	return (!e.waiting || e.woken || e.news) && !e.crashed && e.network.now >= e.pausedUntil
}

// Pause keeps the endpoint from being runnable for a while. Its posted requests go on.
func (e *Endpoint) Pause(duration time.Duration) {
	e.pausedUntil = max(e.pausedUntil, e.network.later(duration))
	e.network.After(duration, e.Wake)
}

// Partition stalls the endpoint's connections to addr for a while, and refuses new ones.
// A batch that misses its deadline breaks its connection, and may still land afterwards.
func (e *Endpoint) Partition(addr string, duration time.Duration) {
	e.cutOff[addr] = max(e.cutOff[addr], e.network.later(duration))
	for _, c := range e.conns {
		if c.addr == addr {
			c.stall(duration)
		}
	}
}

// Break fails the endpoint's connections to addr. Posted requests may land until they are revoked.
func (e *Endpoint) Break(addr string) {
	for _, c := range e.conns {
		if c.addr == addr {
			c.abandon(errInjected)
		}
	}
}

// Crash closes the endpoint and makes it never runnable. Posted requests may land until they are revoked.
func (e *Endpoint) Crash() {
	e.crashed = true
	e.shut()
}

// Close implements [fabric.Endpoint]. Posted requests may land until they are revoked.
func (e *Endpoint) Close() error {
	e.shut()
	return nil
}

func (e *Endpoint) shut() {
	for _, c := range e.conns {
		c.abandon(softnic.ErrClosed)
	}
	e.Poll()
	e.closed = true
	e.network.endpoints = slices.DeleteFunc(e.network.endpoints, func(other *Endpoint) bool { return other == e })
}

// Connect implements [fabric.Endpoint]. It takes no virtual time.
func (e *Endpoint) Connect(ctx context.Context, addr string, token fabric.Token) (fabric.Conn, error) {
	n := e.network
	c := &conn{network: n, endpoint: e, addr: addr, id: n.dialled, due: never, runAt: never, failAt: never}
	n.dialled++
	if err := c.admit(ctx, token); err != nil {
		return nil, fmt.Errorf("connect to %s: %w", addr, err)
	}
	n.conns = slices.DeleteFunc(n.conns, func(old *conn) bool { return old.severed && old.err != nil })
	e.conns, n.conns = append(e.conns, c), append(n.conns, c)
	return c, nil
}

func (c *conn) admit(ctx context.Context, token fabric.Token) (err error) {
	host := c.network.hosts[c.addr]
	switch {
	case c.endpoint.closed:
		return softnic.ErrClosed
	case ctx.Err() != nil:
		return ctx.Err()
	case host == nil || c.network.now < c.endpoint.cutOff[c.addr]:
		return errors.New("the node is unreachable")
	}
	c.session, err = host.Admit(token, func() { c.sever(softnic.ErrRevoked) })
	c.region, c.answer = host.Region(), c.takeAnswer
	if chained, ok := c.session.(offload.Session); ok && err == nil {
		return c.openChains(chained)
	}
	return err
}

// Alloc implements [fabric.Endpoint].
func (e *Endpoint) Alloc(size int) (fabric.Buffer, error) {
	if e.closed {
		return fabric.Buffer{}, softnic.ErrClosed
	}
	return e.buffers.Alloc(size, e.network.memory.lend)
}

// Free implements [fabric.Endpoint]. It panics if an unfinished request names the buffer.
func (e *Endpoint) Free(buffer fabric.Buffer) {
	if !e.buffers.Free(buffer) {
		return
	}
	for _, c := range e.conns {
		for i := range c.requests.Len() {
			if r := c.requests.At(i); r.Buffer == buffer.ID {
				panic(fmt.Sprintf("sim: freed a buffer that request %+v still names", r.Request))
			}
		}
	}
	e.network.memory.takeBack(buffer.Bytes[:cap(buffer.Bytes)])
}

// Poll implements [fabric.Endpoint]. It takes no virtual time, so a loop must also Wait.
func (e *Endpoint) Poll() {
	if !e.news {
		return
	}
	e.news = false
	for _, c := range e.conns {
		c.poll()
	}
	e.conns = slices.DeleteFunc(e.conns, func(c *conn) bool { return c.progress.Err != nil })
}

// Wait implements [fabric.Endpoint].
func (e *Endpoint) Wait(timeout time.Duration) {
	e.waiting, e.alarm = true, e.network.later(max(timeout, 1))
	if e.yield != nil {
		e.yield()
	} else {
		for !e.Runnable() && e.network.Step() {
			continue
		}
	}
	e.waiting, e.woken, e.alarm = false, false, never
}

// Wake implements [fabric.Endpoint].
func (e *Endpoint) Wake() { e.woken = true }
