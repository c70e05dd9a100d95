package fcp

import (
	"fmt"
	"math/bits"
	"slices"

	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/redo"
	"github.com/hdtx/hdtx/internal/scratch"
)

// A writer passes through three queues, each in sequence order, so that one number in a
// ring's mark can say which entries are finished:
//
//	logging     waits for room in the rings, holding locks but no pins
//	committing  round 2 is posted; once it is durable, the outcome is decided
//	finishing   the images, or the void mark, are posted; once durable, locks and pins go
//
// A commit is answered when it is decided, and an abort only when it is finished.

// Write gives a locked object a new image, whose payload is the parts joined. The stamp must differ from
// every stamp that the address had before, unless the image means the same. Write and Free come after
// everything else that the transaction waits for, once for each object, and then Commit.
func (t *Txn) Write(h Handle, stamp uint64, tag uint16, parts ...[]byte) {
	t.compose(t.objects[h].Addr, t.reserve(h, imageSize(parts)), stamp, tag, parts)
}

func imageSize(parts [][]byte) int {
	size := layout.HeaderSize
	for _, part := range parts {
		size += len(part)
	}
	return size
}

func (t *Txn) compose(a layout.Addr, image layout.Object, stamp uint64, tag uint16, parts [][]byte) {
	at := layout.HeaderSize
	for _, part := range parts {
		at += copy(image[at:], part)
	}
	t.c.config.Seed.Seal(a, image, stamp, tag)
}

// Patch is Write for an object that keeps all of the image that was read but its last bytes.
func (t *Txn) Patch(h Handle, stamp uint64, tail []byte) {
	o := &t.objects[h]
	image := t.reserve(h, len(o.Image))
	kept := copy(image, o.Image[:len(o.Image)-len(tail)])
	copy(image[kept:], tail)
	t.c.config.Seed.Restamp(o.Addr, image, stamp)
}

// Free zeroes the header of a locked object.
func (t *Txn) Free(h Handle) { clear(t.reserve(h, layout.HeaderSize)) }

func (t *Txn) reserve(h Handle, size int) (image layout.Object) {
	o := &t.objects[h]
	if o.written {
		panic("fcp: write of an object that is already written")
	}
	if !o.wantLock || t.claims[o.claim].state != holding {
		t.c.protocol.Lock(t, h, Overdue)
	}
	o.written, t.claims[o.claim].writes = true, true
	t.entry.Participants |= o.place.nodes
	t.body, image = redo.ReserveWrite(t.body, o.Addr, size)
	return image
}

// Commit ends a transaction that is not waiting. When it next stops waiting, Err is the outcome.
// With no writes, it only checks that what was read is consistent.
func (t *Txn) Commit() { t.c.protocol.Commit(t) }

func (o *Object) needsValidation() bool { return o.depended && !o.wantLock }

// validate checks the unlocked reads of a read-only transaction.
func (t *Txn) validate() {
	// The transaction takes effect when its last object was read, so that one needs no check if it came alone.
	last, latest := None, uint64(0)
	for h := range t.objects {
		if o := &t.objects[h]; o.depended && o.batch > latest {
			last, latest = Handle(h), o.batch
		} else if o.depended && o.batch == latest {
			last = None
		}
	}
	for h := range t.objects {
		if t.objects[h].needsValidation() && (Handle(h) != last || t.overlapped) {
			t.readVersion(Handle(h))
		}
	}
	if t.state = validating; t.pending == 0 {
		t.state = ended
	}
}

func (t *Txn) readVersion(h Handle) {
	o := &t.objects[h]
	t.await(t.c.read(o.place.primary.link, o.place.primary.base+uint64(o.Addr), 8, versionRead), int32(h))
}

func (t *Txn) onVersion(e *event) {
	if v := layout.Version(e.value()); v.HiddenBy(t.c.hide) || v.Stamp() != t.objects[e.index].Stamp() {
		t.failed = true
	}
	t.arrived()
}

// prepare takes the last locks that a writer needs, builds its entry and queues it for the rings.
func (t *Txn) prepare() {
	c, reads := t.c, 0
	for h := range t.objects {
		o := &t.objects[h]
		if c.barred != nil && o.written {
			if _, barred := c.barred[o.Addr]; barred {
				t.end(errBarred)
				return
			}
		}
		switch {
		case !o.needsValidation():
		case t.WordClaimed(Handle(h)): // A pin would fail on our own lock.
			c.protocol.Lock(t, Handle(h), Exclusion)
		default:
			reads++
			t.entry.Participants |= o.place.nodes
		}
	}
	e := &t.entry
	e.ReadCount, e.BodySize = reads, reads*redo.ReadSize+len(t.body)
	if e.Overflow = e.BodySize > redo.MaxInlineBody; e.Overflow {
		if err := c.overflowFits(e); err != nil {
			t.end(err)
			return
		}
		c.protocol.Lock(t, None, Exclusion)
	}
	if t.pending+t.unheld > 0 {
		return
	}
	if reads > 0 {
		t.body = slices.Grow(t.body, reads*redo.ReadSize)[:e.BodySize]
		copy(t.body[reads*redo.ReadSize:], t.body)
		front := t.body[:0]
		for h := range t.objects {
			if o := &t.objects[h]; o.needsValidation() {
				front = redo.AppendRead(front, o.Addr, o.Stamp())
			}
		}
	}
	e.Body, t.state = t.body, logging
	if c.logging.Len() == 0 && c.hasRoom(e) {
		t.startRound()
	} else {
		c.logging.Push(t)
	}
}

