package store

import (
	"encoding/binary"
	"iter"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/layout"
)

const (
	bucketSize        = 256
	bucketsPerSegment = layout.PageSize/bucketSize - 1 // the first object is the segment's header
	bucketHeaderSize  = 12
	indexEntrySize    = 4 + refSize
	maxBucketPayload  = bucketSize - layout.HeaderSize
)

// Cursor is a key's place in a table's order: the number of its bucket within a segment, and
// then 32 bits of hash whose prefix picks the segment. Splits do not change the order.
type Cursor uint64

// End is past every key.
const End Cursor = bucketsPerSegment << 32

func position(hash uint64) Cursor {
	return Cursor(uint64(uint32(hash))*bucketsPerSegment>>32<<32 | hash>>32)
}

func (c Cursor) bucket() int  { return int(c >> 32) }
func (c Cursor) bits() uint32 { return uint32(c) }

// bucket is a bucket's payload: the table's id, a count of deletes, the number of the latest delete
// that has been forgotten, and entries. An entry is 32 bits of hash and a ref. A deleted key keeps
// its entry, with the number of the delete for an address, until the room is needed.
type bucket []byte

func newBucket(room []byte, table uint32) bucket {
	b := room[:bucketHeaderSize]
	clear(b)
	binary.LittleEndian.PutUint32(b, table)
	return b
}

// emptyCatalog stands for a bucket of the catalog that was never written: a zeroed pool is an empty store.
var emptyCatalog = newBucket(make([]byte, bucketHeaderSize), catalog.ID)

// parseBucket reports whether o is a bucket of the table.
func parseBucket(o *fcp.Object, table uint32) (b bucket, depth int, ok bool) {
	if !o.Live {
		return emptyCatalog, 0, neverWritten(o, table)
	}
	k, depth := splitTag(o.Image)
	b = o.Image.Payload()
	return b, depth, k == kindBucket && len(b) >= bucketHeaderSize && binary.LittleEndian.Uint32(b) == table
}

func neverWritten(o *fcp.Object, table uint32) bool {
	return table == catalog.ID && o.Stamp() == 0 && o.Image.Tag() == 0
}

func (b bucket) deletes() uint32   { return binary.LittleEndian.Uint32(b[4:]) }
func (b bucket) forgotten() uint32 { return binary.LittleEndian.Uint32(b[8:]) }
func (b bucket) count() int        { return (len(b) - bucketHeaderSize) / indexEntrySize }

func (b bucket) entry(i int) (bits uint32, r ref) {
	e := b[bucketHeaderSize+i*indexEntrySize:]
	return binary.LittleEndian.Uint32(e), getRef(e[4:])
}

func (b bucket) set(i int, bits uint32, r ref) {
	e := b[bucketHeaderSize+i*indexEntrySize:]
	binary.LittleEndian.PutUint32(e, bits)
	putRef(e[4:], r)
}

// live yields the entries of the keys that are present.
func (b bucket) live() iter.Seq2[uint32, ref] {
	return func(yield func(uint32, ref) bool) {
		for i := range b.count() {
			if bits, r := b.entry(i); r.class() != noClass && !yield(bits, r) {
				return
			}
		}
	}
}

func deleteNumber(r ref) uint32 { return uint32(r >> 7) }

// later compares delete numbers, which wrap.
func later(a, b uint32) bool { return int32(a-b) > 0 }

// lastDelete returns a number no earlier than that of the latest delete of a key with these bits.
func (b bucket) lastDelete(bits uint32) uint32 {
	last := b.forgotten()
	for i := range b.count() {
		if other, r := b.entry(i); other == bits && r.class() == noClass && later(deleteNumber(r), last) {
			last = deleteNumber(r)
		}
	}
	return last
}

// nextDelete counts a delete and returns what its entry holds.
func (b bucket) nextDelete() ref {
	binary.LittleEndian.PutUint32(b[4:], b.deletes()+1)
	return ref(b.deletes())<<7 | ref(noClass)
}

// replace changes the entry that points at from, and reports whether there was one.
func (b bucket) replace(from, to ref) bool {
	for i := range b.count() {
		if bits, r := b.entry(i); r == from {
			b.set(i, bits, to)
			return true
		}
	}
	return false
}

// add returns the bucket with one more entry, or false if it is full. It needs a capacity of maxBucketPayload.
func (b bucket) add(bits uint32, r ref) (bucket, bool) {
	oldest, oldestNumber := -1, uint32(0)
	for i := range b.count() {
		other, was := b.entry(i)
		if was.class() != noClass {
			continue
		}
		if other == bits {
			b.set(i, bits, r)
			return b, true
		}
		if oldest < 0 || later(oldestNumber, deleteNumber(was)) {
			oldest, oldestNumber = i, deleteNumber(was)
		}
	}
	switch {
	case len(b)+indexEntrySize <= maxBucketPayload:
		b = b[:len(b)+indexEntrySize]
		b.set(b.count()-1, bits, r)
	case oldest >= 0:
		b.set(oldest, bits, r)
		b.forget(oldestNumber)
	default:
		return b, false
	}
	return b, true
}

func (b bucket) forget(number uint32) {
	if later(number, b.forgotten()) {
		binary.LittleEndian.PutUint32(b[8:], number)
	}
}

// half returns, in room, the entries whose hash has the given value in the bit after a prefix of depth bits.
func (b bucket) half(room []byte, depth int, bit uint32) bucket {
	room = append(room[:0], b[:bucketHeaderSize]...)
	for i := range b.count() {
		if bits, _ := b.entry(i); bits>>(31-depth)&1 == bit {
			room = append(room, b[bucketHeaderSize+i*indexEntrySize:][:indexEntrySize]...)
		}
	}
	return room
}
