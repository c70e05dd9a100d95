package engine

// The scheduler keeps conflicts between one worker's transactions off the network. A run records
// an intent on each key that its members have declared for writing. A call that meets an intent
// does not queue for the remote lock: it joins the run that starts when that one ends. So however
// many calls want a hot key, they cost two round trips together.
//
// Remote locks alone carry correctness. An intent may be lost or stale, which costs only speed.

const (
	// A run is bounded so that other workers get their turn at its locks.
	maxRunMembers = 128
	maxRunKeys    = 1024
)

// intents is a direct-mapped table from a key's hash to the latest run that declared it.
type intents [2048]struct {
	run          *run
	bits, serial uint32
}

func (t *intents) record(hash uint64, r *run) {
	e := &t[hash%uint64(len(t))]
	e.run, e.bits, e.serial = r, uint32(hash>>32), r.serial
}

func (t *intents) holder(hash uint64) *run {
	if e := &t[hash%uint64(len(t))]; e.bits == uint32(hash>>32) && e.run != nil && e.serial == e.run.serial {
		return e.run
	}
	return nil
}

// Anticipate may be called a little before Submit, so that the cache misses of several calls overlap.
func (w *Worker) Anticipate(c *Call) {
	if c.hashed = !w.paused; c.hashed {
		for i := range c.Keys {
			k := &c.Keys[i]
			k.hash = w.Store.Anticipate(k.Table, k.Key)
		}
	}
}

// Submit starts a call.
func (w *Worker) Submit(c *Call) {
	c.Rounds, c.Retries = 0, 0
	w.schedule(c)
}

func (w *Worker) schedule(c *Call) {
	if err := w.reasonToEnd(c); err != nil {
		w.end(c, err)
		return
	}
	if w.paused {
		w.held = append(w.held, c)
		return
	}
	// A priority call goes straight to the priority queues, and a single read needs no lock at all.
	joins := w.intents != nil && !c.alone && !c.Priority && (!c.ReadOnly || len(c.Keys) > 1)
	var ahead *run
	if !c.hashed {
		w.Anticipate(c)
	}
	for i := 0; i < len(c.Keys) && joins && ahead == nil; i++ {
		ahead = w.intents.holder(c.Keys[i].hash)
	}
	if ahead == nil {
		r := w.newRun()
		r.members = append(r.members, c)
		w.start(r)
		return
	}
	c.Rounds -= ahead.txn.Rounds() // It waits only for the rest of them.
	for {
		if ahead.successor == nil {
			ahead.successor = w.newRun()
		}
		ahead = ahead.successor
		if n := len(ahead.members); n == 0 || n < maxRunMembers && ahead.keys+len(c.Keys) <= maxRunKeys {
			ahead.members, ahead.keys = append(ahead.members, c), ahead.keys+len(c.Keys)
			return
		}
	}
}

// handOn drops a run's intents and starts its successor, whose members have waited for the given rounds.
func (w *Worker) handOn(r *run, rounds int) {
	r.serial++
	next := r.successor
	if next == nil {
		return
	}
	r.successor = nil
	for waiting := next; waiting != nil; waiting = waiting.successor {
		for _, c := range waiting.members {
			c.Rounds += rounds
		}
	}
	w.start(next)
}
