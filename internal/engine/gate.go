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
	// longGate is how many must wait at a gate before it stops readers too, and transactions that have locks.
	longGate = 16
)

// gate is the runs that wait for a key. It belongs to one run, and lets the next through when that ends.
type gate struct {
	scratch.Queue[visitor]
	hash uint64
}

type visitor struct {
	run    *run
	serial uint32 // If the run has another by now, it has left.
	writes bool
}

// waitsAtGate reports whether a run must wait for the keys that it needs next. If not, it may record its intents.
func (w *Worker) waitsAtGate(r *run) bool {
	txn := &r.txn
	holds := txn.Locking() || r.line != nil || len(r.gates) > 0
	if w.intents == nil || holds && (len(w.gates) == 0 || r.gaveWay) || txn.Priority || r.shared ||
		txn.Keys() > maxGatedKeys || txn.ReadOnly && txn.Keys() <= 1 {
		return false
	}
	g, writes := w.longestGate(r, holds)
	switch {
	case holds && (g == nil || slices.Contains(r.gates, g)):
		return false
	case holds: // Nobody may wait for a run that waits here, or a cycle could form.
		txn.Release()
		w.handOn(r, txn.Rounds())
		r.gaveWay = true
	case g == nil:
		if g, writes = w.newGate(r), true; g == nil {
			w.recordNeeds(r)
			return false
		}
	}
	g.Push(visitor{r, r.serial, writes})
	r.gated = true
	return true
}

// longestGate returns the longest of the gates that stop a run, and whether the run writes its key.
func (w *Worker) longestGate(r *run, holds bool) (longest *gate, writes bool) {
	if len(w.gates) == 0 {
		return nil, false
	}
	for hash, write := range r.txn.Needs {
		if g := w.gates[hash]; g != nil && (write && !holds || g.Len() >= longGate) && (longest == nil || g.Len() > longest.Len()) {
			longest, writes = g, write
		}
	}
	return longest, writes
}

// newGate makes a gate for a key that both r and another run mean to write, if there is such a key. None may have a gate yet.
func (w *Worker) newGate(r *run) *gate {
	w.intents.catchUp()
	for hash, write := range r.txn.Needs {
		if holder := w.intents.holder(hash); write && holder != nil && holder != r {
			g := w.spareGates.Get()
			g.hash, w.gates[hash], holder.gates = hash, g, append(holder.gates, g)
			return g
		}
	}
	return nil
}

func (w *Worker) recordNeeds(r *run) {
	for hash, write := range r.txn.Needs {
		if write {
			w.intents.record(hash, r)
		}
	}
}

// openGates lets one writer, or all the readers before the next one, through each of a run's gates. The last of them gets the gate.
func (w *Worker) openGates(r *run) {
	w.intents.catchUp()
	for _, g := range r.gates {
		var last *run
		for g.Len() > 0 && (last == nil || !g.At(0).writes) {
			if v := g.Pop(); v.serial == v.run.serial {
				last, v.run.gated = v.run, false
				w.recordNeeds(last)
				if w.enqueue(last); v.writes {
					break
				}
			}
		}
		if g.Len() > 0 {
			last.gates = append(last.gates, g)
		} else {
			delete(w.gates, g.hash)
			w.spareGates.Put(g)
		}
	}
	clear(r.gates)
	r.gates = r.gates[:0]
}
