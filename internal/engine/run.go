package engine

import (
	"time"

	"github.com/hdtx/hdtx/internal/store"
)

type runState uint8

const (
	unused   runState = iota
	starting          // fetching the declared keys
	calling           // a member's callback has the turn
	fetching          // for that callback
	returned          // that callback has, and the worker has not acted on it yet
	committing
)

// run is one store transaction, and the calls whose callbacks work on it in order. To the
// protocol it is a single transaction, so its members take each remote lock once and share
// one log entry, and none is answered before all have committed.
type run struct {
	txn store.Txn
	runScalars
	members []*Call
	gates   []*gate // that it opens when it ends
	serial  uint32  // tells this use of the run from earlier ones
	queued  bool    // in Worker.ready
	wake    func()
}

type runScalars struct {
	state     runState
	slot      int // in Worker.active
	current   int // the member whose callback runs
	shared    bool
	pooled    bool // calls with no key in common could join it
	mixed     bool // its members waited for such a run, and so may have none either
	hindered  bool // a callback had to wait for a key, or the members had to part
	gated     bool // it waits at a gate
	gaveWay   bool // it has given up its locks to wait at one, which it does only once
	keys      int
	conflicts int   // members that came to the pool through one
	line      *line // nil until a call waits for this run's keys
	reruns    int

	begunAt  time.Duration
	passedAt time.Duration // when it last went by the gates
	calledAt time.Duration
	revoked  int
	// ending, if set, is the current member's outcome once its callback returns.
	ending error
}

func (w *Worker) newRun() *run {
	r := w.spare.Get()
	if r.wake == nil {
		r.wake = func() { w.enqueue(r) }
	}
	return r
}

func (w *Worker) enqueue(r *run) {
	if !r.queued {
		r.queued = true
		w.ready.Push(r)
	}
}

// begin makes a run active, with no keys yet.
func (w *Worker) begin(r *run, options store.Options) {
	w.activate(r, starting)
	r.txn.Begin(w.Store, options, r.wake)
}

func (w *Worker) activate(r *run, state runState) {
	r.state, r.slot, r.begunAt = state, len(w.active), w.now
	w.active = append(w.active, r)
}

// Adopt takes on a call that has started early.
func (w *Worker) Adopt(c *Call) {
	r := c.run
	c.Rounds, c.Retries = 0, 0
	r.members, r.calledAt, r.ending = append(r.members, c), w.now, w.reasonToEnd(c)
	w.activate(r, calling)
}

// declare adds a member's keys to a run that has not asked for any yet.
func (w *Worker) declare(r *run, member int) {
	c, before := r.members[member], r.txn.Keys()
	for i := range c.Keys {
		k := &c.Keys[i]
		r.txn.Declare(k.Table, k.Key, k.hash, k.Write)
	}
	if w.intents != nil && !w.intents.resting {
		w.intents.declare(r, member)
	}
	c.run, c.own, r.shared = r, r.txn.Since(before), len(r.members) > 1
}

// advance takes a run as far as it can go. It is harmless at any time.
func (w *Worker) advance(r *run) {
	if w.paused {
		w.enqueue(r)
		return
	}
	if r.gated {
		return
	}
	switch r.state {
	case starting:
		if r == w.pool.open || !r.txn.Fetch() {
			return
		}
		if err := r.txn.Err(); err != nil {
			w.fail(r, err)
			return
		}
		r.current = 0
		w.callNext(r)
	case fetching:
		if r.txn.Fetch() {
			w.give(r, Continue)
		}
	case returned:
		w.afterCallback(r)
	case committing:
		w.commit(r)
	}
}

func (w *Worker) give(r *run, step Step) {
	r.state, r.calledAt = calling, w.now
	w.turns.Push(Turn{r.members[r.current], step})
}

func (w *Worker) callNext(r *run) {
	if r.current == len(r.members) {
		if r.state = committing; r.txn.Written() == 0 || !w.waitsAtGate(r) {
			w.commit(r)
		}
		return
	}
	if r.shared {
		r.txn.Mark(r.members[r.current].own)
	}
	w.give(r, Start)
}

// Fetch hands the turn back until what the callback has asked of its transaction is at hand.
// If it returns true, that is so already and the callback keeps the turn.
func (w *Worker) Fetch(c *Call) bool {
	r := c.run
	if r.ending == nil && w.redeclare(r, c) {
		r.ending = errRedeclared
	}
	if r.ending != nil {
		_ = r.txn.Fail(r.ending)
		return true
	}
	switch {
	case c.Reusable && w.waitsAtGate(r):
	case w.paused || len(w.active) > 1 && r.txn.Anticipate():
		w.enqueue(r)
	case r.txn.Fetch():
		r.calledAt = w.now
		return true
	}
	r.state, r.hindered = fetching, true
	return false
}

// Return hands the turn back with the callback's result. An error rolls its writes back.
func (w *Worker) Return(c *Call, err error) {
	r := c.run
	c.Err, r.state = err, returned
	if r.ending != nil {
		w.fail(r, r.ending)
		return
	}
	w.advance(r)
}

func (w *Worker) afterCallback(r *run) {
	c := r.members[r.current]
	failure := r.txn.Err()
	if failure != nil && r.shared {
		w.fail(r, failure)
		return
	}
	if r.txn.Stale() {
		w.rerun(r)
		return
	}
	if c.Err == nil {
		c.Err = failure
	}
	if c.Err == nil {
		c.Err = c.Ctx.Err()
	}
	if c.Err != nil && r.shared {
		r.txn.Undo()
	} else if c.Err != nil {
		r.txn.Rollback()
	}
	r.current++
	w.callNext(r)
}

func (w *Worker) rerun(r *run) {
	r.txn.Rerun()
	r.reruns++
	r.state = starting
	w.advance(r)
}

func (w *Worker) commit(r *run) {
	switch {
	case !r.txn.Commit():
	case r.txn.Err() != nil:
		w.fail(r, r.txn.Err())
	case r.txn.Stale():
		w.rerun(r)
	default:
		w.finish(r)
		for _, c := range r.members {
			w.end(c, c.Err)
		}
		w.recycle(r)
	}
}

func (w *Worker) end(c *Call, err error) {
	c.alone, c.unpooled, c.hashed, c.deferrals, c.moved, c.redeclared = false, false, false, 0, false, false
	if c.Err, c.run = err, nil; err == nil {
		w.Stats.Commits++
		w.Stats.Rounds += uint64(c.Rounds)
	} else {
		w.Stats.Rollbacks++
	}
	w.Stats.Retries += uint64(c.Retries)
	w.turns.Push(Turn{c, End})
}

// finish gives up what the run holds, and starts the calls behind it.
func (w *Worker) finish(r *run) {
	rounds, retries := r.txn.Rounds(), max(r.reruns, r.txn.Failures())
	for _, c := range r.members {
		c.Rounds, c.Retries = c.Rounds+rounds, c.Retries+retries
	}
	if w.router != nil {
		w.router.learn(&r.txn, w.now)
	}
	if r.pooled {
		w.pool.learn(r, rounds, retries, w.heavy(r))
	}
	r.txn.End()
	last := w.active[len(w.active)-1]
	w.active[r.slot], last.slot = last, r.slot
	w.active = w.active[:len(w.active)-1]
	r.state = unused
	w.handOn(r, rounds)
}

func (w *Worker) recycle(r *run) {
	if len(r.members) == 1 && r.members[0].Reusable && r.members[0].run == nil {
		r.members[0].kept = r
	} else {
		w.spare.Put(r)
	}
	clear(r.members)
	r.runScalars, r.members = runScalars{}, r.members[:0]
}
