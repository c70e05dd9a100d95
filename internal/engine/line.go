package engine

import (
	"github.com/hdtx/hdtx/internal/scratch"
	"github.com/hdtx/hdtx/internal/store"
)

// A call that has waited for one run may be sent to wait for any other freeDeferrals times, and then only to join
// a larger crowd. Were it to start instead, many small runs would hold their keys while they queue for the hottest.
const freeDeferrals, maxDeferrals = 2, 16

// line is the calls that wait for a run. When that ends, the first of them form a run, and the rest wait for it.
type line struct {
	scratch.Queue[*Call]
	rounds int // of the runs that it has waited for. A call's Rounds lacks these while it is in line.
}

func (w *Worker) queueBehind(ahead *run, c *Call) {
	if w.intents.wake(); ahead.line == nil {
		ahead.line = w.spareLines.Get()
	}
	c.Rounds -= ahead.line.rounds + ahead.txn.Rounds() // It waits only for the rest of the run's.
	ahead.line.Push(c)
}

// takeLine returns the line behind a run, if there is one, which has now waited for the given rounds.
func (r *run) takeLine(rounds int) *line {
	l := r.line
	if r.line = nil; l != nil {
		l.rounds += rounds
	}
	return l
}

func (l *line) next() *Call {
	c := l.Pop()
	c.Rounds += l.rounds
	return c
}

// crowd counts the calls in a run and behind it.
func (r *run) crowd() int {
	if r.line == nil {
		return len(r.members)
	}
	return len(r.members) + r.line.Len()
}

// handOn drops a run's intents and starts the calls behind it, which have waited for the given rounds.
func (w *Worker) handOn(r *run, rounds int) {
	if r.serial, r.gated = r.serial+1, false; len(r.gates) > 0 {
		w.openGates(r)
	}
	l := r.takeLine(rounds)
	if l == nil {
		return
	}
	w.intents.wake()
	next, options, crowd := w.newRun(), store.Options{ReadOnly: true}, l.Len()
	for l.Len() > 0 && next.hasRoom(l.At(0)) {
		c := l.next()
		if w.dismiss(c, 0) || w.sendAway(c) {
			continue
		}
		writesAll := c.writesAll()
		switch ahead, _ := w.obstacle(c, writesAll); {
		case ahead != nil && c.deferrals < maxDeferrals && (c.deferrals < freeDeferrals || ahead.crowd() >= crowd):
			// One member that waited for a lock would hold up the others, and every call that wants their keys.
			c.deferrals++
			w.queueBehind(ahead, c)
		case writesAll && !c.unpooled && crowd <= maxRunMembers && w.pool.trusted():
			w.addToPool(c, true)
		default:
			next.add(c)
			options.ReadOnly = options.ReadOnly && c.ReadOnly
		}
	}
	if l.Len() > 0 {
		next.line = l
	} else {
		w.spareLines.Put(l)
	}
	if len(next.members) == 0 {
		w.recycle(next)
		return
	}
	next.mixed = r.mixed || r.pooled && r.shared
	w.begin(next, options)
	for i := range next.members {
		w.declare(next, i)
	}
	w.advance(next)
}
