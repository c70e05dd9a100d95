package fcp

import (
	"errors"

	"github.com/hdtx/hdtx/internal/redo"
	"github.com/hdtx/hdtx/internal/scratch"
	"github.com/hdtx/hdtx/lock"
)

type txnState uint8

const (
	executing  txnState = iota
	preparing           // Commit was called, and some lock is still needed
	validating          // a read-only commit
	logging             // waiting for room in the rings
	committing          // round 2
	voiding
	syncing
	awaiting   // a step of another protocol's commit
	installing // the same, once it has written
	ended
)

// Txn is one attempt at a transaction. Its methods never block: they ask for something, and
// the caller looks again once Waiting is false. After Close it belongs to the coordinator.
type Txn struct {
	txnScalars
	objects   []Object
	index     scratch.Index // of the objects
	claims    []claim
	deferred  []int32 // claims given up to keep the lock order, highest first
	pins      []pinned
	written   []*word // words whose tenure lasts until the entry is finished
	body      []byte
	positions []redo.Position // of the entry in each participant's ring

	// Listener belongs to the Protocol.
	Listener Listener
}

type txnScalars struct {
	c     *Coordinator
	arena *scratch.Arena
	wake  func()
	queue lock.Queue
	slot  int // in c.open

	state     txnState
	err       error
	lockError error
	patient   bool
	closed    bool
	failed    bool // validation did
	policy    Policy
	handedOn  bool // no lock is left to give up when the entry is finished

	pending   int // requests and delays whose events name this transaction
	unheld    int // claims that are not granted
	window    int // deferred claims to ask for at once
	stallMark uint64
	searched  uint64
	queuedAt  uint64 // the coordinator's meetings, when it last joined a queue
	requeues  uint8
	usedLocks bool // it has gone on while holding some
	suspect   bool
	away      bool // what leadsAway found, in the search that searched names
	contested bool // some claim is

	overflowClaimed bool
	overflowClaim   int32

	rounds    int
	lastBatch uint64
	// overlapped is set once it has had two batches in flight, which different nodes may run in either order.
	overlapped bool

	entry      redo.Entry
	unfinished bool   // the entry is in the coordinator's queues
	batch      uint64 // whose durability it waits for
}

// Begin starts a patient transaction. The images that it reads are put in arena, but only while it is waiting.
func (c *Coordinator) Begin(arena *scratch.Arena, priority bool, wake func()) *Txn {
	return c.BeginAttempt(arena, Attempt{Priority: priority, Patient: true}, wake)
}

// BeginAttempt is Begin for any attempt.
func (c *Coordinator) BeginAttempt(arena *scratch.Arena, a Attempt, wake func()) *Txn {
	t := c.spare.Get()
	t.txnScalars = txnScalars{}
	t.c, t.arena, t.wake, t.slot = c, arena, wake, len(c.open)
	c.open = append(c.open, t)
	if t.patient = a.Patient; t.patient {
		c.patient++
	}
	policy := c.protocol.Begin(t, a)
	t.queue, t.policy = policy.queue(), policy
	return t
}

// LocksReads reports whether the caller should ask for the lock of what it only reads.
func (t *Txn) LocksReads() bool { return t.policy.LocksReads }

// Waiting reports whether the transaction waits for something. If so, its wake function will be called.
func (t *Txn) Waiting() bool {
	return t.state != ended && (t.state != executing || t.pending+t.unheld > 0)
}

// Err returns why the transaction has failed, if it has. All that is left then is to Close it.
func (t *Txn) Err() error { return t.err }

// InDoubt reports whether the transaction has an entry in the logs and no outcome yet.
func (t *Txn) InDoubt() bool {
	return t.state == committing || t.state == voiding || t.state == installing
}

// MayCommit reports whether the transaction's entry has taken effect, or may yet.
func (t *Txn) MayCommit() bool {
	return t.InDoubt() || t.entry.Body != nil && t.state == ended && (t.err == nil || errors.Is(t.err, ErrUnknownOutcome))
}

// Locking reports whether the transaction has asked for any lock.
func (t *Txn) Locking() bool { return len(t.claims) > 0 }

// Rounds returns how many round trips the transaction has waited for.
func (t *Txn) Rounds() int { return t.rounds }

// Close gives up whatever the transaction holds. If it is in doubt, its commit goes on unobserved.
func (t *Txn) Close() {
	t.closed = true
	switch {
	case t.c.stopped, t.InDoubt():
	default:
		switch t.state {
		case logging:
			t.c.logging.Delete(func(other *Txn) bool { return other == t })
		case syncing:
			t.c.syncing.Delete(func(other *Txn) bool { return other == t })
		}
		t.state = ended
		if !t.unfinished {
			t.c.protocol.Unlock(t)
		}
		t.recycle()
	}
}

// recycle frees the transaction if nothing refers to it any more.
func (t *Txn) recycle() {
	if !t.closed || t.pending > 0 || t.unfinished {
		return
	}
	c := t.c
	last := c.open[len(c.open)-1]
	c.open[t.slot], last.slot = last, t.slot
	c.open = c.open[:len(c.open)-1]
	if t.patient {
		c.patient--
	}

	scratch.Empty(&t.objects)
	t.index.Reset()
	if len(t.claims) > 0 {
		scratch.Empty(&t.claims)
		scratch.Empty(&t.deferred)
		scratch.EmptyBytes(&t.body)
		t.positions = t.positions[:0]
	}
	c.spare.Put(t)
}

func (t *Txn) end(err error) {
	t.state, t.err = ended, err
	if !t.closed {
		t.wake()
	}
}

func (t *Txn) countRound() {
	if t.lastBatch != t.c.current.number {
		t.joinBatch()
		t.rounds++
	}
}

// PostEarly posts what the transaction has asked for so far, if the network is all but idle. What it asks for next is of the same round.
func (t *Txn) PostEarly() {
	if c := t.c; t.lastBatch == c.current.number && c.landing.Len() <= 1 && !c.usesKernel {
		if c.Flush(); t.lastBatch != c.current.number {
			t.joinBatch()
		}
	}
}

func (t *Txn) joinBatch() {
	t.overlapped = t.overlapped || t.lastBatch > t.c.landed
	t.lastBatch = t.c.current.number
}

// await makes the transaction wait for an event of the current batch.
func (t *Txn) await(e *event, index int32) {
	e.txn, e.index = t, index
	t.pending++
	t.countRound()
}

// arrived accounts for one pending event.
func (t *Txn) arrived() {
	if t.pending--; t.pending == 0 {
		t.proceed()
	}
}

// proceed moves on if the transaction has all that it asked for.
func (t *Txn) proceed() {
	if t.pending > 0 {
		return
	}
	switch {
	case t.state == ended:
		t.recycle()
	case t.unheld > len(t.deferred):
	case len(t.deferred) > 0:
		t.reclaim()
	case t.state == executing:
		t.usedLocks = len(t.claims) > 0
		t.wake()
	case t.state == preparing:
		t.prepare()
	case t.state == validating && t.failed:
		t.end(ErrConflict)
	case t.state == validating:
		t.end(nil)
	case t.state == committing:
		t.judgePins()
	case t.state == awaiting, t.state == installing:
		t.Listener.Next()
		if t.state == ended {
			t.recycle()
		}
	}
}
