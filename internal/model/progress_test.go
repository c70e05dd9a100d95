//go:build !race

package model

import (
	"slices"
	"testing"
)

// The progress model has three workers that each run one transaction again and again, over x and y. A write
// to z stands for one that nobody contends.
// A word is a first-come queue; the lock model shows that the real one overtakes boundedly.

// queue lists the owners of tickets, plus one, oldest first.
type queue [4]int8

func (q *queue) has(t int) bool   { return slices.Contains(q[:], int8(t+1)) }
func (q *queue) leads(t int) bool { return q[0] == int8(t+1) }
func (q *queue) empty() bool      { return q[0] == 0 }
func (q *queue) join(t int)       { q[slices.Index(q[:], 0)] = int8(t + 1) }
func (q *queue) pass()            { *q = queue{q[1], q[2], q[3]} }

type program struct {
	reads, writes set
	// impatient programs are cancelled at their first failure, so they never escalate and need not finish.
	impatient bool
}

type attempt struct {
	phase     phase
	failures  int8
	ordered   bool
	wants     set // its tickets that are not abandoned
	fetched   set
	stale     set // fetched, and written since
	checked   set
	hid       set
	pins      set
	sawTicket set // the worker's memory, which outlasts a transaction
}

type contention struct {
	queues   [2]queue
	attempts [3]attempt
}

type progressModel struct {
	programs [3]program

	neverGivesUp, retakesInAnyOrder, neverEscalates, rereadsForEver   bool
	keepsAbandoned, keepsFailedPins, pinsOverTickets, joinsPinsUnseen bool
}

func (m progressModel) explore() Result {
	return Model[contention]{
		Steps: func(s *contention, do Do[contention]) {
			for t := range m.programs {
				m.steps(s, t, do)
				for k := range s.queues {
					if s.queues[k].leads(t) && !s.attempts[t].wants.has(k) && (!m.keepsAbandoned || !m.toLock(s, t).has(k) || s.attempts[t].phase == idle) {
						do(len(m.programs)+t, "passes on word", k, func(n *contention) { n.queues[k].pass() })
					}
				}
			}
		},
		Waiting: func(s *contention) (waiting uint8) {
			for t, p := range m.programs {
				if s.attempts[t].phase != idle && !p.impatient {
					waiting |= 1 << t
				}
			}
			return waiting
		},
	}.Explore()
}

func (m *progressModel) toLock(s *contention, t int) set {
	if s.attempts[t].failures > 0 {
		return m.programs[t].writes | m.programs[t].reads
	}
	return m.programs[t].writes
}

func (m *progressModel) fail(s *contention, t int) {
	me := &s.attempts[t]
	*me = attempt{phase: executing, failures: 1, ordered: true, sawTicket: me.sawTicket, pins: me.pins}
	if !m.keepsFailedPins {
		me.pins = 0
	}
	if m.neverEscalates || m.programs[t].impatient {
		me.failures, me.ordered = 0, false
	}
}

func (m *progressModel) steps(s *contention, t int, do Do[contention]) {
	p, me, toLock := m.programs[t], &s.attempts[t], m.toLock(s, t)
	var hidden, pinned set
	for _, a := range s.attempts {
		hidden, pinned = hidden|a.hid, pinned|a.pins
	}
	switch me.phase {
	case idle:
		do(t+Optional, "begins", -1, func(n *contention) { n.attempts[t].phase = executing })
	case executing:
		m.execute(s, t, hidden, pinned, do)
	case committing:
		for k := range s.queues {
			if (p.reads &^ toLock &^ me.checked).has(k) {
				do(t, "validates object", k, func(n *contention) {
					next, ticket := &n.attempts[t], p.writes != 0 && !s.queues[k].empty()
					for _, other := range s.attempts {
						ticket = ticket && (!m.joinsPinsUnseen || other.phase != committing || !other.pins.has(k))
					}
					if next.checked |= one(k); p.writes != 0 {
						next.pins |= one(k)
					}
					if ticket {
						next.sawTicket |= one(k)
					}
					if ticket || hidden.has(k) || me.stale.has(k) {
						next.phase = voiding
					}
				})
			}
		}
		if me.checked == p.reads&^toLock {
			do(t, "commits", -1, func(n *contention) {
				for u := range n.attempts {
					n.attempts[u].stale |= n.attempts[u].fetched & p.writes
				}
				n.attempts[t] = attempt{sawTicket: me.sawTicket}
				for k := range s.queues {
					if me.wants.has(k) {
						n.queues[k].pass()
					}
				}
			})
		}
	case voiding:
		do(t, "fails", -1, func(n *contention) { m.fail(n, t) })
	}
}

