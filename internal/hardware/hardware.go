// Package hardware has the two hints to the processor and the kernel that a large, randomly
// used table needs. Neither changes what a program computes.
package hardware

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

const hugePage = 2 << 20

// PreferHugePages asks for huge pages under a table that has not been touched yet.
func PreferHugePages[T any](table []T) {
	if len(table) == 0 {
		return
	}
	all := unsafe.Slice((*byte)(unsafe.Pointer(&table[0])), len(table)*int(unsafe.Sizeof(table[0])))
	skip := int(-uintptr(unsafe.Pointer(&all[0])) % hugePage)
	if len(all) >= skip+hugePage {
		_ = unix.Madvise(all[skip:][:(len(all)-skip)&^(hugePage-1)], unix.MADV_HUGEPAGE) // A refusal costs only speed.
	}
}
