//go:build amd64 || arm64

package hardware

import "unsafe"

// Prefetch starts to bring the line at p into the cache.
//
//go:noescape
func Prefetch(p unsafe.Pointer)
