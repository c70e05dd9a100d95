package fcp

import (
	"time"

	"github.com/hdtx/hdtx/lock"
)

// maxHandovers is how often a lock moves between a worker's transactions while another worker waits for it.
const maxHandovers = 2

// wordKey names a lock word: its offset, then its node. Keys give the order that breaks deadlocks.
type wordKey uint64

func keyOf(node int, offset uint64) wordKey { return wordKey(offset<<8 | uint64(node)) }

func (k wordKey) node() int      { return int(k & 0xFF) }
func (k wordKey) offset() uint64 { return uint64(k >> 8) }

type ticketState uint8

const (
	noTicket ticketState = iota
	taking               // the fetch-and-add is in flight
	queued
	granted
)

// word is a worker's whole stake in one lock word: the tickets and the pin that its
// transactions share, and the local queues of those that want the lock. It fills two cache lines.
type word struct {
	wordState
	next *word // in its chain of the table, or among the spare ones
	// sole is the only waiter, while the word's first ticket is in flight. It spares the usual case the queues.
	sole   *Txn
	holder *Txn
	first  [2]*waiter // of each local queue
}

// wordState is what must be zeroed when a word is used again. The rest is empty by then.
type wordState struct {
	key wordKey

	saw      [2]lock.Word  // by the fetch-and-add that took each queue's ticket
	seen     lock.Word     // the latest value; while owned, one from this tenure
	since    time.Duration // the ticket was taken, or the lock was last seen to change hands
	pinBatch uint64        // the latest batch that looks for tickets on behalf of the pin
	tenure   uint32        // counts changes of owned, to date the answer to a look
	turns    uint32        // grows whenever the lock is seen to change hands

	soleClaim  int32
	handovers  int32 // uses of this tenure
	unfinished int32 // entries written under this tenure that are not finished everywhere
	localPins  int32 // transactions that rely on the worker's ticket as their pin
	remotePins int32 // transactions that share the worker's pin
	pinLooks   int32 // looks in flight on behalf of the pin

	states     [2]ticketState
	overtakes  uint8 // local priority grants in a row, up to lock.Burst
	owned      bool  // a ticket is granted and usable
	looking    bool  // a look is delayed or in flight
	pinSpoiled bool
	contested  bool // the latest ticket found others before it
}

func (w *word) ticket(q lock.Queue) lock.Ticket { return lock.Ticket{Queue: q, Saw: w.saw[q]} }

// mayReuse reports whether the worker may use its tenure once more.
func (w *word) mayReuse() bool { return w.handovers <= maxHandovers || w.seen.Tickets() <= 1 }

// isIdle reports whether the worker has a tenure that it may use, and that none of its transactions wants.
func (w *word) isIdle() bool { return w.owned && w.holder == nil && !w.hasWaiters() && w.mayReuse() }

// grantsAtOnce reports whether a new claim need not queue.
func (w *word) grantsAtOnce() bool { return w.isIdle() && w.localPins == 0 }

// enqueue adds a claim to the word's local queue. If that takes a ticket, the claim's
// objects are read right behind it, in the hope that it is granted at once.
func (c *Coordinator) enqueue(t *Txn, index int32) {
	cl := &t.claims[index]
	w, isNew := c.words.get(cl.key)
	cl.word, cl.state, cl.behind = w, waiting, 0
	switch {
	case isNew:
		w.sole, w.soleClaim = t, index
		c.take(w, t.queue)
	case w.grantsAtOnce():
		c.meetings++
		c.grant(w, t, index, 0)
		return
	default:
		c.meetings++
		t.queuedAt = c.meetings
		w.queueSole()
		w.join(t.queue, t, index)
		if t.holdsAny() || t.queue == lock.Priority {
			c.suspect(t)
		}
		before := c.tickets
		if c.review(w, 0); c.tickets == before {
			return
		}
	}
	cl.behind = c.latestTicket()
	t.countRound()
	t.readClaimed(cl, false)
}

