package store

import (
	"errors"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/layout"
)

// ReclaimDropped frees the memory of tables whose drop was cut short.
func (k *Task) ReclaimDropped() error {
	all, err := k.descriptions()
	for _, d := range all {
		if d.status == closing || d.status == dropped {
			err = errors.Join(err, k.settle(d.ID), k.reclaim(d.ID))
		}
	}
	return err
}

// reclaim frees a dropped table. Any number of workers may do so at once, and any may stop halfway.
func (k *Task) reclaim(id uint32) error {
	for {
		d, err := k.describe(id)
		if err != nil || d.status != dropped || d.root == 0 {
			return err
		}
		if err = k.reclaimTree(id, d.root); err == nil {
			err = k.update(func(t *Txn) error { return t.Delete(catalog, idKey(id)) })
		}
		if !retryable(err) {
			return err
		}
	}
}

// reclaimTree frees a segment's children before the segment, so that what is left can always be reached.
func (k *Task) reclaimTree(table uint32, page layout.Addr) error {
	x := k.begin()
	h := x.Read(page, bucketSize, false)
	err := k.wait(x, h)
	var children header
	ours := false
	if err == nil {
		children, ours = parseHeader(x.Object(h), table)
	}
	x.Close()
	if !ours { // It has been freed already.
		return err
	}
	for depth := range children.depth() {
		if child := children.child(depth); child.page != 0 {
			if err := k.reclaimTree(table, child.addr()); err != nil {
				return err
			}
		}
	}
	for done := false; !done && err == nil; {
		done, err = k.reclaimSome(table, page)
	}
	return err
}

// reclaimSome frees some of a segment's records, and with the last of them the segment.
func (k *Task) reclaimSome(table uint32, page layout.Addr) (done bool, err error) {
	x := k.begin()
	defer x.Close()
	part, err := k.lockPart(x, table, page, 1)
	if part == nil {
		return err == nil, err
	}
	handles, emptied := part.handles, part.end
	var freed []ref
	var doomed, corrupt []fcp.Handle
	for _, r := range part.records {
		if errors.Is(r.err, fcp.ErrUnavailable) {
			return false, r.err
		} else if r.err != nil { // A corrupt record must not keep the whole table.
			if x.Object(r.handle).Err != nil {
				corrupt, freed = append(corrupt, r.handle), append(freed, r.at)
			}
			continue
		}
		doomed, freed = append(doomed, r.handle), append(freed, r.at)
		for i := range r.extents.count() {
			doomed, freed = append(doomed, x.Lock(r.extents.at(i).addr())), append(freed, r.extents.at(i))
		}
	}
	if done = emptied == len(handles); done {
		doomed, freed = append(doomed, handles[:]...), append(freed, newRef(page, segmentClass))
	}
	if err := k.wait(x, doomed...); err != nil {
		return false, err
	}
	for _, h := range append(doomed, corrupt...) {
		x.Free(h)
	}
	for i := 1; i < emptied && !done; i++ {
		k.s.rewrite(x, handles[i], x.Object(handles[i]).Image.Tag(), newBucket(make([]byte, bucketHeaderSize), table))
	}
	vacated := make([]slot, len(freed))
	for i, r := range freed {
		vacated[i] = k.s.pool.vacate(r)
	}
	if err := k.commit(x); err != nil {
		return false, err
	}
	for _, s := range vacated {
		k.s.pool.freed(s)
	}
	return done, nil
}
