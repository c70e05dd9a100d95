package recovery

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/persist"
	"github.com/hdtx/hdtx/internal/placement"
)

var scenarios = map[string]func(*rig){
	"a whole entry with true reads commits": func(r *rig) {
		e := r.worker().log(stamps{c: 0}, stamps{a: 1, b: 2})
		r.recover(0, 1, 2, 3)
		e.has(fcp.Committed)
		r.expect(stamps{a: 1, b: 2, c: 0})
	},
	"void on one node aborts": func(r *rig) {
		e := r.worker().log(nil, stamps{a: 1}).void(1)
		r.recover(0, 1, 2, 3)
		e.has(fcp.Aborted)
		r.expect(stamps{a: 0})
	},
	"finished on one node commits, whatever it read": func(r *rig) {
		e := r.worker().log(stamps{c: 9}, stamps{a: 1}).finish(0)
		r.recover(0, 1, 2, 3)
		e.has(fcp.Committed)
		r.expect(stamps{a: 1})
	},
	"missing on a participant that is up aborts": func(r *rig) {
		e := r.worker().log(nil, stamps{a: 1, b: 1}, 2)
		r.recover(0, 1, 2, 3)
		e.has(fcp.Aborted)
		r.expect(stamps{a: 0, b: 0})
	},
	"missing on a participant that is down commits": func(r *rig) {
		e := r.worker().log(nil, stamps{a: 1, b: 1}, 2)
		r.recover(0, 1, 3)
		e.has(fcp.Committed)
		r.expect(stamps{a: 1, b: 1})
	},
	"an entry that reached nobody aborts": func(r *rig) {
		e := r.worker().log(nil, stamps{a: 1}, 0, 1)
		r.recover(0, 1, 2, 3)
		e.has(fcp.Aborted)
	},
	"missing on a node that an earlier recovery read aborts": func(r *rig) {
		e := r.worker().log(nil, stamps{a: 1, c: 1}, 0, 1)
		r.recover(0, 1)
		e.has(fcp.Aborted)
		r.recover(2, 3)
		r.expect(stamps{c: 0})
		r.recover(0, 1, 2, 3)
		r.expect(stamps{a: 0, c: 0})
	},
	"write skew aborts both": func(r *rig) {
		first, second := r.worker().log(stamps{a: 0}, stamps{b: 1}), r.worker().log(stamps{b: 0}, stamps{a: 1})
		r.recover(0, 1, 2, 3)
		first.has(fcp.Aborted)
		second.has(fcp.Aborted)
		r.expect(stamps{a: 0, b: 0})
	},
	"a stale read aborts": func(r *rig) {
		r.worker().log(nil, stamps{a: 1}).finish()
		stale, fresh := r.worker().log(stamps{a: 0}, stamps{b: 1}), r.worker().log(stamps{a: 1}, stamps{c: 1})
		r.recover(0, 1, 2, 3)
		stale.has(fcp.Aborted)
		fresh.has(fcp.Committed)
		r.expect(stamps{a: 1, b: 0, c: 1})
	},
	"a hide mark does not change the stamp": func(r *rig) {
		w := r.worker()
		for _, of := range w.Config.Partitions[0].Copies {
			w.put(of.Node, w.Config.Offset(of)+uint64(a), []byte{byte(layout.HideMark(w.Config.Epoch))})
		}
		e := w.log(stamps{a: 0}, stamps{b: 1})
		r.recover(0, 1, 2, 3)
		e.has(fcp.Committed)
	},
	"a read follows the session's latest earlier write": func(r *rig) {
		w := r.worker()
		w.log(nil, stamps{a: 1})
		w.log(nil, stamps{a: 2})
		stale, fresh := w.log(stamps{a: 1}, stamps{b: 1}), w.log(stamps{a: 2}, stamps{c: 1})
		r.recover(0, 1, 2, 3)
		stale.has(fcp.Aborted)
		fresh.has(fcp.Committed)
		r.expect(stamps{a: 2, b: 0, c: 1})
	},
	"a read follows a finished write that came after an unfinished one": func(r *rig) {
		w := r.worker()
		w.log(nil, stamps{a: 1, c: 1}).finish(0, 1)
		w.log(nil, stamps{a: 2}).finish()
		e := w.log(stamps{a: 2}, stamps{b: 1})
		r.recover(0, 1, 2, 3)
		e.has(fcp.Committed)
		r.expect(stamps{a: 2, b: 1, c: 1})
	},
	"a later write of the same session aborts a reader": func(r *rig) {
		w := r.worker()
		e := w.log(stamps{a: 0}, stamps{b: 1})
		w.log(nil, stamps{a: 1})
		r.recover(0, 1, 2, 3)
		e.has(fcp.Aborted)
	},
	"a finished entry is not replayed over a later write": func(r *rig) {
		r.worker().log(nil, stamps{a: 1}).finish()
		early := r.worker()
		r.worker().log(nil, stamps{a: 2}).finish()
		early.log(nil, stamps{a: 3}).finish()
		r.recover(0, 1, 2, 3)
		r.expect(stamps{a: 3})
	},
	"an overflow entry commits from a node where it is pending": func(r *rig) {
		w := r.worker()
		e := w.logAs(true, stamps{c: 0}, stamps{a: 1, b: 1}).finish(0)
		offset, _ := w.Config.Nodes[0].Region.Overflow()
		w.put(0, offset, make([]byte, e.BodySize))
		r.recover(0, 1, 2, 3)
		r.expect(stamps{a: 1, b: 1})
	},
	"an entry on an unavailable partition waits, and holds its objects": func(r *rig) {
		e := r.worker().logAs(true, stamps{b: 0}, stamps{a: 1, c: 1})
		for range recentEpochs + 2 {
			config := r.recover(0, 1).Config
			if !slices.Equal(config.Held, []layout.Addr{a, c}) || !slices.Equal(config.Pinned, []layout.Addr{b}) || !config.OverflowHeld {
				r.t.Fatalf("held %v, pinned %v, overflow %v", config.Held, config.Pinned, config.OverflowHeld)
			}
		}
		e.has(fcp.Unknown)
		r.expect(stamps{a: 0})
		r.recover(0, 1, 3)
		e.has(fcp.Committed)
		r.expect(stamps{a: 1, c: 1})
	},
	"a waiting entry aborts if the node that returns lacks it": func(r *rig) {
		e := r.worker().log(nil, stamps{a: 1, c: 1}, 2, 3)
		r.recover(0, 1)
		e.has(fcp.Unknown)
		r.recover(2, 3) // The rings that have it are down.
		e.has(fcp.Aborted)
		r.recover(0, 1, 2, 3)
		r.expect(stamps{a: 0, c: 0})
	},
	"an entry that lies unseen is unknown until its nodes return": func(r *rig) {
		e := r.worker().log(nil, stamps{c: 1})
		r.recover(0, 1)
		e.has(fcp.Unknown)
		r.recover(0, 1, 2)
		e.has(fcp.Committed)
		r.expect(stamps{c: 1})
	},
	"a reader of a waiting entry waits too": func(r *rig) {
		w := r.worker()
		w.log(nil, stamps{a: 1, c: 1})
		e := w.log(stamps{a: 1}, stamps{b: 1})
		r.recover(0, 1)
		e.has(fcp.Unknown)
		r.recover(0, 1, 2, 3)
		r.expect(stamps{a: 1, b: 1, c: 1})
	},
	"an entry whose lock was handed on commits, so that it cannot undo its successor": func(r *rig) {
		w := r.worker()
		e := w.log(nil, stamps{a: 1, c: 1})
		w.log(nil, stamps{a: 2})
		r.recover(0, 1)
		e.has(fcp.Committed)
		r.recover(0, 1, 2, 3)
		r.expect(stamps{a: 2, c: 1})
	},
	"a kept ring is not replayed twice": func(r *rig) {
		w := r.worker()
		w.log(nil, stamps{a: 1})
		w.log(nil, stamps{b: 1, c: 1})
		r.recover(0, 1)
		r.worker().log(nil, stamps{a: 2}).finish()
		r.recover(0, 1, 2, 3)
		r.expect(stamps{a: 2, b: 1, c: 1})
	},
	"a node that returns replays only its own copies, and aborts no later reader": func(r *rig) {
		r.worker().log(nil, stamps{a: 1, c: 1}).finish(0)
		for range recentEpochs + 2 {
			r.recover(0, 1)
		}
		w := r.worker()
		w.log(nil, stamps{a: 2}).finish()
		e := w.log(stamps{a: 2}, stamps{b: 1})
		r.recover(0, 1, 2, 3)
		e.has(fcp.Committed)
		r.expect(stamps{a: 2, b: 1, c: 1})
	},
	"a held object stays with the rings that have its write": func(r *rig) {
		r.recover(0, 1, 2)
		r.recover(0, 1, 2, 3) // Node 3 is empty now, and c is only on node 2.
		r.worker().log(nil, stamps{a: 1, c: 1}).finish(2)
		r.rebuild(1, 3) // This epoch plans a copy of a on node 3 before it finds the entry.
		r.rebuild(1, 3)
		r.recover(3)
		r.recover(2)
		r.rebuild(0, 2)
		r.recover(0)
		r.recover(0, 1, 3) // Had a moved to node 3 and c to node 0, no ring with the entry would count any more.
		r.expect(stamps{a: 1, c: 1})
	},
	"the rings of a node that starts afresh do not count": func(r *rig) {
		e := r.worker().log(nil, stamps{a: 1}, 1)
		r.recover(1, 2, 3)
		r.recover(0, 1, 2, 3)
		e.has(fcp.Aborted)
		r.rebuild(0, 1, 2, 3)
		r.expect(stamps{a: 0})
	},
}

