// Package scratch has the containers that a worker reuses from one transaction to the
// next, so that the steady state allocates nothing. None is safe for concurrent use.
package scratch

import (
	"math/bits"
	"slices"
)

// keptElements bounds what Empty keeps, so that one huge transaction does not hold memory for ever.
const keptElements = 4096

// Empty empties s for reuse, or drops it if it has grown unusually large.
func Empty[T any](s *[]T) {
	if *s = (*s)[:0]; cap(*s) > keptElements {
		*s = nil
	}
}

// Extend lengthens a slice by one element, which keeps whatever it held. Filling that in place is
// quicker than append, which builds the element on the stack and then stalls to copy it.
func Extend[T any](s *[]T) *T {
	n := len(*s)
	if n == cap(*s) {
		var zero T
		*s = append(*s, zero)
	}
	*s = (*s)[:n+1]
	return &(*s)[n]
}

// KeptBytes bounds the byte buffers that are kept for reuse.
const KeptBytes = 256 << 10

// EmptyBytes is Empty for a byte buffer.
func EmptyBytes(b *[]byte) {
	if *b = (*b)[:0]; cap(*b) > KeptBytes {
		*b = nil
	}
}

// Arena hands out bytes that stay valid until Reset.
type Arena struct {
	chunk []byte
	used  int
}

// Alloc returns n bytes with unspecified contents.
func (a *Arena) Alloc(n int) []byte {
	if n > len(a.chunk)-a.used {
		return a.allocInNewChunk(n)
	}
	a.used += n
	return a.chunk[a.used-n : a.used : a.used]
}

func (a *Arena) allocInNewChunk(n int) []byte {
	if n > KeptBytes/2 {
		return make([]byte, n)
	}
	a.chunk, a.used = make([]byte, min(max(2*len(a.chunk), 2*n, 512), KeptBytes)), n
	return a.chunk[:n:n]
}

// Copy returns a copy of b.
func (a *Arena) Copy(b []byte) []byte {
	c := a.Alloc(len(b))
	copy(c, b)
	return c
}

// Reset takes back every byte.
func (a *Arena) Reset() { a.used = 0 }

// Spread returns a number below n that depends on all of key.
func Spread(key uint64, n int) uint64 {
	high, _ := bits.Mul64(key*0x9E3779B97F4A7C15, uint64(n))
	return high
}

// Index numbers distinct keys from zero, in the order in which they are added.
type Index struct {
	count, lastCount int
	few              [linearKeys]uint64 // while a linear search is quicker
	keys             []uint64           // beyond those; its length is the room
	slots            []int32            // open addressing, holding number+1
}

const linearKeys, slotsPerKey = 8, 8

// Add returns the number of a key, and whether that is the next one because the key is new.
func (x *Index) Add(key uint64) (number int, isNew bool) {
	n := x.count
	if uint(n) < linearKeys {
		for i, k := range x.few[:n] {
			if k == key {
				return i, false
			}
		}
		x.few[n], x.count = key, n+1
		return n, true
	}
	if n >= len(x.keys) {
		return x.growAndAdd(key)
	}
	slot := x.slot(key)
	if *slot != 0 {
		return int(*slot) - 1, false
	}
	x.keys[n], x.count, *slot = key, n+1, int32(n+1)
	return n, true
}

// growAndAdd starts with the room that the last use needed, so that a series of like uses grows once each.
func (x *Index) growAndAdd(key uint64) (number int, isNew bool) {
	if len(x.keys) == 0 {
		x.keys = append(x.keys, x.few[:]...)
	}
	room := 1 << bits.Len(uint(max(x.count, x.lastCount-1)))
	if room > cap(x.keys) {
		x.keys = append(make([]uint64, 0, room), x.keys...)
	}
	x.keys = x.keys[:room]
	x.slots = slices.Grow(x.slots[:0], slotsPerKey*room)[:slotsPerKey*room]
	clear(x.slots)
	for i, k := range x.keys[:x.count] {
		*x.slot(k) = int32(i + 1)
	}
	return x.Add(key)
}

func (x *Index) slot(key uint64) *int32 {
	for i := Spread(key, len(x.slots)); ; i++ {
		if s := &x.slots[i&uint64(len(x.slots)-1)]; *s == 0 || x.keys[*s-1] == key {
			return s
		}
	}
}

// Reset empties the index.
func (x *Index) Reset() {
	if len(x.keys) > 0 {
		x.lastCount = min(x.count, keptElements)
		if Empty(&x.keys); x.keys == nil {
			x.slots = nil
		}
	}
	x.count = 0
}

// Queue is a first-in, first-out queue.
type Queue[T any] struct {
	items []T // a ring whose length is a power of two
	head  int
	n     int
}

// Len returns the number of items.
func (q *Queue[T]) Len() int { return q.n }

// At returns the item that is i places from the front.
func (q *Queue[T]) At(i int) T { return q.items[(q.head+i)&(len(q.items)-1)] }

// Push adds an item at the back.
func (q *Queue[T]) Push(item T) {
	if q.n == len(q.items) {
		grown := make([]T, max(2, 2*q.n))
		copy(grown[copy(grown, q.items[q.head:]):], q.items[:q.head])
		q.items, q.head = grown, 0
	}
	q.items[(q.head+q.n)&(len(q.items)-1)] = item
	q.n++
}

// Pop removes the front item and returns it.
func (q *Queue[T]) Pop() T {
	var zero T
	item := q.items[q.head]
	q.items[q.head] = zero
	q.head, q.n = (q.head+1)&(len(q.items)-1), q.n-1
	return item
}

// Delete removes the items for which unwanted is true, keeping the order of the rest.
func (q *Queue[T]) Delete(unwanted func(T) bool) {
	for range q.n {
		if item := q.Pop(); !unwanted(item) {
			q.Push(item)
		}
	}
}

// Pool keeps objects for reuse, up to a bound.
type Pool[T any] struct{ free []*T }

// Get returns an object that was put back, or else a zero one.
func (p *Pool[T]) Get() *T {
	n := len(p.free) - 1
	if n < 0 {
		return new(T)
	}
	item := p.free[n]
	p.free = p.free[:n]
	return item
}

// Put takes an object back.
func (p *Pool[T]) Put(item *T) {
	if len(p.free) < 2*keptElements {
		p.free = append(p.free, item)
	}
}
