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