func TestVerdicts(t *testing.T) {
	for name, scenario := range scenarios {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, persist.Memory)
			scenario(r)
			r.expectSettled()
		})
	}
}

// interrupt kills a recoverer at each step in turn, and hands the rig to after.
func interrupt(t *testing.T, durability persist.Durability, before func(*rig) (change placement.Change, after func())) {
	for step, killed := 1, true; killed; step++ {
		ok := t.Run(fmt.Sprint("step ", step), func(t *testing.T) {
			r := newRig(t, durability)
			change, after := before(r)
			r.fuse = step
			_, err := r.run(change)
			if killed = errors.Is(err, errKilled); !killed && (err != nil || step < 8) {
				t.Fatalf("recovery ended with %v", err)
			}
			after()
			r.expectSettled()
		})
		killed = killed && ok
	}
}

func TestRecoveryCanStopAnywhere(t *testing.T) {
	for _, up := range [][]int{{0, 1, 2, 3}, {0, 2, 3}} {
		interrupt(t, persist.Memory, func(r *rig) (placement.Change, func()) {
			w := r.worker()
			first, second := w.log(nil, stamps{a: 1, b: 1}), w.log(stamps{b: 1}, stamps{a: 2})
			partial := r.worker().log(nil, stamps{b + 64: 1, c: 1}, 1)
			return r.changeTo(0, 1, 2, 3), func() {
				r.recover(up...)
				first.has(fcp.Committed)
				second.has(fcp.Committed)
				r.expect(stamps{a: 2, b: 1})
				// Without node 1, and with no stored verdict, nothing shows that the entry was partial.
				if partial.verdict() == fcp.Committed && len(up) == 3 {
					r.expect(stamps{b + 64: 1, c: 1})
				} else {
					partial.has(fcp.Aborted)
					r.expect(stamps{b + 64: 0, c: 0})
				}
			}
		})
	}
}

