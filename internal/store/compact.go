package store

import (
	"errors"
	"slices"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/layout"
)

// compact tries to empty the sparsest page of a class other than c, by moving its records to the
// other pages of their class. It reports whether a page was sparse enough to try.
func (a *allocator) compact(k *Task, c class, s *search) (bool, error) {
	var victim *room
	most := 2 * s.worthwhile()
	for other := segmentClass + 1; other <= extentClass; other++ {
		r, free := a.roomiest(other)
		fits := free+a.stocks[other].free-s.needed[other] >= other.slots()
		if other != c && r != nil && fits && r.free*other.size() > most {
			victim, most = r, r.free*other.size()
		}
	}
	if victim == nil {
		return false, nil
	}
	a.unlist(victim)
	err := a.evacuate(k, descriptor{page: victim.page, class: victim.class}, s.needed[victim.class])
	if err == nil {
		a.note(descriptor{page: victim.page}, 1)
	} else if !errors.Is(err, fcp.ErrInterrupted) {
		err = nil // Another page may do better.
	}
	return true, err
}

type storedKey struct {
	table *Table
	key   []byte
}

// evacuate moves the records out of a page, and leaves spare slots of its class at hand.
func (a *allocator) evacuate(k *Task, d descriptor, spare int) error {
	x, err := a.begin(k)
	if err != nil {
		return err
	}
	h := x.ReadRaw(d.page, layout.PageSize, fcp.Primary)
	err = k.wait(x, h)
	image := x.Object(h).Image
	x.Close()
	if err != nil {
		return err
	}
	var small, large []storedKey
	live := 0
	for number := range d.class.slots() {
		at := number * d.class.size()
		addr, o := d.page+layout.Addr(at), image[at:at+d.class.size()]
		if !a.s.seed.Live(addr, o) || !a.s.seed.Intact(addr, o) {
			continue
		}
		live++
		var r record
		if piece, ok := parseExtent(o); ok {
			owners, err := k.keysWithHash(&Table{ID: piece.table}, piece.hash)
			if err != nil {
				return err
			}
			large = append(large, owners...)
		} else if r.parseImage(o) && len(r.extents) > 0 {
			large = append(large, storedKey{&Table{ID: r.table}, r.key})
		} else if r.key != nil {
			small = append(small, storedKey{&Table{ID: r.table}, r.key})
		}
	}
	for st := &a.stocks[d.class]; st.free < live+spare; {
		r, _ := a.roomiest(d.class)
		if r == nil || r.page == d.page {
			return ErrFull
		}
		a.unlist(r)
		if err := a.claim(k, d.class, []layout.Addr{r.page}); err != nil {
			return err
		}
	}
	err = k.relocate(d.page, small)
	for i := 0; i < len(large) && err == nil; i++ {
		err = k.relocate(d.page, large[i:i+1])
	}
	return err
}

// keysWithHash finds the owner of an extent, which names only its key's hash.
func (k *Task) keysWithHash(table *Table, hash uint64) (keys []storedKey, err error) {
	err = k.update(func(t *Txn) error {
		scan := t.Scan(table, position(hash), position(hash)+1, 1)
		k.fetch(t)
		records, _, err := t.Scanned(scan)
		keys = nil
		for key := range records {
			keys = append(keys, storedKey{table, slices.Clone(key)})
		}
		return err
	})
	return keys, err
}

// relocate writes records again as they are, with no part of them left in the page.
func (k *Task) relocate(page layout.Addr, keys []storedKey) error {
	return k.update(func(t *Txn) error {
		t.evict = page
		for _, key := range keys {
			if _, err := t.Want(key.table, key.key, true); err != nil {
				return err
			}
		}
		for _, key := range keys {
			value, err := k.get(t, key.table, key.key, true)
			if err == nil {
				err = t.Put(key.table, key.key, value)
			}
			if err != nil && !errors.Is(err, ErrNotFound) {
				return err
			}
		}
		return nil
	})
}
