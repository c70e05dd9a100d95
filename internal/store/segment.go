package store

import (
	"encoding/binary"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/layout"
)

// maxDepth bounds the splits on the way to one segment, which allows about 200 billion keys in a table.
const maxDepth = 26

// segment is a page of buckets for the keys whose hash starts with one prefix of depth bits.
// A split keeps the keys whose next bit is 0 and moves the others to a child.
type segment struct {
	page  uint32
	depth uint8
}

func (s segment) addr() layout.Addr { return layout.Addr(s.page) * layout.PageSize }

func (s segment) bucket(number int) layout.Addr {
	return s.addr() + layout.Addr(number+1)*bucketSize
}

// end returns the cursor after the part of at's bucket that s holds.
func (s segment) end(at Cursor) Cursor { return at | (1<<(32-s.depth) - 1) + 1 }

// header is the payload of a segment's first object: the table's id and, for each depth below
// the segment's own, the page of the child that it split off there. Depths before its birth have 0.
// The headers are the whole directory, so growth never rewrites more than one segment.
type header []byte

func newHeader(table uint32, depth int) header {
	h := make(header, 4+4*depth)
	binary.LittleEndian.PutUint32(h, table)
	return h
}

// parseHeader reports whether o is the header of one of the table's segments.
func parseHeader(o *fcp.Object, table uint32) (h header, ok bool) {
	if !o.Live {
		return header(emptyCatalog[:4:4]), neverWritten(o, table)
	}
	k, depth := splitTag(o.Image)
	h = o.Image.Payload()
	return h, k == kindSegment && len(h) == 4+4*depth && binary.LittleEndian.Uint32(h) == table
}

func (h header) depth() int { return len(h)/4 - 1 }

func (h header) child(depth int) segment {
	return segment{binary.LittleEndian.Uint32(h[4+4*depth:]), uint8(depth + 1)}
}

// directory is what a worker has learned of a table's segments, indexed by a prefix of the hash.
// It may be behind: a bucket that is deeper than expected says so.
type directory struct {
	segments []segment
	depth    int
}

func (d *directory) find(at Cursor) segment { return d.segments[uint64(at.bits())>>(32-d.depth)] }

// learn records the splits of s, the segment found for at, that its header tells of.
func (d *directory) learn(at Cursor, s segment, h header) {
	for ; d.depth < h.depth(); d.depth++ {
		doubled := make([]segment, 2*len(d.segments))
		for i := range doubled {
			doubled[i] = d.segments[i/2]
		}
		d.segments = doubled
	}
	size := 1 << (d.depth - int(s.depth))
	own := d.segments[int(uint64(at.bits())>>(32-d.depth))&^(size-1):][:size]
	for depth := int(s.depth); depth < h.depth(); depth++ {
		fillSegments(own[len(own)/2:], h.child(depth))
		own = own[:len(own)/2]
	}
	fillSegments(own, segment{s.page, uint8(h.depth())})
}

func fillSegments(part []segment, s segment) {
	for i := range part {
		part[i] = s
	}
}

// segmentHandles has the header's handle and then each bucket's.
type segmentHandles [1 + bucketsPerSegment]fcp.Handle

func lockSegment(x *fcp.Txn, page layout.Addr, read bool) *segmentHandles {
	var handles segmentHandles
	for i := range handles {
		if a := page + layout.Addr(i)*bucketSize; read {
			handles[i] = x.Read(a, bucketSize, true)
		} else {
			handles[i] = x.Lock(a)
		}
	}
	return &handles
}

func firstError(x *fcp.Txn, handles ...fcp.Handle) error {
	for _, h := range handles {
		if err := x.Object(h).Err; err != nil {
			return err
		}
	}
	return nil
}
