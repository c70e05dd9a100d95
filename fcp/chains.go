package fcp

import (
	"fmt"
	"math/bits"
	"time"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/persist"
	"github.com/hdtx/hdtx/internal/redo"
	"github.com/hdtx/hdtx/internal/scratch"
	"github.com/hdtx/hdtx/offload"
)

// A chain's copy is not ordered with the worker's later requests, as a Write is. So between
// committing and finishing, a decided entry waits in one more queue until the nodes have counted
// its chains and those of every entry before it. Until then no mark covers it, it keeps its
// locks from local successors too, and it keeps its room in the rings.

const (
	// minChained is the smallest image that is worth a patch and a share of a look at the count.
	minChained = 128
	// A node has failed once its count has stood still for both so long and so many looks.
	chainDeadline = 5 * time.Second
	minChainLooks = 16
)

// chains is the worker's side of release by chains.
type chains struct {
	lanes   []*lane // by node index; nil for a node without chains
	copying scratch.Queue[*Txn]
}

// lane is the chains of one node.
type lane struct {
	link      *link
	region    offload.Region
	copies    scratch.Queue[chainedCopy] // started and not yet counted
	counted   uint64
	lookBatch uint64 // the latest that reads the count

	progressAt time.Duration
	idleLooks  int
}

type chainedCopy struct {
	txn        *Txn
	to, length uint64
}

func (c *Coordinator) openChains(l *link) {
	if c.chains == nil {
		c.chains = &chains{lanes: make([]*lane, len(c.links))}
	}
	c.chains.lanes[l.node] = &lane{link: l, region: offload.RegionOf(l.Chains, l.region.Size())}
	l.Conn = newPairedConn(l.Conn, l.Chains)
	c.writeValue(l, l.base+redo.CountOffset, 8, 0, false)
}

// startCopies starts a chain for each large image and replica. It writes the others, and those that find no credit.
func (t *Txn) startCopies() {
	c, e := t.c, &t.entry
	at := e.ReadCount * redo.ReadSize
	for a, image := range e.Writes() {
		at += redo.WritePrefix
		image = image[:(len(image)+7)&^7]
		for _, to := range c.place(a).copies {
			if n := c.chains.lanes[to.link.node]; n != nil && len(image) >= minChained && n.copies.Len() < offload.Credits {
				c.startChain(n, chainedCopy{t, to.base + uint64(a), uint64(len(image))}, t.bodyOffset(to.link)+uint64(at))
			} else {
				c.write(to.link, to.base+uint64(a), c.stage(image))
			}
		}
		at += len(image)
	}
}

// bodyOffset returns where the entry's body is in a participant's region.
func (t *Txn) bodyOffset(l *link) uint64 {
	if t.entry.Overflow {
		at, _ := l.region.Overflow()
		return at
	}
	position := t.positions[bits.OnesCount64(t.entry.Participants&(l.bit-1))]
	return l.base + position.Offset() + redo.EntryHeaderSize
}

func (c *Coordinator) startChain(n *lane, job chainedCopy, from uint64) {
	patch := c.alloc(offload.PatchSize)
	n.region.Patch(c.block.bytes[patch:], job.to, from, uint32(job.length))
	c.add(n.link, onChains|fabric.Send, 0, patch, offload.PatchSize)
	if n.copies.Len() == 0 {
		n.progressAt, n.idleLooks = c.now, 0
	}
	n.copies.Push(job)
	c.lookAtCount(n)
}

func (c *Coordinator) lookAtCount(n *lane) {
	if n.lookBatch == c.current.number {
		return
	}
	n.lookBatch = c.current.number
	count := c.alloc(8)
	c.add(n.link, onChains|fabric.Read, n.link.base+redo.CountOffset, count, 8)
	c.expect(chainsCounted, count, 8).index = int32(n.link.node)
}

func (c *Coordinator) onCount(e *event, batch uint64) {
	n := c.chains.lanes[e.index]
	l, news := n.link, e.value()-n.counted
	switch {
	case int64(news) <= 0: // Reads on one connection may pass each other.
		if n.idleLooks++; n.copies.Len() > 0 && n.idleLooks >= minChainLooks && c.now-n.progressAt >= chainDeadline {
			c.fail(l.node, fmt.Errorf("%w: no release chain finished for %v", fabric.ErrBroken, chainDeadline))
		}
	case news > uint64(n.copies.Len()):
		c.fail(l.node, fmt.Errorf("%w: the node counts release chains that were not started", fabric.ErrBroken))
	default:
		n.counted, n.progressAt, n.idleLooks = e.value(), c.now, 0
		for range news {
			if done := n.copies.Pop(); l.Sync {
				l.persist = persist.AppendRange(l.persist, done.to, done.length)
			}
		}
		c.finishCopied()
	}
	if n.copies.Len() > 0 && n.lookBatch == batch {
		c.lookAtCount(n)
	}
}

// finishCopied finishes the oldest entries that wait for no chain.
func (c *Coordinator) finishCopied() {
	for queue := &c.chains.copying; queue.Len() > 0; queue.Pop().finish() {
		t := queue.At(0)
		for nodes := t.entry.Participants; nodes != 0; nodes &= nodes - 1 {
			if n := c.chains.lanes[bits.TrailingZeros64(nodes)]; n != nil && n.copies.Len() > 0 && n.copies.At(0).txn == t {
				return
			}
		}
	}
}
