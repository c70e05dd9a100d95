package store

import (
	"bytes"
	"fmt"

	"github.com/hdtx/hdtx/fcp"
)

// A look-up keeps no state between rounds. Each time it starts from the top, passes through the
// objects that the fcp transaction already has, and stops at the first that it must ask for.

// maxFetched bounds the memory of one attempt. It is above what MaxTxBytes of records occupy.
const maxFetched = 2 * MaxTxBytes

var errFetchedTooMuch = fmt.Errorf("%w: the limit is %d bytes read in a transaction", fcp.ErrTooLarge, maxFetched)

// usable returns the state of a table that can be read, or an error, or neither while it is being loaded.
func (t *Txn) usable(table *Table) (*tableState, error) {
	ts := t.s.state(table.ID)
	switch ts.status {
	case unknown:
		t.await(t.s.loadJob(ts))
		return nil, nil
	case dropped:
		return nil, table.errorf(ErrTableNotFound)
	}
	return ts, nil
}

// The last lateKeys of many are posted apart, so that the worker has the others' replies to handle while it waits for theirs.
const lateKeys = 24

// resolveWanted moves each wanted entry on. Nearly all are small records of open tables at
// cached addresses, which need only askAtHint and then foundAtHint.
func (t *Txn) resolveWanted() {
	left := 0
	for n, i := range t.wanted {
		e := &t.entries[i]
		if n >= lateKeys && n == len(t.wanted)-lateKeys && !e.asked {
			t.x.PostEarly()
		}
		switch {
		case e.asked:
			if t.foundAtHint(e) || t.resolve(e) {
				continue
			}
		case t.s.isPlain(e.table.ID) && t.askAtHint(e, e.lock || t.locksReads()):
		case t.resolve(e):
			continue
		}
		t.wanted[left] = i
		left++
	}
	t.wanted = t.wanted[:left]
}

// hint reports whether e.ref is a slot where the key was last seen.
func (t *Txn) hint(e *entry) bool {
	if e.ref == 0 && !e.hinted {
		e.ref, e.hinted = ref(t.s.addresses.get(e.hash)), true
	}
	return e.ref != 0
}

// askAtHint reads that slot, and reports whether there is one.
func (t *Txn) askAtHint(e *entry, locked bool) bool {
	if e.asked = t.hint(e); e.asked {
		e.record = t.readSlot(e.ref, locked)
	}
	return e.asked
}

// foundAtHint concludes if that slot has arrived, locked if need be, and holds the key with a small value.
func (t *Txn) foundAtHint(e *entry) bool {
	o := t.x.Object(e.record)
	if !o.Ready() || !o.Live || e.lock && !o.Locked() || e.immutable || o.Err != nil || o.Image.Tag() != kindRecord.tag(len(e.key)) {
		return false
	}
	c, table, rest := splitRecord(o.Image.Payload())
	if !c.valid() || table != e.table.ID || len(rest) < len(e.key) {
		return false
	}
	value := rest[len(e.key):]
	if !bytes.Equal(rest[:len(e.key)], e.key) {
		return false
	}
	t.x.Depend(e.record)
	e.value, e.deletes, e.ref, e.large = value, 0, e.ref.withClass(c), false
	return t.conclude(e, true, o.Stamp(), nil)
}

// resolve reports whether it has found out whether the key is present.
func (t *Txn) resolve(e *entry) bool {
	ts, err := t.usable(e.table)
	if ts == nil {
		return err != nil && t.conclude(e, false, 0, err)
	}
	immutable := ts.status == sealed && t.evict == 0
	e.immutable = immutable
	if immutable {
		if value, present, hit := t.s.sealed.get(ts.id, e.hash, e.key); hit {
			e.value, e.deletes, e.lastDelete = value, 0, 0
			return t.conclude(e, present, 0, nil)
		}
	}
	if !t.lookUp(e, ts, immutable) {
		return false
	}
	if immutable && e.err == nil && !e.blind {
		t.s.sealed.put(ts.id, e.hash, e.key, e.value, e.present)
	}
	return true
}

