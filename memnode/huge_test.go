package memnode

import (
	"bytes"
	"errors"
	"testing"

	"golang.org/x/sys/unix"
)

func TestOnlyDenseSpansBecomeHugePages(t *testing.T) {
	region := must(mapAnonymous(4 * hugePage))
	defer func() { check(region.close()) }()
	want := make([]byte, len(region.bytes))
	for span, used := range []int{hugePage, hugePage / 2, denseBytes, 0} {
		data := bytes.Repeat([]byte{byte(span + 1)}, used)
		copy(region.bytes[span*hugePage:], data)
		copy(want[span*hugePage:], data)
	}
	m := merger{mapping: region, merged: map[int64]bool{}}
	if err := m.pass(t.Context()); errors.Is(err, unix.EINVAL) {
		t.Skip("this kernel gives shared memory no huge pages")
	} else {
		check(err)
	}
	_, first := m.merged[0] // A merge may fail for lack of memory.
	_, third := m.merged[2*hugePage]
	if forced := m.blocks*512 == 3*hugePage; !first || !third || len(m.merged) != 2 && !forced {
		t.Errorf("tried to merge %v", m.merged)
	}
	if !bytes.Equal(region.bytes, want) {
		t.Error("merging changed the data")
	}
}
