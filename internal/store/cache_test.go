package store

import (
	"math/rand/v2"
	"testing"
)

func TestTheAddressCacheKeepsItsEntriesAsItGrows(t *testing.T) {
	const keys = 400_000
	c, random := newAddressCache(64<<20), rand.New(rand.NewPCG(1, 2))
	hashes := make([]uint64, keys)
	lost := 0
	for i := range hashes {
		hashes[i] = random.Uint64()
		c.put(hashes[i], uint64(i+1))
		if earlier := random.IntN(i + 1); c.get(hashes[earlier]) != uint64(earlier+1) {
			lost++
		}
	}
	strangers := 0
	for range keys {
		if c.get(random.Uint64()) != 0 {
			strangers++
		}
	}
	if lost > keys/200 || strangers > keys/500 {
		t.Errorf("of %d look-ups, %d missed a key that was put, and %d found one that was not", keys, lost, strangers)
	}
}
