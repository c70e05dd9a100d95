package store

import (
	"encoding/binary"

	"github.com/hdtx/hdtx/internal/layout"
)

// class is the size of the slots that a page is cut into. Zero is none. The numbering is part of the format.
type class uint8

const (
	// segmentClass pages are one slot, which holds a segment of an index.
	segmentClass class = 1
	// noClass marks the index entry of a deleted key.
	noClass class = 0x7F
)

// slotSizes rise by 8 bytes up to 256, and then by about an eighth, to sizes that fill a page well.
var slotSizes = func() []int {
	sizes := []int{0, layout.PageSize}
	for size := layout.Granule; size < layout.MaxObject; {
		sizes = append(sizes, size)
		if size < 256 {
			size += 8
		} else {
			size = layout.PageSize / max(layout.PageSize/size*8/9, 1) &^ 7
		}
	}
	return append(sizes, layout.MaxObject)
}()

// extentClass has the largest slots.
var extentClass = class(len(slotSizes) - 1)

var classBySize = func() (table [layout.MaxObject/8 + 1]class) {
	c := segmentClass + 1
	for i := range table {
		if 8*i > slotSizes[c] {
			c++
		}
		table[i] = c
	}
	return table
}()

// classFor returns the smallest class that holds an object of the given size.
func classFor(size int) class { return classBySize[(size+7)/8] }

func (c class) size() int  { return slotSizes[c] }
func (c class) slots() int { return layout.PageSize / slotSizes[c] }
func (c class) valid() bool {
	return c >= segmentClass && c <= extentClass
}

// wastes reports whether an object of class c would leave too much of a slot unused.
func (c class) wastes(slot class) bool { return 4*c.size() < 3*slot.size() }

// objectSize returns the distance between the objects of a page.
func (c class) objectSize() int {
	if c == segmentClass {
		return bucketSize
	}
	return c.size()
}

// ref is a slot's address and class in 48 bits. Zero is none.
type ref uint64

const refSize = 6

func newRef(a layout.Addr, c class) ref { return ref(a>>3)<<7 | ref(c) }

func (r ref) addr() layout.Addr { return layout.Addr(r>>7) << 3 }
func (r ref) class() class      { return class(r & 0x7F) }

func (r ref) withClass(c class) ref { return r&^0x7F | ref(c) }

func getRef(b []byte) ref {
	return ref(binary.LittleEndian.Uint32(b)) | ref(binary.LittleEndian.Uint16(b[4:]))<<32
}

func putRef(b []byte, r ref) {
	binary.LittleEndian.PutUint32(b, uint32(r))
	binary.LittleEndian.PutUint16(b[4:], uint16(r>>32))
}

// refs is a stored list of refs.
type refs []byte

func (l refs) count() int       { return len(l) / refSize }
func (l refs) at(i int) ref     { return getRef(l[i*refSize:]) }
func (l refs) set(i int, r ref) { putRef(l[i*refSize:], r) }

// kind is the top three bits of an object's tag. The other thirteen hold a number.
type kind uint16

const (
	kindRecord  kind = iota + 1 // number: key length
	kindLarge                   // number: key length
	kindExtent                  // number: place in the value
	kindBucket                  // number: depth
	kindSegment                 // number: depth
	kindPage                    // number: class
)

func (k kind) tag(number int) uint16 { return uint16(k)<<13 | uint16(number) }

func splitTag(o layout.Object) (kind, int) { return kind(o.Tag() >> 13), int(o.Tag() & 0x1FFF) }
