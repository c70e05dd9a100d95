// Package clustersim runs a whole cluster on the simulated fabric, on one thread, and judges what
// its clients saw. The workers, the store, the commit protocol, the epoch change, the memory nodes
// and their journals are the product's. Only what has a goroutine or a clock there is written
// again here: the loop that drives a worker, a member's steering, and etcd.
//
// One seed picks the cluster, the load and the faults, and replays the run exactly.
package clustersim

import (
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"runtime/debug"
	"time"

	"github.com/hdtx/hdtx/internal/history"
	"github.com/hdtx/hdtx/internal/sim"
)

// A run that passes either limit has stopped making progress.
const (
	maxSteps = 5_000_000
	maxTime  = 20 * time.Second
)

// Options choose a run.
type Options struct {
	Seed uint64
	// Failures adds crashes, pauses and partitions to the liberties of the fabric.
	Failures bool
	// Trace, if not nil, gets a line for each fault, epoch and outcome.
	Trace io.Writer
}

// Result describes a run.
type Result struct {
	// Hash digests every request and its time.
	Hash uint64
	// Events counts what happened, by name.
	Events map[string]int
}

// Simulator keeps memory from one run to the next. The zero value is ready.
type Simulator struct{ network sim.Network }

// Run returns an error if the cluster broke a promise, or stopped making progress.
func (s *Simulator) Run(options Options) (Result, error) {
	w := &world{options: options, network: &s.network, events: map[string]int{}}
	w.shape = newShape(rand.New(rand.NewPCG(options.Seed, 1)), options.Failures)
	w.network.Reset(w.shape.fabric(options.Seed))
	w.random = w.network.Rand()
	w.tracef("%+v", w.shape)
	w.guard(w.run)
	w.events["chain stopped halfway"] += w.network.CutChains()
	result := Result{w.network.Hash(), w.events}
	w.guard(w.shutDown)
	if w.err == nil {
		w.err = history.Check(w.history)
	}
	return result, w.err
}

// world is one run.
type world struct {
	options Options
	shape   shape
	network *sim.Network
	random  *rand.Rand
	events  map[string]int

	processes []*process
	steps     int
	finished  bool
	err       error

	memory  []*memoryNode
	compute []*computeNode // the running ones, by slot
	registry
	load
	nemesis
}

func (w *world) run() {
	w.form()
	for _, workers := range w.shape.workers {
		w.compute = append(w.compute, w.startCompute(workers))
	}
	w.spawn(nil, w.direct)
	for w.runProcesses(); !w.finished && w.err == nil; w.runProcesses() {
		w.network.Step()
		w.countStep()
		w.burnFuse()
	}
}

// direct takes the run through its phases.
func (w *world) direct(p *process) {
	if w.chance(0.1) {
		w.startFaults()
	}
	w.main = w.createTable(p, "main", w.shape.hotKeys+w.shape.coldKeys)
	w.startFaults()
	w.startClients()
	p.await(func() bool { return w.issued >= w.shape.transactions })
	w.endFaults()
	p.await(func() bool { return w.working == 0 })
	w.audit(p)
	w.finished = true
}

func (w *world) shutDown() {
	for _, c := range w.compute {
		c.halt()
	}
	for _, p := range w.processes {
		p.stop()
	}
	for _, m := range w.memory {
		m.halt()
	}
}

func (w *world) countStep() {
	if w.steps++; w.steps > maxSteps || w.now() > maxTime {
		w.failf("no progress after %d steps: %s", w.steps, w.describe())
	}
}

func (w *world) describe() string {
	text := fmt.Sprintf("%d transactions issued, %d clients at work, epoch %d (active: %v, %+v, %d entries unsettled)",
		w.issued, w.working, w.state.Config.Epoch, w.state.Active, w.state.Config.Health(), len(w.state.Unsettled))
	for _, c := range w.compute {
		text += fmt.Sprintf("\n  %s: attached: %v, last error: %v", c.id, c.session != nil, c.lastError)
		for _, k := range c.workers {
			text += fmt.Sprintf("\n    a worker with %d calls, quiet: %v", len(k.calls), k.engine.Quiet())
		}
	}
	return text
}

// unwind ends a coroutine that is stopped, or that has failed the run.
type unwind struct{}

// failf ends the run. It does not return.
func (w *world) failf(format string, args ...any) {
	if w.err == nil {
		w.err = fmt.Errorf("at %v: %w", w.now(), fmt.Errorf(format, args...))
	}
	panic(unwind{})
}

func (w *world) must(err error) {
	if err != nil {
		w.failf("%w", err)
	}
}

// guard makes a panic in body the run's error.
func (w *world) guard(body func()) {
	defer func() {
		if r := recover(); r != nil && r != (unwind{}) && w.err == nil {
			w.err = fmt.Errorf("at %v: panic: %v\n%s", w.now(), r, debug.Stack())
		}
	}()
	body()
}

func (w *world) tracef(format string, args ...any) {
	if w.options.Trace != nil {
		fmt.Fprintf(w.options.Trace, "%12v %s\n", w.now(), fmt.Sprintf(format, args...))
	}
}

// note counts and traces an event.
func (w *world) note(event string, subjects ...any) {
	w.events[event]++
	w.tracef("%s %v", event, subjects)
}

func (w *world) now() time.Duration { return w.network.Now() }

func (w *world) chance(probability float64) bool { return w.random.Float64() < probability }

// between returns a time in a range, each order of magnitude as likely as the next.
func (w *world) between(low, high time.Duration) time.Duration {
	return time.Duration(w.spread(int(low), int(high)))
}

// spread doubles low some times and then scatters it. Integers keep a seed the same on every machine.
func (w *world) spread(low, high int) int {
	n := low << w.random.IntN(math.Ilogb(float64(high/low))+1)
	return min(n+w.random.IntN(n), high)
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }
