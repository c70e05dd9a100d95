// Package fcp is the fast commit protocol: strictly serializable transactions over
// objects in remote memory, as docs/protocol.md describes it.
//
// A [Coordinator] is one worker's state machine for one epoch. It starts no goroutine and
// reads no clock. Its caller repeats, on one goroutine at a time:
//
//  1. Poll, then read the clock, then Advance. Advance calls the wake function of
//     each transaction that has stopped waiting; that function may only take note.
//  2. Move those transactions on, and begin new ones.
//  3. Flush, which posts what all of them asked for with one doorbell for each node.
//
// When the epoch ends the caller calls Stop, and once it has been recovered, Abandon.
package fcp

import (
	"cmp"
	"errors"
	"math"
	"math/bits"
	"time"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/placement"
	"github.com/hdtx/hdtx/internal/scratch"
)

var (
	// ErrConflict means that the transaction lost a race and wrote nothing.
	ErrConflict = errors.New("transaction conflict")
	// ErrInterrupted means that the epoch ended and the transaction wrote nothing.
	ErrInterrupted = errors.New("interrupted by an epoch change")
	// ErrUnknownOutcome means that all of the writes took effect or none did, and it is not known which.
	ErrUnknownOutcome = errors.New("commit outcome unknown")
	// ErrUnavailable means that an object cannot be reached in this epoch.
	ErrUnavailable = errors.New("data unavailable")
	// ErrCorrupt means that no replica has an intact copy of an object.
	ErrCorrupt = errors.New("data corrupt")
	// ErrTooLarge is wrapped by errors that name a limit.
	ErrTooLarge = errors.New("too large")
)

// Never is a time that does not come. Times are durations since any fixed moment.
const Never = time.Duration(math.MaxInt64)

// Counters totals what a worker has sent and found.
type Counters struct {
	Requests, Atomics, Bytes uint64
	// Repairs counts corrupt objects that were rewritten from a backup.
	Repairs uint64
}

// Coordinator runs one worker's transactions during one epoch.
type Coordinator struct {
	wire
	protocol Protocol
	config   *placement.Config
	session  uint64
	hide     uint16
	places   []place // by partition
	shift    uint    // log2 of the partition size
	// barred has the objects of entries with no verdict: true if even reading is barred.
	barred map[layout.Addr]bool

	words    wordTable
	open     []*Txn
	spare    scratch.Pool[Txn]
	tickets  uint64 // taken so far
	meetings uint64

	spareWaiters scratch.Pool[waiter]

	sequence   uint32
	logging    scratch.Queue[*Txn] // waiting for room in the rings
	committing scratch.Queue[*Txn] // in round 2, in sequence order
	finishing  scratch.Queue[*Txn] // decided, in sequence order
	syncing    scratch.Queue[*Txn] // waiting for raw writes to be durable
	installing scratch.Queue[*Txn] // the same, for another protocol's
	chains     *chains             // nil unless some node runs release chains

	delayed, spareDelayed []delayed

	nextDelay time.Duration
	nextSweep time.Duration
	retireBy  time.Duration // Never, unless a release is postponed
	suspects  []*Txn        // whose latest wait may have closed a cycle
	path      []wait
	searches  uint64
	unheld    int // claims of all transactions that are not granted
	queued    int // tickets that wait for their turn
	patient   int // open transactions with Attempt.Patient
	stopped   bool
}

// place is where a partition's copies are. The primary is first; an unavailable partition has none.
type place struct {
	copies  []replica
	primary replica
	node    int // the primary's
	nodes   uint64
}

type replica struct {
	link     *link
	base     uint64 // an address plus base, wrapping, is an offset in the node's region
	building bool
}

