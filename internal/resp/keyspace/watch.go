package keyspace

import (
	"context"

	"github.com/hdtx/hdtx/compute"
)

// Watch is the state of a key at some moment.
type Watch struct {
	// Key is the key of the record.
	Key []byte

	table    *compute.Table
	version  compute.Version
	deadline int64
}

// Watch notes the state of some keys.
func (s *Space) Watch(ctx context.Context, keys [][]byte) ([]Watch, error) {
	watches := make([]Watch, len(keys))
	declared := make([]compute.Key, len(keys))
	// Freeing a key that had already expired is no change. So free such keys first, and look again.
	for again := true; again; {
		err := s.update(ctx, func(t *Tx) error {
			again = false
			for i, key := range keys {
				declared[i] = compute.Key{Table: t.table, Key: RecordKey(key)}
			}
			if err := t.tx.Fetch(declared...); err != nil {
				return err
			}
			for i, key := range keys {
				e, err := t.Load(key)
				if err != nil {
					return err
				}
				watches[i] = Watch{Key: append([]byte{}, e.key...), table: t.table, deadline: e.Deadline}
				if e.expired {
					again, err = true, t.Delete(&e)
				} else {
					watches[i].version, err = t.tx.Version(t.table, e.key)
				}
				if err != nil {
					return err
				}
			}
			return nil
		})
		if err != nil {
			return nil, err
		}
	}
	return watches, nil
}

// Changed reports whether the key has been written, deleted or flushed, or has expired.
// Versions do not carry over to a new table, so after a drop every key counts as changed.
func (t *Tx) Changed(w *Watch) (bool, error) {
	if w.table != t.table || t.Passed(w.deadline) {
		return true, nil
	}
	return t.tx.Changed(t.table, w.Key, w.version)
}
