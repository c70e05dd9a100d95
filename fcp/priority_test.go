package fcp_test

import (
	"errors"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/fcp"
)

func TestTheThirdFailureGivesPriority(t *testing.T) {
	for failures, want := range []bool{false, false, false, true, true} {
		if got := new(fcp.Standard).Begin(nil, fcp.Attempt{Failures: failures}).Priority; got != want {
			t.Errorf("after %d failures, priority is %t", failures, got)
		}
	}
}

// A normal transaction holds a cold key, and is last in a long queue for a hot one.
func TestPriorityDoesNotWaitForAHoldersQueue(t *testing.T) {
	const queued = 60
	ctx := t.Context()
	db, err := compute.Open(ctx, compute.Options{Durability: compute.Memory, Size: 64 << 20, Workers: 1, DisableScheduler: true})
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	table, err := db.CreateTable(ctx, "test")
	if err != nil {
		t.Fatal(err)
	}
	hot, cold := compute.Key{Table: table, Key: []byte("hot"), Write: true}, compute.Key{Table: table, Key: []byte("cold"), Write: true}

	var all sync.WaitGroup
	submit := func(priority bool, done func(), keys ...compute.Key) {
		all.Add(1)
		db.Submit(ctx, &compute.Job{Keys: keys, Priority: priority, Run: func(tx *compute.Tx) (err error) {
			for _, key := range keys {
				err = errors.Join(err, tx.Put(table, key.Key, nil))
			}
			return err
		}, Done: func(err error) {
			if err != nil {
				t.Error(err)
			}
			done()
			all.Done()
		}})
	}
	var finished atomic.Int64
	var ahead int64
	// Each job is submitted from the worker, so that the order does not depend on timing.
	submit(false, func() {
		for range queued {
			submit(false, func() {
				if finished.Add(1) == 3 {
					submit(true, func() { ahead = finished.Load() }, cold)
				}
			}, hot)
		}
		submit(false, func() {}, hot, cold)
	}, hot, cold)
	if all.Wait(); ahead > queued/2 {
		t.Errorf("%d of %d transactions on another key finished before the priority one", ahead, queued)
	}
}
