package softnic

import (
	"errors"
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

// Buffers is an endpoint's local memory, indexed by buffer ID.
type Buffers [][]byte

// Alloc adds a zeroed, page-aligned buffer from the Go heap.
func (b *Buffers) Alloc(size int) (fabric.Buffer, error) {
	if size <= 0 || size > math.MaxUint32 {
		return fabric.Buffer{}, errors.New("a buffer holds at least 1 byte and under 4 GiB")
	}
	page := os.Getpagesize()
	memory := make([]byte, size+page-1)
	skip := -uintptr(unsafe.Pointer(&memory[0])) % uintptr(page)
	return b.Add(memory[skip:][:size:size]), nil
}

// Add makes a buffer of memory.
func (b *Buffers) Add(memory []byte) fabric.Buffer {
	id := slices.IndexFunc(*b, func(used []byte) bool { return used == nil })
	if id < 0 {
		id, *b = len(*b), append(*b, nil)
	}
	(*b)[id] = memory
	return fabric.Buffer{ID: uint32(id), Bytes: memory}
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
