package keyspace

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"slices"

	"github.com/hdtx/hdtx/compute"
)

const (
	// pageSize is the most that a hash keeps in its own record, and then the mean size of its pages.
	pageSize = 2 << 10
	// maxPagesPerField stops large values from making pages that would nearly all be empty.
	maxPagesPerField = 4
	// fetchPages is how many pages a walk reads in a round.
	fetchPages = 256
)

// ErrForeign means that a value is not in this package's encoding. Nothing was written.
var ErrForeign = errors.New("value was not written in the Redis port's encoding")

// HashValue is a hash being read or changed. Changes take effect with Save.
//
// A small hash is one page, kept in the key's record. A larger one grows a page at a time and never
// shrinks, so a field only ever moves to a later page, and a scan in page order misses none.
type HashValue struct {
	head
	t      *Tx
	entry  Entry
	paged  bool // as stored
	edited map[uint32]int
	drafts []draft
	buf    []byte
	keys   []compute.Key
	err    error
}

// draft is a page with unsaved changes.
type draft struct {
	page uint32
	data []byte
}

// Hash opens an entry of kind Hash or None, in place of the hash that was open before.
func (t *Tx) Hash(e *Entry) *HashValue {
	h := &t.hash
	h.t, h.entry, h.paged, h.drafts, h.err = t, *e, e.Exists() && e.head != nil, h.drafts[:0], nil
	clear(h.edited)
	if h.paged {
		h.head = decodeHead(e.head)
		return h
	}
	fields, wellFormed := countPairs(e.Value)
	h.head = head{fields: fields, size: uint64(len(e.Value)), pages: 1}
	if !wellFormed {
		h.fields, h.err = 0, ErrForeign
	}
	return h
}

// Err returns the first failure. After one, the hash reads as empty and cannot be saved.
func (h *HashValue) Err() error { return h.err }

// Len returns the number of fields.
func (h *HashValue) Len() int { return int(h.fields) }

// Prefetch reads, in one round, the pages of every stride-th of the given fields.
func (h *HashValue) Prefetch(fields [][]byte, stride int) {
	if h.paged && len(fields) > stride {
		for i := 0; i < len(fields); i += stride {
			h.declare(h.pageOf(fields[i]))
		}
		h.fetch()
	}
}

// Get returns a field's value, which is valid until the next change.
func (h *HashValue) Get(field []byte) (value []byte, found bool) {
	value, from, to := findPair(h.read(h.pageOf(field)), field)
	return value, from < to
}

// Set gives a field a value, and reports whether the field is new.
func (h *HashValue) Set(field, value []byte) (added bool) {
	d := h.edit(h.pageOf(field))
	_, from, to := findPair(d.data, field)
	h.buf = appendPair(h.buf[:0], field, value)
	d.data = slices.Replace(d.data, from, to, h.buf...)
	h.size += uint64(len(h.buf) - (to - from))
	if from == to {
		h.fields++
	}
	for range maxPagesPerField {
		if pages := uint64(h.pages); h.size <= pages*pageSize || pages > (h.fields-1)*maxPagesPerField || pages == maxPages {
			break
		}
		h.split()
	}
	return from == to
}

// Remove deletes a field, if it is there.
func (h *HashValue) Remove(field []byte) {
	page := h.pageOf(field)
	_, from, to := findPair(h.read(page), field)
	if from == to {
		return
	}
	d := h.edit(page)
	d.data = slices.Delete(d.data, from, to)
	h.size -= uint64(to - from)
	h.fields--
}

// All visits every field. If there are not Len of them, Err says so.
func (h *HashValue) All(visit func(field, value []byte)) {
	var seen uint64
	h.Scan(0, h.Len(), func(field, value []byte) {
		seen++
		visit(field, value)
	})
	if h.err == nil && seen != h.fields {
		h.err = ErrForeign
	}
}

// Scan visits whole pages from a cursor on, until about count fields have been seen.
// It returns the next cursor, which is 0 at the end.
func (h *HashValue) Scan(cursor uint64, count int, visit func(field, value []byte)) uint64 {
	pages := uint64(h.pages)
	if pages == 1 {
		cursor = 0
	}
	end := pages
	if uint64(count) < h.fields && cursor < pages {
		end = min(cursor+1+uint64(count)/(h.fields/pages+1), pages)
	}
	for at := cursor; at < end && h.err == nil; at++ {
		if h.paged && (at-cursor)%fetchPages == 0 {
			h.fetchRange(at, end)
		}
		for rest := h.read(uint32(at)); len(rest) > 0; {
			var field, value []byte
			field, value, rest = cutPair(rest)
			visit(field, value)
		}
	}
	return end % pages
}

