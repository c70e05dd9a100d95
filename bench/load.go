package bench

import (
	"context"
	"errors"
	"fmt"

	"github.com/hdtx/hdtx/compute"
)

// Loader fills a workload's tables. After an error it ignores what it is given.
type Loader struct {
	tables   map[*compute.Table]*compute.Loader
	err      error
	count    int64
	progress func(records int64)
}

// Put adds a record, which it copies.
func (l *Loader) Put(t *compute.Table, key, value []byte) {
	if l.err != nil {
		return
	}
	l.err = l.tables[t].Put(key, value)
	if l.count++; l.count%4096 == 0 {
		l.progress(l.count)
	}
}

// OK reports whether there is a point in going on.
func (l *Loader) OK() bool { return l.err == nil }

func tableName(spec *Spec, table string) string { return "bench." + spec.Name + "." + table }

// load replaces the workload's tables with freshly filled ones.
func load(ctx context.Context, db *compute.DB, w Workload, config *Config) error {
	spec := w.Spec()
	progress := func(records int64) { config.Progress("loading", float64(records)/float64(spec.Records)) }
	progress(0)
	for _, table := range spec.Tables {
		name := tableName(&spec, table.Name)
		err := db.DropTable(ctx, name)
		if err == nil || errors.Is(err, compute.ErrTableNotFound) {
			*table.Handle, err = db.CreateTable(ctx, name)
		}
		if err != nil {
			return fmt.Errorf("table %s: %w", name, err)
		}
	}
	loader := &Loader{tables: map[*compute.Table]*compute.Loader{}, progress: progress}
	for _, table := range spec.Tables {
		loader.tables[*table.Handle] = (*table.Handle).NewLoader(ctx)
	}
	random := NewRand(config.Seed, 0)
	w.Load(loader, &random)
	for _, table := range loader.tables {
		if err := table.Close(); loader.err == nil {
			loader.err = err
		}
	}
	for _, table := range spec.Tables {
		if table.Sealed && loader.err == nil {
			loader.err = (*table.Handle).Seal(ctx)
		}
	}
	return loader.err
}

func openTables(ctx context.Context, db *compute.DB, spec *Spec) error {
	for _, table := range spec.Tables {
		name := tableName(spec, table.Name)
		var err error
		if *table.Handle, err = db.Table(ctx, name); err != nil {
			return fmt.Errorf("table %s: %w", name, err)
		}
	}
	return nil
}

// PoolSize returns the pool memory that one copy of the data needs, if it grows for so many worker-seconds.
func (s Spec) PoolSize(workerSeconds float64) int64 {
	const (
		perRecord = 160 // header, index entry and the least slot
		reserve   = 32 << 20
	)
	return reserve + s.Records*perRecord + s.Bytes*3/2 + int64(float64(s.Growth)*workerSeconds)
}
