package engine

import (
	"context"
	"strconv"
	"testing"
	"time"
)

func (r *rig) loadMany(prefix string) (keys []string) {
	for i := range 60 {
		keys = append(keys, prefix+strconv.Itoa(i))
	}
	r.commitTo(r.start(context.Background()), keys...)
	r.until(r.Quiet)
	return keys
}

func TestManyKeysArePostedInTwoPartsOfOneRound(t *testing.T) {
	r := newRig(t)
	keys := r.loadMany("k")
	call := r.locking(keys...)
	if r.c.InFlight() != 1 || !r.c.Unposted() {
		t.Errorf("%d batches are in flight before Flush, want one, and the rest unposted", r.c.InFlight())
	}
	r.await(call, Continue)
	if r.commitTo(call, keys...); call.Rounds != 2 {
		t.Errorf("it took %d rounds", call.Rounds)
	}
}

func TestManyLocksAreReleasedDuringTheNextCommitOrSoon(t *testing.T) {
	for _, commits := range []bool{true, false} {
		r := newRig(t)
		keys, others := r.loadMany("k"), r.loadMany("other")
		first, next := r.holding(keys...), r.holding(others[0])
		before := r.Stats.Atomics
		r.commitTo(first, keys...)
		if r.settle(); r.Stats.Atomics != before {
			t.Fatal("the locks were released at once")
		}
		if commits {
			r.put(next, others[0])
			r.Advance(r.now)
		} else if timer := r.NextTimer(); timer-r.now < time.Millisecond {
			r.Advance(timer)
		}
		if released := r.Stats.Atomics - before; released < 50 {
			t.Errorf("when the next one commits (%t), %d of %d locks are released", commits, released, len(keys))
		}
	}
}