func TestLateVerdictSurvivesAStopAndALostPartition(t *testing.T) {
	interrupt(t, persist.Memory, func(r *rig) (placement.Change, func()) {
		r.worker().log(nil, stamps{a: 1, c: 1})
		r.recover(0, 1)
		return r.changeTo(0, 1, 2), func() {
			r.recover(0)
			r.recover(2)
			r.recover(0, 2)
			r.expect(stamps{a: 1, c: 1})
		}
	})
}

// A worker that dies between its Writes and their Send leaves evidence that a power loss would take away.
func TestVerdictsOutliveAPowerLoss(t *testing.T) {
	interrupt(t, persist.Disk, func(r *rig) (placement.Change, func()) {
		finished, pending := r.worker(), r.worker()
		acknowledged := finished.log(nil, stamps{a: 1})
		finished.stopSyncing()
		acknowledged.finish()
		pending.stopSyncing()
		unsynced := pending.log(nil, stamps{b: 1})
		return r.changeTo(0, 1, 2, 3), func() {
			for n := range r.nodes {
				r.restart(n)
			}
			r.recover(0, 1, 2, 3)
			want := stamps{a: 1, b: 0}
			if unsynced.verdict() == fcp.Committed {
				want[b] = 1
			}
			r.expect(want)
		}
	})
}

