package engine

import (
	"context"
	"strconv"
	"testing"
	"time"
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
		r.pass(time.Millisecond, func() {})
		r.ask(last, true, keys[0])
		r.pass(time.Millisecond, func() {})
		r.commitTo(holder, keys[0])
		r.until(func() bool { return r.turns.Len() > 0 })
	}
}

func TestAWaitWithinTheWorkerKeepsItsPlace(t *testing.T) {
	for _, keys := range [][2]string{{"0", "1"}, {"1", "0"}} { // One of the two is against the lock order.
		r := unscheduledRig(t)
		holder, first := r.holding(keys[0]), r.locking(keys[0], keys[1])
		r.pass(time.Millisecond, func() {})
		second := r.locking(keys[1])
		if r.pass(time.Millisecond, func() {}) {
			t.Fatal("a transaction lost a lock, though it was in no cycle")
		}
		r.commitTo(holder, keys[0])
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
		for range 6 {
			r.Flush()
			r.Poll()
			r.Advance(r.now)
		}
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
