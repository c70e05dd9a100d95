package engine

import (
	"math/bits"
	"time"

	"github.com/hdtx/hdtx/internal/store"
)

// Calls that arrive together and declare only writes share a run even with no key in common. Their requests
// go with one doorbell anyway, and one transaction costs less than several. But whatever holds up one member
// holds up all. So the pool grows while its runs go through unhindered, and shrinks when one does not.
//
// Under skew, many small runs would each hold a hot key that the others want. So each member that came to
// the pool through a conflict makes room for several more, and extra rounds do not outweigh that.

const (
	// memberCost is how many members of unhindered runs make room for one more.
	memberCost        = 8
	maxCredit         = (maxRunMembers - 1) * memberCost
	roomPerConflict   = 4
	uncontendedRounds = 2
	heavyBytes        = 32 << 10 // well within what a log ring takes
	heavyTime         = time.Millisecond
)

type pool struct {
	open   *run // it has asked for nothing yet
	room   int  // for more members in it
	credit int
	others uint32 // a bit for each of the latest calls, set unless it declared only writes
	// passedOver is set if a call has gone elsewhere since Flush, or a pool has closed.
	passedOver bool
}

// noteCall reports whether most calls lately declare only writes. A pool of a few among many others costs more than it saves.
func (p *pool) noteCall(writesAll bool) bool {
	if p.others <<= 1; !writesAll {
		p.others++
	}
	return bits.OnesCount32(p.others) < 16
}

// learn takes note of a pooled run that has ended.
func (p *pool) learn(r *run, rounds, retries int, heavy bool) {
	if p.open == r {
		p.open = nil
	}
	shrunk := max(p.credit*3/4, min(p.credit, memberCost))
	switch {
	case retries > 0 || r.hindered || r.revoked > 0:
		p.credit /= 4
	case heavy:
		p.credit = shrunk
	case rounds > uncontendedRounds:
		p.credit = min(shrunk+r.conflicts*roomPerConflict*memberCost, maxCredit)
	default:
		p.credit = min(p.credit+len(r.members), maxCredit)
	}
}

// heavy reports whether a run that is ending was so large or so slow that sharing it saved nothing worth its locks.
func (w *Worker) heavy(r *run) bool {
	return r.txn.Written() > heavyBytes || w.now-r.begunAt > heavyTime+4*w.c.CommitTime()
}

// trusted reports whether pooled runs have lately met nothing worse than an extra round.
func (p *pool) trusted() bool { return p.credit >= memberCost }

// Gathering reports whether every call since Flush has joined the open pool. More are then likely to, and should be submitted first.
func (w *Worker) Gathering() bool { return w.pool.open != nil && !w.pool.passedOver }

func (w *Worker) addToPool(c *Call, conflicted bool) {
	p := &w.pool
	if p.open != nil && !p.open.hasRoom(c) {
		w.closePool()
	}
	if p.open == nil {
		p.open, p.room = w.newRun(), 1+p.credit/memberCost
		p.open.pooled = true
		w.begin(p.open, store.Options{})
	}
	p.open.add(c)
	if w.declare(p.open, len(p.open.members)-1); conflicted && p.trusted() {
		p.room += roomPerConflict
		p.open.conflicts++
	}
	if p.room--; p.room == 0 || len(p.open.members) == maxRunMembers {
		w.closePool()
	}
}

// closePool lets the open run ask for its keys.
func (w *Worker) closePool() {
	if r := w.pool.open; r != nil {
		w.pool.open, w.pool.passedOver = nil, true
		w.advance(r)
	}
}
