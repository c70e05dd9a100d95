package fcp

import (
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/redo"
)

// Replace writes one object and commits, in one round: it posts the ticket, a Read and the log entry together.
// The commit fails with ErrConflict unless the lock was free, and the object at a had the same tag and the
// same first bytes of payload. Nothing is hidden, so every reader of the object must take its lock.
//
// It reports false, having done nothing, if the transaction has done anything else or would have to wait.
func (t *Txn) Replace(a layout.Addr, stamp uint64, tag uint16, same int, parts ...[]byte) bool {
	c, at := t.c, t.c.available(a)
	if !t.policy.Replaces || len(t.objects) > 0 || c.barred != nil || at == nil || c.logging.Len() > 0 {
		return false
	}
	size := imageSize(parts)
	e := redo.Entry{Participants: at.nodes, ReadCount: 1, BodySize: redo.ReadSize + redo.WritePrefix + (size+7)&^7}
	if !c.hasRoom(&e) || !c.isAtHand(keyOf(at.node, a.LockWord())) {
		return false
	}
	var image layout.Object
	t.body, image = redo.ReserveWrite(redo.AppendRead(t.body, a, uint64(same)), a, size)
	t.compose(a, image, stamp, tag, parts)
	t.entry = e
	t.entry.Body = t.body

	t.Lock(a)
	t.claims[0].writes = true
	t.await(c.read(at.primary.link, at.primary.base+uint64(a), layout.HeaderSize+same, blindConfirmed), 0)
	t.log()
	return true
}

// isAtHand reports whether a claim on the word would be granted at once, or go straight to a ticket.
func (c *Coordinator) isAtHand(key wordKey) bool {
	w := c.words.find(key)
	return w == nil || w.grantsAtOnce()
}

// onConfirmation runs after the ticket's event, since the Read follows the ticket.
func (t *Txn) onConfirmation(e *event) {
	t.failed = t.claims[0].state != holding || !t.entry.Replaces(t.c.config.Seed, e.result)
	t.arrived()
}
