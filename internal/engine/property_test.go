package engine

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/store"
)

// juggler steps a worker at random, so that a cancellation, a blocked callback, a lapsed lease or Close meets
// a run in every state. Each call appends its own name to a few keys, which thereby record who committed.
type juggler struct {
	*rig
	random  *rand.Rand
	calls   []*juggled
	holding []*juggled // they have the turn
	spare   []*Call    // that can start early
	open    int
	updates int // of every six calls, how many are like Update
}

type juggled struct {
	*Call
	name    byte
	cancel  func()
	keys    []string
	outcome error // that its callback chooses
	at      int   // in keys
	early   bool
	ended   bool
}

const juggledKeys = 12 // The last two start absent.

var errChosen, errFatal = errors.New("the callback's own error"), errors.New("an error that fails the transaction")

func (j *juggler) submit() {
	c := &juggled{Call: &Call{}, name: byte(len(j.calls))}
	if c.Reusable = j.random.IntN(6) < j.updates; c.Reusable && len(j.spare) > 0 {
		c.Call, j.spare = j.spare[0], j.spare[1:]
	}
	c.Owner, c.Priority = c, j.random.IntN(20) == 0
	c.Ctx, c.cancel = context.WithCancel(context.Background())
	for range 1 + j.random.IntN(3) {
		key := strconv.Itoa(j.random.IntN(1 + j.random.IntN(juggledKeys)))
		if j.random.IntN(8) == 0 {
			key = strconv.Itoa(juggledKeys - 1)
		}
		if slices.Contains(c.keys, key) {
			continue
		}
		if c.keys = append(c.keys, key); !c.Reusable && j.random.IntN(5) > 0 {
			c.Keys = append(c.Keys, Key{Table: j.table, Key: []byte(key), Write: j.random.IntN(10) > 0})
		}
	}
	if j.random.IntN(8) == 0 { // It fills a run, so that others wait in a chain of them.
		c.Keys = slices.Repeat(c.Keys, maxRunKeys/2)
	}
	if roll := j.random.IntN(20); roll < 2 {
		c.outcome = []error{errChosen, errFatal}[roll]
	}
	j.calls, j.open = append(j.calls, c), j.open+1
	if c.early = c.Reusable && c.StartEarly(); c.early {
		j.holding = append(j.holding, c)
	} else {
		j.Submit(c.Call)
	}
}

// work goes on with a callback until it hands the turn back.
func (j *juggler) work(c *juggled) {
	adopt := func() {
		if c.early {
			c.early = false
			j.Adopt(c.Call)
		}
	}
	var err error
	for txn := c.Txn(); c.at < len(c.keys) && err == nil; {
		key := []byte(c.keys[c.at])
		value, ready, problem := txn.Get(j.table, key, true)
		switch {
		case !ready:
			if adopt(); j.Fetch(c.Call) {
				j.holding = append(j.holding, c)
			}
			return
		case problem == nil || errors.Is(problem, store.ErrNotFound):
			err = txn.Put(j.table, key, append(slices.Clone(value), c.name))
			c.at++
		default:
			err = problem
		}
	}
	if err == nil && errors.Is(c.outcome, errFatal) {
		err = c.Txn().Fail(errFatal)
	} else if err == nil {
		err = c.outcome
	}
	adopt()
	j.Return(c.Call, err)
}

func (j *juggler) takeTurns() {
	for turn, ok := j.NextTurn(); ok; turn, ok = j.NextTurn() {
		c := turn.Call.Owner.(*juggled)
		if c.ended || slices.Contains(j.holding, c) {
			j.t.Fatalf("call %d got step %d out of turn", c.name, turn.Step)
		}
		if turn.Step == Start {
			c.at = 0
		}
		if turn.Step != End {
			j.holding = append(j.holding, c)
			continue
		}
		excused := c.Ctx.Err() != nil || j.closed
		if !errors.Is(c.Err, c.outcome) && (!excused || !isAny(c.Err, context.Canceled, ErrClosed, fcp.ErrUnknownOutcome)) {
			j.t.Fatalf("call %d ended with %v, want %v", c.name, c.Err, c.outcome)
		}
		c.ended, c.outcome, j.open = true, c.Err, j.open-1
		if c.Reusable {
			j.spare = append(j.spare, c.Call)
		}
	}
}

func isAny(err error, targets ...error) bool {
	return slices.ContainsFunc(targets, func(target error) bool { return errors.Is(err, target) })
}

func (j *juggler) step(elapsed time.Duration, blocked int) {
	j.Flush()
	j.Poll()
	j.Advance(j.now + elapsed)
	j.takeTurns()
	for len(j.holding) > blocked {
		i := j.random.IntN(len(j.holding))
		c := j.holding[i]
		j.holding = slices.Delete(j.holding, i, i+1)
		j.work(c)
		j.takeTurns()
	}
}

func (j *juggler) juggle(closes bool) {
	for len(j.calls) < 120 {
		switch roll := j.random.IntN(100); {
		case roll < 15:
			for range 1 + j.random.IntN(8) {
				j.submit()
			}
		case roll < 20 && len(j.calls) > 0:
			j.calls[len(j.calls)-1-j.random.IntN(min(len(j.calls), 10))].cancel()
		case roll < 22:
			j.SetLease(j.now - 1)
		case roll < 32:
			j.SetLease(fcp.Never)
		case roll < 34:
			j.Shrink()
		case roll < 40:
			j.pool.credit = maxCredit
		case roll < 55:
			j.step(time.Duration(j.random.IntN(15))*time.Millisecond, j.random.IntN(3))
		default:
			j.step(10*time.Microsecond, j.random.IntN(2))
		}
	}
	if closes {
		j.Close()
	}
	j.SetLease(fcp.Never)
	for steps := 0; j.open > 0 || !j.Quiet(); steps++ {
		if j.step(20*time.Microsecond, 0); steps == 100_000 {
			j.t.Fatalf("%d calls never ended", j.open)
		}
	}
	if len(j.active)+len(j.held)+len(j.gates) > 0 {
		j.t.Fatalf("%d runs, %d calls and %d gates are left over", len(j.active), len(j.held), len(j.gates))
	}
}

func (j *juggler) audit() {
	j.closed = false
	for key := range juggledKeys {
		name := strconv.Itoa(key)
		reader := j.start(context.Background(), name)
		value, _, _ := reader.Txn().Get(j.table, []byte(name), false)
		for _, c := range j.calls {
			want := 0
			if c.outcome == nil && slices.Contains(c.keys, name) {
				want = 1
			}
			if got := bytes.Count(value, []byte{c.name}); got != want && (got > 1 || !errors.Is(c.outcome, fcp.ErrUnknownOutcome)) {
				j.t.Fatalf("call %d ended with %v, and wrote key %s %d times", c.name, c.outcome, name, got)
			}
		}
		j.Return(reader, nil)
		j.await(reader, End)
	}
}

var juggledSeeds = flag.Int("seeds", 100, "seeds of TestEveryCallEndsOnceWithItsOwnOutcome")

func TestEveryCallEndsOnceWithItsOwnOutcome(t *testing.T) {
	for seed := range *juggledSeeds {
		passed := t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			j := &juggler{rig: pooledRig(t), updates: []int{1, 1, 5}[seed%3], random: rand.New(rand.NewPCG(uint64(seed), 0))}
			j.juggle(seed%4 == 0)
			j.audit()
		})
		if !passed {
			return
		}
	}
}
