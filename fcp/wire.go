package fcp

import (
	"encoding/binary"
	"fmt"
	"math/bits"
	"slices"
	"time"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/persist"
	"github.com/hdtx/hdtx/internal/scratch"
)

const (
	// blockSize is the unit of registered memory that a batch borrows, and so the largest request.
	blockSize = layout.PageSize
	// Registered memory grows by slabs, and shrinks to keptSlabs when the worker is idle.
	slabSize  = 8 * blockSize
	keptSlabs = 8

	maxBatchesInFlight = 6

	// syncDelay is how long writes that nobody waits for may go without a request to sync them.
	syncDelay = 500 * time.Microsecond
)

// wire gathers the requests of all of a worker's transactions into numbered batches.
// A batch has landed when all its requests have completed on every node, and is durable when
// the nodes have also synced it. Both happen in order, so a transaction waits for a number.
type wire struct {
	endpoint   fabric.Endpoint
	usesKernel bool
	counters   *Counters
	links      []*link // by node index; nil if down
	up         []*link
	now        time.Duration

	current  *batch
	touched  uint64 // nodes with something for the current batch
	gathered int
	landing  scratch.Queue[*batch]
	settling scratch.Queue[*batch] // landed, not yet durable
	landed   uint64                // the number of the latest landed batch
	durable  uint64                // the number of the latest durable batch
	batches  scratch.Pool[batch]

	// A sync is slow and the next must wait for it. So a Finish rides on the sync of a later entry, if one comes soon.
	unsynced uint64 // nodes that have been sent writes, and not yet the request to sync them
	syncAt   time.Duration
	urged    bool // the current batch must sync

	slabs  []fabric.Buffer
	blocks []span // free
	block  span   // the current batch's last
	used   int    // bytes of it

	// roundTrip and commitTime are moving averages of the time until a batch lands, and is durable.
	roundTrip, commitTime time.Duration

	failure    error
	failedNode int
}

// link is the worker's side of one node.
type link struct {
	Link
	node      int
	bit       uint64 // 1<<node
	region    layout.Region
	requests  []fabric.Request
	persist   []byte // what the current batch must make durable
	unflushed bool   // no Read follows the last Write
	posted    uint64
	sent      uint64
	ring
}

// span is registered memory.
type span struct {
	bytes          []byte
	buffer, offset uint32
}

type batch struct {
	number   uint64
	postedAt time.Duration
	unsynced bool // it is durable only with a later batch
	needs    []need
	blocks   []span
	events   []event
}

// need is the progress of one connection that completes a batch.
type need struct {
	link                *link
	completed, answered uint64
}

type eventKind uint8

const (
	objectRead eventKind = iota
	versionRead
	ticketTaken
	wordSeen
	pinSeen
	chainsCounted
	listened
	blindConfirmed
	flushed
)

// event says what to do with a request's result once its batch has landed.
type event struct {
	kind   eventKind
	index  int32
	serial uint32
	txn    *Txn
	word   *word
	result []byte
}

func (e *event) value() uint64 { return binary.LittleEndian.Uint64(e.result) }

func newWire(a Attachment, counters *Counters) wire {
	w := wire{endpoint: a.Endpoint, counters: counters, links: make([]*link, len(a.Links)), current: &batch{number: 1}}
	_, w.usesKernel = a.Endpoint.(fabric.KernelEndpoint)
	for node, l := range a.Links {
		if l.Conn != nil {
			progress := l.Conn.Progress()
			w.links[node] = &link{Link: l, node: node, bit: 1 << node, region: a.Config.Nodes[node].Region, posted: progress.Completed, sent: progress.Answered}
			w.up = append(w.up, w.links[node])
		}
	}
	return w
}

// alloc returns where in w.block there are n bytes, at most a block, that last until the current batch has landed.
func (w *wire) alloc(n int) (at int) {
	if w.lacks(n) {
		w.nextBlock()
	}
	return w.take(n)
}

func (w *wire) lacks(n int) bool { return n > len(w.block.bytes)-w.used }

func (w *wire) take(n int) (at int) {
	at = w.used
	w.used += (n + 7) &^ 7
	return at
}

