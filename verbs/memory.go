//go:build cgo && linux

package verbs

// #include "bridge.h"
import "C"

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Who may use registered memory, besides this process's own requests.
const (
	localAccess  = false
	remoteAccess = true
)

// registered is memory that the device can reach.
type registered struct {
	bytes []byte
	keys  C.struct_hdtx_registration
}

// register pins memory that stays the caller's.
func (d *domain) register(bytes []byte, remote bool) (*registered, error) {
	r := &registered{bytes: bytes}
	number := C.hdtx_register(d.pd, r.address(0), C.size_t(len(bytes)), C.bool(remote), &r.keys)
	if number != 0 {
		return nil, checkPinning(fmt.Sprintf("register %d bytes with %s", len(bytes), d.name()), number)
	}
	return r, nil
}

func (r *registered) address(offset int) C.uintptr_t {
	return C.uintptr_t(uintptr(unsafe.Pointer(&r.bytes[offset])))
}

func (r *registered) deregister() { C.hdtx_deregister(r.keys.mr) }

// alloc returns zeroed, registered pages outside Go's heap. Release them with free.
func (d *domain) alloc(size int, remote bool) (*registered, error) {
	bytes, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("allocate %d bytes: %w", size, err)
	}
	r, err := d.register(bytes, remote)
	if err != nil {
		_ = unix.Munmap(bytes)
	}
	return r, err
}

func (r *registered) free() {
	r.deregister()
	_ = unix.Munmap(r.bytes) // fails only for a slice that Mmap did not return
}
