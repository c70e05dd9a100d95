//go:build !race

package model

import (
	"fmt"
	"testing"

	"github.com/hdtx/hdtx/lock"
)

// The lock model is one word with counters so narrow that they wrap constantly. Each worker has a ticket
// in either queue or both, may abandon and reuse them, and may pin. Its release may stay in flight
// while its next ticket is taken.

const (
	normal, priority = 0, 1
	mostWorkers      = 3
)

// wordLayout is the lock's rule for given field widths. From the low end, each queue has a served counter,
// a taken counter and a guard bit; the turn bit and the pins follow.
type wordLayout struct {
	bits  [2]int
	burst uint64
}

func (l *wordLayout) servedAt(q int) int { return q * (2*l.bits[normal] + 1) }
func (l *wordLayout) takenAt(q int) int  { return l.servedAt(q) + l.bits[q] }
func (l *wordLayout) turnAt() int        { return l.takenAt(priority) + l.bits[priority] + 1 }
func (l *wordLayout) mask(q int) uint64  { return 1<<l.bits[q] - 1 }
func (l *wordLayout) pin() uint64        { return 2 << l.turnAt() }

func (l *wordLayout) served(w uint64, q int) uint64 { return w >> l.servedAt(q) & l.mask(q) }
func (l *wordLayout) taken(w uint64, q int) uint64  { return w >> l.takenAt(q) & l.mask(q) }
func (l *wordLayout) out(w uint64, q int) uint64 {
	return (l.taken(w, q) - l.served(w, q)) & l.mask(q)
}

// ticket is the taken counters that a fetch-and-add returned.
type ticket [2]uint16

func (l *wordLayout) ticket(w uint64) ticket {
	return ticket{uint16(l.taken(w, normal)), uint16(l.taken(w, priority))}
}

// granted reports whether a ticket in queue q holds the lock. At most limit tickets are out in a queue.
func (l *wordLayout) granted(w uint64, q int, t ticket, limit uint64) bool {
	head, other := l.served(w, q) == uint64(t[q]), 1-q
	if w>>l.turnAt()&1 == 1 {
		return head && q == priority
	}
	ahead := (uint64(t[other]) - l.served(w, other)) & l.mask(other)
	return head && (ahead == 0 || ahead > limit)
}

// release returns the addend that passes the lock on, given a word seen while holding it.
func (l *wordLayout) release(w uint64, q int, t ticket) uint64 {
	add := uint64(1)<<l.servedAt(q) - w&(1<<l.turnAt())
	if uint64(t[q]) == l.mask(q) {
		add -= 1<<l.takenAt(q) + 1<<(l.takenAt(q)+l.bits[q])
	}
	if l.out(w, priority) > uint64(q) && (q == normal || uint64(t[q])%l.burst != l.burst-1) {
		add += 1 << l.turnAt()
	}
	return add
}

type claim struct {
	out, abandoned, granted, using bool
	ticket                         ticket
	release                        uint64 // as of the latest look
}

type lockWorker struct {
	claims      [2]claim
	inFlight    claim // released, but the fetch-and-add has not run
	inFlightFor int8  // its queue
	pinned      bool
}

type lockState struct {
	word    uint64
	workers [mostWorkers]lockWorker
}

type lockModel struct {
	wordLayout
	queues         []set // by worker: the queues that it uses
	pins, abandons bool
	overtakes      bool

	ignoresPins, keepsAbandoned, keepsGuard, neverEndsABurst, forgetsOvertaking bool
}

// limit is the most tickets that can be out in one queue.
func (m *lockModel) limit() uint64 {
	var users [2]uint64
	for _, queues := range m.queues {
		users[normal] += uint64(queues & 1)
		users[priority] += uint64(queues >> 1)
	}
	if m.overtakes && !m.forgetsOvertaking {
		return max(users[normal], users[priority]) + 1
	}
	return max(users[normal], users[priority])
}

func (m *lockModel) model() Model[lockState] {
	return Model[lockState]{
		Steps: func(s *lockState, do Do[lockState]) {
			for i, queues := range m.queues {
				for q := range 2 {
					if queues.has(q) {
						m.claimSteps(s, i, q, do)
					}
				}
				m.pinSteps(s, i, do)
			}
		},
		Fault: m.fault,
		Waiting: func(s *lockState) (waiting uint8) {
			for i := range m.queues {
				for q, c := range s.workers[i].claims {
					waiting |= uint8(only(c.out && !c.abandoned, 2*i+q))
				}
			}
			return waiting
		},
	}
}

