package engine

import (
	"context"
	"strconv"
	"testing"
	"time"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/scratch"
)

// unscheduledRig sends every call straight to the locks.
func unscheduledRig(t *testing.T) *rig {
	r := pooledRig(t)
	r.intents = nil
	return r
}

func TestADeadlockThatAGrantClosesIsBroken(t *testing.T) {
	for _, keys := range [][2]string{{"0", "1"}, {"1", "0"}} {
		r := unscheduledRig(t)
		holder, last := r.holding(keys[0]), r.holding(keys[1])
		r.locking(keys[0], keys[1])
		r.settle()
		r.ask(last, true, keys[0])
		r.settle()
		r.commitTo(holder, keys[0])
		if r.settle(); r.turns.Len() == 0 {
			t.Fatal("neither transaction goes on")
		}
	}
}

func TestAWaitBehindALocalCommitKeepsItsPlace(t *testing.T) {
	for _, keys := range [][2]string{{"0", "1"}, {"1", "0"}} { // One of the two is against the lock order.
		r := unscheduledRig(t)
		holder, first := r.holding(keys[0]), r.locking(keys[0], keys[1])
		r.settle()
		second := r.locking(keys[1])
		r.settle()
		r.put(holder, keys[0])
		for range 4 { // Nothing is posted, so the commit lasts.
			r.Advance(r.now + 2*time.Millisecond)
		}
		r.await(holder, End)
		r.serve([]*Call{first, second}, keys[1])
	}
}

// If each new wait searched the queue, this would take hours.
func TestAVeryLongQueueOfLockHoldersIsServed(t *testing.T) {
	const count = 20_000
	r := unscheduledRig(t)
	load := r.start(context.Background())
	keys := make([]string, count)
	for i := range keys {
		keys[i] = "own " + strconv.Itoa(i)
	}
	r.commitTo(load, keys...)
	holder, open := r.holding("0"), 0
	for _, key := range keys {
		call := r.locking(key)
		r.settle()
		if open++; r.turns.Len() > 0 { // Or else its key shares a lock word with another.
			r.await(call, Continue)
			r.ask(call, true, "0")
		}
	}
	for r.put(holder, "0"); open >= 0; {
		r.until(func() bool { return r.turns.Len() > 0 })
		if turn, _ := r.NextTurn(); turn.Step != End {
			r.put(turn.Call, "0")
		} else if open--; turn.Call.Err != nil {
			t.Fatal(turn.Call.Err)
		}
	}
}

// A snapshot keeps its locks in many transactions, and none of them is seen to wait for the next.
func TestACycleThroughAnIdleHolderIsBroken(t *testing.T) {
	low, high := layout.Addr(layout.MinData-layout.PageSize), layout.Addr(layout.MinData-layout.PageSize/2)
	if low.LockWord() > high.LockWord() {
		low, high = high, low
	}
	for patient, limit := range map[bool]time.Duration{true: 500 * time.Microsecond, false: 10 * time.Millisecond} {
		r := newRig(t)
		lock := func(patient bool, addresses ...layout.Addr) *fcp.Txn {
			x := r.c.BeginAttempt(new(scratch.Arena), fcp.Attempt{Patient: patient}, func() {})
			for _, a := range addresses {
				x.Lock(a)
			}
			r.settle()
			return x
		}
		lock(patient, low)
		lock(false, low, high)
		next := lock(patient, high)
		for until := r.now + limit; next.Waiting(); r.Flush() {
			r.Poll()
			if r.Advance(max(r.now, min(r.NextTimer(), until+1))); r.now > until {
				t.Fatalf("with patience %t, a wait in order has lasted %v behind one that is not", patient, limit)
			}
		}
	}
}
