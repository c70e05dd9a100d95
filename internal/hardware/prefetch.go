//go:build amd64 || arm64

package hardware

import "unsafe"

// Prefetch starts to bring the line at p into the cache.
//
//go:noescape
func Prefetch(p unsafe.Pointer)

// PrefetchEach is Prefetch for each of the offsets from base. They need not be in bounds.
//
//go:noescape
func PrefetchEach(base unsafe.Pointer, offsets []uint64)
