package compute

import (
	"context"

	"github.com/hdtx/hdtx/internal/store"
)

// ErrSnapshotLost means that the cluster changed its epoch during [DB.Snapshot]. A new snapshot can be taken.
var ErrSnapshotLost = store.ErrSnapshotLost

// SnapshotPart is some of a table's records. The bytes are the caller's.
type SnapshotPart struct {
	Table               string
	Sealed, BlindWrites bool
	// Keys and Values have an element for each record.
	Keys, Values [][]byte
	// Done estimates the fraction of the snapshot that has been read.
	Done float64
}

// Snapshot gives visit every table as of one instant, whatever its size. Tables come in order of
// name, each in one or more parts. After an error the parts so far are consistent but incomplete.
//
// Every transaction that writes or locks, on any compute node, waits until Snapshot returns,
// so visit must be quick and must not wait for one. Other transactions go on.
func (db *DB) Snapshot(ctx context.Context, visit func(SnapshotPart) error) error {
	snapshot := new(store.Snapshot)
	// If this fails, the DB is closed or has lost its epoch, and the locks have gone with it.
	defer func() { _ = db.pool.task(context.WithoutCancel(ctx), snapshot.Release) }()
	if err := db.pool.task(ctx, snapshot.Take); err != nil {
		return err
	}
	for {
		part, err := result(ctx, db, snapshot.Next)
		if part == nil {
			return err
		}
		if err := visit(SnapshotPart(*part)); err != nil {
			return err
		}
	}
}
