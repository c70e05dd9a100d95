// Package sim is a deterministic simulated fabric that takes every liberty that package
// fabric allows. It has a virtual clock and no goroutines, and one seed replays a run exactly.
//
// The caller drives it from one goroutine, or from coroutines:
//
//	for network.Step() {
//		for i, e := range endpoints {
//			if e.Runnable() {
//				resume[i]() // Runs until the endpoint's Wait yields.
//			}
//		}
//	}
package sim

import (
	"cmp"
	"math"
	"math/rand/v2"
	"slices"
	"sort"
	"time"

	"github.com/hdtx/hdtx/internal/fabric"
)

// never is later than every event, and can still be added to.
const never = time.Duration(math.MaxInt64 / 2)

// Faults holds probabilities. With the zero value, requests run whole and in order,
// though connections still interleave at random.
type Faults struct {
	// Liberties of a healthy connection, for each request.
	Reorder        float64 // it overtakes the earlier Reads and atomics that it may
	TearLines      float64 // it is cut at cache lines, and the parts run in any order
	TearWords      float64 // the same, at 8-byte words
	LateVisibility float64 // a Write completes, but stays unseen for Options.Linger or until flushed
	LocalTiming    float64 // local bytes are fetched at Post or stored at Poll, and not when the request runs
	Delay          float64 // it, or its completion or answer, is late by up to 30 µs

	// Stall stops a connection for up to Options.MaxStall, for each batch.
	Stall float64
	// Break fails a connection, for each batch. Its requests may go on landing until it is revoked.
	Break float64
	// LoseCompletion makes a connection miss its deadline, for each batch that has run.
	LoseCompletion float64
}

// Liberties returns faults that exercise every liberty often, and never break a connection.
func Liberties() Faults {
	return Faults{Reorder: 0.3, TearLines: 0.3, TearWords: 0.1, LateVisibility: 0.3, LocalTiming: 0.5, Delay: 0.02, Stall: 0.002}
}

// Options configures a run. Durations are virtual.
type Options struct {
	Seed     uint64
	Faults   Faults
	Deadline time.Duration // for a batch to complete; zero means 50 ms
	MaxStall time.Duration // zero means 1 ms
	Linger   time.Duration // the longest that an unflushed Write stays unseen; zero means 100 µs
}

type timer struct {
	due time.Duration
	run func()
}

// Network is the simulated world: hosts, endpoints and the clock.
type Network struct {
	options   Options
	random    *rand.Rand
	now       time.Duration
	hash      uint64
	hosts     map[string]fabric.Host
	endpoints []*Endpoint // open ones
	conns     []*conn     // those that may still do something
	dialled   uint64
	cutChains int
	timers    []timer // soonest last
	memory    pool
}

// New returns an empty network at time zero.
func New(options Options) *Network {
	n := &Network{}
	n.Reset(options)
	return n
}

// Reset starts a new run, and takes back all memory of the last for reuse.
// Nothing from the last run may be used again.
func (n *Network) Reset(options Options) {
	options.Deadline = cmp.Or(options.Deadline, 50*time.Millisecond)
	options.MaxStall = cmp.Or(options.MaxStall, time.Millisecond)
	options.Linger = cmp.Or(options.Linger, 100*time.Microsecond)
	n.memory.reclaim()
	*n = Network{
		options: options,
		random:  rand.New(rand.NewPCG(options.Seed, 0)),
		hosts:   map[string]fabric.Host{},
		memory:  n.memory,
	}
}

// SetFaults changes the faults from now on.
func (n *Network) SetFaults(faults Faults) { n.options.Faults = faults }

// Now returns the virtual time.
func (n *Network) Now() time.Duration { return n.now }

// Rand returns the run's source of randomness, for the caller's own choices.
func (n *Network) Rand() *rand.Rand { return n.random }

// Hash digests everything that has happened: which request ran when, on what bytes.
func (n *Network) Hash() uint64 { return n.hash }

// Memory returns zeroed, page-aligned memory for a region. It is good until Reset.
func (n *Network) Memory(size int) []byte { return n.memory.lend(size) }

// AddHost makes host reachable at addr. Connections to an earlier host there are untouched.
func (n *Network) AddHost(addr string, host fabric.Host) { n.hosts[addr] = host }

// RemoveHost crashes the node at addr. Nothing lands once it returns, and endpoints learn of it later.
func (n *Network) RemoveHost(addr string) {
	delete(n.hosts, addr)
	for _, c := range n.conns {
		if c.addr == addr {
			c.sever(errHostDown)
		}
	}
}

// After has Step call run once delay has passed. Calls for one instant keep their order.
func (n *Network) After(delay time.Duration, run func()) {
	due := n.later(delay)
	at := sort.Search(len(n.timers), func(i int) bool { return n.timers[i].due <= due })
	n.timers = slices.Insert(n.timers, at, timer{due, run})
}

// Step advances the clock to the next event and carries it out: a request or part of one,
// a completion, a timer, or the end of a Wait. It returns false if there is none.
func (n *Network) Step() bool {
	var (
		due     = never
		link    *conn
		sleeper *Endpoint
	)
	for _, c := range n.conns {
		if c.due < due {
			due, link = c.due, c
		}
	}
	for _, e := range n.endpoints {
		if e.alarm < due {
			due, sleeper = e.alarm, e
		}
	}
	last := len(n.timers) - 1
	timed := last >= 0 && n.timers[last].due < due
	if timed {
		due = n.timers[last].due
	}
	if due == never {
		return false
	}
	n.now = max(n.now, due)
	n.record(uint64(n.now))
	switch {
	case timed:
		run := n.timers[last].run
		n.timers = n.timers[:last]
		run()
	case sleeper != nil:
		sleeper.alarm = never
		sleeper.Wake()
	default:
		n.record(link.id)
		link.step()
	}
	return true
}

func (n *Network) record(value uint64) {
	n.hash = (n.hash ^ value) * 0x9e3779b97f4a7c15
	n.hash ^= n.hash >> 29
}

func (n *Network) later(delay time.Duration) time.Duration {
	return n.now + min(max(delay, 0), never-n.now)
}

func (n *Network) chance(probability float64) bool {
	return probability > 0 && n.random.Float64() < probability
}

func (n *Network) upTo(limit time.Duration) time.Duration {
	return 1 + time.Duration(n.random.Int64N(int64(limit)))
}

// latency returns a time from typical to twice that, or now and then much more.
func (n *Network) latency(typical time.Duration) time.Duration {
	if n.chance(n.options.Faults.Delay) {
		return typical + n.upTo(30*time.Microsecond)
	}
	return typical + n.upTo(typical)
}
