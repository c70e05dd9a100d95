package compute_test

import (
	"context"
	"encoding/binary"
	"errors"
	"testing"
	"time"

	"github.com/hdtx/hdtx/compute"
)

var background = context.Background()

// throwAway opens a store in memory, by default on three nodes with two replicas.
func throwAway(t testing.TB, change ...func(*compute.Options)) *compute.DB {
	t.Helper()
	options := compute.Options{Durability: "memory", Nodes: 3, Replicas: 2, Size: 256 << 20, Workers: 1}
	for _, c := range change {
		c(&options)
	}
	db, err := compute.Open(background, options)
	check(t, err)
	t.Cleanup(func() { check(t, db.Close()) })
	return db
}

func twoWorkers(o *compute.Options) { o.Workers = 2 }

func onePool(size int64) func(*compute.Options) {
	return func(o *compute.Options) { o.Nodes, o.Replicas, o.Size = 1, 1, size }
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t testing.TB, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got error %v, want %v", err, want)
	}
}

func newTable(t testing.TB, db *compute.DB, name string) *compute.Table {
	t.Helper()
	table, err := db.CreateTable(background, name)
	check(t, err)
	return table
}

func number(n int) []byte { return binary.LittleEndian.AppendUint64(nil, uint64(n)) }

func asNumber(b []byte) int {
	if b == nil {
		return 0
	}
	return int(binary.LittleEndian.Uint64(b))
}

func put(t testing.TB, db *compute.DB, table *compute.Table, key, value []byte) {
	t.Helper()
	check(t, db.Update(background, func(tx *compute.Tx) error { return tx.Put(table, key, value) }))
}

// get returns nil for an absent key.
func get(t testing.TB, db *compute.DB, table *compute.Table, key []byte) (value []byte) {
	t.Helper()
	check(t, db.View(background, func(tx *compute.Tx) error {
		found, err := tx.Get(table, key)
		if value = nil; err == nil {
			value = append([]byte{}, found...)
		} else if errors.Is(err, compute.ErrNotFound) {
			return nil
		}
		return err
	}))
	return value
}

// add changes a counter that may be absent.
func add(tx *compute.Tx, table *compute.Table, key []byte, delta int) error {
	value, err := tx.GetForUpdate(table, key)
	if err != nil && !errors.Is(err, compute.ErrNotFound) {
		return err
	}
	return tx.Put(table, key, number(asNumber(value)+delta))
}

// fill stores the same value under the keys 0 to n-1.
func fill(t testing.TB, table *compute.Table, n int, value []byte) {
	t.Helper()
	loader := table.NewLoader(background)
	for i := range n {
		check(t, loader.Put(number(i), value))
	}
	check(t, loader.Close())
}

// runJob submits a job and waits for it.
func runJob(db *compute.DB, job *compute.Job) error {
	done := make(chan error, 1)
	job.Done = func(err error) { done <- err }
	db.Submit(background, job)
	return <-done
}

// sound fails the test unless Check finds nothing.
func sound(t testing.TB, db *compute.DB) compute.CheckReport {
	t.Helper()
	report, err := db.Check(background)
	check(t, err)
	if len(report.Problems)+len(report.Repaired) > 0 {
		t.Fatalf("check found %q and repaired %q", report.Problems, report.Repaired)
	}
	return report
}

// settle waits until the workers have no background work left.
func settle(db *compute.DB) {
	for before := (compute.Stats{}); before != db.Stats(); time.Sleep(5 * time.Millisecond) {
		before = db.Stats()
	}
}
