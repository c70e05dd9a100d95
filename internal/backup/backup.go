// Package backup writes all tables of a store to one file, and loads such a file into another store.
// The file holds only names, keys and values, so it suits a store of any shape.
package backup

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/hdtx/hdtx/compute"
)

// attempts is how many snapshots Save begins, if epoch changes interrupt them.
const attempts = 3

// Table describes a table in a backup.
type Table struct {
	Name                string
	Sealed, BlindWrites bool
}

// Summary describes a backup.
type Summary struct {
	Tables         []Table
	Records, Bytes int64
}

// Progress is told a stage, and the fraction of it that is done.
type Progress func(stage string, done float64)

// Save writes a backup to a new file, which appears at path only once it is whole and synced.
// Writers wait while the tables are read, as in [compute.DB.Snapshot], but not for the sync.
func Save(ctx context.Context, db *compute.DB, path string, progress Progress) (summary Summary, err error) {
	if _, err := os.Lstat(path); err == nil {
		return summary, fmt.Errorf("%s: %w", path, fs.ErrExist)
	}
	file, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+".*.partial")
	if err != nil {
		return summary, err
	}
	defer func() {
		if err = errors.Join(err, file.Close()); err != nil {
			_ = os.Remove(file.Name()) // It has been renamed, or the first error matters more.
		}
	}()
	for attempt := 1; ; attempt++ {
		if summary, err = write(ctx, db, io.NewOffsetWriter(file, 0), progress); !errors.Is(err, compute.ErrSnapshotLost) || attempt == attempts {
			break
		}
	}
	if err != nil {
		return summary, err
	}
	progress("syncing", 1)
	if err := errors.Join(file.Truncate(summary.Bytes), file.Sync()); err != nil {
		return summary, err
	}
	if err := os.Rename(file.Name(), path); err != nil {
		return summary, err
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return summary, err
	}
	return summary, errors.Join(dir.Sync(), dir.Close())
}

func write(ctx context.Context, db *compute.DB, to io.Writer, progress Progress) (summary Summary, err error) {
	e := newEncoder(to)
	progress("locking", 0)
	err = db.Snapshot(ctx, func(part compute.SnapshotPart) error {
		if t, n := (Table{part.Table, part.Sealed, part.BlindWrites}), len(summary.Tables); n == 0 || summary.Tables[n-1] != t {
			summary.Tables = append(summary.Tables, t)
			e.table(t)
		}
		for i, key := range part.Keys {
			e.record(key, part.Values[i])
		}
		summary.Records += int64(len(part.Keys))
		progress("copying", part.Done)
		return e.err
	})
	if err == nil {
		err = e.end()
	}
	summary.Bytes = e.written
	return summary, err
}
