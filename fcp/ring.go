package fcp

import (
	"math/bits"
	"slices"

	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/redo"
)

// ring is the worker's log on one node. Entries gather so that a batch has one Write for all of them.
type ring struct {
	base       uint64
	head       redo.Position // the end of the latest entry
	unsent     []byte        // entries that end at head
	mark, told redo.Mark
}

func (c *Coordinator) openRing(l *link) {
	l.base = l.region.Ring(l.Ring)
	header := make([]byte, redo.MarkOffset)
	redo.Header{Epoch: c.config.Epoch, Session: c.session}.PutOwner(header)
	// The mark goes first: the ring must never show this session with an earlier one's mark.
	c.writeValue(l, l.base+redo.MarkOffset, 8, l.told.Word(), true)
	c.writeBytes(l, l.base, header)
}

// hasRoom reports whether e fits in the ring of each of its participants.
func (c *Coordinator) hasRoom(e *redo.Entry) bool {
	for nodes := e.Participants; nodes != 0; nodes &= nodes - 1 {
		r := &c.links[bits.TrailingZeros64(nodes)].ring
		if r.head.Fit(e.Size())+redo.Position(e.Size())-r.mark.Tail > layout.RingSize {
			return false
		}
	}
	return true
}

// appendEntry adds e to a node's ring and returns where it starts.
func (c *Coordinator) appendEntry(l *link, e *redo.Entry, digest uint64) redo.Position {
	size := e.Size()
	if e.Position = l.head.Fit(size); e.Position != l.head {
		c.flushRing(l)
	}
	at := len(l.unsent)
	l.unsent = slices.Grow(l.unsent, size)[:at+size]
	e.Put(l.unsent[at:], digest)
	l.head = e.Position + redo.Position(size)
	c.touched |= 1 << l.node
	return e.Position
}

// flushRing writes the mark and then the gathered entries, which may take the room that its tail gave up.
func (c *Coordinator) flushRing(l *link) {
	// A tail alone is news only when the room behind it is wanted.
	if l.mark.Finished != l.told.Finished || len(l.unsent) > 0 && l.head-l.told.Tail > layout.RingSize {
		c.writeValue(l, l.base+redo.MarkOffset, 8, l.mark.Word(), true)
		l.told = l.mark
	}
	if len(l.unsent) > 0 {
		c.writeBytes(l, l.base+(l.head-redo.Position(len(l.unsent))).Offset(), l.unsent)
		l.unsent = l.unsent[:0]
	}
}
