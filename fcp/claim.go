package fcp

import (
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
	waiter *waiter // while it is in a queue
	state  claimState
	writes bool
	// contested is set if the worker had to queue behind another for the lock.
	contested bool
	first     Handle // of the list through Object.sibling
	behind    uint32 // the ticket right behind which all the objects were read
}

// Claim is for a Protocol. It makes the transaction wait for the lock of an object, or with None for that of the
// overflow log. Claims are numbered from zero, and a fresh one is the first on its word: the protocol must get it granted.
func (t *Txn) Claim(h Handle) (index int32, fresh bool) {
	if h == None {
		if fresh = !t.overflowClaimed; fresh {
			t.overflowClaimed, t.overflowClaim = true, t.addClaim(t.c.overflowKey())
		}
		return t.overflowClaim, fresh
	}
	o := &t.objects[h]
	eldest := &t.objects[o.eldest]
	if fresh = !eldest.wordClaimed; fresh {
		eldest.wordClaimed, eldest.claim = true, t.addClaim(o.word())
	}
	index = eldest.claim
	cl := &t.claims[index]
	o.wantLock, o.reading, o.serial = true, false, o.serial+1
	o.claim, o.sibling, cl.first = index, cl.first, h
	if o.size > 0 {
		if cl.behind = 0; cl.state == holding {
			t.post(h)
		}
	}
	return index, fresh
}

func (t *Txn) addClaim(key wordKey) int32 {
	cl := scratch.Extend(&t.claims)
	cl.key, cl.first, cl.writes, cl.contested, cl.state = key, None, false, false, waiting
	t.unheld++
	return int32(len(t.claims) - 1)
}

// WordClaimed reports whether the transaction has a claim on the word that locks an object.
func (t *Txn) WordClaimed(h Handle) bool { return t.objects[t.objects[h].eldest].wordClaimed }

// GuardsWrites reports whether a claim's lock must be kept until the transaction's entry is finished.
func (t *Txn) GuardsWrites(claim int32) bool {
	cl := &t.claims[claim]
	return cl.writes || t.entry.Overflow && cl.key == t.c.overflowKey()
}

// Contested reports whether the lock of an object, or with None of any, was got after another worker had it.
func (t *Txn) Contested(h Handle) bool {
	return t.contested && (h == None || t.objects[h].wantLock && t.claims[t.objects[h].claim].contested)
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
	if cl.word.contested {
		cl.contested, t.contested = true, true
	}
	if t.state == ended {
		return // Its owner is about to close it.
	}
	if atOnce == 0 || cl.behind != atOnce {
		t.readClaimed(cl, false)
	}
	if t.pending == 0 { // Going on from here could reenter the word that is being reviewed.
		t.pending++
		t.c.delay(0, delayed{txn: t, object: None})
	}
}
