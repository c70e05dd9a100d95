package engine

import (
	"math/bits"
	"time"

	"github.com/hdtx/hdtx/internal/store"
)

// The workers of a compute node are shards that share nothing but messages, and a key's hash names its shard.
// A message costs more than it saves unless the key is fought over. So a call stays at home until its worker has
// queued behind another for one of its keys, twice in a short while. For a time after that the key is hot, and
// calls that write it move to its shard, where they form runs. A call with several hot keys follows the first.
// A worker that is busy anyway loses nothing by such waits, and moving calls would only unbalance the load.

const (
	// strikeWindow is within how many runs the second wait must come.
	strikeWindow = 256
	hotTime      = 250 * time.Millisecond
	// A worker has slack if it was idle for over minIdle of the latest slackPeriod.
	slackPeriod = 4 * time.Millisecond
	minIdle     = slackPeriod / 5
)

type router struct {
	shard, shards int
	runs          uint64
	until         time.Duration // the latest of any key
	keys          [512]heat     // direct-mapped

	worked, hasSlack bool
	tickedAt         time.Duration
	period, idle     time.Duration
}

// tick ends a turn of the worker's loop and begins the next, which is idle unless it works.
func (r *router) tick(now time.Duration, works bool) {
	if r.period += now - r.tickedAt; !r.worked {
		r.idle += now - r.tickedAt
	}
	if r.tickedAt, r.worked = now, works; r.period >= slackPeriod {
		r.hasSlack, r.period, r.idle = r.idle > minIdle, 0, 0
	}
}

type heat struct {
	hash     uint64
	struckAt uint64 // in runs
	until    time.Duration
}

func (r *router) heatOf(hash uint64) *heat { return &r.keys[hash%uint64(len(r.keys))] }

func (r *router) isHot(hash uint64, now time.Duration) bool {
	h := r.heatOf(hash)
	return h.hash == hash && now < h.until
}

func (r *router) owner(hash uint64) int {
	shard, _ := bits.Mul64(hash, uint64(r.shards))
	return int(shard)
}

func (r *router) belongsElsewhere(hash uint64, now time.Duration) bool {
	return now < r.until && r.isHot(hash, now) && r.owner(hash) != r.shard
}

func (r *router) warm(hash uint64, now time.Duration) {
	r.until = now + hotTime
	*r.heatOf(hash) = heat{hash: hash, until: r.until}
}

// learn takes note of a transaction that is about to end.
func (r *router) learn(txn *store.Txn, now time.Duration) {
	if r.runs++; !r.hasSlack {
		return
	}
	for hash := range txn.Contested {
		switch h := r.heatOf(hash); {
		case now < h.until:
		case h.hash == hash && r.runs-h.struckAt < strikeWindow:
			r.warm(hash, now)
		default:
			h.hash, h.struckAt = hash, r.runs
		}
	}
}

// moves reports whether the call should go to another shard, and if so sets its Shard.
func (r *router) moves(c *Call, now time.Duration) bool {
	if c.moved {
		if c.movedFor != 0 {
			r.warm(c.movedFor, now)
		}
		return false
	}
	c.Shard, c.movedFor = c.Home, 0
	for i := 0; now < r.until && i < len(c.Keys); i++ {
		if k := &c.Keys[i]; k.Write && r.isHot(k.hash, now) {
			c.Shard, c.movedFor = r.owner(k.hash), k.hash
			break
		}
	}
	c.moved = c.Shard != r.shard
	return c.moved
}
