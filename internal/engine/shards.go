package engine

import (
	"math/bits"
	"sync/atomic"
	"time"
)

const (
	// Every key cools at the end of each period, so that no shard keeps keys by habit.
	heatPeriod = 1 << 30 * time.Nanosecond
	maxTies    = 7
)

// Shards is all that the workers of a compute node have in common: which keys are hot, and whose they are.
// It holds only hints, which are read often and seldom written.
type Shards struct {
	count int
	until atomic.Int64        // the end of the latest period with a hot key
	keys  [4096]atomic.Uint64 // heats, direct-mapped
}

// NewShards returns the common state for a number of workers.
func NewShards(count int) *Shards { return &Shards{count: count} }

// heat is, from the top, 32 bits of a hot key's hash and 16 of its period, then its shard and its ties. Zero is none.
// A key's ties grow when it is written with another hot key of its shard, and shrink when with one of another.
type heat uint64

func newHeat(hash uint64, now time.Duration) heat {
	return heat(hash>>32<<32 | 1<<31 | uint64(now/heatPeriod)%(1<<15)<<16)
}

func (h heat) shard() int     { return int(uint16(h) / (maxTies + 1)) }
func (h heat) ties() int      { return int(h % (maxTies + 1)) }
func (h heat) period() uint16 { return uint16(h >> 16) }

func (h heat) with(shard, ties int) heat { return h>>16<<16 | heat(shard*(maxTies+1)+ties) }

func (s *Shards) slot(hash uint64) *atomic.Uint64 { return &s.keys[hash%uint64(len(s.keys))] }

func (s *Shards) anyHot(now time.Duration) bool { return now < time.Duration(s.until.Load()) }

func (s *Shards) heatOf(hash uint64, now time.Duration) heat {
	if h := heat(s.slot(hash).Load()); h.with(0, 0) == newHeat(hash, now) {
		return h
	}
	return 0
}

// replace loses to any other worker's change.
func (s *Shards) replace(hash uint64, old, h heat) {
	if h != old {
		s.slot(hash).CompareAndSwap(uint64(old), uint64(h))
	}
}

// warm makes a key hot on the shard that its hash names, unless it or another in its slot is hot already.
func (s *Shards) warm(hash uint64, now time.Duration) {
	if old, h := heat(s.slot(hash).Load()), newHeat(hash, now); old.period() != h.period() {
		shard, _ := bits.Mul64(hash, uint64(s.count))
		s.replace(hash, old, h.with(int(shard), 0))
		s.until.Store(int64(now.Truncate(heatPeriod) + heatPeriod))
	}
}

// gather returns the heat of the written key with the most ties, the first of equals, and gives the other hot ones
// to its shard. So keys that are often written together end up together, and a rare meeting moves only one key.
func (s *Shards) gather(keys []Key, now time.Duration) (leader heat) {
	var leaderHash uint64
	for i := range keys {
		hash := keys[i].hash
		h := s.heatOf(hash, now)
		switch {
		case h == 0 || !keys[i].Write || hash == leaderHash:
		case leader == 0:
			leader, leaderHash = h, hash
		default:
			if h.ties() > leader.ties() {
				leader, leaderHash, h, hash = h, hash, leader, leaderHash
			}
			shard, leaderTies, ties := leader.shard(), max(leader.ties()-1, 0), 0
			if h.shard() == shard {
				leaderTies, ties = min(leader.ties()+1, maxTies), min(h.ties()+1, maxTies)
			}
			s.replace(hash, h, h.with(shard, ties))
			s.replace(leaderHash, leader, leader.with(shard, leaderTies))
			leader = leader.with(shard, leaderTies)
		}
	}
	return leader
}
