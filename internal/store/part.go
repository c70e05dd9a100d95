package store

import (
	"fmt"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/layout"
)

// partBytes is about how much of a table a task locks at once.
const partBytes = 4 << 20

// part is a locked segment, with the locked records of some of its buckets.
type part struct {
	handles *segmentHandles
	header  header
	end     int // the index in handles after the last of those buckets
	records []indexed
}

// indexed is what an entry of a bucket points to.
type indexed struct {
	record
	at     ref
	place  Cursor
	handle fcp.Handle
	err    error
}

// lockPart locks a segment and the records of its buckets from handle number from on.
// It returns nil if the page is not, or no longer, a segment of the table.
func (k *Task) lockPart(x *fcp.Txn, table uint32, page layout.Addr, from int) (*part, error) {
	p := &part{handles: lockSegment(x, page, true), end: from}
	if err := k.readSegment(x, table, p.handles); err != nil {
		return nil, err
	}
	var ours bool
	if p.header, ours = parseHeader(x.Object(p.handles[0]), table); !ours {
		return nil, nil
	}
	for _, h := range p.handles {
		x.Depend(h)
	}
	for bytes := 0; p.end < len(p.handles) && bytes < partBytes; p.end++ {
		b, _, _ := parseBucket(x.Object(p.handles[p.end]), table)
		for bits, at := range b.live() {
			place := Cursor(p.end-1)<<32 | Cursor(bits)
			p.records = append(p.records, indexed{at: at, place: place, handle: x.Read(at.addr(), at.class().size(), true)})
			bytes += at.class().size()
		}
	}
	for first := true; first || x.Waiting(); first = false {
		if err := k.wait(x); err != nil {
			return nil, err
		}
		for i := range p.records {
			r := &p.records[i]
			switch o := x.Object(r.handle); {
			case o.Err != nil:
				r.err = o.Err
			case !r.parse(o):
				doubt(x, r.handle)
			case r.table != table || r.class != r.at.class() || position(hashKey(k.s.seed, table, r.key)) != r.place:
				r.err = fmt.Errorf("%w: the index points to another key's record at %#x", fcp.ErrCorrupt, o.Addr)
			default:
				x.Depend(r.handle)
			}
		}
	}
	return p, nil
}

// readSegment waits for a segment that is being read under its locks. If the header is the
// table's, every bucket is intact when it returns nil.
func (k *Task) readSegment(x *fcp.Txn, table uint32, handles *segmentHandles) error {
	for {
		if err := k.wait(x, handles[:]...); err != nil {
			return err
		}
		_, ours := parseHeader(x.Object(handles[0]), table)
		if _, _, ok := parseBucket(x.Object(handles[1]), table); !ours && ok {
			doubt(x, handles[0])
		}
		for _, h := range handles[1:] {
			if _, _, ok := parseBucket(x.Object(h), table); ours && !ok {
				doubt(x, h)
			}
		}
		if !x.Waiting() {
			return firstError(x, handles[:]...)
		}
	}
}
