package store

import (
	"bytes"
	"fmt"
	"slices"
	"unsafe"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/hardware"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/scratch"
)

// Options are fixed when a transaction begins.
type Options struct {
	ReadOnly, Priority bool
}

// Txn is a transaction over keys. It remembers each key that its callback has used and what the
// callback was shown. The fcp transaction under it is disposable: after a conflict, a split or an
// epoch change a new one fetches the same keys, and the callback has to run again only if one of
// them has changed. Each failure makes the next attempt lock more, so that it cannot starve.
//
// The methods in this file are the callback's side. They touch nothing but the Txn, so another
// goroutine may call them while the worker calls none but Release.
type Txn struct {
	txnScalars
	arena   scratch.Arena
	entries []entry
	index   scratch.Index // by hash; a key that collides takes the next free number
	wanted  []int32       // entries to resolve
	scans   []scan
	undo    []undone

	jobs     []*job // to wait for
	reserved []slot
	vacated  []slot
	edits    []edit
	editsBy  scratch.Index // by the bucket's handle
}

type txnScalars struct {
	s    *Store
	seed layout.Seed
	Options
	wake func()

	// Of the current run of the callback.
	stale    bool
	err      error
	records  int
	written  int  // bytes
	writes   bool // some entry may be dirty
	undoable bool
	latest   int32 // the entry that it used last
	next     int32 // the one after that, going round within own
	own      Span

	// Of the worker's side.
	x          *fcp.Txn
	generation uint64
	phase      phase
	failures   int
	// anticipated and prefetched count the entries whose addresses, and cached values, are on their way from memory.
	anticipated, prefetched int
	loose                   bool // some entry may be
	indexes                 bool // the plan changes some bucket
	rounds                  int
	fetched                 int // bytes, by x

	newRoot  slot // a first segment to format for newTable
	newTable uint32
	evict    layout.Addr // a page to move the written records out of, unchanged
}

type entryState uint8

const (
	idle entryState = iota
	wanted
	resolved
)

// entry is one key of a transaction.
type entry struct {
	entryScalars
	table *Table
	key   []byte
	err   error  // of the look-up
	value []byte // if present

	pending []byte // if dirty
	extents refs   // of a large value, if planned
}

// entryScalars start as zero. They hold no pointer, which makes that cheap.
type entryScalars struct {
	hash   uint64
	number int32 // in Txn.entries
	state  entryState

	lock     bool // it is, or was in an earlier run, meant to be written
	touched  bool // by the current run
	observed bool // the current run was shown what was found
	exact    bool // and, if it is absent, when it was last deleted
	blind    bool // its value was not needed, and may not have been fetched

	// What was found.
	present             bool
	asked               bool // record is the handle of ref in this attempt
	immutable           bool
	loose               bool // it is absent, and the attempt does not yet depend on that
	large               bool // it has extents
	hinted              bool // the address cache has been asked
	ref                 ref
	record              fcp.Handle
	deletes, lastDelete uint32 // of its bucket, if absent
	stamp               uint64

	change
	plan
}

func (e *entry) is(table *Table, key []byte) bool {
	return e.table.ID == table.ID && bytes.Equal(e.key, key)
}

// change is what the callback wrote.
type change struct {
	dirty, deleted bool
	wasPut         bool // even if it was deleted again
}

type undone struct {
	entry int32
	change
	pending []byte
}

func tooLarge(what string, size, limit int) error {
	return fmt.Errorf("%w: %s has %d bytes, and the limit is %d", fcp.ErrTooLarge, what, size, limit)
}

// CheckSizes returns an error that names the limit, if a key or a value is past one.
func CheckSizes(key, value []byte) error {
	if len(key) > MaxKeySize {
		return tooLarge("the key", len(key), MaxKeySize)
	}
	if len(value) > MaxValueSize {
		return tooLarge("the value", len(value), MaxValueSize)
	}
	return nil
}

// ErrTooManyRecords is the error for a transaction past MaxTxRecords.
var ErrTooManyRecords = fmt.Errorf("%w: the limit is %d records in a transaction", fcp.ErrTooLarge, MaxTxRecords)

// Anticipate returns the hash that Declare wants, and starts to fetch the key's cached address from memory.
func (s *Store) Anticipate(table *Table, key []byte) (hash uint64) {
	hash = hashKey(s.seed, table.ID, key)
	if s.isPlain(table.ID) {
		set, _ := s.addresses.setFor(hash)
		hardware.Prefetch(unsafe.Pointer(set))
	} else {
		s.prefetchAddress(table, hash)
	}
	return hash
}

