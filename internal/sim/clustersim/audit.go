package clustersim

import (
	"bytes"
	"encoding/binary"
	"slices"

	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/placement"
	"github.com/hdtx/hdtx/internal/store"
	"github.com/hdtx/hdtx/lock"
)

// audit waits for the cluster to heal, and checks what the run has left behind.
func (w *world) audit(p *process) {
	p.await(w.quiet)
	w.checkLocks()
	w.checkReplicas() // Before more writes can cover a difference.
	whole := []operation{{action: scan, table: w.main, end: store.End}}
	for _, key := range w.main.keys[:w.shape.hotKeys] {
		whole = append(whole, operation{action: get, table: w.main, key: key})
	}
	if w.side != nil && w.side.dropped == 0 {
		whole = append(whole, operation{action: scan, table: w.side, end: store.End})
	}
	w.demand(p, w.anyWorker(), whole...)
	write := put
	if w.shape.tight {
		write = remove
	}
	for _, c := range w.compute {
		for _, k := range c.workers {
			key := pick(w.random, w.main.keys...)
			w.demand(p, k, operation{action: getForUpdate, table: w.main, key: key}, operation{action: write, table: w.main, key: key})
		}
	}
	if w.shape.checkStore {
		w.checkStore(p)
	}
	p.await(w.quiet)
	w.checkLocks()
}

// checkStore runs the product's own check, which finds objects that no index leads to.
func (w *world) checkStore(p *process) {
	var report store.Report
	w.must(p.task(func(task *store.Task) (err error) {
		if err = task.ReclaimDropped(); err == nil {
			report, err = task.Check()
		}
		return err
	}))
	if findings := slices.Concat(report.Problems, report.Repaired); len(findings) > 0 {
		w.failf("the store's check found: %q", findings)
	}
	w.events["store checked"]++
}

// demand runs a transaction that has to commit.
func (w *world) demand(p *process, k *worker, operations ...operation) {
	if err := p.call(k, operations...); err != nil {
		w.failf("a transaction failed after the last fault: %w", err)
	}
}

// healed reports whether every fault is over, and no member has anything left to do.
func (w *world) healed() bool {
	return w.outages == 0 && w.state.Active && !slices.ContainsFunc(w.compute, func(c *computeNode) bool {
		s := c.session
		return s == nil || s.config.Epoch != w.state.Config.Epoch || c.suspicious || !c.sound() || s.idleWith != w.finalOffer()
	})
}

func (w *world) finalOffer() offer {
	o := offer{draining: len(w.draining)}
	for _, m := range w.memory {
		if w.state.Config.Index(m.ID) >= 0 || !slices.Contains(w.draining, m.ID) {
			o.up++
		}
	}
	return o
}

func (w *world) quiet() bool {
	return !slices.ContainsFunc(w.compute, func(c *computeNode) bool {
		return slices.ContainsFunc(c.workers, func(k *worker) bool { return !k.engine.Quiet() })
	}) && w.healed()
}

func (w *world) checkLocks() {
	for _, m := range w.memory {
		if w.state.Config.Index(m.ID) < 0 {
			continue
		}
		start, size := m.Region.LockTable()
		region := m.node.Host().Region()
		for patch := start; patch < start+size; patch += patchSize {
			for at := patch; m.touched[patch/patchSize] && at < patch+patchSize; at += 8 {
				if word := lock.Word(binary.LittleEndian.Uint64(region[at:])); word.Tickets()+word.Pins() > 0 {
					w.failf("the lock word at %#x of %s is left with %d tickets and %d pins", at, m.Addr, word.Tickets(), word.Pins())
				}
			}
		}
	}
}

// checkReplicas demands that every live object is intact, visible, and the same on all copies.
func (w *world) checkReplicas() {
	config := w.state.Config
	if health := config.Health(); len(w.state.Unsettled)+health.Unavailable > 0 || health.Degraded > 0 && len(w.draining) == 0 {
		w.failf("the cluster has not healed: %s", w.describe())
	}
	for index, p := range config.Partitions {
		frames, touched := w.frames(p)
		for at := 0; at < len(frames[0]); at += 8 {
			if !touched[at/patchSize] {
				at += patchSize - 8
				continue
			}
			a := layout.Addr(index)*layout.Addr(config.PartitionSize) + layout.Addr(at)
			for _, frame := range frames {
				if at+layout.HeaderSize <= len(frame) && config.Seed.Live(a, frame[at:]) {
					w.compareObject(a, frame[at:], frames, at)
					break
				}
			}
		}
	}
}

// frames returns the copies of a partition, and the patches that were written in any of them.
func (w *world) frames(p placement.Partition) (frames [][]byte, touched []bool) {
	config := w.state.Config
	touched = make([]bool, config.PartitionSize/patchSize)
	for _, of := range p.Copies {
		m, offset := w.memoryOf(config.Nodes[of.Node].ID), config.Offset(of)
		frames = append(frames, m.node.Host().Region()[offset:][:config.PartitionSize])
		for patch := range touched {
			touched[patch] = touched[patch] || m.touched[int(offset/patchSize)+patch]
		}
	}
	return frames, touched
}

func (w *world) compareObject(a layout.Addr, want layout.Object, frames [][]byte, at int) {
	config := w.state.Config
	for replica, frame := range frames {
		switch o := layout.Object(frame[at:]); {
		case !config.Seed.Live(a, o) || o.Version().Stamp() != want.Version().Stamp() || !bytes.Equal(o[8:layout.HeaderSize], want[8:layout.HeaderSize]):
			w.failf("replicas differ: the object at %#x has the header %x, and %x on copy %d", a, want[:layout.HeaderSize], o[:layout.HeaderSize], replica)
		case !config.Seed.Intact(a, o):
			w.failf("the object at %#x is damaged on copy %d", a, replica)
		case o.Version().HiddenBy(layout.HideMark(config.Epoch)):
			w.failf("the object at %#x is left hidden", a)
		}
	}
}
