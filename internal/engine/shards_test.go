package engine

import (
	"math/rand/v2"
	"testing"
	"time"
)

func writing(hashes ...uint64) (keys []Key) {
	for _, hash := range hashes {
		keys = append(keys, Key{Write: true, hash: hash})
	}
	return keys
}

// hotOn makes key number n hot, with a hash that names the given one of four shards.
func hotOn(s *Shards, shard, n int) uint64 {
	hash := uint64(shard)<<62 | uint64(n)<<32 | uint64(n)
	s.warm(hash, time.Hour)
	return hash
}

func TestAKeyIsHotUntilThePeriodEnds(t *testing.T) {
	s := NewShards(4)
	hash := hotOn(s, 3, 1)
	if h := s.heatOf(hash, time.Hour); h == 0 || h.shard() != 3 || !s.anyHot(time.Hour) {
		t.Fatalf("its heat is %#x", h)
	}
	if s.heatOf(hash^1<<40, time.Hour) != 0 || s.gather([]Key{{hash: hash}}, time.Hour) != 0 {
		t.Error("another key in its slot, or a read of it, counts as hot")
	}
	if later := time.Hour + heatPeriod; s.heatOf(hash, later) != 0 || s.anyHot(later) {
		t.Error("it does not cool")
	}
}

func TestHotKeysThatAreWrittenTogetherShareAShard(t *testing.T) {
	for seed := range uint64(50) {
		s, random := NewShards(4), rand.New(rand.NewPCG(seed, 0))
		var hashes []uint64
		for n := range 40 {
			hashes = append(hashes, hotOn(s, n%4, n+1))
		}
		draw := func() uint64 { return hashes[random.IntN(1+random.IntN(len(hashes)))] }
		for range 20_000 {
			s.gather(writing(draw(), draw()), time.Hour)
		}
		for n, hash := range hashes {
			if s.heatOf(hash, time.Hour).shard() != s.heatOf(hashes[0], time.Hour).shard() {
				t.Fatalf("seed %d: key %d stays apart", seed, n)
			}
		}
	}
}

func TestRareMeetingsDoNotMergeGroupsOfHotKeys(t *testing.T) {
	s, random := NewShards(4), rand.New(rand.NewPCG(1, 0))
	var groups [4][5]uint64
	for shard := range groups {
		for n := range groups[shard] {
			groups[shard][n] = hotOn(s, shard, 1+10*shard+n)
		}
	}
	for i := range 100_000 {
		group := random.IntN(4)
		other := group
		if i%100 == 50 {
			other = random.IntN(4)
		}
		s.gather(writing(groups[group][random.IntN(5)], groups[other][random.IntN(5)]), time.Hour)
	}
	for shard, group := range groups {
		at := 0
		for _, hash := range group {
			if s.heatOf(hash, time.Hour).shard() == shard {
				at++
			}
		}
		if at < len(group)-1 {
			t.Errorf("shard %d keeps %d of its keys", shard, at)
		}
	}
}

func TestColdCallsGoHomeHoweverManyAreHot(t *testing.T) {
	r := &router{Shards: NewShards(4), shard: 1}
	hash := hotOn(r.Shards, 1, 1)
	for range 1000 {
		if r.moves(&Call{Home: 2, Keys: writing(hash)}, time.Hour) {
			t.Fatal("a call left its hot key's shard")
		}
	}
	if cold := (&Call{Home: 2}); !r.moves(cold, time.Hour) || cold.Shard != 2 {
		t.Error("a cold call stays on the busy shard")
	}
}
