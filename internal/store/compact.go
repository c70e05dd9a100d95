package store

import (
	"errors"
	"slices"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/layout"
)

// compact tries to empty the sparsest page of a class other than c, by moving its records to the
// other pages of their class. Unless desperate, it takes only a page that is at least half free.
// It reports whether it tried one.
func (a *allocator) compact(k *Task, c class, desperate bool) (bool, error) {
	var victim descriptor
	var place, victimFree int
	for other := segmentClass + 1; other <= extentClass; other++ {
		room, sparsest := a.stocks[other].free, 0
		for i, p := range a.partial[other] {
			if room += p.free; p.free > a.partial[other][sparsest].free {
				sparsest = i
			}
		}
		if other == c || room < other.slots() || len(a.partial[other]) == 0 {
			continue // Its records would not fit in the class's other pages.
		}
		if p := a.partial[other][sparsest]; p.free*other.size() > victimFree {
			victim, place, victimFree = descriptor{page: p.page, class: other}, sparsest, p.free*other.size()
		}
	}
	if victimFree == 0 || !desperate && victimFree < layout.PageSize/2 {
		return false, nil
	}
	a.partial[victim.class] = slices.Delete(a.partial[victim.class], place, place+1)
	delete(a.noted, victim.page)
	err := a.evacuate(k, victim)
	if err == nil {
		a.empty = append(a.empty, victim.page)
	} else if !errors.Is(err, fcp.ErrInterrupted) {
		err = nil // Another page may do better.
	}
	return true, err
}

type storedKey struct {
	table *Table
	key   []byte
}

func (a *allocator) evacuate(k *Task, d descriptor) error {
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
	for st := &a.stocks[d.class]; st.free < live; {
		if len(a.partial[d.class]) == 0 {
			return ErrFull
		}
		if err := a.claim(k, d.class, a.candidates(d.class, 1)); err != nil {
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
