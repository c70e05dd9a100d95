package store

import (
	"math/bits"
	"unsafe"

	"github.com/hdtx/hdtx/internal/hardware"
)

// addressCache maps a key's hash to 48 bits, within a fixed amount of memory. Its answers are
// hints: one may be stale or belong to another key, so the caller checks what it finds there.
//
// It starts small. To grow without a pause it moves to a larger table a piece at a time.
type addressCache struct {
	sets, larger cacheTable
	size         int // of sets
	moved        int // how many of them have been moved to larger
	maxSets      int
	used         int
}

// cacheTable is sets, in pieces of setsPerPiece or in one smaller piece.
type cacheTable [][]cacheSet

func (t cacheTable) at(i uint64) *cacheSet { return &t[i/setsPerPiece][i%setsPerPiece] }

// cacheSet is one cache line of entries, each a tag and a value. Recent ones are first.
type cacheSet [8]uint64

// A cacheTag is the bits of a hash that come after those that pick the set, then a one, then zeros.
// Growth uses up its first bits to pick among the new sets, which is how an entry moves without its key.
type cacheTag uint16

const (
	cacheSetSize = 64
	setsPerPiece = 2 * hardware.HugePage / cacheSetSize
	putsPerPiece = 512
	growthBits   = 2
	cacheGrowth  = 1 << growthBits
	valueMask    = 1<<48 - 1
)

func newAddressCache(bytes int64) addressCache {
	// Room is left for the table before the last.
	maxSets := max(int(bytes/cacheSetSize*cacheGrowth/(cacheGrowth+1)), 1)
	first := maxSets
	for first >= 256*cacheGrowth {
		first /= cacheGrowth
	}
	return addressCache{sets: cacheTable{make([]cacheSet, first)}, size: first, maxSets: maxSets}
}

func (c *addressCache) setFor(hash uint64) (*cacheSet, cacheTag) {
	table := c.sets
	i, rest := bits.Mul64(hash, uint64(c.size))
	if i < uint64(c.moved) {
		table, i, rest = c.larger, i<<growthBits|rest>>(64-growthBits), rest<<growthBits
	}
	return table.at(i), cacheTag(rest>>48) | 1
}

func (s *cacheSet) find(want cacheTag) int {
	for i, e := range s {
		if has := cacheTag(e >> 48); has^want <= has^(has-1) && has != 0 {
			return i
		}
	}
	return -1
}

// push puts an entry first, and reports whether that took no other's place.
func (s *cacheSet) push(e uint64) bool {
	for i := 0; i < len(s) && e != 0; i++ {
		s[i], e = e, s[i]
	}
	return e == 0
}

func (c *addressCache) prefetch(hash uint64) {
	s, _ := c.setFor(hash)
	hardware.Prefetch(unsafe.Pointer(s))
}

// get returns zero for a miss.
func (c *addressCache) get(hash uint64) uint64 {
	s, want := c.setFor(hash)
	i := s.find(want)
	if i < 0 {
		return 0
	}
	e := s[i]
	if i > len(s)/2 {
		s[i], s[i-1] = s[i-1], e
	}
	return e & valueMask
}

func (c *addressCache) put(hash, value uint64) {
	s, want := c.setFor(hash)
	e := uint64(want)<<48 | value
	if i := s.find(want); i >= 0 {
		s[i] = e
	} else if s.push(e) {
		if c.used++; c.used > 3*c.size && cacheGrowth*c.size <= c.maxSets && c.used%putsPerPiece == 0 {
			c.grow()
		}
	}
}

// grow fills one more piece of the larger table.
func (c *addressCache) grow() {
	piece := hardware.MakeHuge[cacheSet](min(cacheGrowth*(c.size-c.moved), setsPerPiece))
	for first := 0; first < len(piece); first, c.moved = first+cacheGrowth, c.moved+1 {
		old := c.sets.at(uint64(c.moved))
		for i := len(old) - 1; i >= 0; i-- {
			if has := cacheTag(old[i] >> 48); has<<growthBits != 0 {
				piece[first+int(has>>(16-growthBits))].push(uint64(has<<growthBits)<<48 | old[i]&valueMask)
			}
		}
	}
	if c.larger = append(c.larger, piece); c.moved == c.size {
		c.sets, c.larger, c.size, c.moved = c.larger, nil, cacheGrowth*c.size, 0
	}
}

func (c *addressCache) forget(hash uint64) {
	s, want := c.setFor(hash)
	if i := s.find(want); i >= 0 {
		s[i] = 0
		c.used--
	}
}
