package fcp

import (
	"iter"
	"math/bits"
	"time"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/redo"
)

// This file is what a Protocol other than Standard is made of. Its requests join the worker's
// batches like any other. Recovery knows nothing of them.

// Listener is another protocol's state for one Txn. It stays with the Txn when that is used again.
type Listener interface {
	// Landed gives the former value of the word that a tagged request named, or zero after a Pause.
	// The transaction may have ended by then.
	Landed(tag int32, value uint64)
	// Next is called after Await or AwaitWrites, once the transaction has all that it asked for.
	Next()
}

// WordID names a lock word. Waiting for words in rising order cannot deadlock.
type WordID uint64

// WordOf returns the word that locks an object.
func (t *Txn) WordOf(h Handle) WordID { return WordID(t.objects[h].word()) }

// ClaimedWord returns the word of a claim.
func (t *Txn) ClaimedWord(claim int32) WordID { return WordID(t.claims[claim].key) }

// ReadClaimed reads a claim's objects, behind a request that may take its lock.
func (t *Txn) ReadClaimed(claim int32) { t.readClaimed(&t.claims[claim], false) }

// Grant, from Landed, says that a claim has its lock. The reads of the latest ReadClaimed count.
func (t *Txn) Grant(claim int32) {
	cl := &t.claims[claim]
	cl.state = holding
	t.unheld--
	t.readClaimed(cl, true)
}

// Revoke undoes Grant.
func (t *Txn) Revoke(claim int32) {
	t.claims[claim].state = waiting
	t.unheld++
}

// Claimed reports whether the object has been passed to Txn.Claim.
func (o *Object) Claimed() bool { return o.wantLock }

// Unfetched reports whether the object is to be read, and no read of it has been posted.
func (o *Object) Unfetched() bool { return o.size > 0 && o.Image == nil && !o.reading }

// NeedsValidation reports whether the outcome rests on the object, and no lock protects it.
func (o *Object) NeedsValidation() bool { return o.needsValidation() }

// Fetch reads an object with no lock.
func (t *Txn) Fetch(h Handle) { t.post(h) }

// CompareSwap stores swap in a lock word if that holds expected.
func (t *Txn) CompareSwap(w WordID, expected, swap uint64, tag int32) {
	at := t.c.atomic(t.c.links[wordKey(w).node()], fabric.CompareSwap, wordKey(w).offset(), expected, swap)
	t.await(t.c.expect(listened, at, 8), tag)
}

// ReadVersion fetches the layout.Version of an object from its primary.
func (t *Txn) ReadVersion(h Handle, tag int32) {
	o := &t.objects[h]
	t.await(t.c.read(o.place.primary.link, o.place.primary.base+uint64(o.Addr), 8, listened), tag)
}

func (t *Txn) tell(tag int32, value uint64) {
	t.Listener.Landed(tag, value)
	t.arrived()
}

// AddToWord adds to a lock word in the background.
func (t *Txn) AddToWord(w WordID, addend uint64) {
	t.c.addToWord(wordKey(w), addend)
}

// ClearWord writes zero to a lock word in the background.
func (t *Txn) ClearWord(w WordID) {
	t.c.writeValue(t.c.links[wordKey(w).node()], wordKey(w).offset(), 8, 0, false)
}

// RoundTrip returns how long batches have taken lately.
func (t *Txn) RoundTrip() time.Duration { return t.c.roundTrip }

// Pause makes the transaction wait for a time.
func (t *Txn) Pause(d time.Duration, tag int32) {
	t.pending++
	t.c.delayUntil(t.c.now+d, delayed{txn: t, object: Handle(tag), listened: true})
}

// Redo returns the addresses and images given to Write and Free, as the body of a log entry.
func (t *Txn) Redo() []byte { return t.body }

func (t *Txn) images() iter.Seq2[layout.Addr, layout.Object] {
	return (&redo.Entry{Body: t.body}).Writes()
}

// AppendUndo appends the address and former image of each written object that was read.
func (t *Txn) AppendUndo(log []byte) []byte {
	for h := range t.objects {
		if o := &t.objects[h]; o.written && o.Image != nil {
			var image []byte
			log, image = redo.ReserveWrite(log, o.Addr, len(o.Image))
			copy(image, o.Image)
		}
	}
	return log
}

// Replicas selects copies of an object.
type Replicas uint8

// The selections.
const (
	Primaries Replicas = 1 << iota
	Backups
)

func (r Replicas) of(p *place) []replica {
	switch r {
	case Primaries:
		return p.copies[:1]
	case Backups:
		return p.copies[1:]
	}
	return p.copies
}

// Nodes returns a bit for each node that has one of these replicas of a written object.
func (t *Txn) Nodes(which Replicas) (nodes uint64) {
	for h := range t.objects {
		if o := &t.objects[h]; o.written {
			for _, to := range which.of(o.place) {
				nodes |= to.link.bit
			}
		}
	}
	return nodes
}

// Install writes each new image in place.
func (t *Txn) Install(which Replicas) {
	for a, image := range t.images() {
		t.c.install(a, image, which.of(t.c.place(a)))
	}
}

// Log appends whole words to the worker's ring on each of the nodes, over whatever is oldest there.
// They go at the end of the batch, in one Write with those of other transactions, unless FlushLog comes first.
func (t *Txn) Log(nodes uint64, data []byte) {
	for ; nodes != 0; nodes &= nodes - 1 {
		l := t.c.links[bits.TrailingZeros64(nodes)]
		for rest := data; len(rest) > 0; {
			n := min(len(rest), blockSize)
			at := l.head.Fit(n)
			if at != l.head {
				t.c.flushRing(l)
			}
			l.unsent, rest = append(l.unsent, rest[:n]...), rest[n:]
			l.head = at + redo.Position(n)
			l.mark.Tail = l.head
			t.c.touched |= l.bit
		}
	}
}

// FlushLog puts what has been logged on the nodes ahead of every later request.
func (t *Txn) FlushLog(nodes uint64) {
	for ; nodes != 0; nodes &= nodes - 1 {
		t.c.flushRing(t.c.links[bits.TrailingZeros64(nodes)])
	}
}

// Await, during Commit, has Next called. The transaction must be waiting, and may still be closed.
func (t *Txn) Await() { t.state = awaiting }

// AwaitWrites has Next called when the current batch, which must not be empty, is durable.
// From here on the commit goes on even if the transaction is closed.
func (t *Txn) AwaitWrites() {
	t.state, t.entry.Body, t.batch = installing, t.body, t.c.current.number
	t.pending++
	t.countRound()
	t.c.installing.Push(t)
	t.c.urge()
}

// End gives the transaction its outcome, unless it has one.
func (t *Txn) End(err error) {
	if t.state != ended {
		t.end(err)
	}
}
