package memnode

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"

	"go.uber.org/zap"

	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/persist"
	"github.com/hdtx/hdtx/internal/redo"
)

// maxUnusedTokens bounds the tokens that one control connection may hold without using them.
const maxUnusedTokens = 2 * layout.MaxWorkers

// connection is a control connection. The node's mu guards it.
type connection struct {
	node         *Node
	feed         *control.Feed
	closed       bool
	rings        []int // attached in the current epoch
	sessions     []*session
	unusedTokens int

	member, enrolledAs string
}

// Connect returns a new control connection, in this process.
func (n *Node) Connect() control.Node {
	c := &connection{node: n, feed: control.NewFeed()}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.stopped != nil {
		c.feed.End(n.stopped)
	}
	n.connections = append(n.connections, c)
	return c
}

// broadcast tells every control connection about the current epoch. The caller holds mu.
func (n *Node) broadcast(kind control.EventKind) {
	for _, c := range n.connections {
		c.feed.Send(control.Event{Kind: kind, Epoch: n.epoch})
	}
}

// usable returns why the connection takes no request. The caller holds mu.
func (c *connection) usable() error {
	if c.closed {
		return control.ErrClosed
	}
	return c.node.stopped
}

// check returns the node's epoch, if the connection takes requests.
func (c *connection) check(ctx context.Context) (uint64, error) {
	c.node.mu.Lock()
	defer c.node.mu.Unlock()
	return c.node.epoch, cmp.Or(ctx.Err(), c.usable())
}

func epochError(asked, current uint64) error {
	cause := control.ErrStale
	if asked > current {
		cause = control.ErrDirty
	}
	return fmt.Errorf("%w: the request has epoch %d and the node %d", cause, asked, current)
}

// change runs a request that needs the current epoch.
func (c *connection) change(ctx context.Context, epoch uint64, run func() error) error {
	c.node.changing.Lock()
	defer c.node.changing.Unlock()
	current, err := c.check(ctx)
	if err != nil {
		return err
	}
	if epoch != current {
		return epochError(epoch, current)
	}
	return run()
}

// store makes a change to the region and syncs it. A failure is fatal. The caller holds changing.
func (n *Node) store(change func() error) error {
	err := change()
	if err == nil {
		err = n.storage.sync()
	}
	if err == nil {
		return nil
	}
	n.fail(err)
	n.revoke(nil)
	return fmt.Errorf("%w: the memory node failed: %w", control.ErrClosed, err)
}

func (c *connection) Info(ctx context.Context) (control.Info, error) {
	if _, err := c.check(ctx); err != nil {
		return control.Info{}, err
	}
	return c.node.Info(), nil
}

func (c *connection) Fence(ctx context.Context, epoch uint64) (control.Info, error) {
	n := c.node
	n.changing.Lock()
	defer n.changing.Unlock()
	current, err := c.check(ctx)
	switch {
	case err != nil:
	case epoch < current:
		err = epochError(epoch, current)
	case epoch > current:
		err = n.fence(epoch)
	}
	if err != nil {
		return control.Info{}, err
	}
	info := n.Info()
	for _, slot := range info.Rings {
		info.Live = append(info.Live, liveSpans(n.storage.bytes[n.storage.geometry.Ring(slot):][:layout.RingSize]))
	}
	return info, nil
}

func (n *Node) fence(epoch uint64) error {
	n.revoke(nil)
	// The epoch follows every received Send in the log, so one sync covers them all.
	err := n.store(func() error {
		if err := n.storage.zero(n.storage.geometry.LockTable()); err != nil {
			return err
		}
		return n.storage.setEpoch(epoch, control.Tally{})
	})
	if err != nil {
		return err
	}
	n.fences.Add(1)
	n.logger.Info("fenced", zap.Uint64("epoch", epoch))
	n.mu.Lock()
	defer n.mu.Unlock()
	n.epoch, n.dirty, n.restarted, n.tally = epoch, false, false, control.Tally{}
	n.roster.Since = cmp.Or(n.roster.Since, epoch)
	for _, c := range n.connections {
		c.rings = nil
	}
	n.broadcast(control.Fenced)
	return nil
}

func (c *connection) Attach(ctx context.Context, epoch uint64, workers int) (grants []control.Grant, err error) {
	err = c.change(ctx, epoch, func() (err error) {
		grants, err = c.grant(workers)
		return err
	})
	return grants, err
}

