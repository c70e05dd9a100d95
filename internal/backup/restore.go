package backup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/hdtx/hdtx/compute"
)

// Verified is a backup that has been read through and found intact.
type Verified struct {
	Summary
	from io.ReaderAt
}

// Verify reads a whole backup of the given size. If it is not intact, the error wraps [ErrDamaged].
func Verify(ctx context.Context, from io.ReaderAt, size int64, progress Progress) (*Verified, error) {
	summary, err := decode(ctx, io.NewSectionReader(from, 0, size), visitor{
		position: func(at int64) { progress("verifying", float64(at)/float64(size)) },
	})
	if err != nil {
		return nil, err
	}
	return &Verified{summary, from}, nil
}

// Restore loads the backup's tables, and leaves other tables alone. If the store has any of
// them, it drops those first if replace is set, and otherwise returns [compute.ErrTableExists].
// It is not one transaction. After an error it drops the tables that it made, if it still can.
func (v *Verified) Restore(ctx context.Context, db *compute.DB, replace bool, progress Progress) error {
	if err := v.makeRoom(ctx, db, replace); err != nil {
		return err
	}
	l := &loading{ctx: ctx, db: db}
	_, err := decode(ctx, io.NewSectionReader(v.from, 0, v.Bytes), visitor{
		table:    l.begin,
		record:   func(key, value []byte) error { return l.loader.Put(key, value) },
		position: func(at int64) { progress("restoring", float64(at)/float64(v.Bytes)) },
	})
	if err = cmp.Or(err, l.finish()); err == nil {
		return nil
	}
	for _, name := range l.made {
		if dropErr := db.DropTable(context.WithoutCancel(ctx), name); dropErr != nil {
			return fmt.Errorf("%w; incomplete tables are left, since dropping %q failed: %w", err, name, dropErr)
		}
	}
	return err
}

func (v *Verified) makeRoom(ctx context.Context, db *compute.DB, replace bool) error {
	existing, err := db.Tables(ctx)
	if err != nil {
		return err
	}
	for _, t := range v.Tables {
		if _, found := slices.BinarySearch(existing, t.Name); !found {
			continue
		}
		if !replace {
			return fmt.Errorf("%w: %q", compute.ErrTableExists, t.Name)
		}
		if err := db.DropTable(ctx, t.Name); err != nil && !errors.Is(err, compute.ErrTableNotFound) {
			return err
		}
	}
	return nil
}

// loading fills one table after another.
type loading struct {
	ctx    context.Context
	db     *compute.DB
	made   []string
	table  *compute.Table
	sealed bool
	loader *compute.Loader
}

func (l *loading) begin(t Table) (err error) {
	if err := l.finish(); err != nil {
		return err
	}
	var options []compute.TableOption
	if t.BlindWrites {
		options = append(options, compute.BlindWrites)
	}
	// Cancelling could leave a table that is made but not known to be.
	if l.table, err = l.db.CreateTable(context.WithoutCancel(l.ctx), t.Name, options...); err != nil {
		return err
	}
	l.made, l.sealed, l.loader = append(l.made, t.Name), t.Sealed, l.table.NewLoader(l.ctx)
	return nil
}

func (l *loading) finish() error {
	if l.loader == nil {
		return nil
	}
	err := l.loader.Close()
	if l.loader = nil; err == nil && l.sealed {
		return l.table.Seal(l.ctx)
	}
	return err
}
