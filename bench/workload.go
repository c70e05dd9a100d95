// Package bench loads a workload into a store, drives it in a closed loop, checks the
// result and reports. It and the workloads under it use only the public compute API.
package bench

import (
	"context"
	"errors"
	"fmt"

	"github.com/hdtx/hdtx/compute"
)

// ErrRollback is returned, bare, by a transaction whose logic asks for a rollback.
var ErrRollback = errors.New("rolled back by the workload")

// ErrInconsistent is wrapped by the error of a check that found the data wrong.
var ErrInconsistent = errors.New("check failed")

// Inconsistent returns an error that wraps [ErrInconsistent].
func Inconsistent(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInconsistent, fmt.Sprintf(format, args...))
}

// Workload is a data set, a mix of transactions on it, and a check.
type Workload interface {
	Spec() Spec
	// Load fills the empty tables.
	Load(l *Loader, r *Rand)
	NewClient(Seat) Client
	// Check reads the tables while nobody writes them.
	Check(ctx context.Context, ledger *Ledger) error
}

// Spec describes a workload.
type Spec struct {
	Name string
	// Dataset names the size of the data. Runs share tables only if it is equal.
	Dataset string
	// Types names the kinds of transaction, by the index that [Client.Next] returns.
	Types  []string
	Tables []Table
	// Records and Bytes estimate the load: how many records, and the size of their keys and values.
	Records, Bytes int64
	// Growth is the most pool memory, in bytes, that one worker is expected to fill in a second.
	Growth int64
	// Clients is the concurrency that suits one worker.
	Clients int
}

// Table is one table of a workload.
type Table struct {
	Name string
	// Handle is set before Load, NewClient or Check is called.
	Handle **compute.Table
	// Sealed tables are made immutable after the load.
	Sealed bool
}

// Seat tells a client from all others that ever ran on the same tables.
type Seat struct {
	// Run counts the runs since the load, in all processes, from 1.
	Run int
	// Index is below Clients, the number of clients in this run.
	Index, Clients int
	Rand           Rand
}

// Client issues one transaction at a time. Its methods must not allocate.
type Client interface {
	// Next draws a transaction, sets the job's Keys, ReadOnly and Priority, and returns its type.
	Next(job *compute.Job) int
	// Run executes that transaction. It is called again, on the same input, after a conflict.
	Run(tx *compute.Tx) error
	// Tally adds the effect of the last Run to sums.
	Tally(sums *Sums)
}

// Sums are totals whose meaning the workload chooses.
type Sums [4]int64

// Ledger is what clients were told since the load, in all processes.
type Ledger struct {
	// Each true sum lies from Low to High. They differ by the commits whose outcome is unknown.
	Low, High Sums
	// Incomplete is set once a process has died with totals that it had not recorded.
	Incomplete bool
	// Commits and Rollbacks count by type.
	Commits, Rollbacks [maxTypes]uint64
}

const maxTypes = 8

// Expect checks that a change found in the tables agrees with one of the sums.
func (l *Ledger) Expect(sum int, found int64, what string) error {
	low, high := l.Low[sum], l.High[sum]
	switch {
	case l.Incomplete || low <= found && found <= high:
		return nil
	case low == high:
		return Inconsistent("%s changed by %d, but clients were told of %d", what, found, low)
	}
	return Inconsistent("%s changed by %d, but clients were told of %d to %d", what, found, low, high)
}

// addUnknown widens the ledger by an effect that may or may not have happened.
func (l *Ledger) addUnknown(effect *Sums) {
	for i, n := range effect {
		l.Low[i] += min(n, 0)
		l.High[i] += max(n, 0)
	}
}

func (l *Ledger) add(other *Ledger) {
	for i := range l.Low {
		l.Low[i] += other.Low[i]
		l.High[i] += other.High[i]
	}
	for i := range l.Commits {
		l.Commits[i] += other.Commits[i]
		l.Rollbacks[i] += other.Rollbacks[i]
	}
}
