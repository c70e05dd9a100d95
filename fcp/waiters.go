package fcp

import "github.com/hdtx/hdtx/lock"

// waiter is a claim's place in one of a word's local queues. Each queue is a ring,
// so that leaving it costs the same however long it is.
type waiter struct {
	txn        *Txn
	claim      int32
	prev, next *waiter
}

func (w *word) hasWaiters() bool { return w.first[lock.Normal] != nil || w.first[lock.Priority] != nil }

// join puts a claim at the back of a queue.
func (w *word) join(q lock.Queue, t *Txn, claim int32) {
	x := t.c.spareWaiters.Get()
	x.txn, x.claim, t.claims[claim].waiter = t, claim, x
	if first := w.first[q]; first == nil {
		w.first[q], x.prev, x.next = x, x, x
	} else {
		x.prev, x.next = first.prev, first
		first.prev.next, first.prev = x, x
	}
}

// leave takes a claim out of its queue.
func (w *word) leave(t *Txn, cl *claim) {
	w.queueSole()
	x := cl.waiter
	if first := &w.first[t.queue]; x.next == x {
		*first = nil
	} else if x.prev.next, x.next.prev = x.next, x.prev; *first == x {
		*first = x.next
	}
	*x, cl.waiter = waiter{}, nil
	t.c.spareWaiters.Put(x)
}

// queueSole ends the short cut for a word that one transaction had to itself.
func (w *word) queueSole() {
	if t := w.sole; t != nil {
		w.sole = nil
		w.join(t.queue, t, w.soleClaim)
	}
}
