package engine

import "time"

// A large run whose members have many keys in common holds most hot keys. Calls that start meanwhile would split into
// those that wait for it and small runs that get in the way of the next. Left with the driver, they fill the next run.

const (
	minConvoy = maxRunMembers / 2
	// convoyTime, for each member, bounds the wait. It is a little over a member's CPU time, so a slow network adds nothing.
	convoyTime = 1500 * time.Nanosecond
)

type admission struct {
	begun       int // runs, since Flush
	convoy      *run
	convoyUntil time.Duration
}

// Admits reports whether calls with no priority should be submitted now. If not, NextTimer tells when at the latest.
func (w *Worker) Admits() bool { return w.convoy == nil || w.now >= w.convoyUntil }

// Gathering reports whether the open pool is the only run begun since Flush. More calls are then likely to join it, and should be submitted first.
func (w *Worker) Gathering() bool { return w.pool.open != nil && w.begun == 1 }

// launch lets a run that has all its members ask for its keys.
func (w *Worker) launch(r *run) {
	if len(r.members) >= minConvoy && 8*r.txn.Keys() <= 7*r.keys {
		w.convoy, w.convoyUntil = r, w.now+time.Duration(len(r.members))*convoyTime
	}
	w.advance(r)
}