func (m *lockModel) claimSteps(s *lockState, i, q int, do Do[lockState]) {
	me, c, actor := &s.workers[i], s.workers[i].claims[q], 2*i+q
	if me.inFlight.out && int(me.inFlightFor) == q {
		do(actor, "has its release run", -1, func(n *lockState) {
			n.word += me.inFlight.release
			n.workers[i].inFlight, n.workers[i].inFlightFor = claim{}, 0
		})
	}
	switch {
	case !c.out:
		do(actor+Optional, "takes a ticket in queue", q, func(n *lockState) {
			n.workers[i].claims[q] = claim{out: true, ticket: m.ticket(s.word)}
			n.word += 1 << m.takenAt(q)
		})
	case c.using || c.granted && c.abandoned && !m.keepsAbandoned:
		do(actor, "releases", -1, func(n *lockState) {
			if n.workers[i].claims[q] = (claim{}); m.overtakes {
				n.workers[i].inFlight, n.workers[i].inFlightFor = claim{out: true, granted: true, ticket: c.ticket, release: c.release}, int8(q)
			} else {
				n.word += c.release
			}
		})
	case m.granted(s.word, q, c.ticket, m.limit()):
		usable := !c.abandoned && (s.word < m.pin() || m.ignoresPins)
		if c.granted && !usable {
			break
		}
		do(actor, "sees its turn", -1, func(n *lockState) {
			next := &n.workers[i].claims[q]
			next.granted, next.using, next.release = true, usable, m.release(s.word, q, c.ticket)
			if m.keepsGuard && uint64(c.ticket[q]) == m.mask(q) {
				next.release += 1 << (m.takenAt(q) + m.bits[q])
			}
			if m.neverEndsABurst && q == priority && m.out(s.word, q) > 1 && uint64(c.ticket[q])%m.burst == m.burst-1 {
				next.release += 1 << m.turnAt()
			}
		})
	}
	if m.abandons && c.out && !c.using && (!c.abandoned || !m.granted(s.word, q, c.ticket, m.limit())) {
		do(actor+Optional, "abandons or reuses its ticket", -1, func(n *lockState) { n.workers[i].claims[q].abandoned = !c.abandoned })
	}
}

func (m *lockModel) pinSteps(s *lockState, i int, do Do[lockState]) {
	free := m.out(s.word, normal)+m.out(s.word, priority) == 0
	switch {
	case !m.pins || i > 0:
	case s.workers[i].pinned:
		do(2*mostWorkers, "unpins", -1, func(n *lockState) { n.word -= m.pin(); n.workers[i].pinned = false })
	case free:
		do(2*mostWorkers+Optional, "pins", -1, func(n *lockState) { n.word += m.pin(); n.workers[i].pinned = true })
	}
}

func (m *lockModel) fault(s *lockState) string {
	var out [2]uint64
	var granted uint64
	var using, pinned bool
	for i := range m.queues {
		me := &s.workers[i]
		pinned = pinned || me.pinned
		for j, c := range [...]claim{me.claims[normal], me.claims[priority], me.inFlight} {
			q := [...]int{normal, priority, int(me.inFlightFor)}[j]
			if !c.out {
				continue
			}
			out[q]++
			using = using || c.using
			if m.granted(s.word, q, c.ticket, m.limit()) {
				granted++
			} else if c.granted {
				return "a holder lost the lock"
			}
		}
	}
	switch {
	case using && pinned:
		return "the lock is used under a pin"
	case granted != min(out[normal]+out[priority], 1):
		return fmt.Sprintf("%d of %d tickets hold the lock", granted, out[normal]+out[priority])
	case out != [2]uint64{m.out(s.word, normal), m.out(s.word, priority)} || pinned != (s.word >= m.pin()):
		return "the word miscounts"
	}
	return ""
}

