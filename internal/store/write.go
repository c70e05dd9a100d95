package store

import (
	"cmp"
	"encoding/binary"
	"fmt"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/scratch"
)

// plan is where an attempt will write an entry.
type plan struct {
	planned bool
	moves   bool  // to slot
	slot    int32 // in Txn.reserved, counted from 1; it may be a guess that is not used
	bucket  fcp.Handle
	indexed bool // bucket changes too
	inPlace bool // only the value's bytes change
}

// edit is the new payload of a bucket.
type edit struct {
	handle  fcp.Handle
	payload bucket
}

// reserve takes a free slot and asks for its lock, which the slot's last user may not have given up yet.
func (t *Txn) reserve(c class) (number int32) {
	s, ok := t.s.pool.take(c)
	if !ok {
		return 0
	}
	t.reserved = append(t.reserved, s)
	t.x.Lock(s.addr())
	return int32(len(t.reserved))
}

func (t *Txn) guessSlot(e *entry) {
	size, _ := shapeOf(e.table.ID, len(e.key), len(e.pending))
	e.slot = t.reserve(classFor(size))
}

// planWrites reports whether the attempt holds every lock and slot that its writes need.
func (t *Txn) planWrites() bool {
	ready := true
	var lacking []int
	t.indexes = false
	for i := range t.entries {
		e := &t.entries[i]
		if !e.dirty {
			continue
		}
		if e.err != nil || e.immutable {
			t.err = cmp.Or(e.err, e.table.errorf(ErrSealed))
			return false
		}
		if !e.planned && t.fitsInPlace(e) {
			e.planned, e.inPlace = true, true
		} else if !e.planned {
			t.planEntry(e, &lacking)
		}
		if e.indexed {
			var b bucket
			t.indexes = true
			if e.bucket, b, t.err = t.locate(t.s.state(e.table.ID), position(e.hash), true); t.err != nil {
				return false
			} else if b == nil {
				ready = false
			} else {
				t.x.Depend(e.bucket)
			}
		}
	}
	if t.newTable != 0 {
		if t.newRoot.page.pool != t.s.pool {
			t.err = fcp.ErrInterrupted
			return false
		}
		lockSegment(t.x, t.newRoot.addr(), false)
	}
	if lacking != nil {
		t.awaitSlots(lacking)
		return false
	}
	return ready && !t.x.Waiting()
}

// fitsInPlace reports whether a write replaces a small value, read under its lock, with one of the same size.
func (t *Txn) fitsInPlace(e *entry) bool {
	return e.present && !e.deleted && !e.large && len(e.pending) == len(e.value) && t.evict == 0 && t.x.Object(e.record).Locked()
}

func (t *Txn) awaitSlots(lacking []int) {
	if t.evict != 0 { // The allocator itself is waiting for this transaction.
		t.err = ErrFull
		return
	}
	for _, s := range t.reserved {
		lacking[s.class()]++
	}
	t.Release()
	t.await(t.s.pool.demand(lacking))
}

// extentsOf returns the extents of the record that was found.
func (t *Txn) extentsOf(e *entry) refs {
	if !e.present || !e.large {
		return nil
	}
	var r record
	r.parse(t.x.Object(e.record))
	return r.extents
}

func (t *Txn) planEntry(e *entry, lacking *[]int) {
	reserve := func(c class) int32 {
		number := t.reserve(c)
		if number == 0 {
			if *lacking == nil {
				*lacking = make([]int, len(slotSizes))
			}
			(*lacking)[c]++
		}
		return number
	}
	e.planned, e.extents = true, nil
	if e.present && !t.x.Object(e.record).Locked() {
		t.x.Lock(e.ref.addr())
	}
	old := t.extentsOf(e)
	for i := range old.count() {
		t.x.Lock(old.at(i).addr())
	}
	if e.deleted {
		e.indexed = e.present || e.wasPut
		return
	}
	size, extents := shapeOf(e.table.ID, len(e.key), len(e.pending))
	c, current := classFor(size), e.ref.class()
	switch {
	case !e.present || c > current:
		e.moves = true
	case t.evict != 0:
		e.moves, c = e.ref.addr().Page() == t.evict, current
	default: // A value that has shrunk gives its slot back, if there is another to be had.
		e.moves = c.wastes(current) && !t.s.pool.exhausted()
	}
	if e.indexed = e.moves; e.moves && e.slot == 0 {
		e.slot = reserve(c)
	}
	if extents > 0 {
		e.extents = t.arena.Alloc(extents * refSize)
	}
	for i := range extents {
		if i < old.count() && old.at(i).addr().Page() != t.evict {
			e.extents.set(i, old.at(i))
		} else if number := reserve(extentClass); number != 0 {
			t.reserved[number-1].used = true
			e.extents.set(i, t.reserved[number-1].ref)
		}
	}
}

// stageWrites hands every write to the fcp transaction. If a bucket is full, it waits for a split instead.
func (t *Txn) stageWrites() bool {
	if t.err = t.x.LockError(); t.err != nil || t.indexes && !t.stageBuckets() {
		return false
	}
	for i := range t.entries {
		if e := &t.entries[i]; e.dirty && e.inPlace {
			t.x.Patch(e.record, nextStamp(e.stamp), e.pending)
		} else if e.dirty {
			t.stageEntry(e)
		}
	}
	if t.newTable != 0 {
		handles, stamp := lockSegment(t.x, t.newRoot.addr(), false), t.s.freshStamp()
		t.x.Write(handles[0], stamp, kindSegment.tag(0), newHeader(t.newTable, 0))
		empty := newBucket(make([]byte, bucketHeaderSize), t.newTable)
		for _, h := range handles[1:] {
			t.x.Write(h, stamp, kindBucket.tag(0), empty)
		}
	}
	return true
}

