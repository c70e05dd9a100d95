//go:build !race

package model

import "fmt"

type recoveryPhase uint8

const (
	active recoveryPhase = iota
	fenced
	replaying
)

const recoverer = txns

func (m *clusterModel) recoverySteps(s *cluster, do Do[cluster]) {
	for up := set(1); int(s.epoch) < len(m.epochs) && up <= allNodes; up++ {
		if want := m.epochs[s.epoch]; want == 0 || want == up {
			do(recoverer, "starts an epoch with the node set", int(up), func(n *cluster) { m.fence(n, up) })
		}
	}
	switch s.recovery {
	case active:
		m.rebuildSteps(s, do)
	case fenced:
		do(recoverer, "stores verdicts", -1, func(n *cluster) { m.judge(n); n.recovery = replaying })
	case replaying:
		done := true
		for node := range nodes {
			t := m.nextToReplay(s, node)
			switch {
			case t < 0:
				continue
			case !s.replayed[node].has(t):
				do(recoverer, "applies an entry on node", node, func(n *cluster) { m.apply(n, t, node) })
			default:
				do(recoverer, "marks it applied on node", node, func(n *cluster) { n.log[node][t] = applied })
			}
			done = false
		}
		if done {
			do(recoverer, "frees rings and resumes", -1, m.resume)
		}
	}
}

// rebuildSteps adds a copy in one step, while no transaction runs.
func (m *clusterModel) rebuildSteps(s *cluster, do Do[cluster]) {
	barred := m.unavailable(&s.stored)
	if m.flaw != rebuildsHeld {
		barred |= s.held | s.pinned
	}
	quiet := m.rebuild && s.epoch > 0
	for t := range m.shapes {
		quiet = quiet && (s.txn[t].phase == idle || s.txn[t].phase == over)
	}
	for k := range m.copies {
		for node := 0; quiet && node < nodes; node++ {
			if !barred.has(k) && (s.up &^ s.current[k]).has(node) {
				do(recoverer, "builds a copy on node", node, func(n *cluster) {
					n.data[node][k] = s.data[m.primary(&s.stored, k)][k]
					n.current[k] |= one(node)
				})
			}
		}
	}
}

func (m *clusterModel) fence(s *cluster, up set) {
	if m.flaw == verdictsNotStored && s.recovery == replaying {
		s.verdicts = [txns]outcome{}
	}
	s.epoch++
	s.up, s.recovery, s.owner, s.replayed = up, fenced, [objects]int8{}, [nodes]set{}
	if m.flaw != hideHasNoEpoch {
		s.hidden = 0
	}
	for k := range m.copies {
		if s.current[k]&up != 0 {
			s.current[k] &= up
		}
	}
	for t, sh := range m.shapes {
		switch me := &s.txn[t]; {
		case me.phase == idle && sh.late:
		case me.seq == 0 && me.answer != committed:
			*me = txn{phase: over}
		default:
			me.forget()
		}
	}
}

// entry says where recovery finds an entry, as sets of nodes that are up.
type entry struct{ found, void, finished, unfinished set }

func (m *clusterModel) find(s *cluster, t int) (e entry) {
	participants := s.txn[t].participants & s.up
	for node := range nodes {
		status := s.log[node][t]
		if !participants.has(node) && (m.flaw != bystanderMarksCount || !s.up.has(node)) {
			continue
		}
		if status != absent {
			e.found |= one(node)
		}
		if status == void {
			e.void |= one(node)
		}
		if status > pending || s.covered[node].has(t) {
			e.finished |= one(node)
		}
	}
	e.unfinished = e.found &^ e.finished
	if m.flaw == absentIsUnfinished && e.found != 0 {
		e.unfinished = participants &^ e.finished
	}
	return e
}

// judge gives verdicts to the entries that it can, each session's in order.
func (m *clusterModel) judge(s *cluster) {
	var entries [txns]entry
	for t := range m.shapes {
		entries[t] = m.find(s, t)
		if s.txn[t].participants&s.up&^entries[t].found != 0 {
			s.missed |= one(t)
		}
	}
	for seq := int8(1); seq <= txns; seq++ {
		for t := range m.shapes {
			if s.txn[t].seq == seq && entries[t].found != 0 && s.verdicts[t] == undecided {
				s.verdicts[t] = m.verdict(s, t, &entries)
			}
		}
	}
	if m.flaw == forgetsMissing {
		s.missed = 0
	}
}