func (t *Txn) lookUp(e *entry, ts *tableState, immutable bool) bool {
	x := t.x
	locked := ts.blind || !immutable && (e.lock || t.locksReads())
	if !e.asked || locked && !x.Object(e.record).Locked() {
		t.askAtHint(e, locked)
	}
	if e.asked {
		var r record
		o := x.Object(e.record)
		if o.Err == nil && !o.Ready() {
			return false
		}
		if o.Err == nil && r.parse(o) && r.table == ts.id && bytes.Equal(r.key, e.key) {
			return t.found(e, e.record, &r, immutable)
		}
		t.s.addresses.forget(e.hash)
		e.ref, e.asked = 0, false
	}
	return t.lookUpInIndex(e, ts, locked, immutable)
}

func (t *Txn) lookUpInIndex(e *entry, ts *tableState, locked, immutable bool) bool {
	x := t.x
	var r record

	// A write with no known address is most likely an insert, whose locks can be taken in this round.
	inserting := e.dirty && t.phase == planning
	if inserting && !e.deleted && e.slot == 0 {
		t.guessSlot(e)
	}
	at := position(e.hash)
	bh, b, err := t.locate(ts, at, !immutable && (inserting || t.locksReads()))
	if b == nil {
		return err != nil && t.conclude(e, false, 0, err)
	}
	for i := range b.count() {
		bits, candidate := b.entry(i)
		if bits != at.bits() || candidate.class() == noClass {
			continue
		}
		h, ok, err := t.follow(bh, candidate, locked, &r)
		switch {
		case !ok:
			return err != nil && t.conclude(e, false, 0, err)
		case r.table == ts.id && bytes.Equal(r.key, e.key):
			if e.ref = candidate; !immutable || len(r.extents) > 0 {
				t.s.addresses.put(e.hash, uint64(candidate))
			}
			return t.found(e, h, &r, immutable)
		case r.table != ts.id || position(hashKey(t.seed, ts.id, r.key)) != at:
			doubtPair(x, bh, h)
			return false
		case !immutable:
			x.Depend(h) // Another key with the same bits, which the bucket's check must come after.
		}
	}
	var deletes, lastDelete uint32
	if !immutable {
		// A key that may be inserted is looked up again at commit, under the bucket's lock.
		// Until then, other keys may come and go in its bucket.
		if e.loose = e.lock && t.phase == running; e.loose {
			t.loose = true
		} else {
			x.Depend(bh)
		}
		deletes, lastDelete = b.deletes(), b.lastDelete(at.bits())
	}
	t.stale = t.stale || e.exact && !e.present && lastDelete != e.lastDelete
	e.value, e.deletes, e.lastDelete = nil, deletes, lastDelete
	return t.conclude(e, false, 0, nil)
}

func (t *Txn) readSlot(r ref, locked bool) fcp.Handle {
	before, size := t.x.Objects(), r.class().size()
	h := t.x.Read(r.addr(), size, locked)
	if int(h) == before {
		if t.fetched += size; t.fetched > maxFetched && t.phase == running {
			t.err = errFetchedTooMuch
		}
	}
	return h
}

// follow reads the record that an entry of a bucket points to.
func (t *Txn) follow(bucket fcp.Handle, to ref, locked bool, r *record) (h fcp.Handle, ok bool, err error) {
	if t.err != nil {
		return fcp.None, false, nil
	}
	h = t.readSlot(to, locked)
	o := t.x.Object(h)
	if o.Err != nil || !o.Ready() {
		return h, false, o.Err
	}
	if ok = r.parse(o); !ok {
		doubtPair(t.x, bucket, h)
	}
	return h, ok, nil
}

