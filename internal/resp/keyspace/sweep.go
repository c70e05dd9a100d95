package keyspace

import (
	"bytes"
	"context"
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/hdtx/hdtx/compute"
)

const (
	sweepBatch = 256 // records scanned in a step, and pages freed in a transaction
	freeBatch  = 32  // keys freed in a transaction, whose locks commands may be waiting for
	freeBytes  = 1 << 20

	// After a step, the sweeper rests for a multiple of the time that the step took.
	restWhenRich     = 3    // a tenth or more of the records were freed
	restWhenVolatile = 100  // this pass or the last has seen a deadline
	restWhenStable   = 1000 // neither has

	maxRest          = 5 * time.Second
	restAfterPass    = time.Second
	restAfterFailure = 5 * time.Second
)

// Sweep frees expired keys and the pages of deleted hashes until ctx ends. It takes what commands
// report at once, and finds the rest with a slow scan, so a write with a deadline maintains no index.
// Any number of compute nodes may sweep: each record is checked again in the transaction that frees it.
func (s *Space) Sweep(ctx context.Context, log *zap.Logger) {
	scan := sweeper{space: s}
	timer := time.NewTimer(restAfterPass)
	defer timer.Stop()
	for {
		var err error
		select {
		case <-ctx.Done():
			return
		case key := <-s.litter:
			keys := [][]byte{key}
			for range len(s.litter) {
				keys = append(keys, <-s.litter)
			}
			err = s.free(ctx, keys)
		case <-timer.C:
			var rest time.Duration
			rest, err = scan.step(ctx)
			timer.Reset(rest)
		}
		if err != nil && ctx.Err() == nil {
			log.Warn("could not free expired keys", zap.Error(err))
		}
	}
}

type sweeper struct {
	space  *Space
	cursor compute.Cursor
	// Whether the current pass and the last one have seen a deadline.
	volatile, wasVolatile bool
}

// step sweeps one batch, and returns how long to rest.
func (w *sweeper) step(ctx context.Context) (time.Duration, error) {
	began := time.Now()
	var records []compute.Record
	err := w.space.WithTable(ctx, func(table *compute.Table) (err error) {
		records, w.cursor, err = table.Scan(ctx, w.cursor, sweepBatch)
		return err
	})
	var clock Clock
	var dead [][]byte
	for _, record := range records {
		var e Entry
		if _, ok := redisKey(record.Key); ok {
			e.decode(record.Value, &clock)
		}
		if e.expired || isOrphan(record.Key) {
			dead = append(dead, record.Key)
		}
		w.volatile = w.volatile || e.expired || e.Deadline != 0
	}
	if err := errors.Join(err, w.space.free(ctx, dead)); err != nil {
		return restAfterFailure, err
	}

	rest := time.Since(began)
	switch {
	case len(dead) > 0 && 10*len(dead) >= len(records):
		rest *= restWhenRich
	case w.volatile || w.wasVolatile:
		rest *= restWhenVolatile
	default:
		rest *= restWhenStable
	}
	if w.cursor == 0 {
		w.volatile, w.wasVolatile = false, w.volatile
		rest = max(rest, restAfterPass)
	}
	return min(rest, maxRest), nil
}

func isOrphan(key []byte) bool {
	return len(key) == 2+idSize && bytes.HasPrefix(key, []byte{reserved, orphanMarker})
}

// free deletes those of the given records that are dead, and then whatever that leaves behind.
func (s *Space) free(ctx context.Context, keys [][]byte) error {
	for batch := freeBatch; len(keys) > 0; {
		n := min(len(keys), batch)
		var unfinished [][]byte
		err := s.update(ctx, func(t *Tx) error {
			err := t.free(keys[:n])
			unfinished = t.litter
			return err
		})
		switch {
		case errors.Is(err, compute.ErrTooLarge) && n > 1:
			batch = 1
		case err != nil:
			return err
		default:
			keys = append(keys[n:], unfinished...)
		}
	}
	return nil
}

func (t *Tx) free(keys [][]byte) error {
	declared := make([]compute.Key, len(keys))
	for i, key := range keys {
		declared[i] = compute.Key{Table: t.table, Key: key, Write: true}
	}
	if err := t.tx.Fetch(declared...); err != nil {
		return err
	}
	for _, key := range keys {
		value, err := t.tx.Get(t.table, key)
		switch {
		case errors.Is(err, compute.ErrNotFound):
			continue
		case err != nil:
		case isOrphan(key):
			err = t.freePages(key, value)
		default:
			e := Entry{key: key}
			if e.decode(value, &t.Clock); e.expired {
				err = t.Delete(&e)
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// freePages deletes the last pages of an orphan, and reports it again if some remain.
func (t *Tx) freePages(key, value []byte) error {
	if !validHead(value) {
		return t.tx.Delete(t.table, key)
	}
	h := decodeHead(value)
	// Pages of large values go a few at a time, to stay within a transaction's size.
	count := min(max(freeBytes/(h.size/uint64(h.pages)+1), 1), sweepBatch, uint64(h.pages))
	h.size -= h.size / uint64(h.pages) * count
	for range count {
		h.pages--
		if err := t.tx.Delete(t.table, h.appendPageKey(nil, h.pages)); err != nil {
			return err
		}
	}
	if h.pages == 0 {
		return t.tx.Delete(t.table, key)
	}
	t.report(key)
	return t.tx.Put(t.table, key, h.append(nil))
}
