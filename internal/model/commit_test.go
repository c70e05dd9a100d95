//go:build !race

package model

import "testing"

// Placements of objects on nodes.
var (
	ring     = [][]int{{0, 1}, {1, 2}}
	pair     = [][]int{{0, 1}, {1, 0}}
	single   = [][]int{{0}, {1}}
	singles  = [][]int{{0}, {1}, {2}}
	lopsided = [][]int{{0}, {0}, {1}}
)

// rule is a scenario that is safe, and unsafe with any one of the flaws.
type rule struct {
	scenario
	flaws map[string]flaw
}

func checkRules(t *testing.T, rules map[string]rule) {
	for name, r := range rules {
		t.Run(name, func(t *testing.T) {
			holds(t, "the protocol", r.explore(noFlaw))
			for name, f := range r.flaws {
				fails(t, name, r.explore(f), "")
			}
		})
	}
}

func TestCommit(t *testing.T) {
	checkRules(t, map[string]rule{
		"write skew": {
			scenario{copies: ring, shapes: []shape{{reads: y, writes: x}, {worker: 1, reads: x, writes: y}, {worker: 2, reads: x | y}}},
			map[string]flaw{
				"validation ignores locks": validationIgnoresLocks, "an abort is answered before it is void": answerBeforeVoid,
				"recovery ignores other writers": noWriterRule, "recovery ignores stamps": noStampRule,
			},
		},
		"writers of what was read": {
			scenario{copies: ring, shapes: []shape{{reads: y, writes: x}, {worker: 1, writes: y}, {worker: 2, writes: y}}},
			map[string]flaw{
				"no pins": noPins, "pins go at acknowledgement": unpinAtAck,
				"unlock at the primary's mark": unlockAtPrimaryMark,
			},
		},
		"readers": {
			scenario{copies: ring, shapes: []shape{{writes: x | y}, {worker: 1, reads: x | y}, {worker: 2, reads: x}}},
			map[string]flaw{"no hide marks": noHide, "no object is checked": noCheckAfterJointRead},
		},
		"reads under locks": {
			scenario{copies: ring, shapes: []shape{{reads: y, locked: y, writes: x}, {worker: 1, writes: y}, {worker: 2, reads: x | y}}},
			map[string]flaw{"read locks go before acknowledgement": readLocksGoBeforeAck},
		},
		"hand-over": {
			scenario{copies: ring, shapes: []shape{{reads: y, writes: x}, {writes: x}, {worker: 1, reads: x | y}}},
			map[string]flaw{"before acknowledgement": handOverBeforeAck, "the successor overtakes Finish": successorOvertakesFinish},
		},
		"local pins": {
			scenario{copies: ring, shapes: []shape{{writes: x}, {reads: x, writes: y}, {worker: 1, writes: x}}},
			map[string]flaw{
				"the ticket goes back under one": ticketIgnoresLocalPins, "one ignores a local holder": localPinIgnoresHolder,
			},
		},
		"one worker": {
			scenario{copies: single, shapes: []shape{{writes: x}, {reads: x, writes: y}, {writes: x}}},
			map[string]flaw{"hand-over ignores local pins": handOverIgnoresLocalPins},
		},
		"a chain of hand-overs": {
			scenario{copies: singles, shapes: []shape{{writes: x | z}, {writes: x}, {reads: x, writes: y}}},
			map[string]flaw{"the stamp comes from an entry that is unfinished elsewhere": stampOfEntryUnfinishedAnywhere},
		},
		"a mark on a bystander": {
			scenario{copies: [][]int{{0, 1}, {2}}, shapes: []shape{{writes: x}, {writes: y}}},
			map[string]flaw{"it counts": bystanderMarksCount},
		},
		"a shared word": {
			scenario: scenario{copies: pair, shared: true, shapes: []shape{{reads: y, writes: x}, {reads: x, writes: y}, {worker: 1, writes: y}}},
		},
		"log reuse": {
			scenario{copies: ring, reuse: true, shapes: []shape{{reads: y, writes: x}, {worker: 1, writes: y}}},
			map[string]flaw{"the tail passes an entry that is finished on one node": tailPassesEarly},
		},
	})
}

