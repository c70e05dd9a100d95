package compute

import (
	"runtime"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/engine"
	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/hardware"
	"github.com/hdtx/hdtx/internal/scratch"
)

const (
	// While other transactions are still ready to run, so many requests are worth a doorbell: fewer if the
	// network is idle, since posting early keeps it and the CPU busy at the same time.
	flushIdleAt, flushAt = 32, 384
	// admittedKeys is about how many keys the calls may have that start in one turn of the loop.
	admittedKeys = 64
	// yieldTime is how long a worker polls before it lets other goroutines have the only processor.
	yieldTime = 5 * time.Microsecond
	// spinTime is how long a worker polls for a completion before it sleeps.
	spinTime = 50 * time.Microsecond
	// restTime is how long it is idle before it gives back the memory that it kept for reuse.
	restTime = time.Second
	// shrinkInterval is how often a busy worker does, or each reused buffer would grow to the largest use that it ever had.
	shrinkInterval = 10 * time.Second
)

var clockOrigin = time.Now()

func clock() time.Duration { return time.Since(clockOrigin) }

// worker drives one engine. Exactly one runner is its driver at any moment, and only the driver
// touches the fields below the inbox.
type worker struct {
	inbox
	_ [64]byte // Other goroutines write the inbox.
	watchdog
	givenUp atomic.Bool
	quick   atomic.Bool // it has a processor of its own, and its round trips are short
	stopped chan struct{}

	engine       *engine.Worker
	log          *zap.Logger
	repairs      uint64 // that have been logged
	taken        []message
	backlog      scratch.Queue[*call]
	leaving      []*call // for other shards
	spareRunners []*runner
	wokeCaller   bool
	// servesCallers is set if the latest turn went to a caller of Update or View, who is likely to be back soon.
	servesCallers bool
	stopping      bool
	now           time.Duration
	activeAt      time.Duration // when it last had work
	movedAt       time.Duration // when a job last came from another shard or left for one, so that more are likely
	shrunkAt      time.Duration // activeAt, when it last did
	shrinkAt      time.Duration // when it next does, however busy
	alone         bool          // there is no other processor for the goroutines that it wakes
	replacedAt    time.Duration // when the watchdog last replaced the driver
	waryUntil     time.Duration // until when each callback of a job gets a goroutine
	whenQuiet     func()
}

func newWorker(options engine.Options) *worker {
	w := &worker{engine: engine.New(options), stopped: make(chan struct{}), alone: runtime.GOMAXPROCS(0) == 1}
	w.alarm, w.timer = make(chan struct{}, 1), time.NewTimer(0)
	w.initWatchdog(w.replaceDriver)
	return w
}

// drive is the worker's loop. It returns when r is no longer the driver, or the worker has stopped.
// It keeps no state of its own across a turn, since another runner may drive meanwhile.
func (w *worker) drive(r *runner) {
	for {
		for turn, ok := w.engine.NextTurn(); ok; turn, ok = w.engine.NextTurn() {
			if !w.give(r, turn) {
				return
			}
			w.flushIfFull()
		}
		if len(w.leaving) > 0 {
			w.sendLeaving()
		}
		if w.wokeCaller { // Let the callers add their requests to this doorbell.
			w.wokeCaller = false
			runtime.Gosched()
		}
		if w.filled.Load() {
			w.receive()
		}
		for more := true; more && w.backlog.Len() > 0; more = w.engine.Gathering() {
			w.admit()
		}
		w.engine.Flush()
		if w.stopping && w.backlog.Len() == 0 && w.engine.NextTimer() > w.now && w.closeIfEmpty() {
			w.stopSpareRunners()
			close(w.stopped)
			return
		}
		w.engine.Poll()
		w.now = clock()
		if w.now >= w.shrinkAt {
			w.shrinkAt = w.now + shrinkInterval
			w.engine.Shrink()
		}
		if w.engine.Advance(w.now) {
			w.activeAt = w.now
			w.logRepairs()
			w.noteSpeed()
		} else if !w.filled.Load() && w.backlog.Len() == 0 {
			w.idle()
		}
	}
}

func (w *worker) noteSpeed() {
	if c := w.engine.Coordinator(); !w.alone && c != nil && (c.CommitTime() < callerSpinTime/2) != w.quick.Load() {
		w.quick.Store(!w.quick.Load())
	}
}

func (w *worker) logRepairs() {
	if repairs := w.engine.Stats.Repairs; repairs != w.repairs {
		w.log.Warn("rewrote corrupt objects from a good replica; run hdtx check", zap.Uint64("objects", repairs-w.repairs))
		w.repairs = repairs
	}
}

func (w *worker) flushIfFull() {
	if c := w.engine.Coordinator(); c != nil && c.Gathered() >= flushIdleAt && (c.InFlight() == 0 || c.Gathered() >= flushAt) && !c.UsesKernel() {
		c.Flush()
	}
}