// New starts a session on an attachment.
func New(a Attachment, counters *Counters, now time.Duration) *Coordinator {
	cfg := a.Config
	c := &Coordinator{
		wire: newWire(a, counters), config: cfg, session: a.Session, hide: layout.HideMark(cfg.Epoch),
		places: make([]place, len(cfg.Partitions)), shift: uint(bits.TrailingZeros64(cfg.PartitionSize)),
		nextDelay: Never, retireBy: Never, protocol: cmp.Or[Protocol](a.Protocol, &Standard{}),
	}
	c.now = now
	for p, partition := range cfg.Partitions {
		if !cfg.Available(p) {
			continue
		}
		for _, of := range partition.Copies {
			at := &c.places[p]
			at.copies = append(at.copies, replica{c.links[of.Node], cfg.Offset(of) - uint64(p)<<c.shift, of.Building})
			at.nodes |= 1 << of.Node
			at.primary, at.node = at.copies[Primary], partition.Copies[Primary].Node
		}
	}
	if len(cfg.Held)+len(cfg.Pinned) > 0 {
		c.barred = make(map[layout.Addr]bool)
		for _, a := range cfg.Pinned {
			c.barred[a] = false
		}
		for _, a := range cfg.Held {
			c.barred[a] = true
		}
	}
	for _, l := range c.up {
		c.openRing(l)
		if l.Chains != nil {
			c.openChains(l)
		}
	}
	return c
}

// Config returns the epoch's configuration.
func (c *Coordinator) Config() *placement.Config { return c.config }

// Session returns the number that names this worker during this epoch.
func (c *Coordinator) Session() uint64 { return c.session }

// Repairs returns how many corrupt objects the worker has rewritten.
func (c *Coordinator) Repairs() uint64 { return c.counters.Repairs }

// Meetings returns how often a transaction has asked for a lock in which the worker already had a stake.
func (c *Coordinator) Meetings() uint64 { return c.meetings }

// Poll collects completions from the fabric.
func (c *Coordinator) Poll() {
	if (c.landing.Len()+c.settling.Len() > 0 || c.unsynced != 0) && c.failure == nil {
		c.endpoint.Poll()
	}
}

// Advance acts on what Poll found and on the time. It reports whether any batch completed.
func (c *Coordinator) Advance(now time.Duration) bool {
	c.now = now
	progressed := false
	for b := c.nextLanded(); b != nil; b = c.nextLanded() {
		c.deliver(b)
		c.settle(b)
		progressed = true
	}
	if c.advanceDurable() || c.retireBy != Never && !c.postpones(c.finishing.At(0)) {
		c.advanceCommits()
		progressed = true
	}
	if now >= c.nextDelay {
		c.runDelayed()
	}
	if c.unsynced != 0 && (now >= c.syncAt || c.logging.Len() > 0) {
		c.urge()
	}
	if len(c.suspects) > 0 {
		c.untangle()
	}
	if now >= c.sweepTime() {
		c.breakDeadlocks()
	}
	return progressed
}

func (c *Coordinator) deliver(b *batch) {
	for i := range b.events {
		switch e := &b.events[i]; e.kind {
		case objectRead:
			e.txn.onRead(e, b.number)
		case ticketTaken:
			c.onTicket(e)
		case versionRead:
			e.txn.onVersion(e)
		case wordSeen:
			c.onLook(e)
		case pinSeen:
			c.onPin(e)
		case blindConfirmed:
			e.txn.onConfirmation(e)
		case chainsCounted:
			c.onCount(e, b.number)
		case listened:
			e.txn.tell(e.index, e.value())
		case flushed:
		}
	}
}

// Flush posts the requests that have gathered, unless many batches are in flight already.
func (c *Coordinator) Flush() {
	if c.touched == 0 || c.landing.Len() >= maxBatchesInFlight || c.failure != nil {
		return
	}
	for nodes := c.touched; nodes != 0; nodes &= nodes - 1 {
		c.flushRing(c.links[bits.TrailingZeros64(nodes)])
	}
	c.post()
}

// Gathered returns how many requests wait for Flush.
func (c *Coordinator) Gathered() int { return c.gathered }

// Unposted reports whether Flush has anything to post.
func (c *Coordinator) Unposted() bool { return c.touched != 0 }

// CommitTime returns how long batches have lately taken to become durable.
func (c *Coordinator) CommitTime() time.Duration { return c.commitTime }

// InFlight returns how many batches have been posted and have not completed.
func (c *Coordinator) InFlight() int { return c.landing.Len() }

