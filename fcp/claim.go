package fcp

import (
	"cmp"
	"slices"
	"time"

	"github.com/hdtx/hdtx/internal/scratch"
)

type claimState uint8

const (
	unclaimed claimState = iota
	waiting
	holding
)

// claim is a transaction's interest in one lock word, for one or more of its objects.
type claim struct {
	key    wordKey
	word   *word
	state  claimState
	writes bool
	first  Handle // of the list through Object.sibling
	behind uint32 // the ticket right behind which the objects were read
}

// claim asks for a lock word on behalf of an object, or of none.
func (t *Txn) claim(key wordKey, h Handle) {
	index := int32(t.claimIndex.Find(uint64(key)))
	fresh := index < 0
	if fresh {
		index = int32(len(t.claims))
		t.claimIndex.Add(uint64(key))
		cl := scratch.Extend(&t.claims)
		cl.key, cl.first, cl.writes = key, None, false
	}
	cl := &t.claims[index]
	if h != None {
		o := &t.objects[h]
		o.claim, o.sibling, cl.first = index, cl.first, h
	}
	switch {
	case fresh:
		t.unheld++
		t.c.unheld++
		t.c.enqueue(t, index)
	case cl.state == holding && h != None && t.objects[h].size > 0:
		t.post(h)
	}
}

// readClaimed reads the claim's objects, or only those with no read in flight.
func (t *Txn) readClaimed(cl *claim, keepInFlight bool) {
	for h := cl.first; h != None; h = t.objects[h].sibling {
		if o := &t.objects[h]; o.size > 0 && (!keepInFlight || !o.reading) {
			t.post(h)
		}
	}
}

func (t *Txn) onGrant(index int32, atOnce uint32) {
	cl := &t.claims[index]
	cl.state = holding
	t.unheld--
	t.c.unheld--
	t.stallMark = 0
	if t.state == ended {
		return // Its owner is about to close it.
	}
	t.readClaimed(cl, atOnce != 0 && cl.behind == atOnce)
	if t.pending == 0 { // Going on from here could reenter the word that is being reviewed.
		t.pending++
		t.c.delay(0, delayed{txn: t, object: None})
	}
}

// breakDeadlocks makes each transaction that has been stuck since the last sweep give up
// the words above the lowest one that it waits for. A wait that is in order is never broken.
func (c *Coordinator) breakDeadlocks() {
	c.nextSweep = c.now + max(3*c.commitTime, 10*time.Microsecond)
	oldest := time.Duration(0)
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
			t.yieldAbove(lowest.key)
			oldest = max(oldest, c.now-lowest.word.since)
		}
		t.stallMark = mark
	}
	c.nextSweep += min(oldest/8, maxDelay) // A long wait is no reason to stay busy.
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
