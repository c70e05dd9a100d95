package fcp

import (
	"cmp"
	"slices"
	"time"

	"github.com/hdtx/hdtx/lock"
)

// A transaction waits for the holder of each word that it is queued for. A cycle of such waits within one worker is found
// as soon as it forms, by a new wait or a new holder. One cannot be seen if it spans workers, or goes through an idle holder,
// whose owner may be waiting for anything. So a transaction that is stuck behind either assumes one. The lock order breaks both kinds.

// maxRequeues is how often a transaction may be sent to the back of its queues to break a cycle.
const maxRequeues = 2

// Each open transaction beyond fewOpen delays the next look for stuck ones by sweepPause, so that a crowd cannot take up the worker.
const fewOpen, sweepPause = 128, time.Microsecond

// wait is a transaction on a path of waits, and the word for which it waits there.
type wait struct {
	txn *Txn
	key wordKey
}

// untangle breaks the cycles that the latest waits have closed.
func (c *Coordinator) untangle() {
	for i := 0; i < len(c.suspects); i++ {
		t := c.suspects[i]
		for t.suspect = false; t.unheld > 0 && t.state != ended; {
			c.searches++
			if c.path = c.path[:0]; !c.leadsTo(t, t) {
				break
			}
			c.breakCycle()
		}
		if t.queue == lock.Priority {
			c.hurryHolders(t)
		}
	}
	c.suspects = c.suspects[:0]
}

// holdsAny reports whether another transaction could be waiting for t.
func (t *Txn) holdsAny() bool { return len(t.claims) > t.unheld }

func (c *Coordinator) suspect(t *Txn) {
	if !t.suspect {
		t.suspect, c.suspects = true, append(c.suspects, t)
	}
}

// hurryHolders gives priority to the local holders that t waits for, if they wait too.
// Otherwise t would in effect stand at the back of their queues.
func (c *Coordinator) hurryHolders(t *Txn) {
	for i := 0; i < len(t.claims) && t.unheld > 0 && t.state != ended; i++ {
		if cl := &t.claims[i]; cl.state == waiting {
			if h := cl.word.holder; h != nil && h.queue == lock.Normal && h.unheld > 0 && h.state != ended {
				c.promote(h)
			}
		}
	}
}

func (c *Coordinator) promote(t *Txn) {
	for i := range t.claims {
		if cl := &t.claims[i]; cl.state == waiting {
			cl.word.leave(t, cl)
			cl.word.join(lock.Priority, t, int32(i))
		}
	}
	t.queue = lock.Priority
	c.suspect(t)
	for i := range t.claims {
		if cl := &t.claims[i]; cl.state == waiting {
			c.review(cl.word, 0)
		}
	}
}

// leadsTo reports whether from waits, directly or not, for target. If so, c.path holds the waits.
func (c *Coordinator) leadsTo(from, target *Txn) bool {
	from.searched = c.searches
	for i := 0; i < len(from.claims) && from.unheld > 0; i++ {
		cl := &from.claims[i]
		if cl.state != waiting {
			continue
		}
		c.path = append(c.path, wait{from, cl.key})
		if next := cl.word.holder; next == target || next != nil && next.searched != c.searches && c.leadsTo(next, target) {
			return true
		}
		c.path = c.path[:len(c.path)-1]
	}
	return false
}

func (c *Coordinator) breakCycle() {
	// One that has yet to use any lock loses nothing but its place, and the youngest has the worst.
	var youngest *Txn
	for _, w := range c.path {
		if t := w.txn; !t.usedLocks && t.requeues < maxRequeues && (youngest == nil || t.queuedAt > youngest.queuedAt) {
			youngest = t
		}
	}
	if t := youngest; t != nil {
		t.requeues++
		t.yieldAbove(0)
		t.window = len(t.deferred)
		t.reclaim()
		return
	}
	for i, w := range c.path {
		if next := c.path[(i+1)%len(c.path)]; next.key < w.key {
			next.txn.yieldAbove(next.key)
			return
		}
	}
	panic("fcp: a cycle of waits that are all in order")
}

// sweepTime returns when breakDeadlocks is due. An unseen cycle is unlikely unless a ticket is queued, or a patient
// transaction is open, whose owner may hold locks in several.
func (c *Coordinator) sweepTime() time.Duration {
	switch {
	case c.unheld == 0:
		return Never
	case c.queued+c.patient == 0:
		return c.nextSweep + maxDelay
	}
	return c.nextSweep
}

// breakDeadlocks makes each transaction that has been stuck since the last sweep, and may be in an unseen cycle,
// give up the words above the lowest one that it waits for. A wait that is in order is never broken.
func (c *Coordinator) breakDeadlocks() {
	c.nextSweep = c.now + max(3*c.commitTime, 10*time.Microsecond, time.Duration(len(c.open)-fewOpen)*sweepPause)
	oldest := time.Duration(0)
	c.searches++
	for _, t := range c.open {
		if t.unheld == 0 || t.pending > 0 || t.state == ended {
			continue
		}
		var lowest *claim
		for i := range t.claims {
			if cl := &t.claims[i]; cl.state == waiting && (lowest == nil || cl.key < lowest.key) {
				lowest = cl
			}
		}
		if lowest == nil {
			continue
		}
		mark := uint64(lowest.key)<<32 | uint64(lowest.word.turns)
		if mark == t.stallMark {
			if c.leadsAway(t) {
				t.yieldAbove(lowest.key)
			}
			oldest = max(oldest, c.now-lowest.word.since)
		}
		t.stallMark = mark
	}
	c.nextSweep += min(oldest/8, maxDelay) // A long wait is no reason to stay busy.
}

// leadsAway reports whether t waits, directly or not, for a lock that the worker does not have, or whose holder is idle.
func (c *Coordinator) leadsAway(t *Txn) bool {
	if t.searched != c.searches {
		t.searched, t.away = c.searches, false
		for i := 0; i < len(t.claims) && t.unheld > 0 && !t.away; i++ {
			if cl := &t.claims[i]; cl.state == waiting {
				h := cl.word.holder
				t.away = h == nil || !h.Waiting() || c.leadsAway(h)
			}
		}
	}
	return t.away
}

// firstWindow is how many deferred claims are asked for at once after a yield. It doubles with each success.
const firstWindow = 16

func (t *Txn) yieldAbove(key wordKey) {
	before := len(t.deferred)
	for i := range t.claims {
		cl := &t.claims[i]
		if cl.key <= key || cl.state == unclaimed {
			continue
		}
		if cl.state == holding {
			t.unheld++
			t.c.unheld++
		}
		t.c.withdraw(t, cl)
		t.deferred = append(t.deferred, int32(i))
	}
	if len(t.deferred) > before {
		t.window = firstWindow
		slices.SortFunc(t.deferred, func(a, b int32) int { return cmp.Compare(t.claims[b].key, t.claims[a].key) })
	}
}

// reclaim asks again for the lowest of the deferred claims. Their objects are read again.
func (t *Txn) reclaim() {
	rest := max(len(t.deferred)-t.window, 0)
	next := t.deferred[rest:]
	t.deferred, t.window = t.deferred[:rest], 2*t.window
	for _, index := range slices.Backward(next) {
		t.c.enqueue(t, index)
	}
}
