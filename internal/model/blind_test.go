//go:build !race

package model

import (
	"fmt"
	"slices"
	"testing"
)

// The blind model adds a write that posts its ticket, a READ and its entry in one round, and hides
// nothing. Every object is on two nodes. A stamp is its writer's number, so it is never repeated.

type blindShape struct {
	reads, writes set
	locked        set
	blind         bool
	frees         bool // it deletes what it writes
	local         bool // such transactions share a worker, and may get a lock from an earlier one
}

type blindTxn struct {
	phase                 phase
	answer                outcome
	failed                bool
	after                 set
	saw                   values
	tickets, fetched, hid set
	checked, pins         set
	copied                set // nodes
	borrowed              set // of tickets, those that were handed over
	lender                int8
}

// evidence is what a node keeps.
type evidence struct {
	data   values
	hidden set
	log    [len(history{})]status
}

type blindState struct {
	nodes  [2]evidence
	queues [objects]queue
	txn    [len(history{})]blindTxn
}

type blindModel struct {
	shapes    []blindShape
	primaries [objects]int

	abortsOnAnyRival, readBeforeTicket, noKeyCheck, ignoresRivals, overtakesMark bool
}

func (m blindModel) explore(fault func(*blindModel, *blindState) string) Result {
	return Model[blindState]{
		Steps: func(s *blindState, do Do[blindState]) {
			for t := range m.shapes {
				switch s.txn[t].phase {
				case idle, executing:
					m.execute(s, t, do)
				case committing:
					m.commit(s, t, do)
				case finishing, voiding:
					m.finish(s, t, do)
				}
			}
		},
		Fault: func(s *blindState) string { return fault(&m, s) },
	}.Explore()
}

func (m *blindModel) primary(s *blindState, k int) *evidence { return &s.nodes[m.primaries[k]] }

// freed reports whether an object with this stamp no longer holds the key that blind writes expect.
func (m *blindModel) freed(stamp int8) bool { return stamp > 0 && m.shapes[stamp-1].frees }

func (s *blindState) pinned() (pins set) {
	for t := range s.txn {
		pins |= s.txn[t].pins
	}
	return pins
}

func (s *blindState) answered(with outcome) (those set) {
	for t := range s.txn {
		those |= only(s.txn[t].answer == with, t)
	}
	return those
}

func (s *blindState) owns(t, k int) bool { return s.queues[k].leads(t) || s.txn[t].borrowed.has(k) }

// isLent reports whether t's lock on k is with a successor. It comes back when that one lets go.
func (s *blindState) isLent(t, k int) bool {
	return slices.ContainsFunc(s.txn[:], func(u blindTxn) bool { return u.borrowed.has(k) && int(u.lender) == t })
}

func (s *blindState) unlock(t, k int) {
	me := &s.txn[t]
	if !me.borrowed.has(k) {
		s.queues[k].pass()
	}
	me.tickets, me.borrowed = me.tickets&^one(k), me.borrowed&^one(k)
}

// reaches reports whether t's next request can land on a node. It follows its lender's images and mark.
func (m *blindModel) reaches(s *blindState, t, node int) bool {
	me := &s.txn[t]
	return me.borrowed == 0 || s.nodes[node].log[me.lender] == applied || m.overtakesMark && s.txn[me.lender].copied.has(node)
}

