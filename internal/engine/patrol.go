package engine

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hdtx/hdtx/fcp"
)

const (
	patrolInterval = 5 * time.Millisecond
	// sweepPause, for each call, is the least time between two looks at them, so that a crowd cannot take up the worker.
	sweepPause = 2 * time.Microsecond
	// callbackAllowance is how long a callback may keep its locks without asking for anything.
	// It doubles each time that it is used up, so that a slow transaction still finishes.
	callbackAllowance = 25 * time.Millisecond
	// poolAllowance is how long calls with no key in common wait for each other's locks and reads,
	// and how long a cancelled member waits for its run.
	poolAllowance = 25 * time.Millisecond
)

// errRegroup sends a run's members back to the scheduler.
var errRegroup = errors.New("the transaction must run again")

// errRedeclared does so for a call that has more keys now.
var errRedeclared = errors.New("the transaction must run again with the keys that it asked for")

// errUnpooled does so for the members of a pooled run that has taken too long.
var errUnpooled = errors.New("the transaction must run again apart from the others")

func (w *Worker) reasonToEnd(c *Call) error {
	switch {
	case w.closed:
		return ErrClosed
	case w.GivenUp():
		return ErrNoEpoch
	}
	return c.Ctx.Err()
}

// patrol ends the calls that have a reason to end, and takes locks back from callbacks that block.
func (w *Worker) patrol() {
	w.nextPatrol = w.now + max(patrolInterval, time.Duration(len(w.active))*sweepPause)
	if w.closed || w.now-w.sweptAt >= time.Duration(w.waiting())*sweepPause {
		w.sweep()
	}
	// Ending a run moves a later one into its slot, and starting one adds it at the end.
	for i := len(w.active) - 1; i >= 0; i-- {
		if i < len(w.active) {
			w.inspect(w.active[i])
		}
	}
}

// waiting counts the calls that wait for a run or for an epoch.
func (w *Worker) waiting() int {
	calls := len(w.held)
	for _, r := range w.active {
		calls += r.crowd() - len(r.members)
	}
	return calls
}

// sweep dismisses those calls.
func (w *Worker) sweep() {
	w.held = slices.DeleteFunc(w.held, func(c *Call) bool { return w.dismiss(c, 0) })
	for _, r := range w.active {
		if l := r.line; l != nil {
			l.Delete(func(c *Call) bool { return w.dismiss(c, l.rounds+r.txn.Rounds()) })
		}
	}
	w.sweptAt = w.now
}

// dismiss ends a waiting call if it has a reason to end, and reports whether it had.
func (w *Worker) dismiss(c *Call, uncountedRounds int) bool {
	err := w.reasonToEnd(c)
	if err != nil {
		c.Rounds += uncountedRounds
		w.end(c, err)
	}
	return err != nil
}

func (r *run) allowance() time.Duration {
	if r.pooled && r.shared { // The other members need none of its records.
		return patrolInterval / 2
	}
	return callbackAllowance << r.revoked
}

func (w *Worker) inspect(r *run) {
	w.limitWaits(r)
	if r.shared && w.now-r.begunAt <= poolAllowance && !w.closed && !w.paused {
		w.interrupt(r, nil) // A cancelled member is undone alone, or answered, sooner than the others could regroup.
		return
	}
	var reason error
	for i := 0; i < len(r.members) && reason == nil; i++ {
		reason = w.reasonToEnd(r.members[i])
	}
	if reason == nil && (r.pooled || r.mixed) && r.shared && r.ending == nil && w.now-r.begunAt > poolAllowance && !r.txn.Deciding() {
		w.unpool(r)
	} else {
		w.interrupt(r, reason)
	}
}

// unpool schedules a run's members, and the calls that wait for it, one by one. They regroup by their keys.
func (w *Worker) unpool(r *run) {
	waiting := r.takeLine(r.txn.Rounds())
	r.hindered = true
	for _, c := range r.members {
		c.unpooled = true
	}
	w.interrupt(r, errUnpooled)
	for waiting != nil && waiting.Len() > 0 {
		c := waiting.next()
		c.unpooled = true
		w.schedule(c)
	}
}

// interrupt stops a run if there is a reason to, and otherwise only one whose callback has blocked.
func (w *Worker) interrupt(r *run, reason error) {
	switch {
	case r.ending != nil: // It holds nothing, so nobody need wait for its callback to return.
		w.handOn(r, r.txn.Rounds())
	case r.state == calling:
		if reason != nil || w.now-r.calledAt > r.allowance() {
			w.revoke(r, reason)
		}
	case reason == nil:
	case r.state == fetching:
		w.revoke(r, reason)
		_ = r.txn.Fail(r.ending)
		w.give(r, Continue)
	case !r.txn.Deciding():
		w.fail(r, reason)
	case w.paused && (!r.shared || w.closed || w.GivenUp()): // The verdict may be long in coming.
		w.fail(r, fmt.Errorf("%w: %v", fcp.ErrUnknownOutcome, reason)) //nolint:errorlint // It must not pass for a mere cancellation.
	}
}

// revoke frees all that a run keeps from others while its callback is at work. With no reason to
// end, a call that runs alone goes on: it takes the locks again later, and is retried only if it must be.
func (w *Worker) revoke(r *run, reason error) {
	r.ending = reason
	if reason != nil || r.shared || r.txn.Locking() {
		r.txn.Release()
		r.revoked++
	}
	w.handOn(r, r.txn.Rounds())
	if r.shared {
		others, current := r.members, r.members[r.current]
		r.members, r.current, r.ending = []*Call{current}, 0, errRegroup
		current.alone = true
		for _, c := range others {
			if c != current {
				w.schedule(c)
			}
		}
	}
}

// fail ends a run whose writes are not applied, or not known to be. The error may be any one
// member's doing, so if there are several, each runs again alone.
func (w *Worker) fail(r *run, err error) {
	r.hindered = r.hindered || r.shared
	w.finish(r)
	for _, c := range r.members {
		switch {
		case errors.Is(err, errRedeclared), errors.Is(err, errUnpooled):
			w.schedule(c)
		case r.shared && !errors.Is(err, fcp.ErrUnknownOutcome):
			c.alone = true
			w.schedule(c)
		default:
			w.end(c, err)
		}
	}
	w.recycle(r)
}