// give passes a turn to its call, and reports whether r is still the driver.
func (w *worker) give(r *runner, turn engine.Turn) bool {
	c := turn.Call.Owner.(*call)
	if turn.Step == engine.Move {
		w.leaving = append(w.leaving, c)
		return true
	}
	if len(w.leaving) > 0 {
		w.sendLeaving()
	}
	switch {
	case c.runner != nil:
		return r.switchTo(c.runner)
	case c.job == nil || turn.Step == engine.Continue:
		c.turns <- turn.Step
		w.wokeCaller, w.servesCallers = true, true
		return true
	case turn.Step == engine.Start && w.now < w.waryUntil:
		go func() { c.returnFromAfar(c.runJob()) }()
		w.wokeCaller = true
		return true
	case turn.Step == engine.Start:
		return r.runJob(c)
	}
	w.servesCallers = false
	done, err := c.endJob(), c.db.pool.explain(c.Err)
	if w.now < w.waryUntil {
		go done(err)
		w.wokeCaller = true
		return true
	}
	r.enter()
	done(err)
	return r.leave()
}

func (w *worker) receive() {
	w.taken = w.take(w.taken)
	w.now = clock()
	w.activeAt = w.now
	w.engine.SetTime(w.now)
	for i := range w.taken {
		m := &w.taken[i]
		if m.early {
			w.engine.Adopt(&m.call.Call)
		}
		switch m.kind {
		case submit:
			if !m.call.Priority {
				w.backlog.Push(m.call)
				continue
			}
			w.engine.Submit(&m.call.Call)
		case moved:
			hardware.PrefetchAll(m.call)
			w.backlog.Push(m.call)
			w.movedAt = w.now
			continue
		case fetch:
			if w.engine.Fetch(&m.call.Call) {
				m.call.turns <- engine.Continue
				w.wokeCaller = true
			}
		case outcome:
			w.engine.Return(&m.call.Call, m.err)
		case command:
			m.do()
		}
		w.flushIfFull()
	}
	clear(w.taken)
}

// admit starts the calls that have waited longest. A worker that is short of CPU goes round its loop
// slowly, and so has few transactions open, which stay in cache and out of each other's way.
// One that waits for the network goes round quickly, and soon has them all open.
func (w *worker) admit() {
	count := 0
	for keys := 0; keys < admittedKeys && count < w.backlog.Len(); count++ {
		c := w.backlog.At(count)
		w.engine.Anticipate(&c.Call)
		keys += max(len(c.Keys), 2)
	}
	for range count {
		w.engine.Submit(&w.backlog.Pop().Call)
		w.flushIfFull()
	}
}

// idle polls again soon if a completion is near, and otherwise sleeps.
func (w *worker) idle() {
	c, wait := w.engine.Coordinator(), w.engine.NextTimer()-w.now
	if wait <= 0 || w.stopping {
		return
	}
	if c != nil && c.InFlight() == 0 && c.Unposted() {
		return
	}
	if w.whenQuiet != nil && (c == nil || w.engine.Quiet()) {
		w.whenQuiet()
		w.whenQuiet = nil
	}
	if wait < spinTime || w.now-w.activeAt < spinTime && w.expectsNews(c) {
		if w.alone && w.now-w.activeAt > yieldTime {
			runtime.Gosched()
		}
		return
	}
	var endpoint fabric.Endpoint
	switch {
	case c == nil:
		w.givenUp.Store(w.engine.GivenUp())
		wait = min(wait, time.Second)
	case c.Busy():
		endpoint = c.Endpoint()
	default:
		w.givenUp.Store(false)
		if rested := w.now - w.activeAt; rested < restTime {
			wait = min(wait, restTime-rested)
		} else if w.shrunkAt != w.activeAt {
			w.shrunkAt = w.activeAt
			w.engine.Shrink()
			w.stopSpareRunners()
		}
	}
	w.sleep(endpoint, wait)
}

// expectsNews reports whether a completion, a caller or a job is likely to come sooner than a sleeping worker would wake.
func (w *worker) expectsNews(c *fcp.Coordinator) bool {
	if c != nil && c.InFlight() > 0 {
		return !c.UsesKernel()
	}
	return !w.alone && (w.servesCallers || w.now-w.movedAt < 2*spinTime)
}

// call runs do on the worker and waits for it. It reports whether the worker was still there to do so.
func (w *worker) call(do func()) bool {
	done := make(chan struct{})
	if !w.post(message{kind: command, do: func() { do(); close(done) }}) {
		return false
	}
	<-done
	return true
}

func (w *worker) stats() (s engine.Stats) {
	if !w.call(func() { s = w.engine.Stats }) {
		<-w.stopped
		s = w.engine.Stats
	}
	return s
}

func (w *worker) stopSpareRunners() {
	for _, r := range w.spareRunners {
		r.stop()
	}
	w.spareRunners = nil
}
