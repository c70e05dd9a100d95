package fcp

import (
	"fmt"
	"time"

	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/scratch"
)

// Handle names an object within a transaction.
type Handle int32

// None is the handle of no object.
const None Handle = -1

// rereadsBeforeLock is how often a hidden or torn object is read again before the reader queues for its lock.
const rereadsBeforeLock = 6

// Object is a transaction's view of one address. Look at Err first, then at Ready.
type Object struct {
	Addr layout.Addr
	// Image is the whole intact object if Live. Otherwise it is only a header.
	Image layout.Object
	// Err says why the object could not be read or locked.
	Err error
	// Live is set if an object starts at Addr.
	Live bool

	objectState
	place *place
}

// objectState starts as zero. It holds no pointer, which makes that cheap.
type objectState struct {
	wantLock, reading, depended, written bool
	raw, underLock, repaired             bool
	wordClaimed                          bool // it is the eldest, and some object under its word has a claim
	rereads                              uint8
	replica                              uint8  // to read from
	size                                 int32  // to read; zero if the object is only locked
	serial                               uint32 // of the one read whose result counts
	claim                                int32  // if wantLock, or if wordClaimed
	eldest                               Handle // the transaction's first object under the same lock word
	sibling                              Handle
	batch                                uint64 // that last read it
}

// Ready reports whether the object has an image, read under its lock if that was asked for, with no newer one on the way.
func (o *Object) Ready() bool { return o.Image != nil && !o.reading && o.underLock == o.wantLock }

// Locked reports whether the image was read under the object's lock.
func (o *Object) Locked() bool { return o.underLock }

// Stamp returns the object's stamp, which is zero in a free slot.
func (o *Object) Stamp() uint64 { return o.Image.Version().Stamp() }

// ReadAfter reports whether o was read in a later round than other.
func (o *Object) ReadAfter(other *Object) bool { return o.batch > other.batch }

// Object returns the object for a handle. The pointer lasts until the next call that returns a handle.
func (t *Txn) Object(h Handle) *Object { return &t.objects[h] }

// Objects returns how many objects the transaction has asked for.
func (t *Txn) Objects() int { return len(t.objects) }

// LockError returns the Err of an object that was passed to Lock, if any has one.
func (t *Txn) LockError() error { return t.lockError }

// Read fetches the object at a, which is expected to fit in size bytes, under its lock if asked.
// An object that the transaction has is fetched again only if it now needs the lock.
func (t *Txn) Read(a layout.Addr, size int, locked bool) Handle {
	h, o := t.lookUp(a)
	first := o.size == 0
	if first {
		o.size = int32(size)
	}
	switch {
	case o.Err != nil:
	case locked && !o.wantLock:
		t.c.protocol.Lock(t, h, Intent)
	case first && (!o.wantLock || t.claims[o.claim].state == holding):
		t.post(h)
	case first:
		t.claims[o.claim].behind = 0
	}
	return h
}

// Lock takes the lock of an address without reading it. Writing such an object does not hide
// it first, so it must be one that readers reach only through another object that is written too.
func (t *Txn) Lock(a layout.Addr) Handle {
	h, o := t.lookUp(a)
	switch {
	case o.Err != nil:
		t.lockError = o.Err
	case o.wantLock:
	case o.size == 0:
		t.c.protocol.Lock(t, h, Intent)
	default:
		t.c.protocol.Lock(t, h, Exclusion)
	}
	return h
}

var errBarred = fmt.Errorf("%w: a transaction on it awaits the return of a memory node", ErrUnavailable)

// In Txn.index, the first object under a lock word has that word's key, so that one look-up serves for both.
// Any other has its address with the top bit set, and a raw one a number past every address.
const byAddress = 1 << 63

// lookUp returns the object at a, which it adds if need be.
func (t *Txn) lookUp(a layout.Addr) (Handle, *Object) {
	at, key := t.c.available(a), byAddress|uint64(a)
	if at != nil {
		key = uint64(keyOf(at.node, a.LockWord()))
	}
	eldest, isNew := t.index.Add(key)
	i := eldest
	if !isNew && t.objects[i].Addr != a {
		i, isNew = t.index.Add(byAddress | uint64(a))
	}
	if !isNew {
		return Handle(i), &t.objects[i]
	}
	o := scratch.Extend(&t.objects)
	if o.init(a, at); at == nil {
		o.Err = t.c.errDown(a)
	}
	if o.eldest = Handle(eldest); t.c.barred != nil && t.c.barred[a] {
		o.Err = errBarred
	}
	return Handle(i), o
}

func (o *Object) init(a layout.Addr, at *place) {
	o.objectState = objectState{}
	o.Addr, o.Image, o.Err, o.Live, o.place = a, nil, nil, false, at
}

// available returns the place of any address, or nil if it has no replica.
func (c *Coordinator) available(a layout.Addr) *place {
	if p := uint(a >> (c.shift & 63)); p < uint(len(c.places)) && c.places[p].nodes != 0 {
		return &c.places[p]
	}
	return nil
}

