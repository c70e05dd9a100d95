// Package engine is a worker with no goroutine and no clock: it schedules calls, retries them,
// and says whose callback may run next. Package compute drives it with goroutines, and the
// simulator with coroutines. The driver repeats, on one goroutine at a time:
//
//  1. Poll, then read the clock, then Advance.
//  2. Take each turn from NextTurn. A callback that has the turn hands it back with Fetch or Return.
//  3. Read the clock, SetTime, and Submit the calls that had arrived before. Gathering advises how many.
//  4. Flush.
package engine

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/scratch"
	"github.com/hdtx/hdtx/internal/store"
)

// ErrClosed ends the calls of a worker that is closing.
var ErrClosed = errors.New("store is closed")

// Patience is how long calls wait for the worker to have an epoch and a lease before they fail.
const Patience = 30 * time.Second

// ErrNoEpoch ends calls once the worker has had no epoch or no lease for Patience.
var ErrNoEpoch = fmt.Errorf("%w: no contact with the cluster for %v", fcp.ErrUnavailable, Patience)

// Key is a key that a call declares. Its length is within the limit.
type Key struct {
	Table *store.Table
	Key   []byte
	Write bool
	hash  uint64
}

// Call is one transaction, from Submit until its End turn.
type Call struct {
	Ctx  context.Context
	Keys []Key
	store.Options
	// Owner is the driver's.
	Owner any
	// Home is the shard that runs the call unless one of its keys belongs elsewhere, and Shard the one for a Move turn.
	Home, Shard int
	// Reusable lets a call with no keys keep its transaction when it ends, for StartEarly.
	Reusable bool

	// Err, Rounds and Retries are set for the End turn.
	Err             error
	Rounds, Retries int

	run, kept  *run
	own        store.Span
	hashed     bool
	alone      bool          // it may not share a run
	unpooled   bool          // it may share one only with calls that waited for the same run
	deferrals  uint8         // how often it has been sent to wait for another run
	moved      bool          // it has come from another shard
	redeclared bool          // keys that its callback asked for have been added to Keys
	keyBytes   scratch.Arena // of those keys
}

// Txn returns the transaction that the callback works on while it has the turn.
func (c *Call) Txn() *store.Txn { return &c.run.txn }

// Shared reports whether other calls' callbacks work on the same transaction. Failing it makes each run alone.
func (c *Call) Shared() bool { return c.run.shared }

// StartEarly gives a Reusable call the turn without Submit, if it has been used before. Any goroutine may call it.
// That spares a callback on its own goroutine one exchange with the worker, which must Adopt the call before Fetch or Return.
func (c *Call) StartEarly() bool {
	if c.run, c.kept = c.kept, nil; c.run == nil {
		return false
	}
	c.run.txn.BeginAgain(c.Options)
	return true
}

// Step is what a turn asks of a call.
type Step uint8

const (
	// Start runs the callback from its beginning.
	Start Step = iota
	// Continue ends the callback's wait in Fetch.
	Continue
	// End reports the outcome. The call is the driver's again.
	End
	// Move asks for the call to be submitted to the worker of its Shard.
	Move
)

// Turn is a step for a call.
type Turn struct {
	Call *Call
	Step Step
}

// Options configure a worker.
type Options struct {
	CacheBytes  int64
	NoScheduler bool
	// Shard is this worker's number among the Shards of its compute node, which may be nil if it is the only one.
	Shard  int
	Shards *Shards
	Hooks  store.Hooks
}

// Stats totals a worker's work.
type Stats struct {
	Commits, Rollbacks, Retries, Rounds uint64
	fcp.Counters
}

// Worker runs any number of transactions over one coordinator.
type Worker struct {
	Store *store.Store
	Stats Stats

	c           *fcp.Coordinator
	onFailure   func(node int, err error)
	attached    bool
	lease       time.Duration
	now         time.Duration
	paused      bool // it is not attached, or its lease has run out
	pausedSince time.Duration
	closed      bool

	intents *intents // nil without the scheduler
	pool    pool
	router  *router // nil without the scheduler, or with one shard
	held    []*Call // submitted while paused
	active  []*run
	ready   scratch.Queue[*run]
	turns   scratch.Queue[Turn]
	spare   scratch.Pool[run]

	gates      map[uint64]*gate // by the key's hash
	spareGates scratch.Pool[gate]
	spareLines scratch.Pool[line]

	nextPatrol, sweptAt time.Duration
}

