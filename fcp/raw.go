package fcp

import (
	"encoding/binary"

	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/scratch"
	"github.com/hdtx/hdtx/lock"
)

// Raw access serves those who look at whole pages: the allocator, the checker, and the copier
// of lost replicas. Nothing is checked or validated, and any byte may be torn.

// Primary is the replica number of a partition's primary. Replicas are numbered as in placement.Partition.
const Primary = 0

// ReadRaw fetches bytes within one page from one replica. They become the object's Image.
func (t *Txn) ReadRaw(a layout.Addr, size, replica int) Handle {
	h, o := t.newRaw(a, size)
	if o.Err == nil {
		o.replica = uint8(replica)
		t.post(h)
	}
	return h
}

// ReadLocks fetches the lock words of a page. Once it has arrived, LockWord gives each.
func (t *Txn) ReadLocks(page layout.Addr) Handle {
	h, o := t.newRaw(page, layout.PageSize/layout.Granule*8)
	if o.Err == nil {
		t.awaitImage(h, o, t.c.read(o.place.primary.link, page.LockWord(), int(o.size), objectRead))
	}
	return h
}

// LockWord returns the word for the address a from what ReadLocks fetched.
func (o *Object) LockWord(a layout.Addr) lock.Word {
	return lock.Word(binary.LittleEndian.Uint64(o.Image[(a-o.Addr)/layout.Granule*8:]))
}

func (t *Txn) newRaw(a layout.Addr, size int) (Handle, *Object) {
	h, _ := t.index.Add(byAddress | uint64(layout.MaxAddr) + uint64(len(t.objects)))
	o := scratch.Extend(&t.objects)
	if o.init(a, t.c.available(a)); o.place == nil {
		o.Err = t.c.errDown(a)
	}
	o.raw, o.size, o.eldest = true, int32(size), Handle(h)
	return Handle(h), o
}

// WriteRaw stores bytes on one replica of an available partition, outside any log entry.
func (t *Txn) WriteRaw(a layout.Addr, data []byte, replica int) {
	to := t.c.place(a).copies[replica]
	t.c.writeBytes(to.link, to.base+uint64(a), data)
	t.batch = t.c.current.number
}

// Sync waits until the raw writes are visible and durable. The transaction must not be waiting.
func (t *Txn) Sync() {
	if t.batch > t.c.durable {
		t.state = syncing
		t.c.syncing.Push(t)
		t.c.urge()
	}
}