// latestTicket returns a number, never zero, that tells the latest ticket from others in flight.
func (c *Coordinator) latestTicket() uint32 { return uint32(c.tickets) | 1<<31 }

// review does whatever the word's state now calls for. atOnce names a ticket whose
// own fetch-and-add has just shown it to be usable.
func (c *Coordinator) review(w *word, atOnce uint32) {
	if w.owned && w.holder == nil && w.localPins == 0 {
		if w.hasWaiters() && w.mayReuse() {
			c.handOver(w, atOnce)
		} else if w.unfinished == 0 {
			c.release(w)
		} else if w.seen.Tickets() > 1 {
			c.urge()
		}
	}
	if w.owned {
		return
	}
	// Any ticket serves any local waiter, but a priority waiter does not wait behind a normal ticket.
	if w.first[lock.Priority] != nil && w.states[lock.Priority] == noTicket {
		c.take(w, lock.Priority)
	} else if w.hasWaiters() && w.states == [2]ticketState{} {
		c.take(w, lock.Normal)
	}
	switch {
	case w.looking:
	case w.states[0] == queued || w.states[1] == queued:
		c.pollLater(w)
	case w.states == [2]ticketState{} && w.remotePins+w.pinLooks == 0:
		c.words.remove(w)
	}
}

func (c *Coordinator) take(w *word, q lock.Queue) {
	c.tickets++
	w.states[q], w.since = taking, c.now
	e := c.expect(ticketTaken, c.addToWord(w.key, q.Take()), 8)
	e.index, e.serial, e.word = int32(q), c.latestTicket(), w
}

func (c *Coordinator) onTicket(e *event) {
	w, q := e.word, lock.Queue(e.index)
	saw := lock.Word(e.value())
	free := saw.Free()
	w.saw[q], w.states[q], w.contested = saw, queued, !free && saw.Tickets() > 0
	if next := w.sole; next != nil && free {
		w.states[q], w.seen, w.owned, w.tenure = granted, w.ticket(q).Issued(), true, 1
		w.holder, w.handovers, w.sole = next, 1, nil
		next.onGrant(w.soleClaim, e.serial)
		return
	}
	c.queued++
	if w.queueSole(); !w.owned {
		w.seen = w.ticket(q).Issued()
		c.claimTurn(w, q)
		c.review(w, e.serial)
	}
}

// claimTurn starts a tenure if w.seen entitles the ticket. One that nobody wants need not wait for pins.
func (c *Coordinator) claimTurn(w *word, q lock.Queue) {
	if w.states[q] != queued || !w.ticket(q).Entitled(w.seen) {
		return
	}
	if w.seen.Pins() == 0 || !w.hasWaiters() {
		w.states[q], w.owned, w.handovers = granted, true, 0
		w.tenure++
		c.queued--
	}
}

// pollLater looks again after a time that grows with the queue ahead and with the wait so far.
func (c *Coordinator) pollLater(w *word) {
	q := lock.Priority
	if w.states[q] != queued {
		q = lock.Normal
	}
	w.looking = true
	if c.unsynced != 0 { // The holder may be waiting for one of this worker's locks.
		c.urge()
	}
	ahead := max(w.ticket(q).Ahead(w.seen)-1, 0)
	if wait := time.Duration(ahead)*c.roundTrip + (c.now-w.since)/8; wait > c.roundTrip {
		c.delay(wait, delayed{word: w})
	} else {
		c.look(w)
	}
}

func (c *Coordinator) look(w *word) {
	w.looking = true
	// Only a ticket whose fetch-and-add has returned is sure to be in what the look sees.
	var known int32
	for q, state := range w.states {
		if state == queued {
			known |= 1 << q
		}
	}
	e := c.read(c.links[w.key.node()], w.key.offset(), 8, wordSeen)
	e.index, e.serial, e.word = known, w.tenure, w
}

