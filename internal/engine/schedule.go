package engine

import "github.com/hdtx/hdtx/internal/store"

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
	// A call that has waited for one run may be sent to wait for any other freeDeferrals times, and then only to join
	// a larger crowd. Were it to start instead, many small runs would hold their keys while they queue for the hottest.
	freeDeferrals, maxDeferrals = 2, 16
	// maxRedeclared is the most keys that are added to a call.
	maxRedeclared = 64
)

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
	if !c.moved {
		c.Rounds, c.Retries = 0, 0
	}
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
	if !c.hashed {
		w.Anticipate(c)
	}
	if w.router != nil && !c.alone && !c.Priority && !c.Reusable && w.router.moves(c, w.now) {
		w.turns.Push(Turn{c, Move})
		return
	}
	// A priority call goes straight to the priority queues, and a single read needs no lock at all.
	if w.intents == nil || c.alone || c.Priority || c.ReadOnly && len(c.Keys) <= 1 {
		w.startAlone(c)
		return
	}
	switch ahead, writesAll, meetsPool := w.obstacle(c); {
	case ahead != nil:
		c.Rounds -= ahead.txn.Rounds() // It waits only for the rest of them.
		w.queueBehind(ahead, c)
	case (writesAll || meetsPool) && !c.unpooled:
		w.addToPool(c, meetsPool)
	default:
		w.startAlone(c)
	}
}

// obstacle returns the run with the largest crowd among those that have begun to lock one of the call's keys. It also reports
// whether the call has keys and has declared them all for writing, and whether the open pool has one of them.
func (w *Worker) obstacle(c *Call) (ahead *run, writesAll, meetsPool bool) {
	writesAll = len(c.Keys) > 0
	for i := range c.Keys {
		writesAll = writesAll && c.Keys[i].Write
	}
	if writesAll && w.pool.credit == maxCredit && (len(w.active) == 0 || len(w.active) == 1 && w.pool.open != nil) {
		return nil, true, false // Nothing is in its way, and a conflict would not make the pool larger.
	}
	w.intents.catchUp()
	for i := range c.Keys {
		if r := w.intents.holder(c.Keys[i].hash); r != nil {
			if r == w.pool.open {
				meetsPool = true
			} else if ahead == nil || r != ahead && r.crowd() > ahead.crowd() {
				ahead = r
			}
		}
	}
	return ahead, writesAll, meetsPool
}

// redeclare treats the first locks that a callback asks for as if they had been declared. If one is
// spoken for, it adds the wanted keys to the call's, and reports that the call should be scheduled again.
func (w *Worker) redeclare(r *run, c *Call) bool {
	wishes := r.txn.Wishes()
	if w.intents == nil || c.Reusable || c.ReadOnly || c.Priority || c.alone || c.redeclared || r.shared || wishes > maxRedeclared || r.txn.Locking() {
		return false
	}
	w.intents.catchUp()
	taken := false
	for i := 0; i < wishes && !taken; i++ {
		if wish := r.txn.Wish(i); wish.Write {
			holder := w.intents.holder(wish.Hash)
			taken = holder != nil && holder != r || w.router != nil && w.router.belongsElsewhere(wish.Hash, w.now)
		}
	}
	c.keyBytes.Reset()
	for i := range wishes {
		switch wish := r.txn.Wish(i); {
		case taken:
			c.Keys = append(c.Keys, Key{wish.Table, c.keyBytes.Copy(wish.Key), wish.Write, wish.Hash})
		case wish.Write:
			w.intents.record(wish.Hash, r)
		}
	}
	if taken {
		c.redeclared, c.moved, r.hindered = true, false, true
	}
	return taken
}

func (w *Worker) startAlone(c *Call) {
	r := w.newRun()
	r.members = append(r.members, c)
	w.begin(r, c.Options)
	w.declare(r, 0)
	w.advance(r)
}

func (r *run) hasRoom(c *Call) bool {
	return len(r.members) == 0 || len(r.members) < maxRunMembers && r.keys+len(c.Keys) <= maxRunKeys
}

func (r *run) add(c *Call) { r.members, r.keys = append(r.members, c), r.keys+len(c.Keys) }

func (w *Worker) queueBehind(ahead *run, c *Call) {
	for {
		if ahead.successor == nil {
			ahead.successor = w.newRun()
		}
		if ahead = ahead.successor; ahead.hasRoom(c) {
			ahead.add(c)
			return
		}
	}
}

// handOn drops a run's intents and starts its successor, whose members have waited for the given rounds.
func (w *Worker) handOn(r *run, rounds int) {
	if r.serial++; w.convoy == r {
		w.convoy = nil
	}
	next := r.successor
	if next == nil {
		return
	}
	r.successor, next.mixed = nil, r.mixed || r.pooled && r.shared
	for waiting := next; waiting != nil; waiting = waiting.successor {
		for _, c := range waiting.members {
			c.Rounds += rounds
		}
	}
	options, crowd := store.Options{ReadOnly: true}, next.crowd()
	kept := next.members[:0]
	for i, c := range next.members {
		mayLeave := len(kept) > 0 || i < len(next.members)-1 || next.successor == nil
		switch ahead, writesAll, _ := w.obstacle(c); {
		case mayLeave && ahead != nil && c.deferrals < maxDeferrals && (c.deferrals < freeDeferrals || ahead.crowd() >= crowd):
			// One member that waited for a lock would hold up the others, and every call that wants their keys.
			c.deferrals++
			c.Rounds -= ahead.txn.Rounds()
			w.queueBehind(ahead, c)
		case writesAll && !c.unpooled && next.successor == nil && w.pool.trusted():
			w.addToPool(c, true)
		default:
			kept, options.ReadOnly = append(kept, c), options.ReadOnly && c.ReadOnly
		}
	}
	clear(next.members[len(kept):])
	if next.members = kept; len(kept) == 0 {
		w.recycle(next)
		return
	}
	w.begin(next, options)
	for i := range kept {
		w.declare(next, i)
	}
	w.launch(next)
}

// crowd counts the calls in a run and behind it.
func (r *run) crowd() (calls int) {
	for ; r != nil; r = r.successor {
		calls += len(r.members)
	}
	return calls
}
