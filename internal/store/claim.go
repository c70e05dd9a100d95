package store

import (
	"encoding/binary"
	"errors"
	"slices"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/placement"
)

// A partition begins with a descriptor for each of its pages. A descriptor's tag has the page's
// class, and its payload is the epoch of the claim on it, or zero. An unused page has none.
const descriptorSize = layout.Granule

func pagesPerPartition(config *placement.Config) int {
	return int(config.PartitionSize / layout.PageSize)
}

func partitionStart(config *placement.Config, partition int) layout.Addr {
	return layout.Addr(uint64(partition) * config.PartitionSize)
}

// firstDataPage returns the page after a partition's descriptors.
func firstDataPage(config *placement.Config, partition int) layout.Addr {
	return (partitionStart(config, partition) + layout.Addr(pagesPerPartition(config)*descriptorSize) + layout.PageSize - 1).Page()
}

func descriptorOf(config *placement.Config, page layout.Addr) layout.Addr {
	partition, offset := config.PartitionOf(page)
	return partitionStart(config, partition) + layout.Addr(offset/layout.PageSize*descriptorSize)
}

// descriptor says how a page is cut. The class of an unused page is zero.
type descriptor struct {
	page  layout.Addr
	class class
	epoch uint64
}

// parseDescriptor also takes a raw image, which may be torn: the result is then only a hint.
func parseDescriptor(config *placement.Config, page layout.Addr, image layout.Object) descriptor {
	d := descriptor{page: page}
	if _, number := splitTag(image); config.Seed.Live(descriptorOf(config, page), image) && class(number).valid() {
		d.class, d.epoch = class(number), binary.LittleEndian.Uint64(image[layout.HeaderSize:])
	}
	return d
}

// readPage asks for as much of a page as tells which of its slots are free.
func readPage(x *fcp.Txn, d descriptor) fcp.Handle {
	return x.ReadRaw(d.page, (d.class.slots()-1)*d.class.size()+layout.HeaderSize, fcp.Primary)
}

// freeSlots returns the numbers of a page's free slots, highest first.
func freeSlots(seed layout.Seed, d descriptor, image []byte) []uint16 {
	free := make([]uint16, 0, d.class.slots())
	for number := d.class.slots() - 1; number >= 0; number-- {
		at := number * d.class.size()
		if image == nil || !seed.Live(d.page+layout.Addr(at), image[at:]) {
			free = append(free, uint16(number))
		}
	}
	return free
}

// begin starts a transaction of the allocator's own epoch.
func (a *allocator) begin(k *Task) (*fcp.Txn, error) {
	if a.s.pool != a {
		return nil, fcp.ErrInterrupted
	}
	return k.begin(), nil
}

func (a *allocator) writeDescriptor(x *fcp.Txn, h fcp.Handle, c class, epoch uint64) {
	a.s.rewrite(x, h, kindPage.tag(int(c)), binary.LittleEndian.AppendUint64(nil, epoch))
}

// claim takes those of the candidates that nobody has claimed, and that have room for the class.
func (a *allocator) claim(k *Task, c class, candidates []layout.Addr) error {
	x, err := a.begin(k)
	if err != nil {
		return err
	}
	defer x.Close()
	config := a.s.c.Config()
	type attempt struct {
		descriptor
		handle, contents fcp.Handle
		free             []uint16
	}
	attempts := make([]attempt, len(candidates))
	for i, page := range candidates {
		attempts[i].page, attempts[i].handle = page, x.Read(descriptorOf(config, page), descriptorSize, true)
	}
	if err := k.wait(x); err != nil {
		return err
	}
	attempts = slices.DeleteFunc(attempts, func(at attempt) bool {
		o := x.Object(at.handle)
		return o.Err != nil || parseDescriptor(config, at.page, o.Image).epoch == config.Epoch
	})
	if len(attempts) < len(candidates) {
		a.giveWay()
	} else {
		a.losses = 0
	}
	for i := range attempts {
		at := &attempts[i]
		x.Depend(at.handle)
		if at.descriptor = parseDescriptor(config, at.page, x.Object(at.handle).Image); at.class != 0 {
			at.contents = readPage(x, at.descriptor)
		}
	}
	if err := k.wait(x); err != nil {
		return err
	}
	for i := range attempts {
		at := &attempts[i]
		if at.class != 0 {
			if at.free = freeSlots(config.Seed, at.descriptor, x.Object(at.contents).Image); at.class == c {
				continue
			} else if len(at.free) < at.class.slots() {
				at.free = nil
				continue
			}
			// The last frees may still be on their way to a backup, where they would land inside new objects.
			for offset := 0; offset+at.class.objectSize() <= layout.PageSize; offset += at.class.objectSize() {
				x.Lock(at.page + layout.Addr(offset))
			}
		}
		at.free = freeSlots(config.Seed, descriptor{page: at.page, class: c}, nil)
	}
	if err := errors.Join(k.wait(x), x.LockError()); err != nil {
		return err
	}
	attempts = slices.DeleteFunc(attempts, func(at attempt) bool { return len(at.free) == 0 })
	for _, at := range attempts {
		a.writeDescriptor(x, at.handle, c, config.Epoch)
	}
	if err := k.commit(x); err != nil {
		return err
	}
	st := &a.stocks[c]
	for _, at := range attempts {
		p := &page{pool: a, addr: at.page, class: c, free: at.free}
		a.owned[p.addr], st.pages, st.free = p, append(st.pages, p), st.free+len(p.free)
	}
	return nil
}

// release gives up those of the pages in which no slot is reserved.
func (a *allocator) release(k *Task, pages []*page) error {
	var idle []*page
	for _, p := range pages {
		if p.reserved == 0 && !p.released {
			st := &a.stocks[p.class]
			st.pages, st.free = slices.DeleteFunc(st.pages, func(q *page) bool { return q == p }), st.free-len(p.free)
			p.released, idle = true, append(idle, p)
			delete(a.owned, p.addr)
		}
	}
	if len(idle) == 0 {
		return nil
	}
	x, err := a.begin(k)
	if err != nil {
		return err
	}
	defer x.Close()
	handles := make([]fcp.Handle, len(idle))
	for i, p := range idle {
		handles[i] = x.Read(descriptorOf(a.s.c.Config(), p.addr), descriptorSize, true)
	}
	if err := k.wait(x, handles...); err != nil {
		return err
	}
	for i, p := range idle {
		a.writeDescriptor(x, handles[i], p.class, 0)
	}
	if err := k.commit(x); err != nil {
		return err
	}
	for _, p := range idle {
		a.note(descriptor{page: p.addr, class: p.class}, len(p.free))
	}
	return nil
}
