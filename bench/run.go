package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/hdtx/hdtx/compute"
)

// API says how clients reach the store.
type API string

const (
	// JobAPI submits each transaction as a [compute.Job], from the Done of the one before.
	JobAPI API = "job"
	// UpdateAPI gives each client a goroutine that calls Update or View.
	UpdateAPI API = "update"
)

// Config describes a run.
type Config struct {
	// Clients is the number of concurrent transactions. Zero means the workload's choice.
	Clients int
	API     API
	// With a Duration of zero, the run only loads and checks.
	Warmup, Duration time.Duration
	Seed             uint64
	// Reload replaces data that an earlier run left.
	Reload bool
	// Patience is how long another process may be silent before it is taken for dead. Zero means 30 s.
	Patience time.Duration
	// Progress, if set, is told the current stage and the fraction of it that is done.
	Progress func(stage string, done float64)
	// Measure, if set, must call period, which returns when the measured period is over.
	Measure func(period func())
	// NodeCPU, if set, returns the processor time that each memory node has used.
	NodeCPU func() []time.Duration
}

// Run loads the workload unless the store holds it, drives it, waits for every
// other process that is running it, and checks the data against all their totals.
// A failed check returns both the report and an error that wraps [ErrInconsistent].
func Run(ctx context.Context, db *compute.DB, w Workload, config Config) (report *Report, err error) {
	spec := w.Spec()
	config.setDefaults(&spec)
	place, err := attend(ctx, db, spec, &config)
	if err != nil {
		return nil, err
	}
	// Totals are recorded even after an interrupt, so that later checks stay exact.
	record := func(step func(context.Context) error) error {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), config.Patience)
		defer cancel()
		return step(ctx)
	}
	beatCtx, stopBeats := context.WithCancel(ctx)
	var beats sync.WaitGroup
	beats.Go(func() { place.beat(beatCtx) })
	defer func() {
		stopBeats()
		beats.Wait()
		err = cmp.Or(err, record(place.leave))
	}()

	me, err := place.join(ctx)
	if err != nil {
		return nil, err
	}
	if me.Stage == loading {
		if err := load(ctx, db, w, &config); err != nil {
			return nil, fmt.Errorf("load: %w", err)
		}
		err = place.advance(ctx, loading, running, func(r *roster) { r.Dataset = spec.Dataset })
	} else {
		err = openTables(ctx, db, &spec)
	}
	measured, totals := (*measurement)(nil), &Ledger{}
	if err == nil {
		measured, totals, err = drive(ctx, db, w, &config, me.Run)
	}
	err = cmp.Or(err, record(func(ctx context.Context) error {
		return place.advance(ctx, running, waiting, func(r *roster) { r.Ledger.add(totals) })
	}))
	if err != nil {
		return nil, err
	}
	return check(ctx, place, w, newReport(&spec, &config, measured))
}

func check(ctx context.Context, place *attendance, w Workload, report *Report) (*Report, error) {
	ledger, err := place.awaitQuiet(ctx)
	if err != nil {
		return nil, err
	}
	place.config.Progress("checking", 0)
	switch err = w.Check(ctx, &ledger); {
	case errors.Is(err, ErrInconsistent):
		report.Check = CheckFailed
	case err != nil:
		return nil, fmt.Errorf("check: %w", err)
	case ledger.Incomplete:
		report.Check = CheckPartial
	default:
		report.Check = CheckOK
	}
	return report, err
}

func (c *Config) setDefaults(spec *Spec) {
	c.Clients = cmp.Or(c.Clients, spec.Clients)
	c.API = cmp.Or(c.API, JobAPI)
	c.Patience = cmp.Or(c.Patience, 30*time.Second)
	if c.Progress == nil {
		c.Progress = func(string, float64) {}
	}
	if c.Measure == nil {
		c.Measure = func(period func()) { period() }
	}
	if c.NodeCPU == nil {
		c.NodeCPU = func() []time.Duration { return nil }
	}
}
