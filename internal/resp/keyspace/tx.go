package keyspace

import (
	"bytes"
	"errors"
	"fmt"
	"time"

	"github.com/hdtx/hdtx/compute"
)

// maxLitter bounds what one transaction reports to the sweeper, whose scan finds the rest.
const maxLitter = 64

// Clock reads the time once, when first asked, so that no key expires within a transaction.
type Clock struct{ now int64 }

// Now returns Unix milliseconds.
func (c *Clock) Now() int64 {
	if c.now == 0 {
		c.now = time.Now().UnixMilli()
	}
	return c.now
}

// Passed reports whether a key with this deadline has expired.
func (c *Clock) Passed(deadline int64) bool { return deadline != 0 && c.Now() > deadline }

// Tx reads and writes Redis keys in a transaction. It keeps its buffers from one Begin to the next.
// A write takes the Entry that Load returned for the key, and makes it out of date.
type Tx struct {
	Clock

	tx     *compute.Tx
	table  *compute.Table
	record []byte
	hash   HashValue
	litter [][]byte // keys of records for the sweeper, which last until Committed
}

// Begin starts an attempt.
func (t *Tx) Begin(tx *compute.Tx, table *compute.Table) {
	t.Clock, t.tx, t.table, t.litter = Clock{}, tx, table, t.litter[:0]
}

// Load reads a key.
func (t *Tx) Load(key []byte) (Entry, error) {
	e := Entry{key: RecordKey(key)}
	value, err := t.tx.Get(t.table, e.key)
	if err != nil {
		if errors.Is(err, compute.ErrNotFound) {
			err = nil
		}
		return e, err
	}
	if e.decode(value, &t.Clock); e.expired {
		t.report(e.key)
	}
	return e, nil
}

// SetString replaces a key's value.
func (t *Tx) SetString(e *Entry, value []byte, deadline int64) error {
	return t.replace(e, tagString, deadline, value)
}

// SetDeadline changes when a String or a Hash expires.
func (t *Tx) SetDeadline(e *Entry, deadline int64) error {
	return t.put(e.key, e.tag, deadline, e.Value)
}

// Delete removes a key. For one that does not exist it writes nothing, so that no WATCH sees a change.
func (t *Tx) Delete(e *Entry) error {
	if !e.Exists() && !e.expired {
		return nil
	}
	if err := t.disown(e); err != nil {
		return err
	}
	return t.tx.Delete(t.table, e.key)
}

// Rename moves a String or a Hash to another key.
func (t *Tx) Rename(from, to *Entry) error {
	if err := t.replace(to, from.tag, from.Deadline, from.Value); err != nil {
		return err
	}
	return t.tx.Delete(t.table, from.key)
}

// Copy copies a String or a Hash to another key.
func (t *Tx) Copy(from, to *Entry) error {
	body := from.Value
	if from.head != nil {
		var err error
		if body, err = t.Hash(from).copyPages(); err != nil {
			return err
		}
	}
	return t.replace(to, from.tag, from.Deadline, body)
}

// Keys calls visit for every key, serializably.
func (t *Tx) Keys(visit func(key []byte, kind Kind)) error {
	for key, value := range t.tx.All(t.table) {
		if key, kind := Live(compute.Record{Key: key, Value: value}, &t.Clock); kind != None {
			visit(key, kind)
		}
	}
	return t.tx.Err()
}

// Clear deletes every record, or fails with compute.ErrTooLarge if there are more than limit.
func (t *Tx) Clear(limit int) error {
	var keys [][]byte
	for key := range t.tx.All(t.table) {
		if len(keys) == limit {
			return fmt.Errorf("%w: more than %d records", compute.ErrTooLarge, limit)
		}
		keys = append(keys, key)
	}
	if err := t.tx.Err(); err != nil {
		return err
	}
	for _, key := range keys {
		if err := t.tx.Delete(t.table, key); err != nil {
			return err
		}
	}
	return nil
}

func (t *Tx) replace(e *Entry, tag byte, deadline int64, body []byte) error {
	if err := t.disown(e); err != nil {
		return err
	}
	return t.put(e.key, tag, deadline, body)
}

func (t *Tx) put(key []byte, tag byte, deadline int64, body []byte) error {
	t.record = appendRecord(t.record[:0], tag, deadline, body)
	return t.tx.Put(t.table, key, t.record)
}

// disown leaves the pages of a hash to the sweeper, so that deleting it costs the same at any size.
// The record itself is about to be replaced or deleted, so the sweeper need not hear that it had expired.
func (t *Tx) disown(e *Entry) error {
	if last := len(t.litter) - 1; last >= 0 && bytes.Equal(t.litter[last], e.key) {
		t.litter = t.litter[:last]
	}
	if e.head == nil {
		return nil
	}
	key := append([]byte{reserved, orphanMarker}, e.head[:idSize]...)
	t.report(key)
	return t.tx.Put(t.table, key, e.head)
}

func (t *Tx) report(key []byte) {
	if len(t.litter) < maxLitter {
		t.litter = append(t.litter, key)
	}
}
