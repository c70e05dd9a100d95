package compute

import (
	"cmp"
	"context"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/engine"
	"github.com/hdtx/hdtx/internal/store"
)

const (
	defaultCacheBytes = 256 << 20
	maxDefaultWorkers = 8
)

// pool is a DB's workers. Its exported methods are how the cluster's membership steers them.
type pool struct {
	workers  []*worker
	closing  atomic.Bool
	cause    atomic.Pointer[error] // why the DB closed itself
	turn     atomic.Uint32
	calls    sync.Pool // of Update and View
	barrier  func(context.Context) error
	protocol fcp.Protocol

	ctx    context.Context // ends when the pool starts to close
	cancel context.CancelFunc
}

// settings are zero for their defaults.
type settings struct {
	workers     int
	cacheBytes  int64
	noScheduler bool
	protocol    fcp.Protocol
	log         *zap.Logger
}

func newPool(s settings) *pool {
	if s.workers == 0 {
		s.workers = min(max(runtime.GOMAXPROCS(0)/2, 1), maxDefaultWorkers)
	}
	if s.cacheBytes == 0 {
		s.cacheBytes = defaultCacheBytes
	}
	p := &pool{workers: make([]*worker, s.workers), protocol: s.protocol}
	p.ctx, p.cancel = context.WithCancel(context.Background())
	shards := engine.NewShards(s.workers)
	for i := range p.workers {
		barrier := func(done func(error)) {
			go func() {
				err := p.barrier(p.ctx)
				p.workers[i].post(message{kind: command, do: func() { done(err) }})
			}()
		}
		p.workers[i] = newWorker(engine.Options{
			CacheBytes: s.cacheBytes / int64(s.workers), NoScheduler: s.noScheduler, Hooks: store.Hooks{Barrier: barrier},
			Shard: i, Shards: shards,
		})
		p.workers[i].log = cmp.Or(s.log, zap.NewNop())
		go p.workers[i].supervise()
	}
	return p
}

// next spreads calls over the workers. A call keeps its home when it is used again.
func (p *pool) next() int { return int(p.turn.Add(1) % uint32(len(p.workers))) }

// task runs work on the first worker. If ctx ends first, the work goes on unobserved.
func (p *pool) task(ctx context.Context, work func(*store.Task) error) error {
	w := p.workers[0]
	return p.explain(p.await(ctx, w, func(done func(error)) { w.engine.Store.Go(work, done) }))
}

// await runs start on a worker, and waits until it or something that it began calls done.
func (p *pool) await(ctx context.Context, w *worker, start func(done func(error))) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	result := make(chan error, 1)
	if p.ctx.Err() != nil || !w.post(message{kind: command, do: func() { start(func(err error) { result <- err }) }}) {
		return ErrClosed
	}
	check := time.NewTicker(time.Second)
	defer check.Stop()
	for {
		select {
		case err := <-result:
			return err
		case <-ctx.Done():
			return ctx.Err()
		case <-p.ctx.Done():
			return ErrClosed
		case <-check.C:
			if w.givenUp.Load() {
				return engine.ErrNoEpoch
			}
		}
	}
}

// Count returns the number of workers.
func (p *pool) Count() int { return len(p.workers) }

// Resume starts an epoch.
func (p *pool) Resume(attachments []fcp.Attachment, verdicts fcp.Verdicts, failed func(node int, err error)) {
	for i, w := range p.workers {
		w.call(func() {
			attachment := attachments[i]
			attachment.Protocol = p.protocol
			w.engine.Resume(attachment, verdicts, failed)
			w.givenUp.Store(false)
		})
	}
}

// Suspend returns once no worker uses its endpoint.
func (p *pool) Suspend() {
	for _, w := range p.workers {
		w.call(w.engine.Suspend)
	}
}

// SetLease makes the workers answer nothing after until, unless that is zero.
func (p *pool) SetLease(until time.Time) {
	lease := fcp.Never
	if !until.IsZero() {
		lease = until.Sub(clockOrigin)
	}
	for _, w := range p.workers {
		w.call(func() { w.engine.SetLease(lease) })
	}
}

// Refresh returns once the workers have dropped what they knew of tables.
func (p *pool) Refresh(ctx context.Context) error {
	for _, w := range p.workers {
		if err := p.await(ctx, w, func(done func(error)) { w.engine.Store.Refresh(func() { done(nil) }) }); err != nil {
			return err
		}
	}
	return nil
}

// Fill copies a partition to its building copy on a node.
func (p *pool) Fill(ctx context.Context, epoch uint64, partition, node int) error {
	return p.task(ctx, func(k *store.Task) error { return k.Fill(epoch, partition, node) })
}

// drain ends all work, and reports whether the workers then hold nothing in the memory nodes.
func (p *pool) drain(timeout time.Duration) (clean bool) {
	p.closing.Store(true)
	p.cancel()
	results := make(chan error, len(p.workers))
	for _, w := range p.workers {
		w.call(func() { w.drain(results) })
	}
	deadline := time.After(timeout)
	for range p.workers {
		select {
		case err := <-results:
			if err != nil {
				return false
			}
		case <-deadline:
			return false
		}
	}
	return true
}

func (w *worker) drain(result chan<- error) {
	w.engine.Close()
	if w.engine.Coordinator() == nil {
		result <- errDetached
		return
	}
	w.engine.Store.Retire(func(err error) {
		w.whenQuiet = func() {
			if err == nil && !w.engine.Quiet() {
				err = errDetached
			}
			w.engine.Suspend()
			result <- err
		}
	})
}

var errDetached = errors.New("the worker has no epoch")

// stop ends the workers, which must be suspended.
func (p *pool) stop() {
	p.cancel()
	for _, w := range p.workers {
		w.call(func() {
			w.engine.Stop()
			w.stopping = true
		})
		<-w.stopped
	}
}