func (c *connection) grant(workers int) ([]control.Grant, error) {
	n := c.node
	n.mu.Lock()
	defer n.mu.Unlock()
	var free []int
	for i, r := range n.rings {
		if !r.inUse {
			free = append(free, i)
		}
	}
	switch err := c.usable(); {
	case err != nil:
		return nil, err
	case n.storage.durability == persist.Pmem && n.port == nil:
		return nil, errPmemFabric
	case n.dirty:
		return nil, fmt.Errorf("%w: epoch %d is dirty", control.ErrDirty, n.epoch)
	case workers < 0:
		return nil, fmt.Errorf("cannot attach %d workers", workers)
	case workers > len(free):
		return nil, fmt.Errorf("%w: %d asked for, and %d of the memory node's %d rings are free (it has one for each 4 MiB of its size, from 32 to %d)",
			control.ErrNoRings, workers, len(free), len(n.rings), layout.MaxWorkers)
	case c.unusedTokens+max(workers, 1) > maxUnusedTokens:
		return nil, fmt.Errorf("a control connection may hold at most %d unused tokens", maxUnusedTokens)
	}
	grants := make([]control.Grant, max(workers, 1))
	for i := range grants {
		grants[i].Ring = control.NoRing
		if _, err := io.ReadFull(n.rand, grants[i].Token[:]); err != nil {
			return nil, fmt.Errorf("make a token: %w", err)
		}
	}
	if workers > 0 && len(c.rings) == 0 {
		n.enrol(c)
	}
	for i, slot := range free[:workers] {
		grants[i].Ring = slot
		n.rings[slot] = ring{inUse: true, epoch: n.epoch}
		c.rings = append(c.rings, slot)
	}
	for _, g := range grants {
		s := &session{owner: c, token: g.Token, ring: g.Ring}
		n.unused[g.Token] = s
		c.sessions = append(c.sessions, s)
	}
	c.unusedTokens += len(grants)
	return grants, nil
}

func (c *connection) Detach(ctx context.Context, epoch uint64) error {
	return c.change(ctx, epoch, func() error {
		c.node.mu.Lock()
		rings := c.rings
		if len(rings) > 0 {
			c.node.strikeOff(c)
		}
		c.rings = nil
		c.node.mu.Unlock()
		c.node.revoke(c)
		return c.node.free(rings)
	})
}

func (c *connection) FreeRings(ctx context.Context, epoch uint64, keep []int) error {
	return c.change(ctx, epoch, func() error {
		var old []int
		for i, r := range c.node.rings { // They change only under both locks.
			if r.inUse && r.epoch < epoch && !slices.Contains(keep, i) {
				old = append(old, i)
			}
		}
		return c.node.free(old)
	})
}

// free lets rings be granted again, once their headers are durably zero. The caller holds changing.
func (n *Node) free(rings []int) error {
	err := n.store(func() (err error) {
		for _, slot := range rings {
			err = cmp.Or(err, n.storage.erase(n.storage.geometry.Ring(slot), redo.RingHeaderSize))
		}
		return err
	})
	if err != nil {
		return err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, slot := range rings {
		n.rings[slot] = ring{}
	}
	return nil
}

func (c *connection) Zero(ctx context.Context, epoch uint64, offset, length uint64) error {
	return c.change(ctx, epoch, func() error {
		s := c.node.storage
		if start, end := s.geometry.Pool(), s.geometry.Size(); offset < start || offset > end || length > end-offset {
			return fmt.Errorf("cannot zero %d bytes at %d: the pool is from %d to %d", length, offset, start, end)
		}
		return c.node.store(func() error { return s.erase(offset, length) })
	})
}

func (c *connection) Events() <-chan control.Event { return c.feed.Events() }

func (c *connection) Close() error {
	n := c.node
	c.feed.End(nil)
	// The others hear first: the revocation may have to wait behind a long request.
	n.mu.Lock()
	c.closed = true
	if len(c.rings) > 0 && !n.dirty && n.stopped == nil {
		n.dirty = true
		n.broadcast(control.Dirty)
		n.logger.Warn("a compute node left without detaching", zap.Uint64("epoch", n.epoch), zap.Ints("rings", c.rings))
	}
	n.mu.Unlock()

	n.changing.Lock()
	defer n.changing.Unlock()
	n.revoke(c)
	n.mu.Lock()
	defer n.mu.Unlock()
	n.connections = slices.DeleteFunc(n.connections, func(other *connection) bool { return other == c })
	return nil
}
