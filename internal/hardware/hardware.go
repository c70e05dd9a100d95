// Package hardware has the two hints to the processor and the kernel that a large, randomly
// used table needs. Neither changes what a program computes.
package hardware

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	hugePage = 2 << 20
	// maxCollapsed bounds the memory that is copied into huge pages while the caller waits.
	maxCollapsed = 16 << 20
)

// PreferHugePages asks for huge pages under a new table.
func PreferHugePages[T any](table []T) {
	if len(table) == 0 {
		return
	}
	all := unsafe.Slice((*byte)(unsafe.Pointer(&table[0])), len(table)*int(unsafe.Sizeof(table[0])))
	skip := int(-uintptr(unsafe.Pointer(&all[0])) % hugePage)
	if len(all) < skip+hugePage {
		return
	}
	whole := all[skip:][:(len(all)-skip)&^(hugePage-1)]
	_ = unix.Madvise(whole, unix.MADV_HUGEPAGE) // A refusal costs only speed.
	if len(whole) <= maxCollapsed {             // The heap may have used this memory before, in small pages.
		_ = unix.Madvise(whole, unix.MADV_COLLAPSE)
	}
}
