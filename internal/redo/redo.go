// Package redo is the format of a worker's log: a ring on each memory node that
// the worker appends to with plain Writes, and that recovery reads.
//
// A ring is a header and then entries. All fields are little-endian.
//
//	header  epoch u64 | session u64 | mark u64 | finished chains u64 | padding to 64 bytes
//	entry   status u8 | overflow u8 | 0 u16 | body size u32 | checksum u64 |
//	        sequence u32 | reads u32 | participants u64 | body
//	body    reads × (address u64 | stamp u64), then writes:
//	        (address<<16 | size) u64 | object image, padded to 8 bytes
//
// A blind entry has one write, and one read of the same address. In place of a stamp, that read has
// how many bytes of the new payload the object must begin with already.
//
// Every participant gets the whole entry. An entry that would cross the end of the
// ring starts the next lap instead. An overflow entry has its body in the overflow log.
package redo

import (
	"bytes"
	"encoding/binary"
	"iter"
	"slices"

	"github.com/zeebo/xxh3"

	"github.com/hdtx/hdtx/internal/layout"
)

// Offsets and sizes in a ring.
const (
	MarkOffset     = 16
	CountOffset    = 24
	RingHeaderSize = 64
	// Capacity is the room for entries in a ring.
	Capacity = layout.RingSize - RingHeaderSize
	// EntryHeaderSize is the size of an entry without its body.
	EntryHeaderSize = 32
	// MaxInlineBody is the largest body that goes in a ring.
	MaxInlineBody = Capacity/2 - EntryHeaderSize
	// ReadSize is what an object that was only read adds to a body.
	ReadSize = 16
	// WritePrefix is the size of what precedes each image in a body.
	WritePrefix = 8
)

// Status is an entry's first byte. It is outside the checksum, so that a one-byte Write can set it.
type Status uint8

const (
	// Pending is how an entry is written. Once the mark passes it, it is committed and applied on that node.
	Pending Status = iota
	// Void entries were aborted.
	Void
	// Applied is set by recovery on a committed entry that needs nothing more on that node.
	Applied
)

// Position is a place in a ring: the lap in the high 14 bits, and the offset in the lap below.
type Position uint32

const lapSize = layout.RingSize

// Offset returns the distance from the start of the ring, header included.
func (p Position) Offset() uint64 { return RingHeaderSize + uint64(p%lapSize) }

// NextLap returns the first position of the lap after p's.
func (p Position) NextLap() Position { return p - p%lapSize + lapSize }

// Fit returns where an entry of the given size goes if the last one ended at p.
func (p Position) Fit(size int) Position {
	if int(p%lapSize)+size > Capacity {
		return p.NextLap()
	}
	return p
}

// Mark is the one word through which a worker tells a node how far it has got.
type Mark struct {
	// Tail is where the oldest entry starts that is not finished on every participant.
	Tail Position
	// Finished is the sequence number up to which entries are applied or void on this node.
	Finished uint32
}

// Word returns the mark as it is stored.
func (m Mark) Word() uint64 { return uint64(m.Tail)<<32 | uint64(m.Finished) }

// Covers reports whether the entry with the given sequence number is finished. Numbers start at 1 and wrap.
func (m Mark) Covers(sequence uint32) bool { return int32(m.Finished-sequence) >= 0 }

// Header identifies a ring's owner. A session is one worker during one epoch; zero means none.
type Header struct {
	Epoch, Session uint64
	Mark           Mark
}

// Put encodes h in the first 24 bytes of b.
func (h Header) Put(b []byte) {
	h.PutOwner(b)
	binary.LittleEndian.PutUint64(b[MarkOffset:], h.Mark.Word())
}

// PutOwner encodes the part of h before the mark.
func (h Header) PutOwner(b []byte) {
	binary.LittleEndian.PutUint64(b, h.Epoch)
	binary.LittleEndian.PutUint64(b[8:], h.Session)
}

// ParseHeader decodes the first 24 bytes of a ring.
func ParseHeader(b []byte) Header {
	mark := binary.LittleEndian.Uint64(b[MarkOffset:])
	return Header{binary.LittleEndian.Uint64(b), binary.LittleEndian.Uint64(b[8:]), Mark{Position(mark >> 32), uint32(mark)}}
}

// Entry is one transaction's redo record.
type Entry struct {
	Position     Position
	Status       Status
	Overflow     bool
	Sequence     uint32
	Participants uint64 // one bit for each node index
	ReadCount    int
	BodySize     int
	// Body is nil in a scanned overflow entry.
	Body []byte
}

// Size returns the bytes that e takes in a ring.
func (e *Entry) Size() int {
	if e.Overflow {
		return EntryHeaderSize
	}
	return EntryHeaderSize + e.BodySize
}

// Digest returns the part of e's checksum that is the same on every node.
func (e *Entry) Digest(session uint64) uint64 {
	sum := layout.Mix(session^uint64(e.Sequence)<<32^uint64(e.ReadCount)) + layout.Mix(e.Participants^uint64(e.BodySize)<<32)
	if e.Overflow {
		return ^sum // The body was written before the entry on the same connection, so it is whole too.
	}
	return sum ^ xxh3.Hash(e.Body)
}