func (w *wire) nextBlock() {
	if len(w.blocks) == 0 && w.failure == nil {
		if slab, err := w.endpoint.Alloc(slabSize); err != nil {
			w.fail(w.up[0].node, fmt.Errorf("registering a buffer: %w", err))
		} else {
			w.slabs = append(w.slabs, slab)
			w.addBlocks(slab)
		}
	}
	if w.used = 0; w.failure != nil { // Nothing will be posted, but the callers need somewhere to write.
		w.block = span{bytes: make([]byte, blockSize)}
		return
	}
	last := len(w.blocks) - 1
	w.block, w.blocks = w.blocks[last], w.blocks[:last]
	w.current.blocks = append(w.current.blocks, w.block)
}

func (w *wire) addBlocks(slab fabric.Buffer) {
	for at := slabSize - blockSize; at >= 0; at -= blockSize {
		w.blocks = append(w.blocks, span{slab.Bytes[at : at+blockSize], slab.ID, uint32(at)})
	}
}

func (w *wire) shrink() {
	w.batches, w.current.events = scratch.Pool[batch]{}, append([]event(nil), w.current.events...)
	if len(w.slabs) <= keptSlabs || len(w.blocks) != len(w.slabs)*(slabSize/blockSize) {
		return
	}
	for _, slab := range w.slabs[keptSlabs:] {
		w.endpoint.Free(slab)
	}
	w.slabs, w.blocks, w.current.blocks = slices.Clone(w.slabs[:keptSlabs]), nil, nil
	for _, slab := range w.slabs {
		w.addBlocks(slab)
	}
}

func (w *wire) fail(node int, err error) {
	if w.failure == nil {
		w.failure, w.failedNode = err, node
	}
}

// add queues a request whose local bytes are in w.block.
func (w *wire) add(l *link, op fabric.Op, remote uint64, at, n int) {
	w.tally(l, n)
	w.fill(scratch.Extend(&l.requests), op, remote, at, n)
}

// tally, fill and take are small enough to be inlined, which add and alloc are not.
func (w *wire) tally(l *link, n int) {
	w.touched |= l.bit
	w.gathered++
	w.counters.Bytes += uint64(n)
}

func (w *wire) fill(r *fabric.Request, op fabric.Op, remote uint64, at, n int) {
	r.Op, r.Remote, r.Buffer, r.Local, r.Length = op, remote, w.block.buffer, w.block.offset+uint32(at), uint32(n)
}

// read asks for bytes, and adds an event for when they have landed. The caller sets the rest of the event.
func (w *wire) read(l *link, remote uint64, n int, kind eventKind) *event {
	if w.lacks(n) {
		w.nextBlock()
	}
	at := w.take(n)
	w.tally(l, n)
	w.fill(scratch.Extend(&l.requests), fabric.Read, remote, at, n)
	l.unflushed = false
	return w.expect(kind, at, n)
}

// atomic queues an atomic, and returns where in w.block its result will be.
func (w *wire) atomic(l *link, op fabric.Op, remote, operand, swap uint64) (at int) {
	if w.lacks(8) {
		w.nextBlock()
	}
	at = w.take(8)
	w.tally(l, 8)
	w.counters.Atomics++
	r := scratch.Extend(&l.requests)
	w.fill(r, op, remote, at, 8)
	r.Operand, r.Swap = operand, swap
	return at
}

// addToWord is atomic for a fetch-and-add on a lock word.
func (w *wire) addToWord(key wordKey, addend uint64) (at int) {
	return w.atomic(w.links[key.node()], fabric.FetchAdd, key.offset(), addend, 0)
}

// staged is bytes that Writes can send until the next call that needs registered memory.
type staged struct{ at, size int }

// stage copies at most a block of bytes to registered memory.
func (w *wire) stage(data []byte) staged {
	if w.lacks(len(data)) {
		w.nextBlock()
	}
	at := w.take(len(data))
	return staged{at, copy(w.block.bytes[at:], data)}
}

// write sends staged bytes, durably. They must not change on the node until they are durable,
// except through a later entry of this worker.
func (w *wire) write(l *link, remote uint64, s staged) {
	w.tally(l, s.size)
	w.fill(scratch.Extend(&l.requests), fabric.Write, remote, s.at, s.size)
	if l.unflushed = true; l.Sync {
		l.persist = persist.AppendRange(l.persist, remote, uint64(s.size))
	}
}

// writeBytes is write for unstaged bytes of any length.
func (w *wire) writeBytes(l *link, remote uint64, data []byte) {
	for len(data) > 0 {
		n := min(len(data), blockSize)
		w.write(l, remote, w.stage(data[:n]))
		remote, data = remote+uint64(n), data[n:]
	}
}

