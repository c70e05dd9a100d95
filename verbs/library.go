//go:build cgo && linux

package verbs

/*
#cgo CFLAGS: -O2 -Wall
#cgo LDFLAGS: -ldl
#cgo verbs CFLAGS: -DHDTX_REQUIRE_HEADERS
#include "bridge.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"
)

// load makes the C functions callable. None may be called unless it has succeeded.
var load = sync.OnceValue(func() error {
	if C.HDTX_HAS_HEADERS == 0 {
		// Go's build cache does not notice new system headers, but it does notice the tag.
		return fmt.Errorf("%w: this program was built without the RDMA headers; "+
			"install libibverbs-dev and librdmacm-dev, then build it again with -tags verbs", ErrUnavailable)
	}
	if complaint := C.hdtx_load(); complaint != nil {
		return fmt.Errorf("%w: %s; install libibverbs1, librdmacm1 and ibverbs-providers",
			ErrUnavailable, C.GoString(complaint))
	}
	return nil
})

// check turns the result of a C function into an error.
func check(action string, number C.int) error {
	if number == 0 {
		return nil
	}
	return fmt.Errorf("%s: %w", action, unix.Errno(number))
}

// checkPinning is check for the calls that lock memory, whose error numbers mislead.
func checkPinning(action string, number C.int) error {
	err := check(action, number)
	var limit unix.Rlimit
	switch {
	case errors.Is(err, unix.EFAULT), errors.Is(err, unix.EOPNOTSUPP):
		return fmt.Errorf("%w; RDMA memory must be anonymous, or on tmpfs, hugetlbfs or a DAX device", err)
	case (errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.EPERM)) &&
		unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) == nil && limit.Cur != unix.RLIM_INFINITY:
		return fmt.Errorf("%w; only %d KiB may be locked: raise `ulimit -l` or systemd's LimitMEMLOCK", err, limit.Cur>>10)
	}
	return err
}
