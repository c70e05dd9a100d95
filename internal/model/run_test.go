//go:build !race

package model

import "testing"

// The run model has three local transactions that join runs, and a remote writer. A run locks x for any member
// that uses it, and y only for one that writes it, so members may have no key in common, as in the pool.
// The commit itself is one step, which the cluster model justifies.

const members, remote = 3, 3

type runState struct {
	data      values
	history   history
	begun     set
	answered  set
	effective set // those that a serial order must explain

	phase   phase
	local   values
	found   values // as they were fetched
	fetched set    // objects in the local copy
	locked  set
	toCheck set
	pinned  bool
	joined  set
}

type runModel struct {
	programs [members + 1]program

	answersEarly, answersFailureEarly, keepsFailedWrites, dropsFailedReads, joinsLate, ignoresLocalCopy, trustsLateLock bool
}

func (m runModel) explore() Result {
	return Model[runState]{Steps: m.steps, Fault: func(s *runState) string {
		if !s.history.serial(s.effective, values{}, s.data) {
			return "no serial order explains the answers and the stored data"
		}
		return ""
	}}.Explore()
}

func (m *runModel) steps(s *runState, do Do[runState]) {
	const worker = members + 1
	for t := range members {
		switch {
		case !s.begun.has(t):
			do(t, "begins", -1, func(n *runState) { n.begun |= one(t); n.history[t].after = s.answered })
		case (s.joined | s.answered).has(t):
		case s.phase == idle || s.phase == executing || m.joinsLate:
			do(t, "joins the run", -1, func(n *runState) { m.join(n, t, false) })
			do(t, "joins the run and fails", -1, func(n *runState) { m.join(n, t, true) })
		}
	}
	// The remote writer needs the locks of what it touches, and waits for the run's pin on y.
	p := m.programs[remote]
	if !s.answered.has(remote) && (!s.pinned || !p.writes.has(1)) && (p.reads|p.writes)&s.locked == 0 {
		do(remote, "commits", -1, func(n *runState) {
			n.history[remote] = observed{p.reads | p.writes, p.writes, s.answered, s.data}
			n.data.write(p.writes, remote)
			n.answered |= one(remote)
			n.effective |= one(remote)
		})
	}
	if s.phase == idle {
		return
	}
	end := func(n *runState) {
		n.phase, n.local, n.fetched, n.toCheck, n.joined, n.pinned = idle, values{}, 0, 0, 0, false
		n.found, n.locked = values{}, 0
	}
	do(worker, "aborts the run", -1, func(n *runState) {
		for t := range members {
			if (s.joined &^ s.answered).has(t) {
				n.history[t] = observed{after: s.history[t].after}
			}
		}
		end(n)
	})
	if s.phase == executing && (!s.toCheck.has(1) || s.found[1] == s.data[1] || m.trustsLateLock && s.locked.has(1)) {
		do(worker, "validates the run", -1, func(n *runState) { n.phase, n.pinned = committing, s.toCheck.has(1) })
	}
	if s.phase == committing {
		do(worker, "commits the run", -1, func(n *runState) {
			for k := range s.local {
				if s.locked.has(k) {
					n.data[k] = s.local[k]
				}
			}
			n.answered |= s.joined
			n.effective |= s.joined
			end(n)
		})
	}
}

// join executes a member on the local copy. One that fails is answered like a read-only transaction.
func (m *runModel) join(s *runState, t int, failing bool) {
	p, me := m.programs[t], &s.history[t]
	me.reads, me.writes = p.reads|p.writes, p.writes
	for k := range s.local {
		if me.reads.has(k) {
			if !s.fetched.has(k) || m.ignoresLocalCopy {
				s.local[k], s.found[k] = s.data[k], s.data[k]
			}
			me.saw[k] = s.local[k]
		}
	}
	s.phase, s.fetched, s.joined = max(s.phase, executing), s.fetched|me.reads, s.joined|one(t)
	s.locked |= me.reads&x | p.writes
	if !failing || m.keepsFailedWrites {
		s.local.write(p.writes, t)
	}
	if !failing || !m.dropsFailedReads {
		s.toCheck |= p.reads
	}
	if failing {
		me.writes = 0
	}
	if m.answersEarly || failing && m.answersFailureEarly {
		s.answered |= one(t)
		s.effective |= one(t)
	}
}

func TestRuns(t *testing.T) {
	local := [members + 1]program{{writes: x}, {reads: y, writes: x}, {reads: x | y}}
	pooled := [members + 1]program{{writes: x}, {writes: y}, {reads: y, writes: x}}
	for _, other := range []program{{writes: x}, {writes: x | y}, {reads: x, writes: y}, {writes: y}} {
		local[remote], pooled[remote] = other, other
		holds(t, "the protocol", runModel{programs: local}.explore())
		holds(t, "a pooled run", runModel{programs: pooled}.explore())
	}
	fails(t, "what one member read is not validated once another locks it", runModel{programs: pooled, trustsLateLock: true}.explore(), "")
	for name, m := range map[string]runModel{
		"a member is answered before the commit":        {answersEarly: true},
		"a failed member is answered before the commit": {answersFailureEarly: true},
		"a failed member's writes stay":                 {keepsFailedWrites: true},
		"a member does not see the local copy":          {ignoresLocalCopy: true},
		"a member joins after validation":               {joinsLate: true},
		"a failed member's reads are not validated":     {dropsFailedReads: true},
	} {
		m.programs = local
		fails(t, name, m.explore(), "")
	}
}
