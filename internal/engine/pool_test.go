package engine

import (
	"context"
	"errors"
	"strconv"
	"testing"
	"time"
)

// pooledRig has a full pool's credit, and a cached address for each of the keys "0" to "9".
func pooledRig(t *testing.T) *rig {
	r := newRig(t)
	for key := range 10 {
		load := r.start(context.Background())
		r.put(load, strconv.Itoa(key))
		r.await(load, End)
	}
	r.until(r.Quiet)
	r.pool.credit = maxCredit
	return r
}

func (r *rig) submitWriters(count int) (calls []*Call) {
	for key := range count {
		calls = append(calls, &Call{Ctx: context.Background(), Keys: []Key{{Table: r.table, Key: []byte(strconv.Itoa(key)), Write: true}}})
		r.Submit(calls[key])
	}
	return calls
}

func TestWritersThatArriveTogetherShareARunAndFailAlone(t *testing.T) {
	r := pooledRig(t)
	calls, refusal := r.submitWriters(3), errors.New("refused")
	for i, call := range calls {
		if r.await(call, Start); !call.Shared() {
			t.Fatalf("call %d runs alone", i)
		}
		if i == 1 {
			r.Return(call, refusal)
		} else {
			r.put(call, strconv.Itoa(i))
		}
	}
	for i, call := range calls {
		if r.await(call, End); (call.Err != nil) != (i == 1) || call.Rounds != 2 {
			t.Errorf("call %d ended with %v after %d rounds", i, call.Err, call.Rounds)
		}
	}
}

func TestABlockedCallbackSoonLetsThePoolGoOn(t *testing.T) {
	r := pooledRig(t)
	calls, credit := r.submitWriters(2), r.pool.credit
	r.await(calls[0], Start)
	r.Advance(r.now + patrolInterval)
	r.await(calls[1], Start)
	r.put(calls[1], "1")
	r.await(calls[1], End)

	r.put(calls[0], "0")
	r.await(calls[0], Start)
	r.put(calls[0], "0")
	if r.await(calls[0], End); calls[0].Err != nil || calls[1].Err != nil || r.pool.credit >= credit {
		t.Fatalf("the calls ended with %v and %v, and the credit went from %d to %d", calls[0].Err, calls[1].Err, credit, r.pool.credit)
	}
}

func TestThePoolGrowsOnlyWithLightRuns(t *testing.T) {
	for _, run := range []struct {
		valueSize int
		takes     time.Duration
		grows     bool
	}{{0, 0, true}, {heavyBytes / 4, 0, false}, {0, 2 * heavyTime, false}} {
		r := pooledRig(t)
		for range 2 { // The first time, the records move to larger slots.
			r.pool.credit = maxCredit / 2
			calls := r.submitWriters(8)
			for _, call := range calls {
				r.await(call, Start)
				r.Return(call, call.Txn().Put(r.table, call.Keys[0].Key, make([]byte, run.valueSize)))
				r.SetTime(r.now + run.takes/8)
			}
			for _, call := range calls {
				r.await(call, End)
			}
			r.until(r.Quiet)
		}
		if grew := r.pool.credit > maxCredit/2; grew != run.grows {
			t.Errorf("%+v: the credit went from %d to %d", run, maxCredit/2, r.pool.credit)
		}
	}
}

func TestThePoolShrinksWhenAMemberMakesAllRunAlone(t *testing.T) {
	r := pooledRig(t)
	first := r.submitWriters(3)[0]
	r.await(first, Start)
	if r.Return(first, first.Txn().Fail(errFatal)); r.pool.credit > maxCredit/2 {
		t.Errorf("the credit went from %d to %d", maxCredit, r.pool.credit)
	}
}

func TestGatheringEndsWithTheFirstCallThatDoesNotJoinThePool(t *testing.T) {
	for name, stray := range map[string]func(*rig) *Call{
		"it waits":      func(r *rig) *Call { return r.writer("0") },
		"it runs alone": func(*rig) *Call { return &Call{Ctx: context.Background()} },
	} {
		r := pooledRig(t)
		r.start(context.Background(), "0")
		r.Flush()
		if r.Submit(r.writer("1")); !r.Gathering() {
			t.Fatal("an open pool does not gather")
		}
		r.Submit(stray(r))
		if r.Submit(r.writer("2")); r.Gathering() {
			t.Errorf("the worker still asks for more calls after one that strayed: %s", name)
		}
	}
}

func TestABurstOnOneKeyFillsOnePoolAndThenWaits(t *testing.T) {
	r := pooledRig(t)
	r.pool.credit = maxCredit - 1
	for range 3 * maxRunMembers {
		r.Submit(r.writer("0"))
	}
	if len(r.active) != 1 {
		t.Errorf("%d runs want the lock", len(r.active))
	}
}

func TestAFewWritersAmongManyOtherCallsShareNoRun(t *testing.T) {
	r := pooledRig(t)
	for range 32 {
		r.Submit(&Call{Ctx: context.Background()})
	}
	if calls := r.submitWriters(2); calls[0].run == calls[1].run {
		t.Error("two writers share a run")
	}
}
