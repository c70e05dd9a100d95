package engine

import (
	"context"
	"testing"
	"time"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/fabric/local"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/persist"
	"github.com/hdtx/hdtx/internal/placement"
	"github.com/hdtx/hdtx/internal/store"
	"github.com/hdtx/hdtx/memnode"
)

// rig steps one worker by hand, against one memory node.
type rig struct {
	*Worker
	t     *testing.T
	node  *memnode.Node
	table *store.Table
	epoch uint64
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func newRig(t *testing.T) *rig {
	r := &rig{Worker: New(Options{CacheBytes: 1 << 20}), t: t}
	r.node = must(memnode.Open(memnode.Options{Size: layout.MinData, Durability: persist.Memory, Manual: true}))
	t.Cleanup(func() { r.Stop(); _ = r.node.Close() })
	r.SetTime(24 * time.Hour)
	r.nextEpoch(nil)
	r.Store.Go(func(k *store.Task) (err error) { r.table, err = k.CreateTable("t", false); return err }, func(error) {})
	r.until(func() bool { return r.table != nil })
	return r
}

func (r *rig) nextEpoch(verdicts fcp.Verdicts) {
	r.epoch++
	ctx, control := context.Background(), r.node.Connect()
	info := must(control.Fence(ctx, r.epoch))
	grant := must(control.Attach(ctx, r.epoch, 1))[0]
	endpoint := local.NewEndpoint(local.Options{Hosts: func(string) (fabric.Host, error) { return r.node.Host(), nil }})
	r.t.Cleanup(func() { _ = endpoint.Close() })
	config := &placement.Config{
		Epoch: r.epoch, Seed: 1, Replicas: 1, PartitionSize: layout.MinData, Nodes: []placement.Node{{ID: info.ID, Region: info.Region}},
		Partitions: []placement.Partition{{Copies: []placement.Copy{{}}}},
	}
	links := []fcp.Link{{Conn: must(endpoint.Connect(ctx, "", grant.Token)), Ring: grant.Ring}}
	r.Resume(fcp.Attachment{Config: config, Endpoint: endpoint, Links: links, Session: r.epoch}, verdicts, func(int, error) {})
}

func (r *rig) until(done func() bool) {
	r.t.Helper()
	for steps := 0; !done(); steps++ {
		if steps == 1000 {
			r.t.Fatal("the worker is stuck")
		}
		r.Flush()
		r.Poll()
		r.Advance(r.now + time.Microsecond)
	}
}

// settle takes some round trips while the clock stands still.
func (r *rig) settle() {
	for range 10 {
		r.Flush()
		r.Poll()
		r.Advance(r.now)
	}
}

func (r *rig) await(call *Call, step Step) {
	r.t.Helper()
	r.until(func() bool { return r.turns.Len() > 0 })
	if turn, _ := r.NextTurn(); turn != (Turn{call, step}) {
		r.t.Fatalf("got step %d (%v), want %d", turn.Step, turn.Call.Err, step)
	}
}

func (r *rig) start(ctx context.Context, keys ...string) *Call {
	call := &Call{Ctx: ctx}
	for _, key := range keys {
		call.Keys = append(call.Keys, Key{Table: r.table, Key: []byte(key), Write: true})
	}
	r.Submit(call)
	r.await(call, Start)
	return call
}

func (r *rig) put(call *Call, keys ...string) {
	for _, key := range keys {
		if err := call.Txn().Put(r.table, []byte(key), nil); err != nil {
			r.t.Fatal(err)
		}
	}
	r.Return(call, nil)
}

func TestACallCancelledAfterRecoveryCommittedItIsToldSo(t *testing.T) {
	r := newRig(t)
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	call := r.start(ctx)
	r.put(call, "k")
	r.until(call.Txn().Deciding)
	r.nextEpoch(func(uint64, uint64, uint32, uint64) fcp.Verdict { return fcp.Committed })
	cancel()
	r.Advance(r.now + time.Second)
	if r.await(call, End); call.Err != nil {
		t.Fatalf("a committed transaction was reported as %v", call.Err)
	}
}

func TestRefreshEndsWhileACommitAwaitsTheNextEpoch(t *testing.T) {
	r := newRig(t)
	call := r.start(context.Background())
	r.put(call, "k")
	r.until(call.Txn().Deciding)
	refreshed := false
	if r.Store.Refresh(func() { refreshed = true }); refreshed {
		t.Fatal("the refresh did not wait for the commit")
	}
	if r.Suspend(); !refreshed {
		t.Fatal("the refresh waits for an epoch that may be waiting for it")
	}
}

// Each holds one key and then asks for the other's. The clock hardly moves, so no timer can help.
func TestALocalDeadlockIsBrokenAtOnce(t *testing.T) {
	r := newRig(t)
	load := r.start(context.Background())
	r.put(load, "a", "b")
	r.await(load, End)
	calls := []*Call{r.start(context.Background(), "a"), r.start(context.Background(), "b")}
	for i, key := range []string{"b", "a"} {
		must(calls[i].Txn().Want(r.table, []byte(key), true))
		if r.Fetch(calls[i]) {
			t.Fatal("a held lock was granted")
		}
	}
	r.settle()
	if turn, ok := r.NextTurn(); !ok || turn.Step != Continue {
		t.Fatal("neither transaction goes on")
	}
}
