// Package compute is hdtx's Go API: tables of keys and values with strictly serializable
// transactions, in an embedded store or in a cluster of memory nodes.
//
// [Open] a [DB], get a [Table], and run transactions with [DB.Update] and [DB.View].
// For the highest rates, declare a transaction's keys in a [Job] and [DB.Submit] it.
// A DB and its tables are safe for any number of goroutines.
package compute

import (
	"context"
	"sync"
	"time"

	"github.com/hdtx/hdtx/internal/store"
)

// DB is a compute node: a few workers that run transactions against the memory nodes.
type DB struct {
	pool   *pool
	member membership

	closeOnce sync.Once
	closeErr  error
	closed    chan struct{}
}

// membership is the DB's place in its cluster.
type membership interface {
	// Barrier returns once every attached compute node, this one too, has run Refresh or been fenced.
	Barrier(ctx context.Context) error
	// Leave suspends the workers and detaches. clean says that they hold no lock, pin or unfinished entry.
	Leave(clean bool) error
}

func newDB(p *pool, member membership) *DB {
	db := &DB{pool: p, member: member, closed: make(chan struct{})}
	p.barrier = member.Barrier
	// Finish any drop that a crash cut short. If this fails too, the next Open tries again.
	go func() { _ = p.task(p.ctx, (*store.Task).ReclaimDropped) }()
	return db
}

// drainTime is how long Close waits for commits in flight. After that, recovery finishes them.
const drainTime = 5 * time.Second

// Close ends the compute node. Transactions that have not begun to commit fail with [ErrClosed].
// Other compute nodes are not disturbed. Closing again does nothing.
func (db *DB) Close() error { return db.closeWithin(drainTime) }

func (db *DB) closeWithin(patience time.Duration) error {
	db.closeOnce.Do(func() {
		db.closeErr = db.member.Leave(db.pool.drain(patience))
		db.pool.stop()
		close(db.closed)
	})
	return db.closeErr
}

// Done is closed once the DB is. An embedded store closes itself when as many of its memory nodes
// have failed as it has replicas, as on a full disk. [DB.Close] then returns the cause.
func (db *DB) Done() <-chan struct{} { return db.closed }

// Stats counts what a compute node has done since Open, background work included.
type Stats struct {
	// Commits and Rollbacks count transactions that ended without and with an error.
	Commits, Rollbacks uint64
	// Retries counts attempts that lost a race.
	Retries uint64
	// Rounds counts the round trips that committed transactions waited for.
	Rounds uint64
	// Requests counts all that was sent to memory nodes, Atomics the atomics among them, and Bytes their payload.
	Requests, Atomics, Bytes uint64
	// Repairs counts corrupt objects that were rewritten from a good replica.
	Repairs uint64
}

// Stats returns the totals so far.
func (db *DB) Stats() Stats {
	var total Stats
	for _, w := range db.pool.workers {
		s := w.stats()
		total.Commits += s.Commits
		total.Rollbacks += s.Rollbacks
		total.Retries += s.Retries
		total.Rounds += s.Rounds
		total.Requests += s.Requests
		total.Atomics += s.Atomics
		total.Bytes += s.Bytes
		total.Repairs += s.Repairs
	}
	return total
}

// result runs work as a task of the DB and returns what it found.
func result[T any](ctx context.Context, db *DB, work func(*store.Task) (T, error)) (T, error) {
	var found, zero T
	err := db.pool.task(ctx, func(k *store.Task) (err error) {
		found, err = work(k)
		return err
	})
	if err != nil {
		return zero, err
	}
	return found, nil
}