// overflowKey is the last word in the lock order.
func (c *Coordinator) overflowKey() wordKey { return keyOf(c.up[0].node, layout.OverflowLock) }

func (c *Coordinator) overflowFits(e *redo.Entry) error {
	if c.config.OverflowHeld {
		return fmt.Errorf("%w: the log for large transactions awaits the return of a memory node", ErrUnavailable)
	}
	for nodes := e.Participants; nodes != 0; nodes &= nodes - 1 {
		if _, size := c.links[bits.TrailingZeros64(nodes)].region.Overflow(); uint64(e.BodySize) > size {
			return fmt.Errorf("%w: the transaction logs %d bytes, and the limit is %d, half of a memory node's pool", ErrTooLarge, e.BodySize, size)
		}
	}
	return nil
}

// startRound posts round 2.
func (t *Txn) startRound() {
	c, e := t.c, &t.entry
	for h := 0; h < len(t.objects) && e.ReadCount > 0; h++ {
		if o := &t.objects[h]; o.needsValidation() && !c.canPin(o.word()) {
			t.end(ErrConflict)
			return
		}
	}
	for h := 0; len(t.pins) < e.ReadCount; h++ {
		if o := &t.objects[h]; o.needsValidation() {
			t.pins = append(t.pins, c.pin(o.word()))
			t.readVersion(Handle(h))
		}
	}
	t.setHideMarks(c.hide)
	t.log()
}

// log appends the entry to the ring of each participant.
func (t *Txn) log() {
	c, e := t.c, &t.entry
	c.sequence++
	e.Sequence = c.sequence
	digest := e.Digest(c.session)
	for nodes := e.Participants; nodes != 0; nodes &= nodes - 1 {
		l := c.links[bits.TrailingZeros64(nodes)]
		if e.Overflow {
			at, _ := l.region.Overflow()
			c.writeBytes(l, at, e.Body)
		}
		t.positions = append(t.positions, c.appendEntry(l, e, digest))
	}
	t.countRound()
	t.state, t.unfinished, t.batch = committing, true, c.current.number
	c.committing.Push(t)
	c.urge()
}

// setHideMarks writes the version word of each written object that readers can reach.
func (t *Txn) setHideMarks(mark uint16) {
	for h := range t.objects {
		if o := &t.objects[h]; o.written && o.size > 0 {
			primary := &o.place.primary
			t.c.writeValue(primary.link, primary.base+uint64(o.Addr), 8, uint64(layout.NewVersion(o.Stamp(), mark)), false)
		}
	}
}

// judgePins runs when round 2 has landed. A failed validation unpins at once, since others may wait for its pins.
func (t *Txn) judgePins() {
	for _, p := range t.pins {
		t.failed = t.failed || !p.local && p.word.pinSpoiled
	}
	if t.failed {
		t.unpinAll()
	}
}

func (t *Txn) unpinAll() {
	for _, p := range t.pins {
		t.c.unpin(p)
	}
	scratch.Empty(&t.pins)
}

// advanceCommits moves on the transactions whose batches have become durable.
func (c *Coordinator) advanceCommits() {
	c.retireFinished()
	for c.committing.Len() > 0 && c.committing.At(0).batch <= c.durable {
		c.committing.Pop().decide()
	}
	for c.logging.Len() > 0 && c.hasRoom(&c.logging.At(0).entry) {
		c.logging.Pop().startRound()
	}
	for c.syncing.Len() > 0 && c.syncing.At(0).batch <= c.durable {
		t := c.syncing.Pop()
		t.state = executing
		t.proceed()
	}
	for c.installing.Len() > 0 && c.installing.At(0).batch <= c.durable {
		c.installing.Pop().arrived()
	}
}

// decide posts the Finish of an entry that is durable on every participant.
func (t *Txn) decide() {
	c, e := t.c, &t.entry
	if t.failed {
		t.setHideMarks(0)
		t.countRound()
	} else if c.chains != nil {
		t.startCopies()
	} else {
		for a, image := range e.Writes() {
			c.install(a, image, c.place(a).copies)
		}
	}
	if c.chains == nil {
		t.finish()
	} else {
		c.chains.copying.Push(t)
		c.finishCopied()
	}
	if !t.failed {
		t.end(nil)
	}
}

func (c *Coordinator) install(a layout.Addr, image []byte, copies []replica) {
	staged := c.stage(image[:(len(image)+7)&^7]) // SoftRoCE can tear the words of an odd-sized Write.
	for _, to := range copies {
		c.write(to.link, to.base+uint64(a), staged)
	}
}

// finish marks a decided entry, once every later request is sure to follow its images.
func (t *Txn) finish() {
	c, e := t.c, &t.entry
	for i, nodes := 0, e.Participants; nodes != 0; i, nodes = i+1, nodes&(nodes-1) {
		l := c.links[bits.TrailingZeros64(nodes)]
		if t.failed {
			c.writeValue(l, l.base+t.positions[i].Offset(), 1, uint64(redo.Void), true)
		}
		l.mark.Finished = e.Sequence
		c.touched |= 1 << l.node
	}
	t.batch = c.current.number
	c.finishing.Push(t)
	if t.isAwaited() {
		c.urge()
	}
	if t.failed {
		t.state = voiding
		return
	}
	t.handedOn = c.protocol.HandOn(t)
}
