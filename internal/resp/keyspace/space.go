package keyspace

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/hdtx/hdtx/compute"
)

// maxClearedRecords is the most that Flush deletes one by one. That needs no word with the other
// compute nodes, and keeps the versions that WATCH compares.
const maxClearedRecords = 1000

// Space is a compute node's handle on the table, which any node may drop and create again.
type Space struct {
	db      *compute.DB
	table   atomic.Pointer[compute.Table]
	opening sync.Mutex
	litter  chan []byte
}

// Open creates the table if need be.
func Open(ctx context.Context, db *compute.DB) (*Space, error) {
	s := &Space{db: db, litter: make(chan []byte, sweepBatch)}
	return s, s.Reopen(ctx, nil)
}

// Table returns the table as last seen.
func (s *Space) Table() *compute.Table { return s.table.Load() }

// Reopen replaces a table that has given compute.ErrTableNotFound.
func (s *Space) Reopen(ctx context.Context, dropped *compute.Table) error {
	s.opening.Lock()
	defer s.opening.Unlock()
	if s.Table() != dropped {
		return nil
	}
	table, err := s.db.CreateTableIfNotExists(ctx, TableName)
	if err != nil {
		return fmt.Errorf("open table %s: %w", TableName, err)
	}
	s.table.Store(table)
	return nil
}

// WithTable calls fn, and again with the new table if it finds that its own was dropped.
func (s *Space) WithTable(ctx context.Context, fn func(*compute.Table) error) error {
	for {
		table := s.Table()
		if err := fn(table); !errors.Is(err, compute.ErrTableNotFound) {
			return err
		}
		if err := s.Reopen(ctx, table); err != nil {
			return err
		}
	}
}

// Flush deletes every key, atomically.
func (s *Space) Flush(ctx context.Context) error {
	err := s.update(ctx, func(t *Tx) error { return t.Clear(maxClearedRecords) })
	if !errors.Is(err, compute.ErrTooLarge) {
		return err
	}
	table := s.Table()
	// A table that is not found has just been flushed by someone else.
	if err := s.db.DropTable(ctx, TableName); err != nil && !errors.Is(err, compute.ErrTableNotFound) {
		return err
	}
	// The flush has taken effect whether or not this works, and the next command tries again.
	_ = s.Reopen(ctx, table)
	return nil
}

// Committed passes to the sweeper the expired keys and deleted hashes that a transaction came across.
func (s *Space) Committed(t *Tx) {
	for _, key := range t.litter {
		select {
		case s.litter <- bytes.Clone(key):
		default:
		}
	}
	t.litter = t.litter[:0]
}

func (s *Space) update(ctx context.Context, fn func(*Tx) error) error {
	var t Tx
	return s.WithTable(ctx, func(table *compute.Table) error {
		return s.db.Update(ctx, func(tx *compute.Tx) error {
			t.Begin(tx, table)
			return fn(&t)
		})
	})
}