func (m *blindModel) execute(s *blindState, t int, do Do[blindState]) {
	sh, me := m.shapes[t], &s.txn[t]
	begin := func(n *blindState, p phase) *blindTxn {
		if n.txn[t].phase = p; me.phase == idle {
			n.txn[t].after = s.answered(committed)
		}
		return &n.txn[t]
	}
	toLock := sh.writes | sh.locked
	for p, lender := range m.shapes[:t] {
		for k := range objects {
			if sh.local && lender.local && s.txn[p].phase == finishing && me.borrowed == 0 &&
				(toLock & lender.writes &^ me.tickets).has(k) && s.owns(p, k) && !s.isLent(p, k) {
				do(t, "is handed the lock of object", k, func(n *blindState) {
					next := begin(n, executing)
					next.tickets, next.borrowed, next.lender = me.tickets|one(k), one(k), int8(p)
				})
			}
		}
	}
	if sh.blind {
		do(t, "begins", -1, func(n *blindState) { begin(n, committing).hid = sh.writes })
		return
	}
	for k := range objects {
		switch {
		case !(sh.reads | sh.writes).has(k) || me.fetched.has(k):
		case toLock.has(k) && !me.tickets.has(k):
			do(t, "takes a ticket on object", k, func(n *blindState) { begin(n, executing).tickets |= one(k); n.queues[k].join(t) })
		case !m.reaches(s, t, m.primaries[k]):
		case toLock.has(k) && s.owns(t, k) && !s.pinned().has(k), !toLock.has(k) && !m.primary(s, k).hidden.has(k):
			do(t, "reads object", k, func(n *blindState) {
				next := begin(n, executing)
				next.saw[k] = m.primary(s, k).data[k]
				if next.fetched |= one(k); next.fetched == sh.reads|sh.writes {
					next.phase, next.checked = committing, toLock|only(sh.writes == 0, k)
					m.decide(n, t)
				}
			})
		}
	}
}

func (m *blindModel) commit(s *blindState, t int, do Do[blindState]) {
	sh, me := m.shapes[t], &s.txn[t]
	step := func(what string, at int, change func(n *blindState, next *blindTxn)) {
		do(t, what, at, func(n *blindState) { change(n, &n.txn[t]); m.decide(n, t) })
	}
	for k := range objects {
		unchanged, hidden := m.primary(s, k).data[k] == me.saw[k], m.primary(s, k).hidden.has(k)
		if sh.writes.has(k) && !me.tickets.has(k) {
			step("takes a ticket on object", k, func(n *blindState, next *blindTxn) {
				next.tickets, next.failed = me.tickets|one(k), me.failed || !s.queues[k].empty() || s.pinned().has(k)
				n.queues[k].join(t)
			})
		}
		if sh.writes.has(k) && !me.hid.has(k) {
			step("hides object", k, func(n *blindState, next *blindTxn) {
				next.hid |= one(k)
				m.primary(n, k).hidden |= one(k)
			})
		}
		switch {
		case me.checked.has(k) || !m.reaches(s, t, m.primaries[k]):
		case sh.blind && sh.writes.has(k) && (me.tickets.has(k) || m.readBeforeTicket):
			step("confirms object", k, func(_ *blindState, next *blindTxn) {
				next.checked, next.failed = me.checked|one(k), me.failed || m.freed(m.primary(s, k).data[k])
			})
		case sh.reads.has(k):
			step("validates object", k, func(_ *blindState, next *blindTxn) {
				next.checked, next.pins = me.checked|one(k), me.pins|only(sh.writes != 0, k)
				next.failed = me.failed || !unchanged || hidden || sh.writes != 0 && !s.queues[k].empty()
			})
		}
	}
	for node := range s.nodes {
		if sh.writes != 0 && s.nodes[node].log[t] == absent && m.reaches(s, t, node) {
			step("logs on node", node, func(n *blindState, _ *blindTxn) { n.nodes[node].log[t] = pending })
		}
	}
}

func (m *blindModel) decide(s *blindState, t int) {
	sh, me := m.shapes[t], &s.txn[t]
	switch {
	case me.checked != sh.reads|sh.writes || me.hid != sh.writes || sh.writes&^me.tickets != 0:
	case sh.writes == 0 && me.failed:
		s.unlockReads(t, sh.locked)
		*me = blindTxn{phase: over, answer: aborted}
	case sh.writes == 0:
		me.phase, me.answer = over, committed
		s.unlockReads(t, sh.locked)
	case s.nodes[0].log[t] == absent || s.nodes[1].log[t] == absent:
	case me.failed:
		me.phase, me.pins = voiding, 0
	default:
		me.phase, me.answer = finishing, committed
		s.unlockReads(t, sh.locked)
	}
}

func (s *blindState) unlockReads(t int, locked set) {
	for k := range objects {
		if locked.has(k) {
			s.unlock(t, k)
		}
	}
}