func (s *Store) prefetchAddress(table *Table, hash uint64) (isSealed bool) {
	cache := &s.addresses
	if isSealed = !s.isPlain(table.ID) && s.state(table.ID).status == sealed; isSealed {
		cache = &s.sealed.index
	}
	cache.prefetch(hash)
	return isSealed
}

// find returns the key's entry, which it adds if need be.
func (t *Txn) find(table *Table, key []byte, hash uint64) *entry {
	for number := hash; ; number++ {
		i, isNew := t.index.Add(number)
		if isNew {
			break
		}
		if e := &t.entries[i]; e.is(table, key) {
			return e
		}
	}
	e := scratch.Extend(&t.entries)
	e.entryScalars = entryScalars{}
	e.number, e.hash, e.blind = int32(len(t.entries)-1), hash, true
	e.table, e.err, e.key = table, nil, t.arena.Alloc(len(key))
	copy(e.key, key)
	return e
}

// use is find for the callback. Passing a limit fails the whole transaction, so that no part of it is written.
// It returns nil if there is a Problem.
func (t *Txn) use(table *Table, key []byte) *entry {
	if t.stale || t.err != nil {
		return nil
	}
	// Callbacks tend to go through their keys in order, or to write what they have just read. That spares most a hash.
	var e *entry
	if next := uint(t.next); next < uint(len(t.entries)) && t.entries[next].is(table, key) {
		e = &t.entries[next]
	} else if e = t.useOutOfOrder(table, key); e == nil {
		return nil
	}
	if t.latest, t.next = e.number, e.number+1; t.next == t.own.to || int(t.next) == len(t.entries) {
		t.next = t.own.from
	}
	if len(t.scans) > 0 {
		t.noteScannedAbsence(e)
	}
	if !e.touched && t.touch(e) != nil {
		return nil
	}
	return e
}

// usedLast returns the key's entry if use has nothing to do for it, as when a callback writes what it has just read.
func (t *Txn) usedLast(table *Table, key []byte) *entry {
	if uint(t.latest) < uint(len(t.entries)) && t.err == nil && !t.stale && len(t.scans) == 0 {
		if e := &t.entries[t.latest]; e.touched && e.is(table, key) {
			return e
		}
	}
	return nil
}

func (t *Txn) useOutOfOrder(table *Table, key []byte) *entry {
	if int(t.latest) < len(t.entries) && t.entries[t.latest].is(table, key) {
		return &t.entries[t.latest]
	}
	if len(key) > MaxKeySize {
		_ = t.Fail(CheckSizes(key, nil))
		return nil
	}
	return t.find(table, key, hashKey(t.seed, table.ID, key))
}

func (t *Txn) touch(e *entry) error {
	if !e.touched {
		e.touched = true
		if t.records++; t.records > MaxTxRecords {
			return t.Fail(ErrTooManyRecords)
		}
	}
	return nil
}

// Fail makes err the transaction's outcome, unless it has one, and returns err.
func (t *Txn) Fail(err error) error {
	if t.err == nil {
		t.err = err
	}
	return err
}

// Err returns the error that has ended the transaction, if any.
func (t *Txn) Err() error { return t.err }

// Problem returns why the callback should stop, if it should.
func (t *Txn) Problem() error {
	if t.Stale() {
		return fcp.ErrConflict
	}
	return t.err
}

// Stale reports whether something that the callback was shown has changed, so that it must run again.
func (t *Txn) Stale() bool { return t.stale && t.err == nil }

// need asks for an entry's value, and its lock if forUpdate. It reports whether they are at hand.
func (t *Txn) need(e *entry, forUpdate bool) bool {
	if e.state == idle || e.blind || forUpdate && !e.lock {
		e.blind, e.lock = false, e.lock || forUpdate
		t.ask(e)
	}
	return e.state == resolved
}

func (t *Txn) ask(e *entry) {
	if e.state != wanted {
		e.state = wanted
		t.wanted = append(t.wanted, e.number)
	}
}

// Want asks for a key, and reports whether Get needs no Fetch first.
func (t *Txn) Want(table *Table, key []byte, forUpdate bool) (ready bool, err error) {
	if e := t.use(table, key); e != nil {
		return e.dirty || t.need(e, forUpdate), nil
	}
	return true, t.Problem()
}

// Declare is Want before the callback runs, for a key within the limit whose Hash is known.
func (t *Txn) Declare(table *Table, key []byte, hash uint64, forUpdate bool) {
	t.need(t.find(table, key, hash), forUpdate)
	t.anticipated = len(t.entries)
}

