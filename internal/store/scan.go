package store

import "iter"

// scan is a range of a table that the transaction has asked for. It depends on the range's
// buckets, so a key that appears there is a conflict like any other.
type scan struct {
	table    *Table
	from, to Cursor
	buckets  int // the most that it may span, until it has been observed
	resolved bool
	observed bool
	err      error
}

// Scan asks for the keys from one cursor up to another, or as far as the given number of buckets
// reaches. After Fetch, Scanned takes its result.
func (t *Txn) Scan(table *Table, from, to Cursor, buckets int) int {
	t.scans = append(t.scans, scan{table: table, from: from, to: to, buckets: buckets})
	return len(t.scans) - 1
}

// Scanned returns the records of a scan, the transaction's own writes included, and where it ended.
// An error that stops the records early is in Err.
func (t *Txn) Scanned(number int) (records iter.Seq2[[]byte, []byte], to Cursor, err error) {
	sc := &t.scans[number]
	if err = t.Problem(); err != nil {
		return func(func(key, value []byte) bool) {}, sc.from, err
	}
	sc.observed, err = true, sc.err
	var within []int32
	for i := 0; i < len(t.entries) && err == nil; i++ {
		e := &t.entries[i]
		if at := position(e.hash); e.table.ID != sc.table.ID || at < sc.from || at >= sc.to {
			continue
		}
		if e.dirty || e.state == resolved && !e.blind && (e.present || e.err != nil) {
			// Observed at once: a later attempt must notice a change even in a record that is not yet yielded.
			if _, err = e.show(); err == nil || err == ErrNotFound {
				err = t.touch(e)
			}
			within = append(within, int32(i))
		}
	}
	if err != nil {
		within = nil
	}
	return func(yield func(key, value []byte) bool) {
		for _, i := range within {
			e := &t.entries[i]
			if value, err := e.show(); t.Problem() != nil || err == nil && !yield(e.key, value) {
				return
			}
		}
	}, sc.to, err
}

// noteScannedAbsence records that a scan has shown the key to be absent, if one has. From here on
// the entry, and not the scan, has to notice that the key has appeared.
func (t *Txn) noteScannedAbsence(e *entry) {
	at := position(e.hash)
	for i := 0; i < len(t.scans) && !e.observed && !e.dirty; i++ {
		if sc := &t.scans[i]; sc.observed && sc.table.ID == e.table.ID && sc.from <= at && at < sc.to {
			if e.observed = true; e.state != resolved {
				e.present, e.stamp, e.err = false, 0, nil
			}
		}
	}
}

// resolveScan reports whether every key in the range has an entry. The entries may still be wanted.
func (t *Txn) resolveScan(sc *scan) bool {
	if sc.resolved {
		return true
	}
	ts, err := t.usable(sc.table)
	done := ts != nil
	at := sc.from
	for n := 0; ts != nil && err == nil && at < sc.to && (sc.observed || n < sc.buckets); n++ {
		var ready bool
		ready, err = t.scanBucket(sc, ts, at)
		done = done && ready
		at = min(ts.find(at).end(at), sc.to)
	}
	if err == nil && !done {
		return false
	}
	t.stale = t.stale || sc.observed && (err == nil) != (sc.err == nil)
	if sc.resolved, sc.err = true, err; err == nil {
		sc.to = at
	}
	// An earlier run's write may have found a key that is newer than these buckets. It must be shown, and so watched.
	for i := range t.entries {
		if e := &t.entries[i]; e.blind && e.present && !e.dirty && e.table.ID == sc.table.ID && sc.from <= position(e.hash) && position(e.hash) < sc.to {
			t.need(e, false)
		}
	}
	return true
}

func (t *Txn) scanBucket(sc *scan, ts *tableState, from Cursor) (ready bool, err error) {
	mutable := ts.status != sealed
	locked := mutable && t.locksReads()
	bh, b, err := t.locate(ts, from, locked)
	if b == nil {
		return false, err
	}
	to := min(ts.find(from).end(from), sc.to)
	ready = true
	for bits, slot := range b.live() {
		at := Cursor(from.bucket())<<32 | Cursor(bits)
		if at < from || at >= to {
			continue
		}
		var r record
		h, ok, err := t.follow(bh, slot, locked || ts.blind, &r)
		if err != nil {
			return false, err
		}
		var hash uint64
		if ok {
			if hash = hashKey(t.seed, ts.id, r.key); r.table != ts.id || position(hash) != at {
				doubtPair(t.x, bh, h)
				ok = false
			}
		}
		if ready = ready && ok; !ok {
			continue
		}
		e := t.find(sc.table, r.key, hash)
		t.stale = t.stale || sc.observed && !e.observed && !e.dirty
		if e.state != resolved || !e.present {
			e.ref, e.asked = slot, false
			t.ask(e)
		}
		if !e.dirty {
			t.need(e, false)
		}
	}
	if ready && mutable {
		t.x.Depend(bh)
	}
	return ready, nil
}