// Save writes the changes, if any. It always writes the key's own record, which is what WATCH looks at.
func (h *HashValue) Save() error {
	if h.err != nil || len(h.drafts) == 0 {
		return h.err
	}
	t, e := h.t, &h.entry
	if h.paged {
		e.head = nil // the pages stay in use, or have all been emptied
	}
	tag, body := byte(tagHash), h.drafts[0].data
	if h.pages > 1 {
		for _, d := range h.drafts {
			if err := h.writePage(&h.head, d.page, d.data); err != nil {
				return err
			}
		}
		h.buf = h.append(h.buf[:0])
		tag, body = tagPagedHash, h.buf
	}
	if h.fields == 0 {
		return t.Delete(e)
	}
	return t.replace(e, tag, e.Deadline, body)
}

// copyPages copies the pages under a new id, and returns their head.
func (h *HashValue) copyPages() ([]byte, error) {
	twin := h.head
	_, _ = rand.Read(twin.id[:]) // never fails
	for page := uint32(0); page < h.pages && h.err == nil; page++ {
		if page%fetchPages == 0 {
			h.fetchRange(uint64(page), uint64(h.pages))
		}
		if data := h.read(page); len(data) > 0 {
			h.err = h.writePage(&twin, page, data)
		}
	}
	return twin.append(nil), h.err
}

// split adds a page, and moves to it the fields of its parent that now belong there.
func (h *HashValue) split() {
	if h.pages == 1 {
		var random [idSize + 8]byte
		_, _ = rand.Read(random[:]) // never fails
		h.id, h.seed = [idSize]byte(random[:]), binary.BigEndian.Uint64(random[idSize:])
	}
	page := h.pages
	h.pages++
	h.edit(parentOf(page))
	child := h.newDraft(page, nil)
	parent := h.edit(parentOf(page))
	kept := parent.data[:0]
	for rest := parent.data; len(rest) > 0; {
		field, _, next := cutPair(rest)
		if pair := rest[:len(rest)-len(next)]; h.pageOf(field) == page {
			child.data = append(child.data, pair...)
		} else {
			kept = append(kept, pair...)
		}
		rest = next
	}
	parent.data = kept
}

func (h *HashValue) read(page uint32) []byte {
	if h.err != nil {
		return nil
	}
	if i, ok := h.edited[page]; ok {
		return h.drafts[i].data
	}
	if !h.paged {
		return h.entry.Value
	}
	h.buf = h.appendPageKey(h.buf[:0], page)
	data, err := h.t.tx.Get(h.t.table, h.buf)
	if err != nil && !errors.Is(err, compute.ErrNotFound) {
		h.err = err
		return nil
	}
	if _, wellFormed := countPairs(data); !wellFormed {
		h.err = ErrForeign
		return nil
	}
	return data
}

// edit returns a page's draft, which is valid until the next new draft.
func (h *HashValue) edit(page uint32) *draft {
	if i, ok := h.edited[page]; ok {
		return &h.drafts[i]
	}
	return h.newDraft(page, h.read(page))
}

func (h *HashValue) newDraft(page uint32, data []byte) *draft {
	if h.edited == nil {
		h.edited = map[uint32]int{}
	}
	n := len(h.drafts)
	h.edited[page] = n
	h.drafts = slices.Grow(h.drafts, 1)[:n+1]
	d := &h.drafts[n]
	d.page, d.data = page, append(d.data[:0], data...)
	return d
}

// writePage stores a page. An empty one has no record.
func (h *HashValue) writePage(owner *head, page uint32, data []byte) error {
	h.buf = owner.appendPageKey(h.buf[:0], page)
	if len(data) == 0 {
		return h.t.tx.Delete(h.t.table, h.buf)
	}
	return h.t.tx.Put(h.t.table, h.buf, data)
}

func (h *HashValue) fetchRange(from, end uint64) {
	for page := from; page < min(from+fetchPages, end); page++ {
		h.declare(uint32(page))
	}
	h.fetch()
}

func (h *HashValue) declare(page uint32) {
	n := len(h.keys)
	h.keys = slices.Grow(h.keys, 1)[:n+1]
	h.keys[n] = compute.Key{Table: h.t.table, Key: h.appendPageKey(h.keys[n].Key[:0], page)}
}

func (h *HashValue) fetch() {
	if h.err == nil {
		h.err = h.t.tx.Fetch(h.keys...)
	}
	h.keys = h.keys[:0]
}
