package keyspace

import "github.com/hdtx/hdtx/compute"

// Watch is the state of a key at some moment.
type Watch struct {
	// Key is the key of the record.
	Key []byte

	table    *compute.Table
	version  compute.Version
	deadline int64
}

// Watch notes the state of a key. It reports false if the key has expired and its record is still there.
// Freeing that record would look like a change, so the caller must first delete the key, in another transaction.
func (t *Tx) Watch(key []byte) (w Watch, ok bool, err error) {
	e, err := t.Load(key)
	if err != nil || e.expired {
		return w, false, err
	}
	w = Watch{Key: append([]byte{}, e.key...), table: t.table, deadline: e.Deadline}
	w.version, err = t.tx.Version(t.table, e.key)
	return w, true, err
}

// Changed reports whether the key has been written, deleted or flushed, or has expired.
// Versions do not carry over to a new table, so after a drop every key counts as changed.
func (t *Tx) Changed(w *Watch) (bool, error) {
	if w.table != t.table || t.Passed(w.deadline) {
		return true, nil
	}
	return t.tx.Changed(t.table, w.Key, w.version)
}
