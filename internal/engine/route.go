package engine

import (
	"time"

	"github.com/hdtx/hdtx/internal/store"
)

// The workers of a compute node are shards, and a key's hash names its shard. A message costs more than it
// saves unless the key is fought over. So a call stays at home until some worker has queued behind another for
// one of its keys, twice in a short while. The key is then hot, and calls that write it move to its shard, where
// they form runs. Hot keys that are written together end up on one shard, or their runs would meet at the locks.
// A worker that is busy anyway loses nothing by such waits, and moving calls would only unbalance the load.

const (
	// strikeWindow is within how many runs the second wait must come.
	strikeWindow = 256
	// A worker has slack if it was idle for over minIdle of the latest slackPeriod.
	slackPeriod = 4 * time.Millisecond
	minIdle     = slackPeriod / 5
)

type router struct {
	*Shards
	shard   int
	runs    uint32
	strikes [512]strike // direct-mapped

	worked, hasSlack bool
	tickedAt         time.Duration
	period, idle     time.Duration
}

type strike struct{ bits, run uint32 }

// tick ends a turn of the worker's loop and begins the next, which is idle unless it works.
func (r *router) tick(now time.Duration, works bool) {
	if r.period += now - r.tickedAt; !r.worked {
		r.idle += now - r.tickedAt
	}
	if r.tickedAt, r.worked = now, works; r.period >= slackPeriod {
		r.hasSlack, r.period, r.idle = r.idle > minIdle, 0, 0
	}
}

func (r *router) belongsElsewhere(hash uint64, now time.Duration) bool {
	if !r.anyHot(now) {
		return false
	}
	h := r.heatOf(hash, now)
	return h != 0 && h.shard() != r.shard
}

// learn takes note of a transaction that is about to end.
func (r *router) learn(txn *store.Txn, now time.Duration) {
	if r.runs++; !r.hasSlack {
		return
	}
	for hash := range txn.Contested {
		r.strike(hash, now)
	}
}

func (r *router) strike(hash uint64, now time.Duration) {
	s := &r.strikes[hash%uint64(len(r.strikes))]
	if s.bits == uint32(hash>>32) && r.runs-s.run < strikeWindow {
		r.warm(hash, now)
	}
	*s = strike{uint32(hash >> 32), r.runs}
}

// moves reports whether the call should go to another shard, and if so sets its Shard. It moves only once.
func (r *router) moves(c *Call, now time.Duration) bool {
	if c.moved {
		return false
	}
	if c.Shard = c.Home; r.anyHot(now) {
		if h := r.gather(c.Keys, now); h != 0 {
			c.Shard = h.shard()
		}
	}
	c.moved = c.Shard != r.shard
	return c.moved
}
