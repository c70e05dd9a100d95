package sim

import (
	"math/bits"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/fabric/softnic"
)

const (
	wordSize = 8
	lineSize = 64
	maxParts = 8  // that one request is torn into
	maxJump  = 16 // requests that one may overtake
)

// parts is a request cut at start+i*size in the region.
type parts struct {
	start, size uint64
	left        uint8 // a bit for each part that has not run
}

// unseenWrite is a Write that the node's NIC has accepted, and that has not all reached memory.
type unseenWrite struct {
	fabric.Request
	bytes []byte
	parts parts
	due   time.Duration
}

func (n *Network) cut(r *fabric.Request) parts {
	var unit uint64
	switch faults := &n.options.Faults; {
	case r.Length <= wordSize && r.Remote%wordSize == 0:
	case n.chance(faults.TearWords):
		unit = wordSize
	case n.chance(faults.TearLines):
		unit = lineSize
	}
	if unit == 0 {
		return parts{start: r.Remote, size: uint64(r.Length), left: 1}
	}
	start := r.Remote &^ (unit - 1)
	span := r.Remote + uint64(r.Length) - start
	size := unit * ((span-1)/(unit*maxParts) + 1)
	return parts{start: start, size: size, left: 1<<((span-1)/size+1) - 1}
}

// runPart executes one of the remaining parts of r, and reports whether it was the last.
func (c *conn) runPart(r fabric.Request, local []byte, p *parts) bool {
	n := c.network
	candidates := p.left
	if count := bits.OnesCount8(candidates); count > 1 {
		for range n.random.IntN(count) {
			candidates &= candidates - 1
		}
	}
	i := uint64(bits.TrailingZeros8(candidates))
	p.left &^= 1 << i
	from, to := max(r.Remote, p.start+i*p.size), min(r.Remote+uint64(r.Length), p.start+(i+1)*p.size)
	local = local[from-r.Remote : to-r.Remote]
	r.Remote, r.Length = from, uint32(len(local))
	softnic.Execute(c.region, &r, local)
	n.record(from<<8 | uint64(r.Op))
	n.record(xxh3.Hash(local) ^ r.Operand ^ r.Swap)
	return p.left == 0
}

func (c *conn) landAt() time.Duration {
	if c.unseen.Len() == 0 {
		return never
	}
	return c.unseen.At(0).due
}

// land makes part of the oldest unseen Write visible.
func (c *conn) land() {
	w := c.unseen.At(0)
	if !c.runPart(w.Request, w.bytes, &w.parts) {
		w.due = max(w.due, c.network.now+c.network.latency(nicLatency))
		return
	}
	c.network.memory.discard(w.bytes)
	c.unseen.Drop(1)
}

func (c *conn) stepNIC() {
	n := c.network
	if c.landAt() <= n.now {
		c.land()
		return
	}
	c.run(c.choose())
	for ; c.ran < c.requests.Len() && c.requests.At(c.ran).ran; c.ran++ {
		if c.requests.At(c.ran).endsBatch {
			c.muted = c.muted || n.chance(n.options.Faults.LoseCompletion)
			c.reply(&c.completions)
		}
	}
	c.runAt = never
	if c.ran < c.requests.Len() {
		c.runAt = max(c.requests.At(c.ran).arrives, n.now+n.latency(nicLatency))
	}
}

// choose picks the next request to advance. Nothing passes a Write or a Send, and no Read passes an atomic.
func (c *conn) choose() *request {
	n := c.network
	chosen := c.requests.At(c.ran)
	if !n.chance(n.options.Faults.Reorder) {
		return chosen
	}
	candidates, behindAtomic := 0, false
	for i := c.ran; i < min(c.requests.Len(), c.ran+maxJump+1); i++ {
		r := c.requests.At(i)
		if r.ran {
			continue
		}
		if r.arrives > n.now || r.local == nil {
			break
		}
		if i > c.ran && (r.Op != fabric.Read || !behindAtomic) {
			if candidates++; n.random.IntN(candidates) == 0 {
				chosen = r
			}
		}
		if r.outbound() {
			break
		}
		behindAtomic = behindAtomic || r.Op != fabric.Read
	}
	return chosen
}

// run advances r by one step, or one of the unseen Writes that it must wait for.
func (c *conn) run(r *request) {
	n := c.network
	switch {
	case r.local == nil:
		c.sever(softnic.Refusal(&r.Request))
	case r.Op == fabric.Write && r.parts.size == 0 && (c.unseen.Len() > 0 || n.chance(n.options.Faults.LateVisibility)):
		r.ran = true
		c.unseen.Push(unseenWrite{r.Request, n.memory.clone(r.local), n.cut(&r.Request), n.later(n.upTo(n.options.Linger))})
	case c.unseen.Len() > 0:
		c.land()
	case r.Op == fabric.Send:
		r.ran = true
		n.record(xxh3.Hash(r.local))
		c.session.Receive(r.local, c.answer)
	default:
		if r.parts.size == 0 {
			r.parts = n.cut(&r.Request)
		}
		r.ran = c.runPart(r.Request, r.local, &r.parts)
	}
}
