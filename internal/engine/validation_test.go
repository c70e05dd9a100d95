package engine

import (
	"errors"
	"testing"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/scratch"
)

// Two nodes may run two reads that are in flight together in either order, so the one posted last proves nothing.
func TestTheLastReadIsValidatedIfItOverlappedAnother(t *testing.T) {
	const first, last, size = layout.Addr(layout.MinData - layout.PageSize), layout.Addr(layout.MinData - layout.PageSize/2), 64
	for overlaps, want := range map[bool]error{false: nil, true: fcp.ErrConflict} {
		r := newRig(t)
		settle := func(x *fcp.Txn) { r.until(func() bool { return !x.Waiting() }) }
		reader, writer := r.c.Begin(new(scratch.Arena), false, func() {}), r.c.Begin(new(scratch.Arena), false, func() {})
		handles := []fcp.Handle{reader.Read(first, size, false)}
		if r.Flush(); !overlaps {
			settle(reader)
		}
		handles = append(handles, reader.Read(last, size, false))
		settle(reader)

		h := writer.Read(last, size, true)
		settle(writer)
		writer.Write(h, 1, 0)
		writer.Commit()
		settle(writer)

		for _, h := range handles {
			reader.Depend(h)
		}
		reader.Commit()
		if settle(reader); !errors.Is(reader.Err(), want) {
			t.Errorf("with overlap %t, the reader ended with %v, want %v", overlaps, reader.Err(), want)
		}
	}
}
