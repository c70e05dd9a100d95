package compute

import (
	"context"
	"errors"
	"fmt"
	"iter"

	"github.com/hdtx/hdtx/internal/scratch"
	"github.com/hdtx/hdtx/internal/store"
)

// Cursor is a place in a table. Zero is both the start and what Scan returns at the end.
// A cursor holds nothing open, and is valid on any compute node for as long as the table exists.
type Cursor uint64

// Record is a key and its value. The bytes are the caller's, and share their memory with some other records'.
type Record struct{ Key, Value []byte }

const (
	// keysPerBucket is about how many keys a bucket of a large table holds.
	keysPerBucket = 8
	// maxScanBuckets and maxScanBytes bound one transaction and one result of a scan.
	maxScanBuckets = 512
	maxScanBytes   = 16 << 20
)

// Scan returns about limit records from a cursor on, in no order, and the cursor to go on from.
// It is not one transaction, but a whole pass returns each key that is there throughout exactly once,
// whatever else happens to the table.
func (t *Table) Scan(ctx context.Context, from Cursor, limit int) ([]Record, Cursor, error) {
	at := store.Cursor(from)
	if at >= store.End {
		return nil, 0, fmt.Errorf("cursor %d did not come from Scan", from)
	}
	var found []Record
	var copies scratch.Arena // It is never reset.
	size, to := 0, store.End
	for buckets := min(max(limit/keysPerBucket, 1), maxScanBuckets); ; {
		var batch []Record
		var next store.Cursor
		err := t.db.View(ctx, func(tx *Tx) error {
			records, end, err := tx.scan(t, at, to, buckets)
			batch, next = batch[:0], end
			for key, value := range records {
				batch = append(batch, Record{copies.Copy(key), copies.Copy(value)})
			}
			return err
		})
		switch {
		case errors.Is(err, ErrTooLarge) && buckets > 1:
			buckets = max(buckets/8, 1)
			continue
		case errors.Is(err, ErrTooLarge) && to-at > 1: // One bucket holds too many large values.
			to = at + (min(to, at|(1<<32-1)+1)-at+1)/2
			continue
		case err != nil:
			return nil, 0, err
		}
		for _, r := range batch {
			size += len(r.Key) + len(r.Value)
		}
		if found, at, to = append(found, batch...), next, store.End; at == store.End {
			return found, 0, nil
		}
		if 2*len(found) >= max(limit, 1) || size >= maxScanBytes {
			return found, Cursor(at), nil
		}
		buckets = min(2*buckets, maxScanBuckets)
	}
}

// All yields the records of a whole pass of Scan, or ends with an error.
func (t *Table) All(ctx context.Context) iter.Seq2[Record, error] {
	return func(yield func(Record, error) bool) {
		for at, limit := Cursor(0), 64; ; {
			records, next, err := t.Scan(ctx, at, limit)
			if err != nil {
				yield(Record{}, err)
				return
			}
			size := 1
			for _, r := range records {
				if size += len(r.Value); !yield(r, nil) {
					return
				}
			}
			if next == 0 {
				return
			}
			// Aim for a megabyte at a time.
			at, limit = next, min(len(records)<<20/size, maxScanBuckets*keysPerBucket/2)
		}
	}
}
