package engine

import (
	"context"
	"errors"
	"testing"
	"time"
)

// update starts a call with no declared keys, as Update does.
func (r *rig) update(ctx context.Context) *Call {
	call := &Call{Ctx: ctx, Reusable: true}
	r.Submit(call)
	r.await(call, Start)
	return call
}

// ask has a callback wait for keys.
func (r *rig) ask(call *Call, write bool, keys ...string) *Call {
	for _, key := range keys {
		must(call.Txn().Want(r.table, []byte(key), write))
	}
	if r.Fetch(call) {
		r.t.Fatal("keys came with no round trip:", keys)
	}
	return call
}

// locking starts an update that asks for locks.
func (r *rig) locking(keys ...string) *Call {
	return r.ask(r.update(context.Background()), true, keys...)
}

func (r *rig) holding(keys ...string) *Call {
	r.t.Helper()
	call := r.locking(keys...)
	r.await(call, Continue)
	return call
}

func (r *rig) commitTo(call *Call, keys ...string) {
	r.t.Helper()
	r.put(call, keys...)
	if r.await(call, End); call.Err != nil {
		r.t.Fatal(call.Err)
	}
}

func (r *rig) crowdAt(key string) (calls []*Call) {
	for range longGate {
		calls = append(calls, r.locking(key))
	}
	return calls
}

func (r *rig) serve(calls []*Call, key string) {
	r.t.Helper()
	for _, call := range calls {
		r.await(call, Continue)
		r.commitTo(call, key)
	}
}

func TestAnUpdateThatWaitsForOneKeyHoldsNoOther(t *testing.T) {
	r := pooledRig(t)
	holder, fetches, puts := r.holding("0"), r.locking("1", "0"), r.update(context.Background())
	r.put(puts, "2", "0")
	r.commitTo(r.holding("1", "2"), "1", "2")
	r.commitTo(holder, "0")
	r.serve([]*Call{fetches}, "0")
	r.await(puts, End)
	if len(r.gates) > 0 {
		t.Error("a gate is left over")
	}
}

func TestAnUpdateGivesUpItsLocksToWaitForACrowdedKey(t *testing.T) {
	r := pooledRig(t)
	holder, crowd, late := r.holding("0"), r.crowdAt("0"), r.holding("1")
	r.ask(late, true, "0")
	r.commitTo(r.holding("1"), "1")
	r.commitTo(holder, "0")
	r.serve(append(crowd, late), "0")
}

func TestACancelledUpdateLeavesTheGateToTheNext(t *testing.T) {
	r := pooledRig(t)
	ctx, cancel := context.WithCancel(context.Background())
	holder, cancelled, next := r.holding("0"), r.update(ctx), r.update(context.Background())
	r.put(cancelled, "0")
	r.put(next, "0")
	cancel()
	r.Advance(r.now + patrolInterval)
	if r.await(cancelled, End); !errors.Is(cancelled.Err, context.Canceled) {
		t.Fatal("it ended with", cancelled.Err)
	}
	r.commitTo(holder, "0")
	r.await(next, End)
}

func TestAReaderDoesNotWaitAtAGate(t *testing.T) {
	r := pooledRig(t)
	r.holding("0")
	r.crowdAt("0")
	r.await(r.ask(r.update(context.Background()), false, "0", "1"), Continue)
}

func TestAPutMeetsOthersOnlyAtItsCommit(t *testing.T) {
	r := pooledRig(t)
	r.holding("0")
	r.crowdAt("0")
	call := r.update(context.Background())
	for _, key := range []string{"0", "1"} {
		if err := call.Txn().Put(r.table, []byte(key), nil); err != nil {
			t.Fatal(err)
		}
	}
	r.await(r.ask(call, false, "2"), Continue)
	r.start(context.Background(), "1")
}

func TestNobodyWaitsLongForAnUpdateThatHasNoLock(t *testing.T) {
	for step, start := range map[Step]func(r *rig) *Call{
		Continue: func(r *rig) *Call { return r.locking("absent") },
		Start: func(r *rig) *Call {
			job := &Call{Ctx: context.Background(), Keys: []Key{{Table: r.table, Key: []byte("absent"), Write: true}}}
			r.Submit(job)
			return job
		},
	} {
		r := pooledRig(t)
		slow := r.holding("absent")
		waiter := start(r)
		if !r.pass(time.Second, func() { slow.run.calledAt = r.now }) {
			t.Fatal("a writer has waited a second for a callback that goes on reading")
		}
		r.await(waiter, step)
	}
}
