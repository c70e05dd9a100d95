package layout

import (
	"encoding/binary"

	"github.com/zeebo/xxh3"
)

// An object is three little-endian words and a payload:
//
//	version   stamp<<16 | hide mark
//	checksum  over the address, the stamp, the third word and the payload
//	shape     mark<<32 | tag<<16 | payload length
//
// The mark is a function of the address and the cluster's seed, so a live object can be
// told from leftover bytes without knowing how its page is cut. Freeing zeroes the header.
const (
	HeaderSize = 24
	// MaxObject is the size of the largest object, its header included.
	MaxObject = PageSize / 4
	// StampMask keeps the 48 bits of a stamp.
	StampMask = 1<<48 - 1
)

// Seed keys a cluster's checksums, marks and hashes.
type Seed uint64

// Object is the image of an object, at least a header long.
type Object []byte

// Version is an object's first word.
type Version uint64

// HideMark returns the mark that hides objects during an epoch. It is never zero.
// Marks of other epochs hide nothing, so recovery need not find them.
func HideMark(epoch uint64) uint16 { return uint16(epoch%0xFFFF + 1) }

// NewVersion returns the version word for a stamp and a hide mark, zero if visible.
func NewVersion(stamp uint64, hide uint16) Version { return Version(stamp<<16 | uint64(hide)) }

// Stamp changes with every write. It is zero in a free slot.
func (v Version) Stamp() uint64 { return uint64(v >> 16) }

// HiddenBy reports whether v carries the given hide mark.
func (v Version) HiddenBy(mark uint16) bool { return uint16(v) == mark }

// Version returns the first word.
func (o Object) Version() Version { return Version(binary.LittleEndian.Uint64(o)) }

// Tag returns the 16 bits that the object's owner keeps in the header.
func (o Object) Tag() uint16 { return binary.LittleEndian.Uint16(o[18:]) }

// Size returns the length of header and payload, as the header has it.
func (o Object) Size() int { return HeaderSize + int(binary.LittleEndian.Uint16(o[16:])) }

// Payload returns the bytes after the header of an intact object.
func (o Object) Payload() []byte { return o[HeaderSize:o.Size():o.Size()] }

// Live reports whether an object starts at a, going by its header. A torn image gives a true answer.
func (s Seed) Live(a Addr, o Object) bool { return binary.LittleEndian.Uint32(o[20:]) == s.mark(a) }

// Whole returns the size of the live object that o starts with, or zero unless that is untorn and uncorrupted.
func (s Seed) Whole(a Addr, o Object) int {
	header := (*[HeaderSize]byte)(o)
	size := HeaderSize + int(binary.LittleEndian.Uint16(header[16:]))
	if binary.LittleEndian.Uint32(header[20:]) != s.mark(a) || size > len(o) {
		return 0
	}
	if binary.LittleEndian.Uint64(header[8:])^s.salt(a, Version(binary.LittleEndian.Uint64(header[:])).Stamp()) != xxh3.Hash(o[16:size]) {
		return 0
	}
	return size
}

// Intact reports whether o holds the whole of a live object.
func (s Seed) Intact(a Addr, o Object) bool { return s.Whole(a, o) > 0 }

// Seal writes the header of o, whose payload is the rest of it.
func (s Seed) Seal(a Addr, o Object, stamp uint64, tag uint16) {
	binary.LittleEndian.PutUint64(o[16:], uint64(s.mark(a))<<32|uint64(tag)<<16|uint64(len(o)-HeaderSize))
	s.Restamp(a, o, stamp)
}

// Restamp is Seal for an object that has its third word already.
func (s Seed) Restamp(a Addr, o Object, stamp uint64) {
	header, version := (*[HeaderSize]byte)(o), NewVersion(stamp, 0)
	binary.LittleEndian.PutUint64(header[:], uint64(version))
	binary.LittleEndian.PutUint64(header[8:], s.salt(a, version.Stamp())^xxh3.Hash(o[16:]))
}

func (s Seed) mark(a Addr) uint32 { return uint32(Mix(uint64(s)^uint64(a))>>32) | 1 }

// salt is the part of a checksum that covers the address and the stamp.
func (s Seed) salt(a Addr, stamp uint64) uint64 { return Mix(Mix(uint64(s)+uint64(a)) ^ stamp) }

// Mix is a bijection that spreads every bit of x over the result.
func Mix(x uint64) uint64 {
	x = (x ^ x>>32) * 0xD6E8FEB86659FD93
	x = (x ^ x>>32) * 0xD6E8FEB86659FD93
	return x ^ x>>32
}