func TestRecovery(t *testing.T) {
	changes := []set{0, 0}
	if *large {
		changes = append(changes, 0)
	}
	late := func(reads, writes set) shape { return shape{worker: 2, reads: reads, writes: writes, late: true} }
	checkRules(t, map[string]rule{
		"interrupted": {
			scenario{copies: ring, epochs: changes, shapes: []shape{{reads: y, writes: x}, {worker: 1, writes: y}}},
			map[string]flaw{
				"verdicts are not stored first": verdictsNotStored, "hide marks name no epoch": hideHasNoEpoch,
				"an unavailable partition is ignored": judgesUnavailable,
			},
		},
		"a writer meanwhile": {
			scenario{copies: ring, epochs: changes, shapes: []shape{{writes: x | y}, late(0, y)}},
			map[string]flaw{
				"nothing is held": nothingHeld, "every ring is freed": freesEveryRing,
				"a freed ring leaves an entry unfinished": absentIsUnfinished,
			},
		},
		"rebuilding": {
			scenario{copies: single, rebuild: true, epochs: changes, shapes: []shape{{writes: x | y}, late(0, y)}},
			map[string]flaw{"recovery forgets that it was missing": forgetsMissing, "a held object is copied": rebuildsHeld},
		},
		"a writer of what was read": {
			scenario{copies: ring, epochs: changes, shapes: []shape{{reads: y, writes: x}, late(0, y)}},
			map[string]flaw{"nothing is pinned": nothingPinned},
		},
		"a writer of what was read under a lock": {
			scenario: scenario{copies: singles, epochs: changes, shapes: []shape{{reads: y, locked: y, writes: x | z}, late(0, y), late(z, 0)}},
		},
		"a reader meanwhile": {
			scenario{copies: singles, epochs: changes, shapes: []shape{{writes: x | y}, late(y, z)}},
			map[string]flaw{"writers of an older epoch count": writersOfAnyEpoch},
		},
		"a local pin on a write with no verdict": {
			scenario{copies: singles, epochs: changes, shapes: []shape{{writes: x | z}, {reads: x, writes: y}, late(y, x)}},
			map[string]flaw{"its reader is aborted": abortsAfterUndecided},
		},
		"a ring that is kept": {
			scenario{copies: lopsided, epochs: changes, shapes: []shape{{writes: x}, {writes: y | z}, late(0, x)}},
			map[string]flaw{"entries are not marked applied": noAppliedMark},
		},
		"hand-over": {
			scenario{copies: single, epochs: changes, shapes: []shape{{writes: x | y}, {writes: y}}},
			map[string]flaw{"the successor overtakes the mark": successorOvertakesMark},
		},
	})
}

// TestEveryShape tries every three of some programs, with each way of sharing workers.
func TestEveryShape(t *testing.T) {
	shapes := []shape{
		{reads: y, writes: x}, {reads: x, writes: y}, {reads: y, locked: y, writes: x},
		{writes: x}, {writes: y}, {writes: x | y}, {reads: x | y},
	}
	check := func(sc scenario, workers [txns]int8, three ...shape) {
		for i := range three {
			three[i].worker = workers[i]
		}
		sc.shapes = three
		if r := sc.explore(noFlaw); r.Fault != "" {
			t.Errorf("%+v: %v", sc, r)
		}
	}
	for a, first := range shapes {
		for b := a; b < len(shapes); b++ {
			for c, third := range shapes {
				for _, sc := range []scenario{{copies: ring}, {copies: ring, shared: true}} {
					check(sc, [txns]int8{0, 0, 1}, first, shapes[b], third)
					if c >= b {
						check(sc, [txns]int8{0, 1, 2}, first, shapes[b], third)
						check(sc, [txns]int8{0, 0, 0}, first, shapes[b], third)
					}
				}
			}
			for c := 0; *large && c < 2; c++ {
				third := shapes[c]
				third.late = true
				sc := scenario{copies: [][]int{{0, 1}, {2}}, epochs: []set{0, 0}}
				check(sc, [txns]int8{0, 0, 2}, first, shapes[b], third)
				check(sc, [txns]int8{0, 1, 2}, first, shapes[b], third)
			}
		}
	}
}

// TestEveryChain tries three transactions of one worker, on objects whose nodes go down separately.
func TestEveryChain(t *testing.T) {
	shapes := []shape{{writes: x | z}, {writes: x}, {reads: x, writes: y}, {reads: z, writes: x}, {reads: x, locked: x, writes: y}, {reads: y, writes: z}}
	if !*large {
		shapes = shapes[:3]
	}
	for a := range shapes {
		for b := a; b < len(shapes); b++ {
			for c := b; c < len(shapes); c++ {
				sc := scenario{copies: singles, epochs: []set{0, 0}, shapes: []shape{shapes[a], shapes[b], shapes[c]}}
				if r := sc.explore(noFlaw); r.Fault != "" {
					t.Errorf("%+v: %v", sc, r)
				}
			}
		}
	}
}
