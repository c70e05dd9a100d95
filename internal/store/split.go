package store

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/layout"
)

// splitJob returns the job that splits a segment, unless somebody else has by then.
func (s *Store) splitJob(table uint32, seg segment) *job {
	j := s.splits[seg.addr()]
	if j == nil {
		j = s.start(func(k *Task) error {
			defer delete(s.splits, seg.addr())
			return ignoreRetryable(k.split(table, seg))
		})
		s.splits[seg.addr()] = j
	}
	return j
}

func (k *Task) split(table uint32, seg segment) error {
	if seg.depth >= maxDepth {
		return fmt.Errorf("%w: the table's index has reached its largest size", fcp.ErrTooLarge)
	}
	child, err := k.reserve(segmentClass)
	if err != nil {
		return err
	}
	used := false
	defer func() { child.settle(used) }()

	x := k.begin()
	defer x.Close()
	// The header's lock comes first and alone. Many workers that took tickets on every bucket would long stand in each other's way.
	first := x.Read(seg.addr(), bucketSize, true)
	if err := k.wait(x, first); err != nil {
		return err
	}
	if h, ok := parseHeader(x.Object(first), table); ok && h.depth() != int(seg.depth) {
		return nil
	}
	parent, moved := lockSegment(x, seg.addr(), true), lockSegment(x, child.addr(), false)
	if err := k.readSegment(x, table, parent); err != nil {
		return err
	}
	if err := firstError(x, moved[:]...); err != nil {
		return err
	}
	h, ok := parseHeader(x.Object(parent[0]), table)
	if !ok || h.depth() != int(seg.depth) {
		return nil
	}
	depth, stamp := h.depth(), k.s.freshStamp()
	grown := binary.LittleEndian.AppendUint32(slices.Clone(h), uint32(child.addr()/layout.PageSize))
	k.s.rewrite(x, parent[0], kindSegment.tag(depth+1), grown)
	x.Write(moved[0], stamp, kindSegment.tag(depth+1), newHeader(table, depth+1))
	room := make([]byte, maxBucketPayload)
	for i := 1; i < len(parent); i++ {
		b, _, _ := parseBucket(x.Object(parent[i]), table)
		k.s.rewrite(x, parent[i], kindBucket.tag(depth+1), b.half(room, depth, 0))
		x.Write(moved[i], stamp, kindBucket.tag(depth+1), b.half(room, depth, 1))
	}
	used = true // It may be, if the task is stopped before the outcome is known.
	err = k.commit(x)
	used = err == nil
	return err
}

// rewrite gives a new payload to an object that was read under its lock.
func (s *Store) rewrite(x *fcp.Txn, h fcp.Handle, tag uint16, payload []byte) {
	x.Write(h, nextStamp(x.Object(h).Stamp()), tag, payload)
}