// Put encodes e, as pending, in the first e.Size() bytes of b.
func (e *Entry) Put(b []byte, digest uint64) {
	first := uint64(e.BodySize) << 32
	if e.Overflow {
		first |= 1 << 8
	} else {
		copy(b[EntryHeaderSize:], e.Body)
	}
	binary.LittleEndian.PutUint64(b, first)
	binary.LittleEndian.PutUint64(b[8:], digest^layout.Mix(uint64(e.Position)))
	binary.LittleEndian.PutUint64(b[16:], uint64(e.ReadCount)<<32|uint64(e.Sequence))
	binary.LittleEndian.PutUint64(b[24:], e.Participants)
}

// Scan returns the whole entries of a ring from its tail on, in order. They point into ring.
func Scan(ring []byte) (Header, []Entry) {
	h := ParseHeader(ring)
	var entries []Entry
	for at := h.Mark.Tail; h.Session != 0; {
		e, ok := parse(ring, at, h.Session)
		if !ok {
			if e, ok = parse(ring, at.NextLap(), h.Session); !ok {
				break
			}
		}
		entries = append(entries, e)
		at = e.Position + Position(e.Size())
	}
	return h, entries
}

func parse(ring []byte, at Position, session uint64) (Entry, bool) {
	if at.Offset()+EntryHeaderSize > uint64(len(ring)) {
		return Entry{}, false
	}
	b := ring[at.Offset():]
	e := Entry{
		Position: at, Status: Status(b[0]), Overflow: b[1] == 1,
		BodySize:     int(binary.LittleEndian.Uint32(b[4:])),
		Sequence:     binary.LittleEndian.Uint32(b[16:]),
		ReadCount:    int(binary.LittleEndian.Uint32(b[20:])),
		Participants: binary.LittleEndian.Uint64(b[24:]),
	}
	if e.Size() > len(b) || e.ReadCount*ReadSize > e.BodySize {
		return Entry{}, false
	}
	if !e.Overflow {
		e.Body = b[EntryHeaderSize:e.Size()]
	}
	return e, binary.LittleEndian.Uint64(b[8:]) == e.Digest(session)^layout.Mix(uint64(at))
}

// AppendRead adds to a body an object that was only read, and is validated by a pin. Reads come first.
func AppendRead(body []byte, a layout.Addr, stamp uint64) []byte {
	return binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(body, uint64(a)), stamp)
}

// ReserveWrite adds to a body room for the new image of an object, which the caller fills.
func ReserveWrite(body []byte, a layout.Addr, size int) (grown []byte, image layout.Object) {
	at, padded := len(body)+8, (size+7)&^7
	body = slices.Grow(body, 8+padded)[:at+padded]
	binary.LittleEndian.PutUint64(body[at-8:], uint64(a)<<16|uint64(size))
	binary.LittleEndian.PutUint64(body[len(body)-8:], 0)
	return body, body[at : at+size]
}

// AppendWrite adds to a body the new image of an object.
func AppendWrite(body []byte, a layout.Addr, image layout.Object) []byte {
	body, room := ReserveWrite(body, a, len(image))
	copy(room, image)
	return body
}

// Blind reports whether e was logged before its lock was known to be held. If so, it may
// replace only an object that [Replaces] accepts.
func (e *Entry) Blind() bool {
	const imageAt = ReadSize + WritePrefix
	return e.ReadCount == 1 && len(e.Body) >= imageAt+layout.HeaderSize &&
		binary.LittleEndian.Uint64(e.Body) == binary.LittleEndian.Uint64(e.Body[ReadSize:])>>16
}

// Replaces reports whether found, which starts at the address of a blind entry, is the object that the entry means.
func (e *Entry) Replaces(seed layout.Seed, found layout.Object) bool {
	a, same := layout.Addr(binary.LittleEndian.Uint64(e.Body)), binary.LittleEndian.Uint64(e.Body[8:])
	image := layout.Object(e.Body[ReadSize+WritePrefix:])
	return seed.Live(a, found) && found.Tag() == image.Tag() && same <= uint64(min(len(found), len(image))-layout.HeaderSize) &&
		bytes.Equal(found[layout.HeaderSize:][:same], image[layout.HeaderSize:][:same])
}

// Reads yields the address and stamp of each object that e only read.
func (e *Entry) Reads() iter.Seq2[layout.Addr, uint64] {
	return func(yield func(layout.Addr, uint64) bool) {
		for b := e.Body[:e.ReadCount*ReadSize]; len(b) > 0; b = b[ReadSize:] {
			if !yield(layout.Addr(binary.LittleEndian.Uint64(b)), binary.LittleEndian.Uint64(b[8:])) {
				return
			}
		}
	}
}

// Writes yields the address and new image of each object that e writes.
func (e *Entry) Writes() iter.Seq2[layout.Addr, layout.Object] {
	return func(yield func(layout.Addr, layout.Object) bool) {
		for b := e.Body[e.ReadCount*ReadSize:]; len(b) >= 8; {
			word := binary.LittleEndian.Uint64(b)
			size := int(uint16(word))
			next := 8 + (size+7)&^7
			if size < layout.HeaderSize || next > len(b) || !yield(layout.Addr(word>>16), b[8:8+size]) {
				return
			}
			b = b[next:]
		}
	}
}
