package clustersim

import (
	"context"
	"errors"
	"slices"

	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/redo"
	"github.com/hdtx/hdtx/internal/sim"
	"github.com/hdtx/hdtx/memnode"
)

var errCutOff = errors.New("the network is partitioned")

// endpoint is a compute node's, and obeys its partitions.
type endpoint struct {
	*sim.Endpoint
	c *computeNode
}

func (c *computeNode) newEndpoint(user *process) endpoint {
	e := user.newEndpoint()
	c.endpoints = append(c.endpoints, e)
	return endpoint{e, c}
}

func (e endpoint) Connect(ctx context.Context, addr string, token fabric.Token) (fabric.Conn, error) {
	memory := e.c.w.memory
	m := memory[slices.IndexFunc(memory, func(m *memoryNode) bool { return m.Addr == addr })]
	if e.c.cutOff(m) {
		return nil, errCutOff
	}
	conn, err := e.Endpoint.Connect(ctx, addr, token)
	return &watchedConn{Conn: conn, from: e.c, m: m}, err
}

// watchedConn notes what a connection does, for the faults and the audit.
type watchedConn struct {
	fabric.Conn
	from      *computeNode
	m         *memoryNode
	lastEntry uint64
}

func (c *watchedConn) Post(batch []fabric.Request) {
	w, region := c.m.w, c.m.Region
	overflow, _ := region.Overflow()
	for _, r := range batch {
		if r.Op == fabric.Read && r.Remote >= region.Pool() {
			c.from.lastRead = c.m
		}
		if r.Op == fabric.Read || r.Op == fabric.Send {
			continue
		}
		for patch := r.Remote / patchSize; patch <= (r.Remote+uint64(r.Length)-1)/patchSize; patch++ {
			c.m.touched[patch] = true
		}
		switch {
		case r.Remote == overflow:
			w.events["overflow log used"]++
		case r.Remote >= region.Ring(0) && r.Remote < overflow && r.Length >= redo.EntryHeaderSize:
			if r.Remote+layout.RingSize/4 < c.lastEntry {
				w.events["ring wrapped"]++
			}
			c.lastEntry = r.Remote
		}
	}
	if len(batch) > allBuckets && w.shape.coldKeys > 0 && w.main != nil {
		w.tempt("index growth", 0.3, 2000)
	}
	c.Conn.Post(batch)
}

// channel is a control connection whose requests and replies take time, and can be lost.
type channel struct {
	control.Node
	c      *computeNode
	m      *memoryNode
	node   *memnode.Node
	closed bool
}

func (ch *channel) open() bool { return ch != nil && !ch.closed && ch.node == ch.m.node }

func (ch *channel) hangUp() {
	if ch != nil && !ch.closed {
		ch.closed = true
		ch.c.w.must(ch.Close())
	}
}

func (ch *channel) carry() error {
	if ch.c.steering.travel(); ch.c.cutOff(ch.m) {
		ch.c.steering.sleep(failureTimeout)
		ch.hangUp()
	}
	if !ch.open() {
		return control.ErrClosed
	}
	return nil
}

func (ch *channel) do(request func() error) error {
	if err := ch.carry(); err != nil {
		return err
	}
	return errors.Join(request(), ch.carry())
}

func ask[T any](ch *channel, request func() (T, error)) (reply T, err error) {
	err = ch.do(func() (err error) {
		reply, err = request()
		return err
	})
	return reply, err
}

func (ch *channel) Info(ctx context.Context) (control.Info, error) {
	return ask(ch, func() (control.Info, error) { return ch.Node.Info(ctx) })
}

func (ch *channel) Fence(ctx context.Context, epoch uint64) (control.Info, error) {
	return ask(ch, func() (control.Info, error) { return ch.Node.Fence(ctx, epoch) })
}

func (ch *channel) Attach(ctx context.Context, epoch uint64, workers int) ([]control.Grant, error) {
	return ask(ch, func() ([]control.Grant, error) { return ch.Node.Attach(ctx, epoch, workers) })
}

func (ch *channel) Detach(ctx context.Context, epoch uint64) error {
	return ch.do(func() error { return ch.Node.Detach(ctx, epoch) })
}

func (ch *channel) FreeRings(ctx context.Context, epoch uint64, keep []int) error {
	return ch.do(func() error { return ch.Node.FreeRings(ctx, epoch, keep) })
}

func (ch *channel) Zero(ctx context.Context, epoch, offset, length uint64) error {
	return ch.do(func() error { return ch.Node.Zero(ctx, epoch, offset, length) })
}

func (ch *channel) Introduce(ctx context.Context, member string) (control.Info, error) {
	return ask(ch, func() (control.Info, error) { return ch.Node.Introduce(ctx, member) })
}
