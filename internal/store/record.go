package store

import (
	"encoding/binary"

	"github.com/zeebo/xxh3"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/layout"
)

// A record's payload is its slot's class, its table's id as a uvarint, the key and the value.
// In a large record the key is followed by a 16-bit count, that many refs to extents, and the
// end of the value. An extent's payload is the table's id, the key's hash and a piece of the
// value. An extent has its record's stamp, so a reader can tell that the two belong together.
const (
	extentHeaderSize = 12
	extentCapacity   = layout.MaxObject - layout.HeaderSize - extentHeaderSize
)

// hashKey places a key: see position.
func hashKey(seed layout.Seed, table uint32, key []byte) uint64 {
	return xxh3.HashSeed(key, uint64(seed)+uint64(table)*0x9E3779B97F4A7C15)
}

type record struct {
	class   class
	table   uint32
	key     []byte
	extents refs
	tail    []byte
}

// parse reports whether o is a record. The slices point into it.
func (r *record) parse(o *fcp.Object) bool { return o.Live && r.parseImage(o.Image) }

const maxRecordPrefix = 1 + binary.MaxVarintLen32

func appendRecordPrefix(b []byte, c class, table uint32) []byte {
	return binary.AppendUvarint(append(b, byte(c)), uint64(table))
}

// splitRecord cuts a record's payload after the table's id. With no valid class, it is not a record.
func splitRecord(p []byte) (c class, table uint32, rest []byte) {
	if len(p) < 2 {
		return 0, 0, nil
	}
	if p[1] < 0x80 {
		return class(p[0]), uint32(p[1]), p[2:]
	}
	id, n := binary.Uvarint(p[1:])
	if n <= 0 {
		return 0, 0, nil
	}
	return class(p[0]), uint32(id), p[1+n:]
}

func (r *record) parseImage(image layout.Object) bool {
	k, keySize := splitTag(image)
	c, table, rest := splitRecord(image.Payload())
	if k != kindRecord && k != kindLarge || !c.valid() || len(rest) < keySize {
		return false
	}
	r.class, r.table, r.key, r.extents, r.tail = c, table, rest[:keySize], nil, rest[keySize:]
	if k == kindLarge {
		if len(r.tail) < 2 {
			return false
		}
		end := 2 + refSize*int(binary.LittleEndian.Uint16(r.tail))
		if len(r.tail) < end {
			return false
		}
		r.extents, r.tail = r.tail[2:end], r.tail[end:]
	}
	return true
}

// shapeOf returns the size of the record for a key and value, and how many extents go with it.
func shapeOf(table uint32, keySize, valueSize int) (size, extents int) {
	size = layout.HeaderSize + 2 + keySize
	for id := table; id >= 0x80; id >>= 7 {
		size++
	}
	if size+valueSize <= layout.MaxObject {
		return size + valueSize, 0
	}
	extents, tail := valueSize/extentCapacity, valueSize%extentCapacity
	if size+2+extents*refSize+tail > layout.MaxObject {
		extents, tail = extents+1, 0
	}
	return size + 2 + extents*refSize + tail, extents
}

type extent struct {
	table uint32
	hash  uint64
	place int
	data  []byte
}

func parseExtent(image layout.Object) (e extent, ok bool) {
	k, place := splitTag(image)
	p := image.Payload()
	if k != kindExtent || len(p) < extentHeaderSize {
		return e, false
	}
	return extent{binary.LittleEndian.Uint32(p), binary.LittleEndian.Uint64(p[4:]), place, p[extentHeaderSize:]}, true
}

// extentOf returns the data of o, if it is the given piece of the record with this stamp and hash.
func extentOf(o *fcp.Object, stamp, hash uint64, place int) ([]byte, bool) {
	if !o.Live || o.Stamp() != stamp {
		return nil, false
	}
	e, ok := parseExtent(o.Image)
	return e.data, ok && e.hash == hash && e.place == place
}

// tableOf returns the table that an intact record, extent, bucket or header belongs to.
func tableOf(image layout.Object) uint32 {
	var r record
	if r.parseImage(image) || len(image.Payload()) < 4 {
		return r.table
	}
	return binary.LittleEndian.Uint32(image.Payload())
}

func extentHeader(table uint32, hash uint64) (header [extentHeaderSize]byte) {
	binary.LittleEndian.PutUint32(header[:], table)
	binary.LittleEndian.PutUint64(header[4:], hash)
	return header
}
