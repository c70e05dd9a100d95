//go:build amd64 || arm64

package hardware

import "unsafe"

// Prefetch starts to bring the line at p into the cache.
//
//go:noescape
func Prefetch(p unsafe.Pointer)

// PrefetchSpans is Prefetch for the first two lines of each of count spans of base, which need not be in bounds.
// offset and length are those of the first span, and the next span's are stride bytes further. count is above zero.
//
//go:noescape
func PrefetchSpans(base *byte, offset *uint64, length *uint32, stride uintptr, count int)
