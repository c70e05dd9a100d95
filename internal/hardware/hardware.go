// Package hardware has the hints to the processor and the kernel that a large, randomly used
// table needs. None changes what a program computes.
package hardware

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// HugePage is the size of a huge page.
const HugePage = 2 << 20

// MakeHuge is make for a table with no pointers. If it is large, it is aligned for huge pages and asks for them.
func MakeHuge[T any](n int) []T {
	var zero T
	size := int(unsafe.Sizeof(zero))
	if n*size < HugePage {
		return make([]T, n)
	}
	padded := make([]byte, n*size+HugePage) // The padding is never touched.
	aligned := padded[-uintptr(unsafe.Pointer(&padded[0]))%HugePage:][:n*size]
	_ = unix.Madvise(aligned[:len(aligned)&^(HugePage-1)], unix.MADV_HUGEPAGE) // A refusal costs only speed.
	return unsafe.Slice((*T)(unsafe.Pointer(&aligned[0])), n)
}

// LineSize is the size of a cache line.
const LineSize = 64

// PrefetchAll is Prefetch for every line of a value.
func PrefetchAll[T any](p *T) {
	for at := uintptr(0); at < unsafe.Sizeof(*p); at += LineSize {
		Prefetch(unsafe.Add(unsafe.Pointer(p), at))
	}
}
