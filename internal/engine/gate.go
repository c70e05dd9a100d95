package engine

import (
	"slices"

	"github.com/hdtx/hdtx/internal/scratch"
)

// A transaction that cannot share a run still meets intents before it takes its first lock. It then waits at the key's
// gate, holding nothing. In the lock's own queue it would keep its other keys from every worker for the whole wait.

const (
	// maxGatedKeys is the most keys that a transaction may have and still wait at a gate.
	maxGatedKeys = 64
	// longGate is how many must wait at a gate before a transaction that has locks gives them up to wait too.
	longGate = 16
)

// gate is the runs that wait to lock a key. It belongs to one run, and lets the next through when that ends.
type gate struct {
	scratch.Queue[visitor]
	hash uint64
}

type visitor struct {
	run    *run
	serial uint32 // If the run has another by now, it has left.
}

// waitsAtGate reports whether a run must wait for the locks that it needs next. If not, it may record its intents.
func (w *Worker) waitsAtGate(r *run) bool {
	txn := &r.txn
	holds := txn.Locking() || r.line != nil || len(r.gates) > 0
	if w.intents == nil || holds && (len(w.gates) == 0 || r.gaveWay) || r.shared ||
		txn.ReadOnly || txn.Priority || txn.Failures() > 0 || txn.Keys() > maxGatedKeys {
		return false
	}
	g := w.longestGate(r)
	switch {
	case holds && (g == nil || g.Len() < longGate || slices.Contains(r.gates, g)):
		return false
	case holds:
		txn.Release()
		r.gaveWay = true
	case g == nil:
		if g = w.newGate(r); g == nil {
			w.letPass(r)
			return false
		}
	}
	w.handOn(r, txn.Rounds()) // Nobody may wait for a run that waits here, or a cycle could form.
	g.Push(visitor{r, r.serial})
	r.gated = true
	return true
}

func (w *Worker) longestGate(r *run) (longest *gate) {
	if len(w.gates) == 0 {
		return nil
	}
	for hash := range r.txn.NextLocks {
		if g := w.gates[hash]; g != nil && (longest == nil || g.Len() > longest.Len()) {
			longest = g
		}
	}
	return longest
}

// newGate makes a gate for a key that both r and another run mean to write, if there is such a key. None may have a gate yet.
func (w *Worker) newGate(r *run) *gate {
	w.intents.catchUp()
	for hash := range r.txn.NextLocks {
		if holder := w.intents.holder(hash); holder != nil && holder != r {
			g := w.spareGates.Get()
			g.hash, w.gates[hash], holder.gates = hash, g, append(holder.gates, g)
			return g
		}
	}
	return nil
}

func (w *Worker) letPass(r *run) {
	r.gated, r.passedAt = false, w.now
	for hash := range r.txn.NextLocks {
		w.intents.record(hash, r)
	}
}

// openGates lets the next run through each of a run's gates, and gives it the gate.
func (w *Worker) openGates(r *run) {
	w.intents.catchUp()
	for _, g := range r.gates {
		var next *run
		for next == nil && g.Len() > 0 {
			if v := g.Pop(); v.serial == v.run.serial {
				next = v.run
				w.letPass(next)
				w.enqueue(next)
			}
		}
		if g.Len() > 0 {
			next.gates = append(next.gates, g)
		} else {
			delete(w.gates, g.hash)
			w.spareGates.Put(g)
		}
	}
	clear(r.gates)
	r.gates = r.gates[:0]
}

// limitWaits lets others stop waiting for a slow run. It may have no lock to show for its intent, if the key is absent.
func (w *Worker) limitWaits(r *run) {
	switch {
	case w.now-r.passedAt < patrolInterval:
	case r.line != nil && r.members[0].Reusable:
		w.handOn(r, r.txn.Rounds())
	case len(r.gates) > 0:
		w.openGates(r)
	}
}
