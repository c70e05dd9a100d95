// Package hardware has the hints to the processor and the kernel that a large, randomly used
// table needs. None changes what a program computes.
package hardware

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// HugePage is the size of a huge page.
const HugePage = 2 << 20

// PreferHugePages asks for huge pages under a table that has not been touched yet.
func PreferHugePages[T any](table []T) {
	if len(table) == 0 {
		return
	}
	all := unsafe.Slice((*byte)(unsafe.Pointer(&table[0])), len(table)*int(unsafe.Sizeof(table[0])))
	if skip := int(-uintptr(unsafe.Pointer(&all[0])) % HugePage); len(all) >= skip+HugePage {
		_ = unix.Madvise(all[skip:][:(len(all)-skip)&^(HugePage-1)], unix.MADV_HUGEPAGE) // A refusal costs only speed.
	}
}