// New returns a worker that is suspended.
func New(options Options) *Worker {
	w := &Worker{Store: store.New(options.CacheBytes, options.Hooks), lease: fcp.Never, paused: true}
	if !options.NoScheduler {
		w.intents, w.gates = new(intents), make(map[uint64]*gate)
		if options.Shards != nil && options.Shards.count > 1 {
			w.router = &router{Shards: options.Shards, shard: options.Shard, hasSlack: true}
		}
	}
	return w
}

// Resume starts an epoch. If a connection breaks, the worker suspends itself and calls onFailure.
func (w *Worker) Resume(a fcp.Attachment, verdicts fcp.Verdicts, onFailure func(node int, err error)) {
	if w.Suspend(); w.c != nil {
		w.c.Abandon(verdicts)
	}
	w.c, w.onFailure, w.attached = fcp.New(a, &w.Stats.Counters, w.now), onFailure, true
	w.Store.Start(w.c)
	w.SetTime(w.now)
}

// Suspend stops the worker from using its endpoint. Calls wait for Resume.
func (w *Worker) Suspend() {
	if w.attached {
		w.c.Stop()
		w.Store.Stop()
		w.attached = false
		w.SetTime(w.now)
	}
}

// SetLease makes the worker do nothing after the given time.
func (w *Worker) SetLease(until time.Duration) {
	w.lease = until
	w.SetTime(w.now)
}

// SetTime gives the worker the time.
func (w *Worker) SetTime(now time.Duration) {
	paused := !w.attached || now > w.lease
	if paused && !w.paused || w.c == nil {
		w.pausedSince = now
	}
	w.now, w.paused = now, paused
}

// GivenUp reports whether the worker has been unable to work for Patience.
func (w *Worker) GivenUp() bool { return w.paused && w.now-w.pausedSince > Patience }

// Coordinator returns the coordinator, or nil while the worker cannot work.
func (w *Worker) Coordinator() *fcp.Coordinator {
	if w.paused {
		return nil
	}
	return w.c
}

// Poll collects completions from the fabric.
func (w *Worker) Poll() {
	if !w.paused {
		w.c.Poll()
	}
}

// Advance moves on whatever can move, and reports whether anything did.
func (w *Worker) Advance(now time.Duration) bool {
	w.SetTime(now)
	if now >= w.nextPatrol && len(w.active)+len(w.held) > 0 {
		w.patrol()
	}
	if w.paused {
		return false
	}
	progressed := w.c.Advance(now)
	if w.router != nil {
		w.router.tick(now, w.ready.Len() > 0)
	}
	if len(w.held) > 0 {
		held := w.held
		w.held = nil
		for _, c := range held {
			w.schedule(c)
		}
	}
	for w.ready.Len() > 0 {
		r := w.ready.Pop()
		r.queued, progressed = false, true
		w.advance(r)
	}
	return w.Store.RunTasks(now) || progressed
}

// NextTurn returns the next turn, if there is one.
func (w *Worker) NextTurn() (Turn, bool) {
	if w.turns.Len() == 0 {
		return Turn{}, false
	}
	return w.turns.Pop(), true
}

// Flush posts the requests that have gathered.
func (w *Worker) Flush() {
	w.closePool()
	if w.pool.passedOver = false; w.paused {
		return
	}
	w.c.Flush()
	if node, err := w.c.Failure(); err != nil {
		w.Suspend()
		w.onFailure(node, err)
	}
}

// NextTimer returns when the worker has work even if nothing completes or arrives.
func (w *Worker) NextTimer() time.Duration {
	next := fcp.Never
	if len(w.active)+len(w.held) > 0 {
		next = w.nextPatrol
	}
	switch {
	case w.turns.Len() > 0:
		return w.now
	case w.paused:
		return next
	case w.ready.Len()+len(w.held) > 0 || w.pool.open != nil || w.Store.Runnable():
		return w.now
	}
	return min(next, w.c.NextTimer())
}

// Shrink gives back the memory that was kept for reuse. Call it when the worker has been idle for a while.
func (w *Worker) Shrink() {
	w.active, w.spare, w.spareLines = append([]*run(nil), w.active...), scratch.Pool[run]{}, scratch.Pool[line]{}
	if w.intents != nil {
		*w.intents, w.spareGates = intents{}, scratch.Pool[gate]{}
	}
	if !w.paused {
		w.c.Shrink()
	}
}

// Close fails every call that has not begun to commit, and all later ones.
func (w *Worker) Close() {
	w.closed = true
	w.patrol()
}

// Quiet reports whether the worker is attached, and holds nothing in the memory nodes but pages.
func (w *Worker) Quiet() bool { return !w.paused && w.c.Quiet() }

// Stop ends all that is left after Close. The driver still takes the last turns.
func (w *Worker) Stop() {
	w.Suspend()
	w.Close()
	w.Store.Close()
}
