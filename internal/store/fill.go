package store

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/placement"
)

// fillBatch is how many pages are copied at once.
const fillBatch = 8

// Fill copies a partition to its building copy on a node, while transactions go on.
// The copy started as zeros and takes every write, so only the pages in use now need copying.
func (k *Task) Fill(epoch uint64, partition, node int) error {
	config := k.s.c.Config()
	if config.Epoch != epoch {
		return fcp.ErrInterrupted
	}
	replica := slices.IndexFunc(config.Partitions[partition].Copies, func(c placement.Copy) bool { return c.Node == node && c.Building })
	if replica < 0 {
		return fmt.Errorf("node %d has no building copy of partition %d", node, partition)
	}
	descriptors, err := k.descriptors(partition)
	var pages []layout.Addr
	for _, d := range descriptors {
		if d.class != 0 || d.page == firstDataPage(config, 0) {
			pages = append(pages, d.page)
		}
	}
	for page := partitionStart(config, partition); page < firstDataPage(config, partition) && len(pages) > 0; page += layout.PageSize {
		pages = append(pages, page)
	}
	for len(pages) > 0 && err == nil {
		var changed []layout.Addr
		changed, err = k.copyUnlocked(cut(&pages, fillBatch), replica)
		for i := 0; i < len(changed) && err == nil; i++ {
			err = k.copyLocked(changed[i], replica)
		}
	}
	return err
}

// copyUnlocked copies pages and returns those that changed meanwhile. A writer whose image the copy
// overwrote has either changed the primary by the second read, or held its lock when the locks were read.
func (k *Task) copyUnlocked(pages []layout.Addr, replica int) (changed []layout.Addr, err error) {
	x := k.begin()
	defer x.Close()
	each := func(ask func(layout.Addr) fcp.Handle) ([]fcp.Handle, error) {
		if err := k.wait(x); err != nil {
			return nil, err
		}
		handles := make([]fcp.Handle, len(pages))
		for i, page := range pages {
			handles[i] = ask(page)
		}
		return handles, k.wait(x, handles...)
	}
	whole := func(page layout.Addr) fcp.Handle { return x.ReadRaw(page, layout.PageSize, fcp.Primary) }

	before, err := each(whole)
	if err != nil {
		return nil, err
	}
	for i, page := range pages {
		x.WriteRaw(page, x.Object(before[i]).Image, replica)
	}
	x.Sync()
	locks, err := each(x.ReadLocks)
	if err != nil {
		return nil, err
	}
	for i, page := range pages {
		for a := page; a < page+layout.PageSize; a += layout.Granule {
			if x.Object(locks[i]).LockWord(a).Tickets() > 0 {
				x.Lock(a)
			}
		}
	}
	after, err := each(whole)
	if err != nil {
		return nil, err
	}
	for i, page := range pages {
		if !bytes.Equal(x.Object(before[i]).Image, x.Object(after[i]).Image) {
			changed = append(changed, page)
		}
	}
	return changed, x.LockError()
}

// lockPage waits until x holds the lock of every object that can start in a page.
func (k *Task) lockPage(x *fcp.Txn, page layout.Addr) error {
	for a := page; a < page+layout.PageSize; a += layout.Granule {
		x.Lock(a)
	}
	if err := k.wait(x); err != nil {
		return err
	}
	return x.LockError()
}

func (k *Task) copyLocked(page layout.Addr, replica int) error {
	x := k.begin()
	defer x.Close()
	if err := k.lockPage(x, page); err != nil {
		return err
	}
	h := x.ReadRaw(page, layout.PageSize, fcp.Primary)
	if err := k.wait(x, h); err != nil {
		return err
	}
	x.WriteRaw(page, x.Object(h).Image, replica)
	x.Sync()
	return k.wait(x)
}
