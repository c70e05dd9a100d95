package scratch

import (
	"math/rand/v2"
	"testing"
)

func TestAnIndexNumbersKeysAsAMapWould(t *testing.T) {
	var x Index
	random := rand.New(rand.NewPCG(1, 0))
	for range 200 {
		numbers, size := map[uint64]int{}, 1<<random.IntN(15)
		for range random.IntN(size) {
			key := random.Uint64N(uint64(size)) << random.IntN(50)
			want, known := numbers[key]
			if !known {
				want = len(numbers)
				numbers[key] = want
			}
			if got, isNew := x.Add(key); got != want || isNew == known {
				t.Fatalf("key %#x is number %d, new %v; want %d, %v", key, got, isNew, want, !known)
			}
		}
		x.Reset()
	}
}

func TestAReusedIndexDoesNotAllocate(t *testing.T) {
	for _, keys := range []uint64{linearKeys + 1, 513, 1024, keptElements} {
		var x Index
		use := func() {
			for key := range keys {
				x.Add(key)
			}
			x.Reset()
		}
		if use(); testing.AllocsPerRun(10, use) > 0 {
			t.Errorf("an index of %d keys allocates", keys)
		}
	}
}

func TestAHugeIndexIsNotKept(t *testing.T) {
	var x Index
	for key := range uint64(10 * keptElements) {
		x.Add(key)
	}
	if x.Reset(); cap(x.keys)+cap(x.slots) > 0 {
		t.Errorf("it keeps %d keys and %d slots", cap(x.keys), cap(x.slots))
	}
}
