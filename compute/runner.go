package compute

import (
	"fmt"
	"iter"
	"runtime/debug"
	"sync/atomic"
	"time"
)

// A job's callback runs right on the coroutine that drives the worker, which costs no switch at all.
// Two things can go otherwise:
//
//   - The callback asks for a key that is not at hand. Its runner is parked with it, and a spare
//     runner drives until the key has arrived.
//   - The callback blocks. The watchdog then starts a new driver, and the old one, finding itself
//     deposed, finishes the callback as any caller of Update would.

// maxSpareRunners bounds the coroutines that are kept for reuse.
const maxSpareRunners = 1024

// runner is a coroutine that can drive a worker.
type runner struct {
	w      *worker
	resume func() (*runner, bool)
	stop   func()
	yield  func(next *runner) bool
	entry  uint64 // the number of the callback that it is in
}

// supervise runs one runner after another on this goroutine, until one returns.
func (w *worker) supervise() {
	for r := w.spareRunner(); r != nil; {
		r, _ = r.resume()
	}
}

// replaceDriver takes over from a driver that is stuck in a callback. If that keeps happening, jobs get
// goroutines for a while, or many that block would hold up the worker for a few milliseconds each.
func (w *worker) replaceDriver() {
	const wary = 50 * time.Millisecond
	if w.now = clock(); w.now-max(w.replacedAt, w.waryUntil) < wary {
		w.waryUntil = w.now + wary
	}
	w.replacedAt = w.now
	w.supervise()
}

func (w *worker) spareRunner() *runner {
	if last := len(w.spareRunners) - 1; last >= 0 {
		r := w.spareRunners[last]
		w.spareRunners = w.spareRunners[:last]
		return r
	}
	r := &runner{w: w}
	r.resume, r.stop = iter.Pull(func(yield func(*runner) bool) {
		defer func() {
			if cause := recover(); cause != nil { // iter.Pull would pass it on without its stack.
				panic(fmt.Sprintf("%v\n\n%s", cause, debug.Stack()))
			}
		}()
		r.yield = yield
		w.drive(r)
	})
	return r
}

// switchTo makes a parked runner the driver. It returns true when r is the driver again.
func (r *runner) switchTo(parked *runner) bool {
	w := r.w
	if len(w.spareRunners) == maxSpareRunners {
		w.spareRunner().stop()
	}
	w.spareRunners = append(w.spareRunners, r)
	return r.yield(parked)
}

// runJob runs a job's callback, and reports whether r is still the driver.
func (r *runner) runJob(c *call) bool {
	c.runner = r
	r.enter()
	err := c.runJob()
	driving := c.runner != nil && r.leave()
	if c.runner = nil; driving {
		r.w.engine.Return(&c.Call, err)
	} else {
		c.returnFromAfar(err)
	}
	return driving
}

// fetch waits for a job's keys. If r has been deposed, it returns false at once.
func (r *runner) fetch(c *call) bool {
	if !r.leave() {
		c.runner = nil
		return false
	}
	if !r.w.engine.Fetch(&c.Call) {
		r.yield(r.w.spareRunner())
	}
	r.enter()
	return true
}

// enter is called before user code runs on the driver.
func (r *runner) enter() {
	d := &r.w.watchdog
	d.entries++
	r.entry = d.entries
	d.inside.Store(r.entry)
	if !d.watching.Load() {
		d.watch()
	}
}

// leave is called after it, and reports whether r is still the driver.
func (r *runner) leave() bool { return r.w.inside.CompareAndSwap(r.entry, r.entry|outside) }

const (
	watchInterval = 2 * time.Millisecond
	outside       = 1 << 63
)

// watchdog replaces a driver that it finds in the same callback twice in a row. It rests while no callback runs.
type watchdog struct {
	entries  uint64 // the driver's
	inside   atomic.Uint64
	seen     atomic.Uint64
	watching atomic.Bool
	ticks    *time.Timer
}

func (d *watchdog) initWatchdog(replace func()) {
	d.inside.Store(outside)
	d.ticks = time.AfterFunc(time.Hour, func() {
		now := d.inside.Load()
		same := d.seen.Swap(now) == now
		if same && now&outside == 0 && d.inside.CompareAndSwap(now, now|outside) {
			go replace()
		}
		d.watching.Store(false)
		if !same || d.inside.Load() != now {
			d.watch()
		}
	})
	d.ticks.Stop()
}

func (d *watchdog) watch() {
	if d.watching.CompareAndSwap(false, true) {
		d.ticks.Reset(watchInterval)
	}
}
