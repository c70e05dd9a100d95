package sim

import (
	"fmt"
	"time"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/fabric/softnic"
)

const (
	wireLatency = time.Microsecond     // one way
	nicLatency  = 50 * time.Nanosecond // between two steps of a connection
)

var (
	errInjected = fmt.Errorf("%w: simulated failure", fabric.ErrBroken)
	errHostDown = fmt.Errorf("%w: the node crashed", fabric.ErrBroken)
	errDeadline = fmt.Errorf("%w: a batch missed its deadline", fabric.ErrBroken)
)

type request struct {
	fabric.Request
	local     []byte // nil if the request is refused
	copied    bool   // local is a copy of the endpoint's bytes
	target    []byte // where Poll stores a copied result
	parts     parts  // zero until it starts
	arrives   time.Duration
	ran       bool
	endsBatch bool
}

func (r *request) outbound() bool { return r.Op == fabric.Write || r.Op == fabric.Send }

// conn is both ends of a connection, which fail separately: the node may have severed
// one that the endpoint still trusts, and may still be running one that it has abandoned.
type conn struct {
	network *Network
	id      uint64
	addr    string
	due     time.Duration // of the next step
	stalled time.Duration // until when

	// The node's end.
	region    []byte
	session   fabric.Session
	chains    *chains // nil except on a chain connection
	answer    func(error)
	requests  softnic.Queue[request] // posted, and not yet reported by Poll
	ran       int                    // how many of the oldest have all run
	runAt     time.Duration
	unseen    softnic.Queue[unseenWrite]
	stepsLeft int // if above zero, before an abandoned connection is severed
	severed   bool

	// On the way back. Once muted, nothing more sets out.
	completions, answers softnic.Queue[time.Duration]
	muted                bool
	failAt               time.Duration
	failure              error

	// The endpoint's end.
	endpoint            *Endpoint
	deadlines           softnic.Queue[time.Duration] // one for each incomplete batch
	completed, answered uint64
	err                 error
	progress            fabric.Progress
}

func (c *conn) Progress() fabric.Progress { return c.progress }

func (c *conn) Post(batch []fabric.Request) {
	if len(batch) == 0 {
		panic("sim: posted an empty batch")
	}
	if c.err != nil {
		return
	}
	n := c.network
	faults := &n.options.Faults
	arrives := n.now + n.latency(wireLatency)
	for i := range batch {
		r := request{Request: batch[i], arrives: arrives, endsBatch: i == len(batch)-1}
		if softnic.InBounds(c.region, &r.Request) {
			r.local = c.endpoint.buffers.Local(&r.Request)
		}
		if n.chance(faults.LocalTiming) {
			c.copyLocal(&r)
		}
		c.requests.Push(r)
	}
	c.deadlines.Push(n.later(n.options.Deadline))
	if c.runAt == never {
		c.runAt = arrives
	}
	if n.chance(faults.Stall) {
		c.stall(n.upTo(n.options.MaxStall))
	}
	if n.chance(faults.Break) {
		c.failLater(errInjected, n.upTo(4*wireLatency))
	}
	c.schedule()
}

func (c *conn) copyLocal(r *request) {
	if r.local == nil || r.copied {
		return
	}
	if !r.outbound() {
		r.target = r.local
	}
	r.local, r.copied = c.network.memory.clone(r.local), true
}

func oldest(times *softnic.Queue[time.Duration]) time.Duration {
	if times.Len() == 0 {
		return never
	}
	return *times.At(0)
}

func (c *conn) schedule() {
	due := min(oldest(&c.completions), oldest(&c.answers))
	if !c.severed {
		due = min(due, c.runAt, c.landAt(), c.chainsAt())
	}
	c.due = min(max(due, c.stalled), c.failAt, oldest(&c.deadlines))
}

func (c *conn) step() {
	switch now := c.network.now; {
	case c.failAt <= now:
		c.abandon(c.failure)
	case oldest(&c.deadlines) <= now:
		c.abandon(errDeadline)
	case oldest(&c.completions) <= now:
		c.completions.Drop(1)
		c.deadlines.Drop(1)
		c.completed++
		c.endpoint.news = true
	case oldest(&c.answers) <= now:
		c.answers.Drop(1)
		c.answered++
		c.endpoint.news = true
	case c.chainsAt() <= now:
		c.chains.step()
	default:
		c.stepNIC()
		if c.stepsLeft--; c.stepsLeft == 0 || c.err != nil && c.runAt == never && c.unseen.Len() == 0 {
			c.sever(c.err)
		}
	}
	c.schedule()
}

// reply sends a completion or an answer back.
func (c *conn) reply(kind *softnic.Queue[time.Duration]) {
	if !c.muted {
		kind.Push(c.network.now + c.network.latency(wireLatency))
	}
}

func (c *conn) takeAnswer(err error) {
	if err != nil {
		c.sever(fmt.Errorf("%w: the node refused a message: %w", fabric.ErrBroken, err))
	}
	c.reply(&c.answers)
	c.schedule()
}

func (c *conn) poll() {
	for c.progress.Completed < c.completed {
		r := c.requests.At(0)
		if r.copied {
			copy(r.target, r.local)
			c.network.memory.discard(r.local)
		}
		if r.endsBatch {
			c.progress.Completed++
		}
		c.requests.Drop(1)
		c.ran--
	}
	c.progress.Answered, c.progress.Err = c.answered, c.err
}

func (c *conn) stall(duration time.Duration) {
	c.stalled = max(c.stalled, c.network.later(duration))
	c.schedule()
}

// failLater has the endpoint learn of a failure after delay, unless it learns of one sooner.
func (c *conn) failLater(err error, delay time.Duration) {
	if at := max(c.network.later(delay), c.stalled); c.err == nil && at < c.failAt {
		c.failure, c.failAt = err, at
	}
}

// abandon fails the endpoint's end. The node may yet run all, some or none of what was posted,
// but no longer touches the endpoint's buffers.
func (c *conn) abandon(err error) {
	if c.err != nil {
		return
	}
	n := c.network
	c.err, c.failAt, c.muted, c.endpoint.news = err, never, true, true
	c.completions.Drop(c.completions.Len())
	c.answers.Drop(c.answers.Len())
	c.deadlines.Drop(c.deadlines.Len())
	for i := c.ran; i < c.requests.Len(); i++ {
		c.copyLocal(c.requests.At(i))
	}
	c.stepsLeft = n.random.IntN(3 * (1 + c.requests.Len() - c.ran + c.unseen.Len()))
	if c.stepsLeft == 0 || c.runAt == never && c.unseen.Len() == 0 {
		c.sever(err)
	} else if n.chance(0.5) {
		c.stall(n.upTo(n.options.MaxStall))
	}
	c.schedule()
}

// sever fails the node's end. Writes that nobody has seen land now, up to some point, or never.
func (c *conn) sever(err error) {
	if c.severed {
		return
	}
	n := c.network
	for c.unseen.Len() > 0 && n.chance(0.8) {
		c.land()
	}
	if c.chains != nil && c.chains.parts.left != 0 {
		n.cutChains++
	}
	c.severed, c.muted = true, true
	c.failLater(err, n.latency(10*wireLatency))
	c.schedule()
}
