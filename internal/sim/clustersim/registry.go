package clustersim

import (
	"context"
	"slices"

	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/placement"
)

// registry is what etcd holds.
type registry struct {
	state    *cluster.State
	members  []*computeNode // crashed ones too
	draining []string
	barrier  int
}

func (w *world) form() {
	var nodes []placement.Node
	for range w.shape.memoryNodes {
		nodes = append(nodes, w.addMemory().Node)
	}
	config, err := placement.Form(nodes, w.shape.replicas, layout.Seed(w.random.Uint64()))
	w.must(err)
	w.state = &cluster.State{Revision: 1, Durability: w.shape.durability, Config: config, Usable: len(config.Partitions)}
}

// memoryOf returns the machine that has the data of the node with an ID, or nil.
func (w *world) memoryOf(id string) *memoryNode {
	if at := slices.IndexFunc(w.memory, func(m *memoryNode) bool { return id != "" && m.ID == id }); at >= 0 {
		return w.memory[at]
	}
	return nil
}

// survives reports whether each partition has a current copy whose data exists, other than on lost.
func (w *world) survives(config *placement.Config, lost *memoryNode) bool {
	return !slices.ContainsFunc(config.Partitions, func(p placement.Partition) bool {
		return !slices.ContainsFunc(p.Copies, func(of placement.Copy) bool {
			m := w.memoryOf(config.Nodes[of.Node].ID)
			return !of.Building && m != nil && m != lost
		})
	})
}

func (c *computeNode) reachRegistry() error {
	if c.steering.travel(); c.w.now() < c.registryCutUntil {
		return errCutOff
	}
	return nil
}

// Swap implements recovery.Store. No run loses more than replication can bear, so it
// refuses to leave a partition with only a copy whose loss the caller has yet to notice.
func (c *computeNode) Swap(_ context.Context, state *cluster.State) error {
	w := c.w
	if err := c.reachRegistry(); err != nil {
		return err
	}
	if state.Revision != w.state.Revision || !w.survives(state.Config, nil) {
		return cluster.ErrConflict
	}
	w.must(state.Config.Validate())
	state.Revision++
	stored := *state
	w.state = &stored
	if len(state.Unsettled) > 0 {
		w.events["entry left unsettled"]++
	}
	if w.options.Trace != nil {
		w.tracef("%s stores epoch %d, active: %v, nodes %b, %v, %+v, unsettled %+v", c.id, state.Config.Epoch, state.Active,
			state.Config.Up(), state.Config.Partitions, state.History, state.Unsettled)
	}
	return c.reachRegistry()
}

func (c *computeNode) alive() bool { return c.w.now() <= c.leaseEnd }

// keepLease renews the lease, or takes another. Workers get a new one only with a new attachment.
func (c *computeNode) keepLease(p *process) {
	for ; ; p.sleep(failureTimeout) {
		if c.w.now() < c.registryCutUntil {
			continue
		}
		if !c.alive() {
			c.w.note("lease lost", c.id)
			c.term++
			c.fenced = false
		}
		if c.leaseEnd = c.w.now() + leaseTime; c.resumedTerm == c.term {
			c.shareLease()
		}
	}
}

func (c *computeNode) shareLease() {
	until := c.clockOffset + c.leaseEnd
	for _, k := range c.workers {
		k.post(func() { k.engine.SetLease(until) })
	}
}

// behind reports whether the member may act on what it knew of tables before a barrier.
func (c *computeNode) behind(barrier int) bool { return c.refreshed < barrier && !c.fenced }

// raiseBarrier calls done on the worker once no member is behind.
func (k *worker) raiseBarrier(done func(error)) {
	w := k.c.w
	w.barrier++
	barrier := w.barrier
	w.spawn(k.c, func(p *process) {
		p.await(func() bool {
			return !slices.ContainsFunc(w.members, func(c *computeNode) bool { return c.behind(barrier) })
		})
		k.post(func() { done(nil) })
	})
}

// refresh passes a barrier in the background.
func (c *computeNode) refresh(barrier int) {
	c.refreshing = barrier
	left := len(c.workers)
	for _, k := range c.workers {
		k.post(func() {
			k.engine.Store.Refresh(func() {
				if left--; left == 0 {
					c.refreshed = max(c.refreshed, barrier)
				}
			})
		})
	}
}