// Get returns a key's value. If it is not ready, call it again after Fetch.
func (t *Txn) Get(table *Table, key []byte, forUpdate bool) (value []byte, ready bool, err error) {
	e := t.use(table, key)
	if e == nil {
		return nil, true, t.Problem()
	}
	if !e.dirty && !t.need(e, forUpdate) {
		return nil, false, nil
	}
	if forUpdate && e.immutable {
		return nil, true, table.errorf(ErrSealed)
	}
	value, err = e.show()
	return value, true, err
}

// show returns the value as the callback should see it.
func (e *entry) show() ([]byte, error) {
	if !e.dirty {
		e.observed = true
	}
	switch {
	case e.dirty && !e.deleted:
		return e.pending, nil
	case !e.dirty && e.err != nil:
		return nil, e.err
	case e.dirty || !e.present:
		return nil, ErrNotFound
	}
	return e.value, nil
}

// Put sets a key's value. It copies both.
func (t *Txn) Put(table *Table, key, value []byte) error { return t.write(table, key, value, false) }

// Delete removes a key, if it is there.
func (t *Txn) Delete(table *Table, key []byte) error { return t.write(table, key, nil, true) }

func (t *Txn) write(table *Table, key, value []byte, deleted bool) error {
	if len(value) > MaxValueSize {
		return t.Fail(CheckSizes(key, value))
	}
	e := t.usedLast(table, key)
	if e == nil {
		if e = t.use(table, key); e == nil {
			return t.Problem()
		}
	}
	if t.undoable {
		u := scratch.Extend(&t.undo)
		u.entry, u.change, u.pending = e.number, e.change, e.pending
	}
	if t.written += len(key) + len(value) - e.writtenBytes(); t.written > MaxTxBytes {
		return t.Fail(tooLarge("what the transaction writes", t.written, MaxTxBytes))
	}
	t.writes, e.dirty, e.deleted, e.wasPut, e.pending = true, true, deleted, e.wasPut || !deleted, t.arena.Alloc(len(value))
	copy(e.pending, value)
	return nil
}

func (e *entry) writtenBytes() int {
	if !e.dirty {
		return 0
	}
	return len(e.key) + len(e.pending)
}

// Span is the keys that were new when one callback's were declared.
type Span struct{ from, to int32 }

// Keys returns how many keys the transaction has.
func (t *Txn) Keys() int { return len(t.entries) }

// Since returns the span of the keys that have been added since Keys returned from.
func (t *Txn) Since(from int) Span { return Span{int32(from), int32(len(t.entries))} }

// Mark starts a part of the transaction that Undo can take back, and that is likely to use the given keys.
func (t *Txn) Mark(own Span) { t.undoable, t.undo, t.own, t.next = true, t.undo[:0], own, own.from }

// Undo takes back the writes since Mark.
func (t *Txn) Undo() {
	for i := len(t.undo) - 1; i >= 0; i-- {
		e := &t.entries[t.undo[i].entry]
		t.written -= e.writtenBytes()
		e.change, e.pending = t.undo[i].change, t.undo[i].pending
		t.written += e.writtenBytes()
	}
	t.undo = t.undo[:0]
}

// Rollback takes back every write and clears Err. Commit then only checks that what was shown is consistent.
func (t *Txn) Rollback() {
	for i := range t.entries {
		e := &t.entries[i]
		if e.change = (change{}); e.state == wanted && !e.observed {
			e.state = idle
		}
	}
	if len(t.wanted)+len(t.scans) > 0 {
		t.wanted = slices.DeleteFunc(t.wanted, func(i int32) bool { return t.entries[i].state == idle })
		t.scans = slices.DeleteFunc(t.scans, func(sc scan) bool { return !sc.observed })
	}
	t.written, t.writes, t.newTable, t.err = 0, false, 0, nil
}

// Version identifies the state of a key, absence included.
type Version struct {
	table   uint32
	deletes uint32 // of its bucket, if the key is absent
	stamp   uint64
	sealed  bool // A sealed table keeps no stamps at hand.
}

// Version returns the key's version as the transaction found it, and whether it has changed since
// an earlier one. If it is not ready, call it again after Fetch.
func (t *Txn) Version(table *Table, key []byte, since Version) (v Version, changed, ready bool, err error) {
	e := t.use(table, key)
	if e == nil || !t.need(e, false) {
		return v, false, e == nil, t.Problem()
	}
	e.observed, e.exact = true, true
	v = Version{table.ID, e.deletes, e.stamp, e.immutable}
	changed = v.table != since.table || v.sealed != since.sealed || v.stamp != since.stamp || !e.present && later(e.lastDelete, since.deletes)
	return v, changed, true, e.err
}
