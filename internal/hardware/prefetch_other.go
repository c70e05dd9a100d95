//go:build !amd64 && !arm64

package hardware

import "unsafe"

// Prefetch does nothing on this architecture.
func Prefetch(unsafe.Pointer) {}

// PrefetchEach does nothing on this architecture.
func PrefetchEach(unsafe.Pointer, []uint64) {}
