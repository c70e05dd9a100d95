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
	if w.schedule(c); c.run != w.pool.open {
		w.pool.passedOver = true
	}
}

func (w *Worker) schedule(c *Call) {
	if w.dismiss(c, 0) {
		return
	}
	if w.paused {
		w.held = append(w.held, c)
		return
	}
	if !c.hashed {
		w.Anticipate(c)
	}
	if w.sendAway(c) {
		return
	}
	// A priority call goes straight to the priority queues, and a single read needs no lock at all.
	if w.intents == nil || c.alone || c.Priority || c.ReadOnly && len(c.Keys) <= 1 {
		w.startAlone(c)
		return
	}
	writesAll := c.writesAll()
	pools := w.pool.noteCall(writesAll)
	if w.intents.noteCall(w.c.Meetings()+w.Stats.Retries, pools); w.intents.resting {
		w.startAlone(c)
		return
	}
	switch ahead, meetsPool := w.obstacle(c, writesAll); {
	case ahead != nil:
		w.queueBehind(ahead, c)
	case (pools && writesAll || meetsPool) && !c.unpooled:
		w.addToPool(c, meetsPool)
	default:
		w.startAlone(c)
	}
}

// sendAway moves a call if it belongs on another shard, and reports whether it does.
func (w *Worker) sendAway(c *Call) bool {
	if w.router == nil || c.alone || c.Priority || c.Reusable || !w.router.moves(c, w.now) {
		return false
	}
	w.turns.Push(Turn{c, Move})
	return true
}

// writesAll reports whether the call has keys, and has declared them all for writing.
func (c *Call) writesAll() bool {
	all := len(c.Keys) > 0
	for i := range c.Keys {
		all = all && c.Keys[i].Write
	}
	return all
}

// obstacle returns the run with the largest crowd among those that have begun to lock one of the call's keys.
// It also reports whether the open pool has one of them.
func (w *Worker) obstacle(c *Call, writesAll bool) (ahead *run, meetsPool bool) {
	if writesAll && w.pool.credit == maxCredit && (len(w.active) == 0 || len(w.active) == 1 && w.pool.open != nil) {
		return nil, false // Nothing is in its way, and a conflict would not make the pool larger.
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
	return ahead, meetsPool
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