// stageBuckets changes the index entries of keys that are there, and then adds the new ones.
func (t *Txn) stageBuckets() bool {
	scratch.Empty(&t.edits)
	t.editsBy.Reset()
	adding := false
	for i := range t.entries {
		e := &t.entries[i]
		if !e.dirty || !e.indexed {
			continue
		}
		if adding = adding || !e.present; e.present && !t.edit(e).replace(e.ref, t.target(e)) {
			t.err = fmt.Errorf("%w: the index of table %q lacks a record that is there", fcp.ErrCorrupt, e.table.Name)
			return false
		}
	}
	for i := 0; i < len(t.entries) && adding; i++ {
		e := &t.entries[i]
		if !e.dirty || !e.indexed || e.present {
			continue
		}
		b, at, target := t.edit(e), position(e.hash), t.target(e)
		var fits bool
		if *b, fits = b.add(at.bits(), target); !fits && e.deleted {
			b.forget(deleteNumber(target))
		} else if !fits {
			t.await(t.s.splitJob(e.table.ID, t.s.state(e.table.ID).find(at)))
		}
	}
	if len(t.jobs) > 0 {
		return false
	}
	for _, b := range t.edits {
		_, depth := splitTag(t.x.Object(b.handle).Image)
		t.s.rewrite(t.x, b.handle, kindBucket.tag(depth), b.payload)
	}
	return true
}

func (t *Txn) edit(e *entry) *bucket {
	i, isNew := t.editsBy.Add(uint64(e.bucket))
	if isNew {
		b, _, _ := parseBucket(t.x.Object(e.bucket), e.table.ID)
		t.edits = append(t.edits, edit{e.bucket, append(t.arena.Alloc(maxBucketPayload)[:0], b...)})
	}
	return &t.edits[i].payload
}

// target returns what the entry's bucket will hold for it.
func (t *Txn) target(e *entry) ref {
	if e.deleted {
		return t.edit(e).nextDelete()
	}
	return t.reserved[e.slot-1].ref
}

func (t *Txn) free(r ref) {
	t.x.Free(t.x.Lock(r.addr()))
	t.vacated = append(t.vacated, t.s.pool.vacate(r))
}

func (t *Txn) stageEntry(e *entry) {
	old := t.extentsOf(e)
	h, at, stamp := e.record, e.ref, nextStamp(e.stamp)
	if !e.present {
		stamp = t.s.freshStamp()
	}
	for i := range old.count() {
		if i >= e.extents.count() || e.extents.at(i) != old.at(i) {
			t.free(old.at(i))
		}
	}
	if e.present && (e.deleted || e.moves) {
		t.free(e.ref)
	}
	if e.deleted {
		return
	}
	if e.moves {
		t.reserved[e.slot-1].used = true
		at = t.reserved[e.slot-1].ref
		h = t.x.Lock(at.addr())
	}
	var room [maxRecordPrefix]byte
	prefix := appendRecordPrefix(room[:0], at.class(), e.table.ID)
	if size, _ := shapeOf(e.table.ID, len(e.key), len(e.pending)); size > at.class().size() {
		panic("store: a record is larger than its slot")
	}
	if len(e.extents) == 0 {
		if t.evict != 0 {
			stamp = e.stamp // Nobody who watches the key need know that it moved.
		}
		t.x.Write(h, stamp, kindRecord.tag(len(e.key)), prefix, e.key, e.pending)
		return
	}
	rest, count, owner := e.pending, e.extents.count(), extentHeader(e.table.ID, e.hash)
	for i := range count {
		n := min(len(rest), extentCapacity)
		t.x.Write(t.x.Lock(e.extents.at(i).addr()), stamp, kindExtent.tag(i), owner[:], rest[:n])
		rest = rest[n:]
	}
	t.x.Write(h, stamp, kindLarge.tag(len(e.key)), prefix, e.key, binary.LittleEndian.AppendUint16(nil, uint16(count)), e.extents, rest)
}

// tryBlindWrite begins a commit of one round, if the transaction's only act is a Put that the table and the
// cached address allow it for. If the lock is taken or the record has gone, the next attempt is an ordinary one.
func (t *Txn) tryBlindWrite(e *entry) {
	ts := t.s.state(e.table.ID)
	if !ts.blind || ts.status != open || !e.dirty || e.deleted || e.state != wanted || len(t.scans) > 0 || t.stale || !t.attempt() || !t.hint(e) {
		return
	}
	size, extents := shapeOf(e.table.ID, len(e.key), len(e.pending))
	if c, current := classFor(size), e.ref.class(); extents > 0 || c > current || c.wastes(current) {
		return
	}
	var room [maxRecordPrefix]byte
	prefix := appendRecordPrefix(room[:0], e.ref.class(), e.table.ID)
	if t.x.Replace(e.ref.addr(), t.s.freshStamp(), kindRecord.tag(len(e.key)), len(prefix)+len(e.key), prefix, e.key, e.pending) {
		t.beginDeciding()
	}
}

// committed brings the worker's caches and free lists up to date.
func (t *Txn) committed() {
	t.phase = finished
	t.s.commitEnded(t.generation)
	if len(t.reserved)+len(t.vacated) == 0 {
		return
	}
	for i := range t.entries {
		if e := &t.entries[i]; e.dirty && e.moves {
			t.s.addresses.put(e.hash, uint64(t.reserved[e.slot-1].ref))
		} else if e.dirty && e.deleted {
			t.s.addresses.forget(e.hash)
		}
	}
	for _, s := range t.reserved {
		s.settle(s.used)
	}
	for _, s := range t.vacated {
		t.s.pool.freed(s)
	}
	scratch.Empty(&t.reserved)
	scratch.Empty(&t.vacated)
}