// writeValue sends the low size bytes of value, and makes them durable if asked.
func (w *wire) writeValue(l *link, remote uint64, size int, value uint64, durably bool) {
	if w.lacks(8) {
		w.nextBlock()
	}
	at := w.take(8)
	binary.LittleEndian.PutUint64(w.block.bytes[at:at+8], value)
	w.tally(l, size)
	w.fill(scratch.Extend(&l.requests), fabric.Write, remote, at, size)
	if l.unflushed = true; durably && l.Sync {
		l.persist = persist.AppendValue(l.persist, remote, size, value)
	}
}

// expect adds an event for the bytes at a place in w.block. The caller sets the rest of it.
func (w *wire) expect(kind eventKind, at, n int) *event {
	e := scratch.Extend(&w.current.events)
	e.kind, e.result = kind, w.block.bytes[at:at+n]
	return e
}

// post sends the current batch and starts the next.
func (w *wire) post() {
	b := w.current
	for nodes := w.touched; nodes != 0; nodes &= nodes - 1 {
		l := w.links[bits.TrailingZeros64(nodes)]
		w.seal(l)
		if w.failure != nil {
			return
		}
		if len(l.requests) > 0 {
			w.counters.Requests += uint64(len(l.requests))
			l.Conn.Post(l.requests)
			l.posted++
			scratch.Empty(&l.requests)
			b.needs = append(b.needs, need{l, l.posted, l.sent})
		}
	}
	b.postedAt, b.unsynced, w.urged = w.now, w.unsynced != 0, false
	w.landing.Push(b)
	w.current = w.batches.Get()
	w.current.number = b.number + 1
	w.touched, w.gathered, w.block, w.used = 0, 0, span{}, 0
}

// urge makes the current batch sync every write so far, because somebody waits for that.
func (w *wire) urge() {
	w.touched |= w.unsynced
	w.urged = w.touched != 0
}

// seal ends a node's part of a batch with what makes its Writes visible and, if urged, durable.
func (w *wire) seal(l *link) {
	switch {
	case len(l.persist) == 0:
	case w.urged:
		for rest := l.persist; len(rest) > 0; l.sent++ {
			n := min(len(rest), fabric.MaxMessage)
			w.add(l, fabric.Send, 0, w.stage(rest[:n]).at, n)
			rest = rest[n:]
		}
		scratch.EmptyBytes(&l.persist)
		l.unflushed, w.unsynced = false, w.unsynced&^l.bit
	case w.unsynced == 0:
		w.unsynced, w.syncAt = l.bit, w.now+syncDelay
	default:
		w.unsynced |= l.bit
	}
	if l.unflushed {
		w.read(l, l.base, 8, flushed)
	}
}

// reached reports whether every connection has completed b and, if asked, answered its Sends.
func (w *wire) reached(b *batch, answers bool) bool {
	for _, n := range b.needs {
		if answers && !n.link.Sync {
			continue
		}
		if p := n.link.Conn.Progress(); p.Completed < n.completed || answers && p.Answered < n.answered {
			w.noteFailures()
			return false
		}
	}
	return true
}

func (w *wire) noteFailures() {
	for _, l := range w.up {
		if err := l.Conn.Progress().Err; err != nil {
			w.fail(l.node, err)
		}
	}
}

// nextLanded returns the oldest batch in flight if it has landed. The caller must settle it.
func (w *wire) nextLanded() *batch {
	if w.landing.Len() == 0 || w.failure != nil || !w.reached(w.landing.At(0), false) {
		return nil
	}
	b := w.landing.Pop()
	w.landed = b.number
	return b
}

// sample adds the age of b to a moving average. One pause of the process, however long, moves it little.
func (w *wire) sample(average *time.Duration, b *batch) {
	*average += (min(w.now-b.postedAt, 4**average+10*time.Microsecond) - *average) / 8
}

// settle takes back the memory of a batch whose events have been delivered.
func (w *wire) settle(b *batch) {
	w.sample(&w.roundTrip, b)
	w.blocks = append(w.blocks, b.blocks...)
	b.blocks = b.blocks[:0]
	scratch.Empty(&b.events)
	w.settling.Push(b)
}

// advanceDurable reports whether more batches have become durable.
func (w *wire) advanceDurable() bool {
	before := w.durable
	for w.settling.Len() > 0 && w.failure == nil && w.reached(w.settling.At(0), true) {
		b := w.settling.Pop()
		w.sample(&w.commitTime, b)
		if b.needs = b.needs[:0]; !b.unsynced {
			w.durable = b.number
		}
		w.batches.Put(b)
	}
	return w.durable != before
}
