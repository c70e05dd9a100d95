package softnic

import (
	"fmt"
	"math"
	"os"
	"slices"
	"time"
	"unsafe"

	"github.com/hdtx/hdtx/internal/fabric"
)

// ErrClosed is the error of a closed endpoint and of its connections.
var ErrClosed = fmt.Errorf("%w: the endpoint is closed", fabric.ErrBroken)

// Endpoint is the part of a [fabric.Endpoint] that needs no connection. Bell must be set.
type Endpoint struct {
	Bell    *Bell
	Buffers Buffers
	Closed  bool
}

// Alloc adds a buffer from the Go heap.
func (e *Endpoint) Alloc(size int) (fabric.Buffer, error) {
	if e.Closed {
		return fabric.Buffer{}, ErrClosed
	}
	return e.Buffers.Alloc(size, Pages)
}

// Free removes a buffer.
func (e *Endpoint) Free(buffer fabric.Buffer) { e.Buffers.Free(buffer) }

// Wake rings the bell.
func (e *Endpoint) Wake() { e.Bell.Ring() }

// Close drops the buffers. The connections must have been broken.
func (e *Endpoint) Close() error {
	e.Buffers, e.Closed = nil, true
	return nil
}

// Buffers is an endpoint's local memory, indexed by buffer ID.
type Buffers [][]byte

// Pages returns zeroed, page-aligned memory from the Go heap.
func Pages(size int) []byte {
	page := os.Getpagesize()
	memory := make([]byte, size+page-1)
	skip := -uintptr(unsafe.Pointer(&memory[0])) % uintptr(page)
	return memory[skip:][:size:size]
}

// Alloc adds a buffer, with memory from a source such as [Pages].
func (b *Buffers) Alloc(size int, source func(size int) []byte) (fabric.Buffer, error) {
	if size <= 0 || size > math.MaxUint32 {
		return fabric.Buffer{}, fmt.Errorf("buffer of %d bytes: the size must be above zero and under 4 GiB", size)
	}
	memory := source(size)
	id := slices.IndexFunc(*b, func(used []byte) bool { return used == nil })
	if id < 0 {
		id, *b = len(*b), append(*b, nil)
	}
	(*b)[id] = memory
	return fabric.Buffer{ID: uint32(id), Bytes: memory}, nil
}

// Free removes a buffer and reports whether it was there.
func (b Buffers) Free(buffer fabric.Buffer) bool {
	if int(buffer.ID) >= len(b) || b[buffer.ID] == nil || unsafe.SliceData(b[buffer.ID]) != unsafe.SliceData(buffer.Bytes) {
		return false
	}
	b[buffer.ID] = nil
	return true
}

// Local returns r's local bytes, or nil if r is not [WellFormed] or lies outside its buffer.
func (b Buffers) Local(r *fabric.Request) []byte {
	end := uint64(r.Local) + uint64(r.Length)
	if int(r.Buffer) >= len(b) || end > uint64(len(b[r.Buffer])) || !WellFormed(r) {
		return nil
	}
	return b[r.Buffer][r.Local:end:end]
}

// Bell puts one goroutine to sleep until any other rings.
type Bell struct {
	rung  chan struct{}
	timer *time.Timer
}

// NewBell returns a bell that has not been rung.
func NewBell() *Bell {
	b := &Bell{rung: make(chan struct{}, 1), timer: time.NewTimer(time.Hour)}
	b.timer.Stop()
	return b
}

// Ring ends the current Wait, or else the next.
func (b *Bell) Ring() {
	select {
	case b.rung <- struct{}{}:
	default:
	}
}

// Wait sleeps until the bell rings or the timeout passes.
func (b *Bell) Wait(timeout time.Duration) {
	select {
	case <-b.rung:
		return
	default:
	}
	if timeout <= 0 {
		return
	}
	b.timer.Reset(timeout)
	select {
	case <-b.rung:
		b.timer.Stop()
	case <-b.timer.C:
	}
}