func TestLock(t *testing.T) {
	const both = 1<<normal | 1<<priority
	two := lockModel{wordLayout: wordLayout{[2]int{2, 3}, 2}, queues: []set{both, both}}
	but := func(change func(m *lockModel)) Result {
		m := two
		change(&m)
		return m.model().Explore()
	}
	holds(t, "releases are overtaken", but(func(m *lockModel) { m.overtakes = true }))
	holds(t, "pins and abandoned tickets", but(func(m *lockModel) { m.pins, m.abandons, m.overtakes = true, true, *large }))
	holds(t, "three workers", but(func(m *lockModel) { m.queues = []set{both, 1 << normal, 1 << priority} }))
	if *large {
		holds(t, "three workers in both queues", but(func(m *lockModel) { m.queues, m.bits[priority] = []set{both, both, both}, 4 }))
	}

	fails(t, "a holder ignores pins", but(func(m *lockModel) { m.pins, m.ignoresPins = true, true }), "under a pin")
	fails(t, "an abandoned ticket is kept", but(func(m *lockModel) { m.abandons, m.keepsAbandoned = true, true }), "deadlock")
	fails(t, "the guard bit is left set", but(func(m *lockModel) { m.keepsGuard = true }), "")
	fails(t, "a burst has no end", but(func(m *lockModel) { m.neverEndsABurst = true }), "")
	fails(t, "the priority counters span no burst", but(func(m *lockModel) { m.overtakes, m.bits[priority] = true, 2 }), "hold the lock")
	fails(t, "the limit forgets a release in flight", but(func(m *lockModel) { m.overtakes, m.forgetsOvertaking = true, true }), "hold the lock")
}

// productLayout is the model's rule at the widths of package lock.
var productLayout = wordLayout{[2]int{11, 13}, lock.Burst}

// disagreement compares package lock with the model's rule, for one ticket and one value of the word.
func disagreement(w uint64, q int, t ticket, limit uint64) string {
	l, now := &productLayout, lock.Word(w)
	saw := uint64(t[normal])<<l.takenAt(normal) | uint64(t[priority])<<l.takenAt(priority)
	actual, granted := lock.Ticket{Queue: lock.Queue(q), Saw: lock.Word(saw)}, l.granted(w, q, t, limit)
	switch {
	case actual.Queue.Take() != 1<<l.takenAt(q) || lock.Pin != l.pin():
		return "the layouts differ"
	case uint64(now.Out(actual.Queue)) != l.out(w, q) || uint64(now.Pins()) != w/l.pin():
		return "the counts differ"
	case actual.Entitled(now) != granted:
		return "the grants differ"
	case granted && actual.Release(now) != l.release(w, q, t):
		return "the releases differ"
	}
	return ""
}

// TestLockPackage explores the real widths for a few tickets on either side of the wrap.
func TestLockPackage(t *testing.T) {
	m := lockModel{wordLayout: productLayout, queues: []set{1<<normal | 1<<priority, 1 << normal, 1 << priority}, pins: true, overtakes: true}
	model := m.model()
	for q := range 2 {
		model.Start.word |= (m.mask(q)-lock.Burst)<<m.servedAt(q) | (m.mask(q)-lock.Burst)<<m.takenAt(q)
	}
	steps := model.Steps
	model.Waiting, model.Steps = nil, func(s *lockState, do Do[lockState]) {
		if m.served(s.word, normal) != 3 && m.served(s.word, priority) != 3 {
			steps(s, do)
		}
	}
	model.Fault = func(s *lockState) string {
		for _, worker := range s.workers {
			for q, c := range worker.claims {
				if fault := disagreement(s.word, q, c.ticket, m.limit()); c.out && fault != "" {
					return fault
				}
			}
		}
		return m.fault(s)
	}
	holds(t, "across the wrap", model.Explore())
}

// TestLockPackageWithLongQueues puts a ticket behind every length of the other queue. Only the holder's
// release can be in flight, so a queue has at most one ticket more than there are workers.
func TestLockPackageWithLongQueues(t *testing.T) {
	const limit = lock.MaxTickets/2 + 1
	l := &productLayout
	for q := range 2 {
		for ahead := range uint64(limit + 1) {
			w := ahead << l.takenAt(1-q)
			if fault := disagreement(w+1<<l.takenAt(q), q, l.ticket(w), limit); fault != "" {
				t.Errorf("queue %d, behind %d tickets: %s", q, ahead, fault)
			}
		}
	}
}
