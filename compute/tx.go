package compute

import (
	"errors"
	"iter"

	"github.com/hdtx/hdtx/internal/store"
)

// Tx is a transaction in progress. It belongs to the callback that was given it, on that
// goroutine, until the callback returns. So do the bytes that it returns, which must not be
// changed. It copies the bytes that it is given, and sees its own writes.
//
// Return any error but [ErrNotFound] from the callback: it may be the sign that the transaction
// has to run again. A write that fails fails the transaction, even if its error is ignored.
type Tx struct {
	call *call
	txn  *store.Txn // nil outside the callback
}

// Key names a record.
type Key struct {
	Table *Table
	Key   []byte
	// Write says that the record will be written, so that it is locked as it is read.
	Write bool
}

func (tx *Tx) check(t *Table, write bool) error {
	switch {
	case tx.txn == nil:
		return ErrTxDone
	case t == nil || t.db != tx.call.db:
		return tx.txn.Fail(errForeignTable)
	case write && tx.call.ReadOnly:
		return tx.txn.Fail(ErrReadOnly)
	}
	return nil
}

// Get returns a key's value, or [ErrNotFound].
func (tx *Tx) Get(t *Table, key []byte) ([]byte, error) { return tx.get(t, key, false) }

// GetForUpdate is Get for a key that will be written. It locks the record as it reads it,
// which saves a round trip at commit and makes a retry unlikely.
func (tx *Tx) GetForUpdate(t *Table, key []byte) ([]byte, error) { return tx.get(t, key, true) }

func (tx *Tx) get(t *Table, key []byte, forUpdate bool) ([]byte, error) {
	if err := tx.check(t, forUpdate); err != nil {
		return nil, err
	}
	for {
		if value, ready, err := tx.txn.Get(t.stored, key, forUpdate); ready {
			return value, err
		}
		tx.fetch()
	}
}

// Fetch reads many keys in one round trip, so that Get finds them without waiting. Absent keys are no error.
func (tx *Tx) Fetch(keys ...Key) error {
	allReady := true
	for _, k := range keys {
		if err := tx.check(k.Table, k.Write); err != nil {
			return err
		}
		ready, err := tx.txn.Want(k.Table.stored, k.Key, k.Write)
		if err != nil {
			return err
		}
		allReady = allReady && ready
	}
	if !allReady {
		tx.fetch()
	}
	return tx.Err()
}

// Put sets a key's value. It never waits: keys that were not read are looked up together at commit.
func (tx *Tx) Put(t *Table, key, value []byte) error {
	if err := tx.check(t, true); err != nil {
		return err
	}
	return tx.txn.Put(t.stored, key, value)
}

// Delete removes a key, if the table has it. Like Put, it never waits.
func (tx *Tx) Delete(t *Table, key []byte) error {
	if err := tx.check(t, true); err != nil {
		return err
	}
	return tx.txn.Delete(t.stored, key)
}

// Err returns the error that has failed the transaction, if any.
func (tx *Tx) Err() error {
	if tx.txn == nil {
		return ErrTxDone
	}
	return tx.txn.Problem()
}

// iterationBuckets is how much of an index All reads at once: a few thousand keys.
const iterationBuckets = 255

// All iterates over a table, in no order, as serializably as Get: a key that another transaction
// adds is a conflict. A key that the loop itself adds may or may not be yielded. Each record counts
// towards the limits, a few thousand ahead of the loop; see [Table.All] for larger tables. An error ends the loop, is then in
// [Tx.Err], and fails the transaction.
func (tx *Tx) All(t *Table) iter.Seq2[[]byte, []byte] {
	return func(yield func(key, value []byte) bool) {
		for at := store.Cursor(0); at != store.End && tx.check(t, false) == nil && tx.Err() == nil; {
			records, next, err := tx.scan(t, at, store.End, iterationBuckets)
			if err != nil {
				if tx.Err() == nil {
					_ = tx.txn.Fail(err)
				}
				return
			}
			for key, value := range records {
				if !yield(key, value) {
					return
				}
			}
			at = next
		}
	}
}

func (tx *Tx) scan(t *Table, from, to store.Cursor, buckets int) (iter.Seq2[[]byte, []byte], store.Cursor, error) {
	scan := tx.txn.Scan(t.stored, from, to, buckets)
	tx.fetch()
	return tx.txn.Scanned(scan)
}

// Version identifies the state of a key, absence included. It is valid on any compute node.
type Version struct{ stored store.Version }

// Version returns the version of a key as the transaction found it, before its own writes.
func (tx *Tx) Version(t *Table, key []byte) (Version, error) {
	v, _, err := tx.version(t, key, Version{})
	return v, err
}

// Changed reports whether another transaction has written, created or deleted a key since it had
// version v, even if the value is the same again. It never misses a change. It may report one that
// did not happen only if the key is absent and many keys near it have been deleted and replaced,
// if its value is over 16 KiB and was moved to make room, or if its table has been sealed since.
func (tx *Tx) Changed(t *Table, key []byte, v Version) (bool, error) {
	_, changed, err := tx.version(t, key, v)
	return changed, err
}

// errAlone fails a transaction that several jobs share, so that each runs by itself.
var errAlone = errors.New("the transaction must run again")

func (tx *Tx) version(t *Table, key []byte, since Version) (Version, bool, error) {
	if err := tx.check(t, false); err != nil {
		return Version{}, false, err
	}
	if tx.call.Shared() { // What the jobs before this one wrote has no version yet.
		return Version{}, false, tx.txn.Fail(errAlone)
	}
	for {
		if v, changed, ready, err := tx.txn.Version(t.stored, key, since.stored); ready {
			return Version{v}, changed, err
		}
		tx.fetch()
	}
}
