// Package benchtest holds what the tests of the workloads share.
package benchtest

import (
	"testing"

	"github.com/hdtx/hdtx/bench"
	"github.com/hdtx/hdtx/compute"
)

// Must returns v, or panics with err.
func Must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// Open returns a throw-away store with two replicas, which is closed when the test ends.
func Open(t *testing.T) *compute.DB {
	t.Helper()
	db, err := compute.Open(t.Context(), compute.Options{Durability: compute.Memory, Replicas: 2, Size: 256 << 20, Workers: 1})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := db.Close(); err != nil {
			t.Error(err)
		}
	})
	return db
}

// Load loads a workload unless the store has it, and checks it.
func Load(t *testing.T, db *compute.DB, w bench.Workload) {
	t.Helper()
	if _, err := bench.Run(t.Context(), db, w, bench.Config{}); err != nil {
		t.Fatal(err)
	}
}
