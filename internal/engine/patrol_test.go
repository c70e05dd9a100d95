package engine

import (
	"context"
	"errors"
	"testing"
	"time"
)

// pass lets time go by, and reports whether a turn has come.
func (r *rig) pass(d time.Duration, each func()) bool {
	for until := r.now + d; r.now < until && r.turns.Len() == 0; each() {
		r.Flush()
		r.Poll()
		r.Advance(r.now + 100*time.Microsecond)
	}
	return r.turns.Len() > 0
}

// holdKey0 locks it for an update, whose intent is then lost. While busy is called, it keeps the lock.
func (r *rig) holdKey0() (holder *Call, busy func()) {
	holder = r.holding("0")
	*r.intents = intents{}
	return holder, func() { holder.run.calledAt = r.now }
}

func TestCallsThatWaitedForAPooledRunDoNotWaitLongForEachOther(t *testing.T) {
	r := pooledRig(t)
	_, busy := r.holdKey0()
	first := r.submitWriters(2)
	r.Flush()
	second := r.submitWriters(2)
	r.pool.credit = memberCost
	for _, call := range []*Call{first[1], second[1]} {
		if !r.pass(time.Second, busy) {
			t.Fatal("a call on key 1 has waited a second for the lock on key 0")
		}
		r.await(call, Start)
		r.put(call, "1")
		r.await(call, End)
	}
}

func TestAPooledCallDoesNotWaitLongForAnothersLock(t *testing.T) {
	r := pooledRig(t)
	holder, busy := r.holdKey0()
	calls := r.submitWriters(2)
	if !r.pass(time.Second, busy) {
		t.Fatal("a call on key 1 has waited a second for the lock on key 0")
	}
	r.await(calls[1], Start)
	r.put(calls[1], "1")
	r.await(calls[1], End)
	r.put(holder, "0")
	r.await(holder, End)
	r.await(calls[0], Start)
	r.put(calls[0], "0")
	if r.await(calls[0], End); calls[0].Err != nil || calls[1].Err != nil {
		t.Fatalf("the calls ended with %v and %v", calls[0].Err, calls[1].Err)
	}
}

func TestAPooledCallDoesNotWaitLongForAnothersWork(t *testing.T) {
	r := pooledRig(t)
	calls := r.submitWriters(2)
	r.await(calls[0], Start)
	for key := 0; calls[1].run == calls[0].run; key++ {
		if key == 1000 {
			t.Fatal("a call on key 1 has waited a second for a callback that reads other keys")
		}
		if _, err := calls[0].Txn().Want(r.table, []byte{byte(key), byte(key >> 8)}, false); err != nil {
			t.Fatal(err)
		}
		if !r.Fetch(calls[0]) {
			r.Advance(r.now + time.Millisecond)
			r.until(func() bool { return r.turns.Len() > 0 })
			r.NextTurn()
		}
	}
}

func TestNobodyWaitsForACallbackThatMustRunAgain(t *testing.T) {
	r := pooledRig(t)
	holder, late := r.start(context.Background(), "0"), r.start(context.Background(), "absent")
	waiter := &Call{Ctx: context.Background(), Keys: []Key{{Table: r.table, Key: []byte("absent"), Write: true}}}
	r.Submit(waiter)
	if _, err := late.Txn().Want(r.table, []byte("0"), true); err != nil || !r.Fetch(late) || !errors.Is(late.Txn().Err(), errRedeclared) {
		t.Fatal("the call was not sent back to the scheduler:", err)
	}
	r.put(holder, "0")
	r.await(holder, End)
	if !r.pass(time.Second, func() {}) {
		t.Fatal("a call has waited a second for a blocked callback that holds nothing")
	}
	r.await(waiter, Start)
}