// verdict is the table of docs/protocol.md.
func (m *clusterModel) verdict(s *cluster, t int, entries *[txns]entry) outcome {
	sh, unavailable := m.shapes[t], m.unavailable(&s.stored)
	switch {
	case entries[t].void != 0:
		return aborted
	case entries[t].finished != 0:
		return committed
	case s.missed.has(t):
		return aborted
	}
	logged := sh.reads &^ sh.locked
	var waits set // reads that rest on an earlier entry with no verdict
	for k := range m.copies {
		if !logged.has(k) {
			continue
		}
		primary := m.primary(&s.stored, k)
		stamp, known, latest := s.data[primary][k], !unavailable.has(k), int8(0)
		for u, other := range m.shapes {
			switch {
			case !other.writes.has(k) || entries[u].unfinished == 0:
			case s.txn[u].epoch != s.txn[t].epoch && m.flaw != writersOfAnyEpoch:
			case m.earlier(s, u, t) && s.verdicts[u] == undecided && m.flaw != abortsAfterUndecided:
				waits |= one(k)
			case !m.earlier(s, u, t) || s.verdicts[u] != committed:
				if m.flaw != noWriterRule {
					return aborted
				}
			case s.txn[u].seq > latest && (entries[u].unfinished.has(primary) || m.flaw == stampOfEntryUnfinishedAnywhere):
				stamp, known, latest = int8(u+1), true, s.txn[u].seq
			}
		}
		if known && !waits.has(k) && stamp != s.txn[t].saw[k] && m.flaw != noStampRule {
			return aborted
		}
	}
	if waits != 0 || (logged|sh.writes)&unavailable != 0 && m.flaw != judgesUnavailable {
		return undecided
	}
	return committed
}

// nextToReplay returns the first committed entry that a node still needs, or -1.
func (m *clusterModel) nextToReplay(s *cluster, node int) int {
	first := -1
	for t := range m.shapes {
		if s.verdicts[t] != committed || m.flaw == noAppliedMark && s.replayed[node].has(t) {
			continue
		}
		if (first < 0 || s.txn[t].seq < s.txn[first].seq) && m.find(s, t).unfinished.has(node) {
			first = t
		}
	}
	return first
}

func (m *clusterModel) apply(s *cluster, t, node int) {
	s.replayed[node] |= one(t)
	for k := range m.copies {
		if m.shapes[t].writes.has(k) && s.current[k].has(node) {
			s.data[node][k] = int8(t + 1)
		}
	}
}

func (m *clusterModel) resume(s *cluster) {
	s.recovery, s.replayed, s.held, s.pinned = active, [nodes]set{}, 0, 0
	var keep [nodes]set // by worker
	for t, sh := range m.shapes {
		found := m.find(s, t).found
		if found == 0 || s.verdicts[t] != undecided {
			continue
		}
		if m.flaw != nothingHeld {
			s.held |= sh.writes
		}
		if m.flaw != nothingPinned {
			s.pinned |= sh.reads &^ sh.locked
		}
		for node := range nodes {
			if found.has(node) && m.flaw != freesEveryRing {
				keep[node] |= one(int(sh.worker))
			}
		}
	}
	for node := range nodes {
		for t, sh := range m.shapes {
			if s.up.has(node) && !keep[node].has(int(sh.worker)) {
				s.log[node][t] = absent
				s.covered[node] &^= one(t)
			}
		}
	}
}

// fault stops everything, recovers with all nodes and without each one, and checks the outcome.
func (m *clusterModel) fault(s *cluster) string {
	var hiding set
	for t := range m.shapes {
		hiding |= s.txn[t].hid
	}
	if s.hidden&^hiding != 0 {
		return "an object stays hidden"
	}
	for lost := nodes; lost >= 0; lost-- {
		n := *s
		if m.fence(&n, allNodes&^one(lost)); m.unavailable(&n.stored) != 0 {
			continue
		}
		m.judge(&n)
		for node := range nodes {
			for t := m.nextToReplay(&n, node); t >= 0; t = m.nextToReplay(&n, node) {
				m.apply(&n, t, node)
				n.log[node][t] = applied
			}
		}
		if fault := m.explain(&n); fault != "" {
			return fmt.Sprintf("after recovery with the node set %d, %s", n.up, fault)
		}
	}
	return ""
}

func (m *clusterModel) explain(s *cluster) string {
	var h history
	var effective set
	for t, sh := range m.shapes {
		me, verdict := &s.txn[t], s.verdicts[t]
		switch {
		case me.answer == committed && verdict == aborted:
			return fmt.Sprintf("#%d was acknowledged and is lost", t)
		case me.answer == aborted && verdict == committed:
			return fmt.Sprintf("#%d was reported aborted and is committed", t)
		case me.answer == committed || verdict == committed:
			effective |= one(t)
		}
		h[t] = observed{sh.reads | sh.writes, sh.writes, me.after, me.saw}
	}
	var final values
	for k := range m.copies {
		final[k] = s.data[m.primary(&s.stored, k)][k]
		for node := range nodes {
			if s.current[k].has(node) && s.data[node][k] != final[k] {
				return "replicas differ"
			}
		}
	}
	if !h.serial(effective, values{}, final) {
		return "no serial order explains the reads and the stored data"
	}
	return ""
}