// Busy reports whether anything is unsent, in flight, or waiting to be durable.
func (c *Coordinator) Busy() bool {
	return c.touched|c.unsynced != 0 || c.landing.Len()+c.settling.Len() > 0
}

// Quiet reports whether the worker holds no ticket, pin or unfinished entry, so that it can leave cleanly.
func (c *Coordinator) Quiet() bool { return !c.Busy() && c.words.count == 0 && c.failure == nil }

// NextTimer returns when Advance has work even if nothing completes.
func (c *Coordinator) NextTimer() time.Duration {
	if len(c.suspects) > 0 {
		return c.now
	}
	next := min(c.nextDelay, c.retireBy, c.sweepTime())
	if c.unsynced != 0 && !c.urged {
		next = min(next, c.syncAt)
	}
	return next
}

// Endpoint returns the fabric endpoint, for waiting on it.
func (c *Coordinator) Endpoint() fabric.Endpoint { return c.endpoint }

// UsesKernel reports whether that is a [fabric.KernelEndpoint].
func (c *Coordinator) UsesKernel() bool { return c.usesKernel }

// Failure returns the error that stopped the coordinator, if any, and the node that caused it.
func (c *Coordinator) Failure() (node int, err error) { return c.failedNode, c.failure }

// Shrink gives back the memory, registered or not, that large or many transactions needed. Call it when idle.
func (c *Coordinator) Shrink() {
	c.shrink()
	c.open, c.spare, c.words.spare = append([]*Txn(nil), c.open...), scratch.Pool[Txn]{}, nil
	c.spareWaiters = scratch.Pool[waiter]{}
	c.delayed, c.spareDelayed, c.suspects, c.path = append([]delayed(nil), c.delayed...), nil, append([]*Txn(nil), c.suspects...), nil
	if c.words.count == 0 {
		c.words.chains = nil
	}
}

// Stop lets go of the endpoint and its buffers. Afterwards only Abandon and Txn.Close may be called.
func (c *Coordinator) Stop() { c.stopped = true }

// Abandon ends every transaction of a stopped coordinator once its epoch has been recovered.
// With nil verdicts, the outcome of every entry in flight is unknown.
func (c *Coordinator) Abandon(verdicts Verdicts) {
	cause := ErrInterrupted
	if c.failure != nil && !errors.Is(c.failure, fabric.ErrBroken) {
		cause = c.failure // Trying again would fail in the same way.
	}
	for _, t := range c.open {
		verdict := Aborted
		if t.InDoubt() {
			verdict = Unknown
			if verdicts != nil && t.state != installing {
				verdict = verdicts(c.config.Epoch, c.session, t.entry.Sequence, t.entry.Participants)
			}
		}
		switch {
		case t.state == ended:
		case verdict == Committed:
			t.end(nil)
		case verdict == Aborted:
			t.end(cause)
		default:
			t.end(ErrUnknownOutcome)
		}
	}
}

// delayed is a poll of a lock word, or a repeated read of an object, that waits for its time.
type delayed struct {
	at       time.Duration
	word     *word
	txn      *Txn
	object   Handle
	serial   uint32
	listened bool // it is a Pause, and object is its tag
}

// maxDelay bounds the interval between polls.
const maxDelay = time.Millisecond

func (c *Coordinator) delay(by time.Duration, d delayed) { c.delayUntil(c.now+min(by, maxDelay), d) }

func (c *Coordinator) delayUntil(at time.Duration, d delayed) {
	d.at = at
	c.delayed = append(c.delayed, d)
	c.nextDelay = min(c.nextDelay, d.at)
}

func (c *Coordinator) runDelayed() {
	due := c.delayed
	c.delayed, c.nextDelay = c.spareDelayed[:0], Never
	for _, d := range due {
		switch {
		case d.at > c.now:
			c.delayed = append(c.delayed, d)
			c.nextDelay = min(c.nextDelay, d.at)
		case d.word != nil:
			c.look(d.word)
		case d.listened:
			d.txn.tell(int32(d.object), 0)
		default:
			d.txn.onDelay(d.object, d.serial)
		}
	}
	c.spareDelayed = due
}
