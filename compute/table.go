package compute

import (
	"context"
	"errors"
	"slices"

	"github.com/hdtx/hdtx/internal/store"
)

// Table is a set of keys with their values. It has no order and no fixed size.
// Once it is dropped, using it gives [ErrTableNotFound], even if its name is used again.
type Table struct {
	db     *DB
	stored *store.Table
}

// Name returns the table's name.
func (t *Table) Name() string { return t.stored.Name }

// TableOption is a lasting property of a new table.
type TableOption uint8

// BlindWrites makes a table for records that are overwritten more than they are read. A transaction
// that does nothing but Put one key, which is there already, then commits in one round trip instead of two.
// In return every read of the table takes the record's lock, so readers of one record go one at a time.
const BlindWrites TableOption = 1

func (db *DB) table(ctx context.Context, find func(*store.Task) (*store.Table, error)) (*Table, error) {
	stored, err := result(ctx, db, find)
	if err != nil {
		return nil, err
	}
	return &Table{db, stored}, nil
}

// Table returns the table with the given name, or [ErrTableNotFound].
func (db *DB) Table(ctx context.Context, name string) (*Table, error) {
	return db.table(ctx, func(k *store.Task) (*store.Table, error) { return k.OpenTable(name) })
}

// CreateTable makes an empty table that every compute node can use, or returns [ErrTableExists].
// Like Seal and DropTable, it may still take effect after returning ctx's error.
func (db *DB) CreateTable(ctx context.Context, name string, options ...TableOption) (*Table, error) {
	return db.table(ctx, func(k *store.Task) (*store.Table, error) {
		return k.CreateTable(name, slices.Contains(options, BlindWrites))
	})
}

// CreateTableIfNotExists returns the table with the given name, which it makes if there is none.
// A table that exists keeps the options that it was made with.
func (db *DB) CreateTableIfNotExists(ctx context.Context, name string, options ...TableOption) (*Table, error) {
	for {
		t, err := db.Table(ctx, name)
		if !errors.Is(err, ErrTableNotFound) {
			return t, err
		}
		if t, err = db.CreateTable(ctx, name, options...); !errors.Is(err, ErrTableExists) && !errors.Is(err, ErrUnknownOutcome) {
			return t, err
		}
	}
}

// Tables returns the names of all tables, sorted.
func (db *DB) Tables(ctx context.Context) ([]string, error) {
	return result(ctx, db, (*store.Task).Tables)
}

// DropTable removes a table, at one moment for all compute nodes, and then frees its memory.
// It waits until every attached compute node has let go of the table.
func (db *DB) DropTable(ctx context.Context, name string) error {
	return db.pool.task(ctx, func(k *store.Task) error {
		table, err := k.OpenTable(name)
		if err != nil {
			return err
		}
		return k.Drop(table)
	})
}

// Seal makes the table immutable for good. Compute nodes then never validate its records,
// and cache those up to 32 KiB, so that reading one again costs no request. It can still be dropped.
func (t *Table) Seal(ctx context.Context) error {
	return t.db.pool.task(ctx, func(k *store.Task) error { return k.Seal(t.stored) })
}
