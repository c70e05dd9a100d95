package engine

import (
	"math/bits"
	"sync/atomic"
	"time"
)

const (
	// Every key cools at the end of each period, so that no shard keeps keys by habit.
	heatPeriod = 1 << 30 * time.Nanosecond
	// heatTick is the unit of a heat's age. A period has 1<<16 of them.
	heatTick = heatPeriod >> 16
)

// Shards is all that the workers of a compute node have in common: which keys are hot, and whose they are.
// It holds only hints, which are read often and seldom written.
type Shards struct {
	until atomic.Int64 // the end of the latest period with a hot key
	count int
	keys  [4096]atomic.Uint64 // heats, direct-mapped
}

// NewShards returns the common state for a number of workers.
func NewShards(count int) *Shards { return &Shards{count: count} }

// heat is 22 bits of a hot key's hash, its shard in 10 bits, and when it became hot in 32. Zero is none.
type heat uint64

func (h heat) shard() int            { return int(h >> 32 & 0x3FF) }
func (h heat) olderThan(o heat) bool { return uint32(h) < uint32(o) }

func (h heat) on(shard int) heat { return h&^(0x3FF<<32) | heat(shard)<<32 }

func (h heat) current(now time.Duration) bool {
	return h != 0 && uint16(h>>16) == uint16(now/heatPeriod)
}

func (s *Shards) slot(hash uint64) *atomic.Uint64 { return &s.keys[hash%uint64(len(s.keys))] }

func (s *Shards) anyHot(now time.Duration) bool { return now < time.Duration(s.until.Load()) }

func (s *Shards) heatOf(hash uint64, now time.Duration) heat {
	if h := heat(s.slot(hash).Load()); uint64(h)>>42 == hash<<20>>42 && h.current(now) {
		return h
	}
	return 0
}

// warm makes a key hot on the shard that its hash names, unless it or another in its slot is hot already.
func (s *Shards) warm(hash uint64, now time.Duration) {
	if old := s.slot(hash).Load(); !heat(old).current(now) {
		shard, _ := bits.Mul64(hash, uint64(s.count))
		s.slot(hash).CompareAndSwap(old, uint64(heat(hash<<20>>42<<42|uint64(uint32(now/heatTick))).on(int(shard))))
		s.until.Store(int64(now.Truncate(heatPeriod) + heatPeriod))
	}
}

// gather returns the heat of the key that has been hot longest among those written, and gives the others to its shard.
func (s *Shards) gather(keys []Key, now time.Duration) (oldest heat) {
	apart := false
	for i := range keys {
		if h := s.heatOf(keys[i].hash, now); h != 0 && keys[i].Write {
			if apart = apart || oldest != 0 && h.shard() != oldest.shard(); oldest == 0 || h.olderThan(oldest) {
				oldest = h
			}
		}
	}
	for i := 0; apart && i < len(keys); i++ {
		if h := s.heatOf(keys[i].hash, now); h != 0 && keys[i].Write {
			s.slot(keys[i].hash).CompareAndSwap(uint64(h), uint64(h.on(oldest.shard())))
		}
	}
	return oldest
}
