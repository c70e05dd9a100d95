package bench

import (
	"context"
	"unsafe"

	"github.com/hdtx/hdtx/compute"
)

// Bytes returns the memory of a key or a row, which is how both are stored.
// T must hold no pointer, and a key's T no padding.
func Bytes[T any](v *T) []byte { return unsafe.Slice((*byte)(unsafe.Pointer(v)), unsafe.Sizeof(*v)) }

// Read declares a key that is only read.
func Read[K any](t *compute.Table, key *K) compute.Key {
	return compute.Key{Table: t, Key: Bytes(key)}
}

// Write declares a key that is written, inserted or deleted.
func Write[K any](t *compute.Table, key *K) compute.Key {
	return compute.Key{Table: t, Key: Bytes(key), Write: true}
}

// Get copies a record into row. A shorter record leaves the rest of row as it was.
func Get[K, R any](tx *compute.Tx, t *compute.Table, key *K, row *R) error {
	value, err := tx.Get(t, Bytes(key))
	copy(Bytes(row), value)
	return err
}

// GetForUpdate is [Get] for a record that will be written.
func GetForUpdate[K, R any](tx *compute.Tx, t *compute.Table, key *K, row *R) error {
	value, err := tx.GetForUpdate(t, Bytes(key))
	copy(Bytes(row), value)
	return err
}

// Put writes a row.
func Put[K, R any](tx *compute.Tx, t *compute.Table, key *K, row *R) error {
	return tx.Put(t, Bytes(key), Bytes(row))
}

// RollbackIfAbsent turns a missing row into a rollback.
func RollbackIfAbsent(err error) error {
	if err == compute.ErrNotFound { //nolint:errorlint // It is returned bare, and this is the hot path.
		return ErrRollback
	}
	return err
}

// Each visits every record of a table that nobody writes, and returns how many there are.
// The row is padded with zeros if the record is shorter, and cut if it is longer.
func Each[K, R any](ctx context.Context, t *compute.Table, visit func(key K, row *R) error) (int, error) {
	var (
		key   K
		row   R
		count int
	)
	for record, err := range t.All(ctx) {
		if err != nil {
			return 0, err
		}
		if len(record.Key) != len(Bytes(&key)) {
			return 0, Inconsistent("table %s has the foreign key %q", t.Name(), record.Key)
		}
		copy(Bytes(&key), record.Key)
		clear(Bytes(&row)[copy(Bytes(&row), record.Value):])
		if err := visit(key, &row); err != nil {
			return 0, err
		}
		count++
	}
	return count, nil
}

// EachOf is [Each] for a table that must have a given number of records.
func EachOf[K, R any](ctx context.Context, t *compute.Table, want int, visit func(key K, row *R) error) error {
	count, err := Each(ctx, t, visit)
	if err == nil && count != want {
		return Inconsistent("table %s has %d records, not %d", t.Name(), count, want)
	}
	return err
}
