package engine

import "github.com/hdtx/hdtx/internal/store"

// Calls that arrive together and declare only writes share a run even with no key in common. Their requests
// go with one doorbell anyway, and one transaction costs less than several. But whatever holds up one member
// holds up all. So the pool grows slowly while its runs go through unhindered, and shrinks when one does not.

const (
	maxPooled = 8
	// runsPerStep is how many unhindered runs make room for one more member.
	runsPerStep       = 8
	uncontendedRounds = 2
)

type pool struct {
	open   *run // it has asked for nothing yet
	credit int
}

func (p *pool) limit() int { return 1 + p.credit/runsPerStep }

// learn takes note of a pooled run that has ended.
func (p *pool) learn(r *run, unhindered bool) {
	if p.open == r {
		p.open = nil
	}
	if unhindered {
		p.credit = min(p.credit+1, (maxPooled-1)*runsPerStep)
	} else {
		p.credit = p.credit * 3 / 4
	}
}

func (w *Worker) addToPool(c *Call) {
	if r := w.pool.open; r != nil && !r.hasRoom(c) {
		w.closePool()
	}
	r := w.pool.open
	if r == nil {
		r = w.newRun()
		w.pool.open, r.pooled = r, true
		w.begin(r, store.Options{})
	}
	r.add(c)
	if w.declare(r, c); len(r.members) >= w.pool.limit() {
		w.closePool()
	}
}

// closePool lets the open run ask for its keys.
func (w *Worker) closePool() {
	if r := w.pool.open; r != nil {
		w.pool.open = nil
		w.advance(r)
	}
}