// found concludes with the record at h, once it has the rest of a large value.
func (t *Txn) found(e *entry, h fcp.Handle, r *record, immutable bool) bool {
	value, stamp := r.tail, t.x.Object(h).Stamp()
	if len(r.extents) > 0 && !e.blind {
		var err error
		if value, err = t.gather(e, h, r); value == nil {
			return err != nil && t.conclude(e, false, 0, err)
		}
	}
	if immutable {
		stamp = 0 // as from the cache
	} else {
		t.x.Depend(h)
	}
	e.record, e.value, e.deletes, e.ref, e.large = h, value, 0, e.ref.withClass(r.class), len(r.extents) > 0
	return t.conclude(e, true, stamp, nil)
}

// gather returns a large value, or nil if it has not all arrived.
func (t *Txn) gather(e *entry, head fcp.Handle, r *record) ([]byte, error) {
	pieces, size, stamp := make([][]byte, 0, r.extents.count()), len(r.tail), t.x.Object(head).Stamp()
	for i := 0; i < r.extents.count() && t.err == nil; i++ {
		h := t.readSlot(r.extents.at(i), false)
		o := t.x.Object(h)
		if o.Err != nil {
			return nil, o.Err
		} else if !o.Ready() {
			continue
		}
		if data, ok := extentOf(o, stamp, e.hash, i); ok {
			pieces, size = append(pieces, data), size+len(data)
		} else {
			doubtPair(t.x, head, h)
		}
	}
	if len(pieces) < r.extents.count() {
		return nil, nil
	}
	value := t.arena.Alloc(size)[:0]
	for _, piece := range pieces {
		value = append(value, piece...)
	}
	return append(value, r.tail...), nil
}

// conclude records what a look-up found, and notes if the callback was shown something else. It returns true.
func (t *Txn) conclude(e *entry, present bool, stamp uint64, err error) bool {
	if e.observed && (present != e.present || stamp != e.stamp || (err == nil) != (e.err == nil)) {
		t.stale = true
	}
	e.state, e.present, e.stamp, e.err = resolved, present, stamp, err
	return true
}

// locate returns the bucket for a position, or an error, or neither while it must wait.
func (t *Txn) locate(ts *tableState, at Cursor, locked bool) (fcp.Handle, bucket, error) {
	x := t.x
	for {
		seg := ts.find(at)
		h := x.Read(seg.bucket(at.bucket()), bucketSize, locked)
		o := x.Object(h)
		if o.Err != nil || !o.Ready() {
			return h, nil, o.Err
		}
		b, depth, ok := parseBucket(o, ts.id)
		if !ok || !o.Live && seg.depth > 0 { // Only the catalog's first segment starts unwritten.
			doubt(x, h)
			return h, nil, nil
		}
		if depth <= int(seg.depth) {
			return h, b, nil
		}
		h = x.Read(seg.addr(), bucketSize, false)
		if o = x.Object(h); o.Err != nil || !o.Ready() {
			return h, nil, o.Err
		}
		splits, ok := parseHeader(o, ts.id)
		if !ok || splits.depth() < depth {
			doubt(x, h)
			return h, nil, nil
		}
		ts.learn(at, seg, splits)
	}
}

// doubt deals with an object that is not what must be there. Most likely its writer is still at work,
// so it is read again, in the end under its lock. If it is wrong even then, the primary is corrupt.
func doubt(x *fcp.Txn, h fcp.Handle) {
	if x.Object(h).Locked() {
		x.Distrust(h)
	} else {
		x.Reread(h)
	}
}

// doubtPair is doubt for an object that another points to, where either may be out of date.
func doubtPair(x *fcp.Txn, from, to fcp.Handle) {
	switch pointer := x.Object(from); {
	case !pointer.Locked():
		x.Reread(from)
		x.Reread(to)
	case x.Object(to).ReadAfter(pointer):
		doubt(x, to)
	default:
		x.Reread(to)
	}
}