func (m *blindModel) finish(s *blindState, t int, do Do[blindState]) {
	sh, me := m.shapes[t], &s.txn[t]
	settled := true
	for node := range s.nodes {
		switch {
		case s.nodes[node].log[t] != pending:
			continue
		case me.phase == voiding:
			do(t, "voids on node", node, func(n *blindState) {
				if n.nodes[node].log[t] = void; s.nodes[1-node].log[t] == void {
					n.txn[t].answer = aborted
				}
			})
		case !me.copied.has(node):
			do(t, "shows its objects on node", node, func(n *blindState) {
				n.txn[t].copied |= one(node)
				n.nodes[node].data.write(sh.writes, t)
				n.nodes[node].hidden &^= sh.writes
			})
		default:
			do(t, "marks node", node, func(n *blindState) { n.nodes[node].log[t] = applied })
		}
		settled = false
	}
	for k := range objects {
		if settled && s.owns(t, k) && !s.isLent(t, k) {
			do(t, "shows and unlocks object", k, func(n *blindState) {
				m.primary(n, k).hidden &^= one(k) & sh.writes
				if n.unlock(t, k); n.txn[t].tickets == 0 {
					n.txn[t] = blindTxn{phase: over, answer: me.answer, after: me.after, saw: me.saw}
				}
			})
		}
	}
}

func (m *blindModel) history(s *blindState) (h history) {
	for t, sh := range m.shapes {
		h[t] = observed{sh.reads | sh.writes, sh.writes, s.txn[t].after, s.txn[t].saw}
		if sh.blind {
			h[t].reads = 0
		}
	}
	return h
}

// recover returns the entries that commit when the given nodes survive. These objects are
// read under locks, so no entry has reads. Blind entries that are finished nowhere are judged last.
func (m *blindModel) recover(s *blindState, up []evidence) (commits set) {
	var unfinished, inDoubt set
	for t, sh := range m.shapes {
		var statuses set
		for _, node := range up {
			statuses |= one(int(node.log[t]))
		}
		unfinished |= only(statuses.has(int(pending)), t)
		switch {
		case statuses.has(int(void)) || statuses.has(int(absent)):
		case sh.blind && !statuses.has(int(applied)):
			inDoubt |= one(t)
		default:
			commits |= one(t)
		}
	}
	for t, sh := range m.shapes {
		rivals, valid := commits&unfinished, inDoubt.has(t)
		if m.abortsOnAnyRival {
			rivals = unfinished &^ one(t)
		}
		for u, other := range m.shapes {
			valid = valid && (!rivals.has(u) || other.writes&sh.writes == 0 || m.ignoresRivals)
		}
		for k, stamp := range up[0].data {
			valid = valid && (!sh.writes.has(k) || m.noKeyCheck || !m.freed(stamp))
		}
		commits |= only(valid, t)
	}
	return commits
}

func (m *blindModel) recovers(s *blindState) string {
	h := m.history(s)
	for i, up := range [][]evidence{{s.nodes[0], s.nodes[1]}, {s.nodes[0]}, {s.nodes[1]}} {
		commits := m.recover(s, up)
		effective := commits | s.answered(committed)
		for node := range up {
			for t, sh := range m.shapes {
				if commits.has(t) && up[node].log[t] == pending {
					up[node].data.write(sh.writes, t)
				}
			}
		}
		wrong := commits&s.answered(aborted) != 0 || up[0].data != up[len(up)-1].data || !h.serial(effective, values{}, up[0].data)
		for t, sh := range m.shapes {
			wrong = wrong || sh.frees && effective.has(t) && up[0].data[0] != int8(t+1)
		}
		if wrong {
			return "recovery goes wrong with " + [...]string{"both nodes", "node 0", "node 1"}[i]
		}
	}
	return ""
}

