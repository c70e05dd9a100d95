package memnode

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/hdtx/hdtx/internal/journal"
)

// pmemFlags get a mapping only where a flushed store is durable with no system call.
var pmemFlags = unix.MAP_SHARED_VALIDATE | unix.MAP_SYNC

var errPmemFabric = errors.New("pmem durability needs the verbs fabric: only a NIC's Read after Write flushes to persistent memory")

// openPmem maps the region's file, which is allocated in full so that no store can fail for lack of space.
func (s *storage) openPmem() error {
	m, path := s.dir.Manifest(), s.dir.Path(journal.RegionName)
	fresh, flags := m.State == journal.Empty, 0
	if fresh {
		flags = os.O_CREATE | os.O_TRUNC
	}
	f, err := openPrivate(path, flags)
	if err != nil {
		return err
	}
	if !fresh {
		if err := checkRegionFile(f, m); err != nil {
			return errors.Join(err, f.Close())
		}
	}
	s.mapping, err = mapFile(f, s.geometry.Size(), pmemFlags)
	if errors.Is(err, unix.EOPNOTSUPP) {
		err = fmt.Errorf("pmem durability needs a file system mounted with DAX: %w", err)
	}
	if err == nil {
		err = os.NewSyscallError("allocate "+path, unix.Fallocate(int(f.Fd()), 0, 0, int64(len(s.bytes))))
	}
	if err != nil && fresh {
		err = errors.Join(err, os.Remove(path))
	}
	if err != nil {
		return err
	}
	s.stamp()
	if err := f.Sync(); err != nil {
		return err
	}
	return s.markLive()
}
