package compute

import (
	"context"
	"errors"

	"github.com/hdtx/hdtx/internal/store"
)

// A loader's batch is about as large as fits a worker's log ring.
const (
	loaderRecords = 256
	loaderBytes   = 1 << 20
)

// Loader puts many records quickly. It commits them in order, in batches that are each one
// transaction, while the caller goes on. Other transactions may run meanwhile. One goroutine uses it.
type Loader struct {
	ctx              context.Context
	table            *Table
	filling, sending batch
	job              Job
	done             chan error
	inFlight         bool
	err              error
}

// batch is keys and values, one after another.
type batch struct {
	bytes []byte
	ends  []int
}

// NewLoader returns a loader for the table. It must be closed.
func (t *Table) NewLoader(ctx context.Context) *Loader {
	l := &Loader{ctx: ctx, table: t, done: make(chan error, 1)}
	l.job.Run, l.job.Done = l.putBatch, func(err error) { l.done <- err }
	return l
}

var errLoaderClosed = errors.New("the loader is closed")

// Put copies a record into the current batch. An error may be that of an earlier batch: then the
// batches before that one are stored, no later one is, and every further call fails.
func (l *Loader) Put(key, value []byte) error {
	if l.err != nil {
		return l.err
	}
	if err := store.CheckSizes(key, value); err != nil {
		return err
	}
	b := &l.filling
	b.bytes = append(append(b.bytes, key...), value...)
	if b.ends = append(b.ends, len(b.bytes)-len(value), len(b.bytes)); len(b.ends) >= 2*loaderRecords || len(b.bytes) >= loaderBytes {
		l.send()
	}
	return l.err
}

// Close stores what is left and waits for it.
func (l *Loader) Close() error {
	l.send()
	if l.wait(); l.err == nil || errors.Is(l.err, errLoaderClosed) {
		l.err = errLoaderClosed
		return nil
	}
	return l.err
}

func (l *Loader) wait() {
	if l.inFlight {
		l.inFlight, l.err = false, <-l.done
	}
}

func (l *Loader) send() {
	if l.wait(); l.err == nil && len(l.filling.ends) > 0 {
		l.sending, l.filling = l.filling, batch{l.sending.bytes[:0], l.sending.ends[:0]}
		l.inFlight = true
		l.table.db.Submit(l.ctx, &l.job)
	}
}

func (l *Loader) putBatch(tx *Tx) error {
	b, start := &l.sending, 0
	for i := 0; i < len(b.ends); start, i = b.ends[i+1], i+2 {
		if err := tx.Put(l.table, b.bytes[start:b.ends[i]], b.bytes[b.ends[i]:b.ends[i+1]]); err != nil {
			return err
		}
	}
	return nil
}
