package engine

import (
	"context"
	"errors"
	"testing"
	"time"
)

func (r *rig) writer(keys ...string) *Call {
	call := &Call{Ctx: context.Background()}
	for _, key := range keys {
		call.Keys = append(call.Keys, Key{Table: r.table, Key: []byte(key), Write: true})
	}
	return call
}

// line submits calls that write key 0, one a turn.
func (r *rig) line(ctx context.Context, count int) (calls []*Call) {
	for range count {
		call := r.writer("0")
		call.Ctx, calls = ctx, append(calls, call)
		r.Submit(call)
		r.Flush()
	}
	return calls
}

// drain lets calls write key 0 until so many have ended, and returns the round trips that this took.
func (r *rig) drain(calls int, roundTrip time.Duration) (trips int) {
	for ; calls > 0; trips++ {
		r.Flush()
		r.Poll()
		r.Advance(r.now + roundTrip)
		for turn, ok := r.NextTurn(); ok; turn, ok = r.NextTurn() {
			if turn.Step == Start {
				r.put(turn.Call, "0")
			} else {
				calls--
			}
		}
	}
	return trips
}

func TestTwoLinesForOneKeyBecomeOne(t *testing.T) {
	const runs = 40
	r := pooledRig(t)
	for range 2 {
		r.line(context.Background(), runs/2*maxRunMembers)
		*r.intents = intents{} // As when another key takes the slot.
	}
	if trips := r.drain(runs*maxRunMembers, time.Microsecond); trips > 5*runs/2 {
		t.Errorf("%d round trips for what fits in %d runs", trips, runs)
	}
}

func TestACallsRoundsIncludeThoseOfTheRunsAheadOfIt(t *testing.T) {
	r := pooledRig(t)
	calls := r.line(context.Background(), 1+5*maxRunMembers)
	trips := r.drain(len(calls), time.Microsecond)
	if rounds := calls[len(calls)-1].Rounds; rounds < trips-1 || rounds > trips {
		t.Errorf("the last call counts %d rounds of %d", rounds, trips)
	}
}

func TestCancelledCallsDoNotBreakUpTheRunsOfOthers(t *testing.T) {
	const runs = 4
	for name, ended := range map[string]int{"in line": 0, "in a run": 1} {
		r := pooledRig(t)
		holder := r.start(context.Background(), "0")
		ctx, cancel := context.WithCancel(context.Background())
		var cancelled, others []*Call
		for range runs {
			cancelled = append(cancelled, r.line(ctx, 1)...)
			others = append(others, r.line(context.Background(), maxRunMembers-1)...)
		}
		r.put(holder, "0")
		r.drain(ended, time.Microsecond)
		cancel()
		if trips := r.drain(1+runs*maxRunMembers-ended, patrolInterval); trips > 3*runs {
			t.Errorf("%s: %d round trips for %d runs", name, trips, runs)
		}
		if !errors.Is(cancelled[0].Err, context.Canceled) || others[0].Err != nil {
			t.Errorf("%s: the calls ended with %v and %v", name, cancelled[0].Err, others[0].Err)
		}
	}
}

func TestACallIsSentToWaitAgainOnlySoOften(t *testing.T) {
	for deferrals, wantStart := range map[uint8]bool{maxDeferrals - 1: false, maxDeferrals: true} {
		r := pooledRig(t)
		first := r.start(context.Background(), "1")
		call := r.writer("1", "0")
		r.Submit(call)
		r.start(context.Background(), "0")
		r.line(context.Background(), 3)
		call.deferrals = deferrals
		r.put(first, "1")
		if r.await(first, End); (call.run != nil) != wantStart {
			t.Errorf("after %d deferrals, it has started: %v", deferrals, !wantStart)
		}
	}
}

func TestAWaitingCallFollowsAKeyThatHasBecomeHot(t *testing.T) {
	r := pooledRig(t)
	r.router = &router{Shards: NewShards(2)}
	holder := r.start(context.Background(), "0")
	call := r.line(context.Background(), 1)[0]
	hash := call.Keys[0].hash
	r.router.warm(hash, r.now)
	r.router.slot(hash).Store(uint64(r.router.heatOf(hash, r.now).with(1, 0)))
	r.put(holder, "0")
	r.await(call, Move)
}

type countingContext struct {
	context.Context
	asked *int
}

func (c countingContext) Err() error {
	*c.asked++
	return c.Context.Err()
}

const longLine = 50_000

func TestALongLineIsLookedAtSeldomAndStillCancelled(t *testing.T) {
	const patrols = 4
	r, asked := pooledRig(t), 0
	r.start(context.Background(), "0")
	ctx, cancel := context.WithCancel(context.Background())
	r.line(countingContext{ctx, &asked}, longLine)
	asked = 0
	for range patrols {
		r.Advance(r.now + patrolInterval)
	}
	if asked > longLine {
		t.Errorf("%d patrols asked %d calls %d times", patrols, longLine, asked)
	}
	cancel()
	if r.Advance(r.now + time.Second); r.turns.Len() != longLine {
		t.Errorf("%d of %d cancelled calls have ended", r.turns.Len(), longLine)
	}
}

func TestCloseEndsALongLineAtOnce(t *testing.T) {
	r := pooledRig(t)
	r.Suspend()
	r.line(context.Background(), longLine)
	r.Advance(r.now + time.Second)
	if r.Close(); r.turns.Len() != longLine {
		t.Errorf("%d of %d calls have ended", r.turns.Len(), longLine)
	}
}

func TestAShortLineIsLookedAtSoonAfterALongOne(t *testing.T) {
	r := pooledRig(t)
	r.line(context.Background(), longLine)
	r.Advance(r.now + patrolInterval)
	r.drain(longLine, time.Microsecond)
	r.Suspend()
	ctx, cancel := context.WithCancel(context.Background())
	r.line(ctx, 1)
	cancel()
	if r.Advance(r.now + patrolInterval); r.turns.Len() == 0 {
		t.Error("a cancelled call still waits")
	}
}

func TestTheFirstConflictEndsTheRestOfIntents(t *testing.T) {
	r := pooledRig(t)
	for range 2 * calmCalls {
		r.Submit(&Call{Ctx: context.Background()})
	}
	if !r.intents.resting {
		t.Fatal("intents are in use with no conflict")
	}
	before := len(r.active)
	for range 4 * calmCalls {
		call := r.writer("0", "1")
		call.Keys[1].Write = false
		r.Submit(call)
	}
	if runs := len(r.active) - before; runs > 3 {
		t.Errorf("%d runs want the lock", runs)
	}
}
