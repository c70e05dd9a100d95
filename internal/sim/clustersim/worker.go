package clustersim

import (
	"errors"
	"slices"
	"time"

	"github.com/hdtx/hdtx/internal/engine"
	"github.com/hdtx/hdtx/internal/sim"
	"github.com/hdtx/hdtx/internal/store"
)

const cacheBytes = 64 << 10

// worker drives an engine as package compute does.
type worker struct {
	*process
	c        *computeNode
	engine   *engine.Worker
	endpoint *sim.Endpoint
	mail     []func()
	calls    []*call // posted, and not yet answered
}

func (c *computeNode) startWorker(shard int, shards *engine.Shards) *worker {
	k := &worker{c: c}
	k.engine = engine.New(engine.Options{
		CacheBytes: cacheBytes, NoScheduler: c.w.shape.noScheduler, Hooks: store.Hooks{Barrier: k.raiseBarrier}, Shard: shard, Shards: shards,
	})
	k.process = c.w.spawn(c, k.drive)
	return k
}

func (k *worker) forget(c *call) {
	k.calls = slices.DeleteFunc(k.calls, func(other *call) bool { return other == c })
}

// post has the worker run do between two of its steps.
func (k *worker) post(do func()) { k.mail = append(k.mail, do) }

func (k *worker) drive(*process) {
	w, e := k.w, k.engine
	hasMail := func() bool { return len(k.mail) > 0 }
	for {
		for turn, ok := e.NextTurn(); ok; turn, ok = e.NextTurn() {
			turn.Call.Owner.(*call).take(turn.Step)
			if c := e.Coordinator(); c != nil && w.chance(0.1) {
				c.Flush()
			}
			w.countStep()
		}
		k.dawdle()
		if mail := k.mail; len(mail) > 0 {
			k.mail = nil
			e.SetTime(k.c.clock())
			for _, do := range mail {
				do()
			}
		}
		e.Flush()
		e.Poll()
		k.dawdle()
		progressed := e.Advance(k.c.clock())
		c, wait := e.Coordinator(), e.NextTimer()-k.c.clock()
		switch {
		case progressed, wait <= 0, c != nil && c.InFlight() == 0 && c.Unposted():
			w.countStep()
			k.dawdle()
		case c != nil && c.Busy():
			k.wait(k.endpoint, wait, hasMail)
		default:
			k.wait(k.bell, wait, hasMail)
		}
	}
}

// dawdle lets the world move on between two steps, as a scheduler may.
func (k *worker) dawdle() {
	if k.pausedUntil > k.w.now() || k.w.chance(k.w.shape.dawdle) {
		k.sleep(k.w.between(100*time.Nanosecond, 30*time.Microsecond))
	}
}

var errCrashed = errors.New("the compute node crashed")

// task runs work on a worker that has been attached, and waits for it.
func (p *process) task(work func(*store.Task) error) error {
	w := p.w
	var k *worker
	p.await(func() bool {
		k = w.anyWorker()
		return k != nil && k.c.session != nil && !k.c.closing
	})
	result, done := errCrashed, false
	k.post(func() { k.engine.Store.Go(work, func(err error) { result, done = err, true }) })
	p.await(func() bool { return done || k.c.crashed })
	return result
}

// anyWorker returns a random worker, or nil if its compute node is down.
func (w *world) anyWorker() *worker {
	if c := pick(w.random, w.compute...); !c.crashed {
		return pick(w.random, c.workers...)
	}
	return nil
}
