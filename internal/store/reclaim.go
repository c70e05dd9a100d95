package store

import (
	"errors"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/layout"
)

// reclaimBytes is about how much of a dropped table one transaction frees.
const reclaimBytes = 4 << 20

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
	handles := lockSegment(x, page, true)
	if err := k.readSegment(x, table, handles); err != nil {
		return false, err
	}
	if _, ok := parseHeader(x.Object(handles[0]), table); !ok {
		return true, nil
	}
	var records []fcp.Handle
	emptied, bytes := 1, 0
	for ; emptied < len(handles) && bytes < reclaimBytes; emptied++ {
		x.Depend(handles[emptied])
		b, _, _ := parseBucket(x.Object(handles[emptied]), table)
		for _, r := range b.live() {
			records = append(records, x.Read(r.addr(), r.class().size(), true))
			bytes += r.class().size()
		}
	}
	if err := k.wait(x); err != nil {
		return false, err
	}
	var freed []ref
	var doomed []fcp.Handle
	for _, h := range records {
		var r record
		if o := x.Object(h); errors.Is(o.Err, fcp.ErrUnavailable) {
			return false, o.Err
		} else if o.Err != nil || !r.parse(o) || r.table != table {
			continue // A corrupt record must not keep the whole table.
		}
		x.Depend(h)
		doomed, freed = append(doomed, h), append(freed, newRef(x.Object(h).Addr, r.class))
		for i := range r.extentCount() {
			doomed, freed = append(doomed, x.Lock(r.extent(i).addr())), append(freed, r.extent(i))
		}
	}
	if done = emptied == len(handles); done {
		doomed, freed = append(doomed, handles[:]...), append(freed, newRef(page, segmentClass))
	}
	if err := k.wait(x, doomed...); err != nil {
		return false, err
	}
	for _, h := range doomed {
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
