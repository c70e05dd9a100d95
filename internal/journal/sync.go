package journal

import (
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// briefSync is the longest that a sync may have taken for the next to keep the processor.
const briefSync = time.Millisecond

// syncer syncs one file again and again.
//
// Go gives the processor of a blocked thread to another thread. If the process has only one, that
// costs several context switches for each sync, and splits the callers into more and smaller groups.
// So there the process just waits, while the disk is quick.
type syncer struct{ latest time.Duration }

func (s *syncer) keepsProcessor() bool {
	return s.latest > 0 && s.latest < briefSync && runtime.GOMAXPROCS(0) == 1
}

func (s *syncer) sync(file File) error {
	f, isOS := file.(OSFile)
	if !isOS {
		return file.Sync()
	}
	call := unix.Syscall
	if s.keepsProcessor() {
		call = unix.RawSyscall
	}
	start := time.Now()
	err := f.syncBy(call)
	s.latest = time.Since(start)
	return err
}

func (f OSFile) syncBy(call func(trap, a1, a2, a3 uintptr) (r1, r2 uintptr, err unix.Errno)) error {
	for {
		switch _, _, errno := call(unix.SYS_FDATASYNC, f.Fd(), 0, 0); errno {
		case 0:
			return nil
		case unix.EINTR:
		default:
			return f.wrap("sync", errno)
		}
	}
}
