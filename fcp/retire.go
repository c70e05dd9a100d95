package fcp

import (
	"math/bits"
	"time"

	"github.com/hdtx/hdtx/internal/redo"
	"github.com/hdtx/hdtx/internal/scratch"
)

// Releasing manyLocks takes about a round trip. A worker with only one other transaction is idle during that one's
// round 2, so the release waits for it, for at most maxPostponement, unless somebody is known to want the locks.
const (
	manyLocks       = 32
	maxPostponement = 100 * time.Microsecond
)

// isAwaited reports whether anybody is likely to wait for the transaction's entry to be finished.
func (t *Txn) isAwaited() bool { return t.failed || t.contested || len(t.pins) > 0 || t.entry.Overflow }

// retireFinished retires the entries that are finished on every participant.
func (c *Coordinator) retireFinished() {
	for c.finishing.Len() > 0 && c.finishing.At(0).batch <= c.durable && !c.postpones(c.finishing.At(0)) {
		c.finishing.Pop().retire()
		c.retireBy = Never
	}
}

func (c *Coordinator) postpones(t *Txn) bool {
	if len(t.written) < manyLocks || len(c.open) != 2 || c.committing.Len()+c.logging.Len() > 0 || c.finishing.Len() > 1 || t.isAwaited() || c.usesKernel {
		return false
	}
	c.retireBy = min(c.retireBy, c.now+maxPostponement)
	return c.now < c.retireBy
}

// retire lets go of everything once the entry is finished on every participant.
func (t *Txn) retire() {
	c, e := t.c, &t.entry
	for i, nodes := 0, e.Participants; nodes != 0; i, nodes = i+1, nodes&(nodes-1) {
		c.links[bits.TrailingZeros64(nodes)].mark.Tail = t.positions[i] + redo.Position(e.Size())
	}
	t.unpinAll()
	for _, w := range t.written {
		w.unfinished--
		c.review(w, 0)
	}
	scratch.Empty(&t.written)
	t.unfinished = false
	if !t.handedOn {
		c.protocol.Unlock(t)
	}
	if t.failed {
		t.end(ErrConflict)
	}
	t.recycle()
}