func TestOlderRecovererIsHarmless(t *testing.T) {
	r := newRig(t, persist.Memory)
	r.worker().log(nil, stamps{a: 1})
	last := r.state()
	older := must(Begin(t.Context(), r.store, last, "older", r.changeTo(0, 1, 2, 3)))
	if _, err := Begin(t.Context(), r.store, last, "rival", r.changeTo(0, 1, 2, 3)); !errors.Is(err, cluster.ErrConflict) {
		t.Errorf("a second Begin of one epoch: %v", err)
	}
	newer := must(Begin(t.Context(), r.store, r.state(), "newer", r.changeTo(0, 1, 2, 3)))
	if _, err := r.finish(older); !errors.Is(err, cluster.ErrConflict) {
		t.Errorf("before the newer fence: %v", err)
	}
	r.expect(stamps{a: 0})
	must(r.finish(newer))
	r.worker().log(nil, stamps{a: 2}).finish()
	if _, err := r.finish(older); !errors.Is(err, control.ErrStale) {
		t.Errorf("after the newer fence: %v", err)
	}
	r.expect(stamps{a: 2})
}

func TestOnlyAnUnfencedNodeMakesRecoveryWait(t *testing.T) {
	r := newRig(t, persist.Memory)
	if r.recover(0, 1, 2, 3); r.awaited != 0 {
		t.Error("waited although every node was fenced")
	}
	must(Begin(t.Context(), r.store, r.state(), "dead", r.changeTo(0, 1, 2)))
	if r.recover(0, 1, 2); r.awaited != 1 {
		t.Error("did not wait for a node that an unfinished change dropped")
	}
	if r.recover(0, 1, 2); r.awaited != 1 {
		t.Error("waited again for a node that was down in the last epoch")
	}
}

func TestNewFramesAreZeroedEvenAfterAStop(t *testing.T) {
	r := newRig(t, persist.Memory)
	for _, node := range r.nodes {
		pool := node.Host().Region()[node.Info().Region.Pool():]
		for frame := range 4 {
			pool[frame<<20+128] = 1
		}
	}
	change := r.changeTo(0, 1, 2, 3)
	change.Rearrange = true
	must(Begin(t.Context(), r.store, r.state(), "dead", change))
	if got := len(r.recover(0, 1, 2, 3).Config.Partitions); got != 3 {
		t.Fatalf("%d partitions, some of them never zeroed", got)
	}
	config := must(r.run(change)).Config
	if len(config.Partitions) == 3 {
		t.Fatal("the pool did not grow")
	}
	for index, p := range config.Partitions {
		for _, of := range p.Copies {
			if zeroed := r.frame(config, of)[128] == 0; zeroed != (index >= 3 || of.Building) {
				t.Errorf("partition %d on node %d: zeroed is %v", index, of.Node, zeroed)
			}
		}
	}
}

func TestOldVerdictsAreDropped(t *testing.T) {
	r := newRig(t, persist.Memory)
	e := r.worker().log(nil, stamps{a: 1})
	for range 2 * recentEpochs {
		r.recover(0, 1, 2, 3)
	}
	e.has(fcp.Unknown)
	if got := len(r.state().History); got > recentEpochs+1 {
		t.Errorf("%d records", got)
	}
}
