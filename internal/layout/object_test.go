package layout

import "testing"

func TestAnyChangeButAHideMarkBreaksAnObject(t *testing.T) {
	const seed, at = Seed(9), Addr(4096)
	o := Object(append(make([]byte, HeaderSize), "a payload that is longer than one cache line, so that it could be torn"...))
	seed.Seal(at, o, 5, 7)
	sound := func(s Seed, a Addr) bool { return s.Live(a, o) && s.Intact(a, o) }
	if !sound(seed, at) || sound(seed, at+8) || sound(seed+1, at) || o.Version().Stamp() != 5 || o.Tag() != 7 {
		t.Fatal("an object must hold at its own address, in its own cluster, and nowhere else")
	}
	for bit := range 8 * len(o) {
		o[bit/8] ^= 1 << (bit % 8)
		if sound(seed, at) != (bit < 16) {
			t.Fatalf("bit %d", bit)
		}
		o[bit/8] ^= 1 << (bit % 8)
	}
}

func TestLockWordsLieInTheTableAndBeforeTheOverflowLock(t *testing.T) {
	offset, size := Region{}.LockTable()
	for page := Addr(0); page < 1<<36; page += PageSize {
		if first, last := page.LockWord(), (page + PageSize - 1).LockWord(); first < offset || last >= OverflowLock || OverflowLock+8 > offset+size {
			t.Fatalf("page %#x has the words from %d to %d", page, first, last)
		}
	}
}