func (c *Coordinator) onLook(e *event) {
	w := e.word
	w.looking = false
	if e.serial == w.tenure {
		now := lock.Word(e.value())
		if now.Passed(w.seen) {
			w.turns, w.since = w.turns+1, c.now
		}
		w.seen = now
		for q := range lock.Queue(2) {
			if !w.owned && e.index>>q&1 == 1 {
				c.claimTurn(w, q)
			}
		}
	}
	c.review(w, 0)
}

// reuse counts a use of the tenure. Every use but the first looks for other workers' tickets.
func (c *Coordinator) reuse(w *word) {
	if w.handovers++; w.handovers > 1 && !w.looking {
		c.look(w)
	}
}

func (c *Coordinator) handOver(w *word, atOnce uint32) {
	q := lock.Normal
	if w.first[lock.Priority] != nil && (w.overtakes < lock.Burst || w.first[lock.Normal] == nil) {
		q = lock.Priority
	}
	next, claim := w.first[q].txn, w.first[q].claim
	w.leave(next, &next.claims[claim])
	if q == lock.Normal && w.first[lock.Priority] != nil {
		c.suspect(w.first[lock.Priority].txn) // It has a new holder to hurry.
	}
	if c.grant(w, next, claim, atOnce); next.unheld > 0 && w.hasWaiters() {
		c.suspect(next) // The other waiters now wait for all that it does.
	}
}

func (c *Coordinator) grant(w *word, t *Txn, claim int32, atOnce uint32) {
	w.holder, w.overtakes = t, min(w.overtakes+1, lock.Burst)*uint8(t.queue)
	w.turns++
	c.reuse(w)
	t.onGrant(claim, atOnce)
}

func (c *Coordinator) release(w *word) {
	q := lock.Normal
	if w.states[lock.Priority] == granted {
		q = lock.Priority
	}
	c.addToWord(w.key, w.ticket(q).Release(w.seen))
	w.states[q], w.owned = noTicket, false
	w.tenure++
}

// withdraw ends a claim, whether it waits or holds. A ticket that it leaves behind is passed on in its turn.
func (c *Coordinator) withdraw(t *Txn, cl *claim) {
	w := cl.word
	switch cl.state {
	case unclaimed:
		return
	case waiting:
		w.leave(t, cl)
	case holding:
		w.holder = nil
	}
	cl.state, cl.word = unclaimed, nil
	c.review(w, 0)
}

// pinned is a transaction's share in what keeps a word from being used by a writer.
type pinned struct {
	word  *word
	local bool
}

// canPin reports whether the worker knows of nothing that would make a pin fail.
func (c *Coordinator) canPin(key wordKey) bool {
	switch w := c.words.find(key); {
	case w == nil:
		return true
	case w.owned:
		return w.isIdle()
	default:
		return w.states == [2]ticketState{} && !w.pinSpoiled
	}
}

// pin needs canPin. It holds if the word's pinSpoiled is clear when the current batch has landed.
func (c *Coordinator) pin(key wordKey) pinned {
	w, _ := c.words.get(key)
	if w.owned {
		w.localPins++
		c.reuse(w)
		return pinned{w, true}
	}
	switch w.remotePins++; {
	case w.remotePins == 1:
		c.expect(pinSeen, c.addToWord(key, lock.Pin), 8).word = w
	case w.pinBatch != c.current.number: // A shared pin must end once a writer waits for it.
		c.read(c.links[key.node()], key.offset(), 8, pinSeen).word = w
	default:
		return pinned{word: w}
	}
	w.pinBatch = c.current.number
	w.pinLooks++
	return pinned{word: w}
}

func (c *Coordinator) onPin(e *event) {
	w := e.word
	w.pinLooks--
	if w.remotePins > 0 && lock.Word(e.value()).Tickets() > 0 {
		w.pinSpoiled = true
	}
	c.review(w, 0)
}

func (c *Coordinator) unpin(p pinned) {
	w := p.word
	if p.local {
		w.localPins--
	} else if w.remotePins--; w.remotePins == 0 {
		w.pinSpoiled = false
		c.addToWord(w.key, lock.Unpin)
	}
	c.review(w, 0)
}
