package redo

import (
	"bytes"
	"testing"

	"github.com/hdtx/hdtx/internal/layout"
)

// ringWith writes n entries from a position on, and returns the ring and where each starts.
func ringWith(from Position, n int) (ring []byte, starts []Position) {
	ring = make([]byte, layout.RingSize)
	Header{Epoch: 1, Session: 7, Mark: Mark{Tail: from}}.Put(ring)
	for i := range n {
		body := AppendWrite(AppendRead(nil, 64, uint64(i)), 128, bytes.Repeat([]byte{byte(i)}, 1001))
		e := Entry{Sequence: uint32(i + 1), Participants: 3, ReadCount: 1, BodySize: len(body), Body: body}
		e.Position = from.Fit(e.Size())
		e.Put(ring[e.Position.Offset():], e.Digest(7))
		from, starts = e.Position+Position(e.Size()), append(starts, e.Position)
	}
	return ring, starts
}

func TestScanFollowsEntriesRoundTheRingAndThePositionsWrap(t *testing.T) {
	ring, starts := ringWith(1<<32-lapSize+Capacity-3000, 6)
	_, entries := Scan(ring)
	if len(entries) != 6 || starts[5] > starts[0] {
		t.Fatalf("found %d entries at %v", len(entries), starts)
	}
	for i, e := range entries {
		for a, stamp := range e.Reads() {
			if a != 64 || stamp != uint64(i) {
				t.Fatalf("entry %d reads %d at %d", i, stamp, a)
			}
		}
		for a, image := range e.Writes() {
			if a != 128 || !bytes.Equal(image, bytes.Repeat([]byte{byte(i)}, 1001)) {
				t.Fatalf("entry %d writes the wrong image at %d", i, a)
			}
		}
	}
}

func TestScanStopsAtATornEntryAndIgnoresOtherLapsAndSessions(t *testing.T) {
	ring, starts := ringWith(0, 4)
	ring[starts[2].Offset()+500]++
	if _, entries := Scan(ring); len(entries) != 2 {
		t.Fatalf("found %d entries before the torn third", len(entries))
	}
	for _, h := range []Header{{Session: 8}, {Session: 7, Mark: Mark{Tail: lapSize}}} {
		h.Put(ring)
		if _, entries := Scan(ring); len(entries) != 0 {
			t.Fatalf("%+v has %d entries", h, len(entries))
		}
	}
}

func FuzzScan(f *testing.F) {
	ring, _ := ringWith(0, 2)
	f.Add(ring[:2400])
	f.Fuzz(func(t *testing.T, start []byte) {
		ring := make([]byte, layout.RingSize)
		copy(ring, start)
		_, entries := Scan(ring)
		// The bytes also stand for a body whose checksum holds.
		for _, e := range append(entries, Entry{Body: start}) {
			if e.Overflow {
				continue
			}
			for _, image := range e.Writes() {
				if len(image) < layout.HeaderSize || len(image) > len(e.Body) {
					t.Fatalf("an image of %d bytes in a body of %d", len(image), len(e.Body))
				}
			}
		}
	})
}
