package baseline

import (
	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/lock"
)

// Each transaction takes its own locks, by compare-and-swap from zero, with the READs right behind.

type lockState uint8

const (
	dropped lockState = iota
	asked
	held
	refused
	yielded // until the refused ones are held
)

const (
	// bulkLocks is more than any transaction of a workload takes. Loading takes more, and would seldom get them all at once.
	bulkLocks = 128
	// refusalsBeforeYield is when a spinning transaction assumes a deadlock.
	refusalsBeforeYield = 2
	// The longest back-offs, in round trips.
	maxSpinPause, maxAbortPause = 2, 8
)

// locked looks like one ticket, so that a pin fails on it.
var locked = lock.Normal.Take()

func (t *txn) lock(h fcp.Handle) {
	if claim, fresh := t.x.Claim(h); fresh {
		t.locks = append(t.locks, dropped)
		t.ask(claim)
	}
}

func (t *txn) ask(claim int32) {
	if !t.over {
		t.locks[claim] = asked
		t.asking++
		t.x.CompareSwap(t.x.ClaimedWord(claim), 0, locked, claim)
		t.x.ReadClaimed(claim)
	}
}

func (t *txn) askAll(state lockState) {
	for claim := range int32(len(t.locks)) {
		if t.locks[claim] == state {
			t.ask(claim)
		}
	}
}

func (t *txn) onSwap(claim int32, won bool) {
	t.asking--
	t.locks[claim] = refused
	if won {
		t.locks[claim] = held
	}
	if t.over {
		t.unlock(claim)
		return
	}
	if won {
		t.x.Grant(claim)
	}
	if t.asking == 0 && !t.pausing {
		t.afterSwaps()
	}
}

func (t *txn) afterSwaps() {
	lowest, stuck := fcp.WordID(0), false
	for claim, state := range t.locks {
		if word := t.x.ClaimedWord(int32(claim)); state == refused && (!stuck || word < lowest) {
			lowest, stuck = word, true
		}
	}
	switch {
	case !stuck:
		t.refusals = 0
		t.askAll(yielded)
	case !t.spins && len(t.locks) <= bulkLocks:
		t.abort()
	default:
		t.pausing = true
		t.x.Pause(t.backOff(t.refusals, maxSpinPause), tagSpin)
		if t.refusals++; t.refusals >= refusalsBeforeYield {
			t.yieldAbove(lowest)
		}
	}
}

// yieldAbove leaves the transaction waiting in order, so that no cycle lasts.
func (t *txn) yieldAbove(word fcp.WordID) {
	for claim := range int32(len(t.locks)) {
		if t.x.ClaimedWord(claim) > word {
			t.giveBack(claim)
			t.locks[claim] = yielded
		}
	}
}

// abort unlocks at once, and backs off before the caller hears of it and tries again.
func (t *txn) abort() {
	t.over = true
	for claim := range int32(len(t.locks)) {
		t.giveBack(claim)
	}
	t.x.Pause(t.backOff(t.Failures, maxAbortPause), tagAbort)
}

// giveBack unlocks while reads may be in flight, which then must not count.
func (t *txn) giveBack(claim int32) {
	if t.locks[claim] == held {
		t.x.Revoke(claim)
		t.unlock(claim)
	}
}

func (t *txn) unlock(claim int32) {
	if t.locks[claim] != held {
		return
	}
	t.locks[claim] = dropped
	if word := t.x.ClaimedWord(claim); t.pinned {
		t.x.AddToWord(word, -locked)
	} else {
		t.x.ClearWord(word)
	}
}

func (t *txn) unlockAll() {
	t.over = true
	for claim := range int32(len(t.locks)) {
		t.unlock(claim)
	}
}
