//go:build !amd64 && !arm64

package hardware

import "unsafe"

// Prefetch does nothing on this architecture.
func Prefetch(unsafe.Pointer) {}

// PrefetchSpans does nothing on this architecture.
func PrefetchSpans(*byte, *uint64, *uint32, uintptr, int) {}