func (c *Coordinator) errDown(a layout.Addr) error {
	return fmt.Errorf("%w: every replica of partition %d is down", ErrUnavailable, a>>c.shift)
}

func (c *Coordinator) place(a layout.Addr) *place { return &c.places[a>>c.shift] }

func (o *Object) word() wordKey { return keyOf(o.place.node, o.Addr.LockWord()) }

// Depend makes the transaction's outcome rest on the object as it was read: the transaction
// fails with ErrConflict unless the object is unchanged when it commits.
func (t *Txn) Depend(h Handle) { t.objects[h].depended = true }

// Reread fetches an object again, because it disagreed with another. It pauses longer each
// time, and in the end takes the object's lock.
func (t *Txn) Reread(h Handle) {
	o := &t.objects[h]
	switch {
	case o.Err != nil || o.reading:
	case o.wantLock:
		if t.claims[o.claim].state == holding {
			t.post(h)
		}
	case o.rereads >= rereadsBeforeLock:
		t.c.protocol.Lock(t, h, Exclusion)
	case o.rereads == 0:
		o.rereads++
		t.post(h)
	default:
		o.rereads++
		o.reading = true
		t.pending++
		// An object is hidden for about as long as one commit takes.
		t.c.delay(t.c.commitTime*time.Duration(o.rereads-1)/4, delayed{txn: t, object: h, serial: o.serial})
	}
}

func (t *Txn) onDelay(h Handle, serial uint32) {
	if h != None && t.state != ended && t.objects[h].serial == serial {
		t.post(h)
	}
	t.arrived()
}

// Distrust says that a locked object is not what must be there. It is read from the next replica,
// and a live image found there replaces the primary's. When none is left, its Err is ErrCorrupt, and it can still be freed.
func (t *Txn) Distrust(h Handle) {
	o := &t.objects[h]
	if o.reading {
		return
	}
	copies := o.place.copies
	for o.replica++; int(o.replica) < len(copies) && !o.repaired; o.replica++ {
		if !copies[o.replica].building {
			t.post(h)
			return
		}
	}
	o.replica, o.Live, o.Image = 0, false, make([]byte, layout.HeaderSize)
	o.Err = fmt.Errorf("%w: no replica has an intact object at %#x", ErrCorrupt, o.Addr)
}

func (t *Txn) post(h Handle) {
	o := &t.objects[h]
	from := &o.place.copies[o.replica]
	t.awaitImage(h, o, t.c.read(from.link, from.base+uint64(o.Addr), int(o.size), objectRead))
}

func (t *Txn) awaitImage(h Handle, o *Object, e *event) {
	o.serial++
	o.reading, e.serial = true, o.serial
	t.await(e, int32(h))
}

func (t *Txn) onRead(e *event, batch uint64) {
	if o := &t.objects[e.index]; t.state != ended && o.serial == e.serial {
		o.reading = false
		image := layout.Object(e.result)
		switch {
		case o.raw:
			o.Image = t.arena.Copy(image)
		case o.wantLock && t.claims[o.claim].state != holding:
		default:
			size := t.c.config.Seed.Whole(o.Addr, image)
			if size > 0 && o.replica == 0 && !o.depended && (o.wantLock || !image.Version().HiddenBy(t.c.hide)) {
				o.keep(t.arena.Alloc(size), true, batch)
				copy(o.Image, image)
			} else {
				t.judge(Handle(e.index), image, size, batch)
			}
		}
	}
	t.arrived()
}

func (o *Object) keep(image []byte, live bool, batch uint64) {
	o.Image, o.Live, o.batch, o.underLock = image, live, batch, o.wantLock
}

// judge takes any image, unless it has to be read again. whole is its size if it is intact.
func (t *Txn) judge(h Handle, image layout.Object, whole int, batch uint64) {
	o := &t.objects[h]
	live := t.c.config.Seed.Live(o.Addr, image)
	switch {
	case !o.wantLock && image.Version().HiddenBy(t.c.hide):
		t.Reread(h)
		return
	case !live && o.replica == 0:
		image = image[:layout.HeaderSize]
	case live && image.Size() > len(image) && int(o.Addr%layout.PageSize)+image.Size() <= layout.PageSize:
		o.size = int32(image.Size())
		t.post(h)
		return
	case whole > 0:
		image = image[:whole]
	case o.wantLock:
		t.Distrust(h)
		return
	default:
		t.Reread(h)
		return
	}
	if o.replica > 0 {
		primary := o.place.primary
		t.c.writeBytes(primary.link, primary.base+uint64(o.Addr), image)
		t.c.counters.Repairs++
		o.replica, o.repaired = 0, true
	}
	if o.depended && (image.Version().Stamp() != o.Stamp() || live != o.Live) {
		t.end(ErrConflict)
		return
	}
	o.keep(t.arena.Copy(image), live, batch)
}
