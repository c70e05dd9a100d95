package bench

import (
	"context"
	"errors"
	"fmt"
	"math"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/cpu"

	"github.com/hdtx/hdtx/compute"
)

const (
	warming uint32 = iota
	measuring
	stopping
)

// driver runs the closed loop. While it runs, clients only read it.
type driver struct {
	db *compute.DB
	// ctx is never cancelled: a transaction in flight runs to its end, so that its outcome is known.
	ctx      context.Context
	spec     Spec
	origin   time.Time
	phase    atomic.Uint32
	recorder recorder
	running  sync.WaitGroup
	fail     context.CancelCauseFunc
}

// loop is one client and what the driver knows of it.
type loop struct {
	driver  *driver
	client  Client
	job     compute.Job
	kind    int
	started time.Duration
	sums    Sums
	pending int
	samples [16]sample
	ledger  Ledger
	_       cpu.CacheLinePad
}

// submit runs the loop as a job that submits itself again.
func (l *loop) submit() {
	d := l.driver
	l.job.Run = l.client.Run
	l.job.Done = func(err error) {
		if l.finish(err) {
			d.db.Submit(d.ctx, &l.job)
		}
	}
	d.db.Submit(d.ctx, &l.job)
}

// update runs the loop on the calling goroutine.
func (l *loop) update() {
	d := l.driver
	run := func(tx *compute.Tx) error {
		l.job.Retries++
		if err := tx.Fetch(l.job.Keys...); err != nil {
			return err
		}
		return l.client.Run(tx)
	}
	priority := []compute.TxOption{compute.Priority}
	for more := true; more; {
		l.job.Retries = -1
		options := priority[:0]
		if l.job.Priority {
			options = priority
		}
		if l.job.ReadOnly {
			more = l.finish(d.db.View(d.ctx, run, options...))
		} else {
			more = l.finish(d.db.Update(d.ctx, run, options...))
		}
	}
}

// finish accounts for a transaction, and either draws the next or ends the loop.
// One clock reading ends the one and starts the other.
func (l *loop) finish(err error) (more bool) {
	d := l.driver
	now := time.Since(d.origin)
	var result outcome
	switch {
	case err == nil:
		l.client.Tally(&l.sums)
		l.ledger.Commits[l.kind]++
	case errors.Is(err, ErrRollback):
		result = rolledBack
		l.ledger.Rollbacks[l.kind]++
	case errors.Is(err, compute.ErrUnknownOutcome):
		result = unknown
		var effect Sums
		l.client.Tally(&effect)
		l.ledger.addUnknown(&effect)
	default:
		d.fail(fmt.Errorf("%s: %w", d.spec.Types[l.kind], err))
		l.stop()
		return false
	}
	switch d.phase.Load() {
	case stopping:
		l.stop()
		return false
	case measuring:
		s := &l.samples[l.pending]
		s.latency, s.kind, s.outcome, s.priority = now-l.started, uint8(l.kind), result, l.job.Priority
		s.rounds, s.retries = uint16(min(l.job.Rounds, math.MaxUint16)), uint16(min(max(l.job.Retries, 0), math.MaxUint16))
		if l.pending++; l.pending == len(l.samples) {
			d.recorder.record(l.samples[:])
			l.pending = 0
		}
	}
	l.started = now
	l.kind = l.client.Next(&l.job)
	return true
}

func (l *loop) stop() {
	l.driver.recorder.record(l.samples[:l.pending])
	l.ledger.add(&Ledger{Low: l.sums, High: l.sums})
	l.driver.running.Done()
}

// measurement is what happened between the end of the warm-up and the end of the run.
type measurement struct {
	*sheet
	elapsed       time.Duration
	before, after compute.Stats
	allocs        uint64
	nodeCPU       []time.Duration
}

// drive runs the clients. The ledger, which includes the warm-up, is true even if there is an error.
func drive(ctx context.Context, db *compute.DB, w Workload, config *Config, run int) (*measurement, *Ledger, error) {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	d := &driver{db: db, ctx: context.WithoutCancel(ctx), spec: w.Spec(), origin: time.Now(), fail: fail}
	d.recorder.types = len(d.spec.Types)
	var loops []*loop
	for i := 0; i < config.Clients && config.Duration > 0; i++ {
		seat := Seat{Run: run, Index: i, Clients: config.Clients, Rand: NewRand(config.Seed, uint64(run)<<32|uint64(i))}
		loops = append(loops, &loop{driver: d, client: w.NewClient(seat)})
	}
	runtime.GC() // The load's garbage is not the run's to collect.
	d.running.Add(len(loops))
	for _, l := range loops {
		l.kind = l.client.Next(&l.job)
		l.started = time.Since(d.origin)
		if config.API == UpdateAPI {
			go l.update()
		} else {
			l.submit()
		}
	}
	if len(loops) > 0 {
		pass(ctx, config, "warming up", config.Warmup)
	}
	var m *measurement
	config.Measure(func() { m = d.measure(ctx, config) })
	d.running.Wait()
	m.sheet = d.recorder.total()
	ledger := &Ledger{}
	for _, l := range loops {
		ledger.add(&l.ledger)
	}
	return m, ledger, context.Cause(ctx)
}

func (d *driver) measure(ctx context.Context, config *Config) *measurement {
	m := &measurement{}
	cpuBefore, allocsBefore := config.NodeCPU(), allocations()
	m.before = d.db.Stats()
	start := time.Now()
	d.phase.Store(measuring)
	pass(ctx, config, "running", config.Duration)
	d.phase.Store(stopping)
	m.elapsed = time.Since(start)
	m.after = d.db.Stats()
	m.allocs = allocations() - allocsBefore
	m.nodeCPU = config.NodeCPU()
	for i, before := range cpuBefore {
		m.nodeCPU[i] -= before
	}
	return m
}

func allocations() uint64 {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return stats.Mallocs
}

// pass lets a stage's time go by, unless ctx ends first.
func pass(ctx context.Context, config *Config, stage string, length time.Duration) {
	const tick = 250 * time.Millisecond
	for start := time.Now(); time.Since(start) < length && ctx.Err() == nil; {
		config.Progress(stage, float64(time.Since(start))/float64(length))
		sleep(ctx, min(tick, length-time.Since(start)))
	}
}

func sleep(ctx context.Context, length time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(length):
	}
}
