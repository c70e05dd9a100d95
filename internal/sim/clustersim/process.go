package clustersim

import (
	"iter"
	"slices"
	"time"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/sim"
)

// process is a coroutine that stands for a goroutine.
type process struct {
	w      *world
	host   *computeNode // nil if it is the simulator's own
	resume func() (struct{}, bool)
	stop   func()
	yield  func(struct{}) bool

	bell        *sim.Endpoint // has no connection, and serves to sleep on
	waitsOn     *sim.Endpoint
	ready       func() bool // if not nil, it too can end the wait
	pausedUntil time.Duration
	ended       bool
}

func (w *world) spawn(host *computeNode, body func(*process)) *process {
	p := &process{w: w, host: host}
	p.bell = p.newEndpoint()
	p.waitsOn = p.bell
	p.resume, p.stop = iter.Pull(func(yield func(struct{}) bool) {
		p.yield = yield
		w.guard(func() { body(p) })
		p.ended = true
		p.bell.Crash()
	})
	w.processes = append(w.processes, p)
	return p
}

// newEndpoint returns an endpoint that only p may wait on.
func (p *process) newEndpoint() (e *sim.Endpoint) {
	e = p.w.network.NewEndpoint(func() {
		if p.waitsOn = e; !p.yield(struct{}{}) {
			panic(unwind{})
		}
	})
	return e
}

// runProcesses returns when every process waits.
func (w *world) runProcesses() {
	for ran := true; ran && w.err == nil; {
		ran = false
		for _, p := range w.processes {
			if (p.waitsOn.Runnable() || p.ready != nil && p.ready()) && !p.ended && p.pausedUntil <= w.now() {
				p.resume()
				ran = true
			}
		}
		if ran {
			w.processes = slices.DeleteFunc(w.processes, func(p *process) bool { return p.ended })
		}
	}
}

// wait returns when e has news, the timeout has passed, or ready reports true.
func (p *process) wait(e *sim.Endpoint, timeout time.Duration, ready func() bool) {
	p.w.countStep()
	p.ready = ready
	e.Wait(timeout)
	p.ready = nil
}

func (p *process) sleep(d time.Duration) { p.wait(p.bell, d, nil) }

func (p *process) await(ready func() bool) {
	for !ready() {
		p.wait(p.bell, fcp.Never, ready)
	}
}

func (p *process) pause(d time.Duration) {
	p.pausedUntil = max(p.pausedUntil, p.w.now()+d)
	p.w.outage(d, func() {})
}

// travel is the time of one message to or from etcd, or a memory node's control channel.
func (p *process) travel() {
	if p.w.chance(0.01) {
		p.sleep(p.w.between(failureTimeout/10, failureTimeout))
	}
	p.sleep(p.w.between(2*time.Microsecond, 30*time.Microsecond))
}