// someRuleRecovers finds a fault if states that leave the same evidence on node 1 have no safe outcome in common.
func someRuleRecovers() func(*blindModel, *blindState) string {
	type view struct {
		evidence
		entries [len(history{})]values
	}
	safe := map[view][]values{}
	return func(m *blindModel, s *blindState) string {
		v, h := view{evidence: s.nodes[1]}, m.history(s)
		var optional set
		for t := range m.shapes {
			if v.log[t] != absent {
				v.entries[t] = s.txn[t].saw
				optional |= only(s.txn[t].answer == undecided, t)
			}
		}
		outcomes, seen := safe[v]
		for i, n := 0, len(m.shapes)+1; !seen && i < n*n*n; i++ {
			outcomes = append(outcomes, values{int8(i % n), int8(i / n % n), int8(i / n / n)})
		}
		left := outcomes[:0]
		for _, final := range outcomes {
			for chosen := set(0); chosen <= optional; chosen++ {
				if chosen&^optional == 0 && h.serial(chosen|s.answered(committed), values{}, final) {
					left = append(left, final)
					break
				}
			}
		}
		if safe[v] = left; len(left) == 0 {
			return "node 0 is lost, and node 1 looks as it does in states that need another outcome"
		}
		return ""
	}
}

func TestBlindWrite(t *testing.T) {
	blind, recovers := blindShape{writes: x, blind: true}, (*blindModel).recovers
	reader := blindShape{reads: x, locked: x}
	rivals := []blindShape{blind, blind, {writes: x}, reader}
	deleted := []blindShape{blind, {writes: x, frees: true}, blind}
	lockingReader := []blindShape{blind, {reads: x, locked: x, writes: y}, {reads: x | y, locked: x}}
	for _, shapes := range [][]blindShape{rivals, deleted, lockingReader, {blind, blind, blind}, {blind, blind, {writes: x | y}}} {
		holds(t, fmt.Sprint(shapes), blindModel{shapes: shapes, primaries: [objects]int{0, 1}}.explore(recovers))
	}
	for name, m := range map[string]blindModel{
		"a reader takes no lock":              {shapes: []blindShape{blind, {reads: x}}},
		"any other entry aborts a blind one":  {shapes: rivals, abortsOnAnyRival: true},
		"the READ does not follow the ticket": {shapes: deleted, readBeforeTicket: true},
		"recovery ignores other entries":      {shapes: rivals, ignoresRivals: true},
		"recovery does not look for the key":  {shapes: deleted, noKeyCheck: true},
	} {
		fails(t, name, m.explore(recovers), "")
	}
}

func TestBlindWriteWithHandOver(t *testing.T) {
	rival, recovers := blindShape{writes: x, blind: true}, (*blindModel).recovers
	blind, writer := blindShape{writes: x, blind: true, local: true}, blindShape{writes: x, local: true}
	reader, copier := blindShape{reads: x, locked: x, local: true}, blindShape{reads: x, locked: x, writes: y, local: true}
	// Recovery takes sessions in any order, so the rival comes both first and last.
	for _, shapes := range [][]blindShape{
		{rival, blind, blind}, {blind, blind, rival}, {rival, blind, writer}, {writer, blind, rival},
		{rival, blind, copier}, {rival, blind, reader}, {blind, writer, blind, reader},
		{rival, {writes: x, frees: true, local: true}, blind},
	} {
		holds(t, fmt.Sprint(shapes), blindModel{shapes: shapes, primaries: [objects]int{0, 1}}.explore(recovers))
	}
	for _, first := range []blindShape{blind, writer} {
		m := blindModel{shapes: []blindShape{first, blind}, overtakesMark: true}
		fails(t, "a successor's entry overtakes the mark", m.explore(recovers), "recovery goes wrong")
	}
}

func TestBlindWriteLimits(t *testing.T) {
	search := func(primaries [objects]int, shapes ...blindShape) Result {
		return blindModel{shapes: shapes, primaries: primaries}.explore(someRuleRecovers())
	}
	blind, apart := blindShape{writes: x, blind: true}, [objects]int{0, 1}
	holds(t, "a writer locks what it reads", search(apart, blind, blindShape{reads: x, locked: x, writes: y}, blindShape{reads: y}))
	fails(t, "a writer pins what it reads", search(apart, blind, blindShape{reads: x, writes: y}, blindShape{reads: y}), "another outcome")
	holds(t, "one object each", search([objects]int{}, blind, blind))
	fails(t, "two objects each", search([objects]int{}, blindShape{writes: x | y, blind: true}, blindShape{writes: x | z, blind: true}), "another outcome")
}
