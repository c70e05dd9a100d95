//go:build !race

package model

import "testing"

// The restore model has two replicas of one partition during one epoch. Replica 0 is put back to a snapshot, and
// then the epoch changes. A replica's data is the count of writes that it has. A write reaches both at once.

const maxWrites, maxTally = 2, 2

type replica struct {
	writes, tally, confirmed int8
	written, restarted       bool
}

type restoreState struct {
	replicas [2]replica
	snapshot replica
	taken    bool
	restored bool

	acknowledged int8
	// The member's round: its number, the writes acknowledged before it, and the replicas that have stored it.
	round, before int8
	stored        set
	tallied       int8 // the writes before a round that replica 1 knows to be complete

	changed, kept bool // whether the next epoch has begun, and has replica 0
}

type restoreModel struct{ confirmsEarly, ignoresTally, trustsRestarted bool }

func (m restoreModel) explore() Result {
	return Model[restoreState]{Steps: m.steps, Fault: func(s *restoreState) string {
		ours, other := s.replicas[0], s.replicas[1]
		switch {
		case !s.restored && ours.tally < other.confirmed:
			return "a current replica is refused"
		case s.kept && !other.restarted && ours.writes < s.acknowledged:
			return "a stale replica is kept beside one that never stopped"
		case s.kept && ours.writes < s.tallied:
			return "a replica is kept that lacks a tallied write"
		}
		return ""
	}}.Explore()
}

func (m restoreModel) steps(s *restoreState, do Do[restoreState]) {
	const worker, member, operator, recoverer = 0, 1, 2, 3
	if s.changed {
		return
	}
	if !s.taken {
		do(operator, "takes a snapshot", -1, func(n *restoreState) { n.snapshot, n.taken = s.replicas[0], true })
	} else {
		do(operator, "restores it", -1, func(n *restoreState) {
			n.replicas[0], n.restored = s.snapshot, true
			n.replicas[0].restarted = true
		})
	}
	for i := range s.replicas {
		do(operator, "restarts", i, func(n *restoreState) { n.replicas[i].restarted = true })
	}
	ours, other := s.replicas[0], s.replicas[1]
	if ours.restarted || other.restarted {
		do(recoverer, "changes the epoch", -1, func(n *restoreState) {
			old := ours.tally < other.confirmed && !m.ignoresTally
			n.changed, n.kept = true, !old && (!ours.restarted || other.restarted || m.trustsRestarted)
		})
	} else if s.acknowledged < maxWrites {
		do(worker, "writes", -1, func(n *restoreState) {
			n.acknowledged++
			for i := range n.replicas {
				n.replicas[i].writes, n.replicas[i].written = n.acknowledged, true
			}
		})
	}
	if (ours.written || other.written) && s.round < maxTally {
		do(member, "begins a round", -1, func(n *restoreState) { n.round, n.before, n.stored = s.round+1, s.acknowledged, 0 })
	}
	for i, r := range s.replicas {
		if r.restarted || s.round == 0 { // A node takes no tally until it has been fenced.
			continue
		}
		if !s.stored.has(i) {
			do(member, "raises the tally of", i, func(n *restoreState) {
				n.replicas[i].tally, n.replicas[i].written, n.stored = s.round, false, s.stored|one(i)
			})
		}
		if s.stored == one(0)|one(1) || m.confirmsEarly {
			do(member, "confirms to", i, func(n *restoreState) {
				if n.replicas[i].confirmed = s.round; i == 1 {
					n.tallied = s.before
				}
			})
		}
	}
}

func TestRestore(t *testing.T) {
	if result := (restoreModel{}).explore(); result.Fault != "" {
		t.Fatal(result)
	}
	for want, flawed := range map[string]restoreModel{
		"a current replica is refused":                          {confirmsEarly: true},
		"a replica is kept that lacks a tallied write":          {ignoresTally: true},
		"a stale replica is kept beside one that never stopped": {trustsRestarted: true},
	} {
		if result := flawed.explore(); result.Fault != want {
			t.Errorf("%+v: %v, want: %s", flawed, result, want)
		}
	}
}