func (m *progressModel) execute(s *contention, t int, hidden, pinned set, do Do[contention]) {
	p, me, toLock := m.programs[t], &s.attempts[t], m.toLock(s, t)
	for k := range s.queues {
		q := &s.queues[k]
		switch {
		case !(p.reads | p.writes).has(k) || me.fetched.has(k):
		case toLock.has(k) && !me.wants.has(k):
			if !me.ordered || m.retakesInAnyOrder || toLock&^me.fetched&(one(k)-1) == 0 {
				do(t, "takes or reuses a ticket on word", k, func(n *contention) {
					if n.attempts[t].wants |= one(k); !q.has(t) {
						n.queues[k].join(t)
					}
				})
			}
		case toLock.has(k) && q.leads(t) && !pinned.has(k), !toLock.has(k) && !hidden.has(k):
			do(t, "reads object", k, func(n *contention) { n.attempts[t].fetched |= one(k) })
		case !toLock.has(k) && !m.rereadsForEver:
			do(t, "fails on hidden object", k, func(n *contention) { m.fail(n, t) })
		case toLock.has(k) && k == 0 && me.wants.has(1) && s.queues[1].leads(t) && !m.neverGivesUp:
			do(t, "gives up its locks", -1, func(n *contention) {
				n.queues[1].pass()
				n.attempts[t] = attempt{phase: executing, failures: me.failures, ordered: true, sawTicket: me.sawTicket}
			})
		}
	}
	if me.fetched != (p.reads|p.writes)&^z {
		return
	}
	do(t, "ends round 1", -1, func(n *contention) {
		next := &n.attempts[t]
		for k := range s.queues {
			if s.queues[k].empty() || m.pinsOverTickets {
				next.sawTicket &^= one(k)
			}
		}
		if next.phase, next.hid = committing, p.writes; next.sawTicket&^toLock != 0 {
			m.fail(n, t)
		}
	})
}

func TestProgress(t *testing.T) {
	programs := []program{{reads: y, writes: x}, {reads: x, writes: y}, {writes: x}, {writes: y}, {writes: x | y}, {reads: x | y}}
	for a := range programs {
		for b := a; b < len(programs); b++ {
			for c := b; c < len(programs); c++ {
				three := [3]program{programs[a], programs[b], programs[c]}
				if r := (progressModel{programs: three}).explore(); r.Fault != "" {
					t.Errorf("%v: %v", three, r)
				}
			}
		}
	}
	both := [3]program{{writes: x | y}, {writes: x | y}, {writes: x | y}}
	longReader := [3]program{{reads: x | y}, {writes: x}, {writes: y}}
	skew := [3]program{{reads: y, writes: x}, {reads: x, writes: y}, {writes: x | y}}
	pinners := [3]program{{writes: x}, {reads: x, writes: z, impatient: true}, {reads: x, writes: z, impatient: true}}
	holds(t, "a stream of pins", progressModel{programs: pinners}.explore())

	fails(t, "nobody gives up", progressModel{programs: both, neverGivesUp: true}.explore(), "deadlock")
	fails(t, "locks are retaken in any order", progressModel{programs: both, retakesInAnyOrder: true}.explore(), "starves")
	fails(t, "a long reader never locks", progressModel{programs: longReader, neverEscalates: true}.explore(), "#0 starves")
	fails(t, "a hidden object is read again without limit", progressModel{programs: longReader, rereadsForEver: true}.explore(), "#0 starves")
	fails(t, "an abandoned ticket is kept for later", progressModel{programs: skew, keepsAbandoned: true}.explore(), "deadlock")
	fails(t, "a pin is held during a wait", progressModel{programs: skew, keepsFailedPins: true}.explore(), "deadlock")
	fails(t, "a shared pin is joined with no look at the word", progressModel{programs: pinners, joinsPinsUnseen: true}.explore(), "#0 starves")
	fails(t, "writers pin over known tickets", progressModel{programs: pinners, pinsOverTickets: true}.explore(), "#0 starves")
}
