package memnode

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/hdtx/hdtx/internal/journal"
)

// epochOffset is where the region keeps the epoch and then the tally, after its header. The header
// page has nothing else but 8 bytes of scratch for verbs, at its end.
const epochOffset = journal.HeaderSize

// A mapping is a region's memory. Its file stays open, to tell which pages were ever touched.
type mapping struct {
	file  journal.OSFile
	bytes []byte
	unmap func() error
}

// mapFile grows f to size and maps it. It takes over f, also when it fails.
func mapFile(f *os.File, size uint64, flags int) (*mapping, error) {
	err := f.Truncate(int64(size))
	m := &mapping{file: journal.OSFile{File: f}}
	if err == nil {
		m.bytes, m.unmap, err = mapAligned(int(f.Fd()), size, flags)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("map %d bytes of %s: %w", size, f.Name(), err), f.Close())
	}
	return m, nil
}

// mapAnonymous returns shared memory that goes away with the process.
func mapAnonymous(size uint64) (*mapping, error) {
	const name = "hdtx-region"
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("create the region: %w", err)
	}
	return mapFile(os.NewFile(uintptr(fd), name), size, unix.MAP_SHARED)
}

// openPrivate opens and locks a region's file. Its directory may be open to all, so the file must be ours alone.
func openPrivate(path string, flags int) (*os.File, error) {
	f, err := os.OpenFile(path, os.O_RDWR|unix.O_NOFOLLOW|flags, 0o600)
	if err != nil {
		return nil, err
	}
	info, err := f.Stat()
	if err == nil && (int(info.Sys().(*syscall.Stat_t).Uid) != os.Geteuid() || info.Mode().Perm()&0o077 != 0) {
		err = fmt.Errorf("%s is not private to this user", path)
	}
	if err == nil {
		err = journal.OSFile{File: f}.Lock()
	}
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// checkRegionFile checks the header and size of a region that outlived its node.
func checkRegionFile(f *os.File, m journal.Manifest) error {
	if err := journal.CheckSize(f.Name(), journal.OSFile{File: f}, int64(m.Region.Size())); err != nil {
		return err
	}
	header := make([]byte, journal.HeaderSize)
	if _, err := f.ReadAt(header, 0); err != nil {
		return err
	}
	return journal.RegionMagic.Check(f.Name(), header, m.ID)
}

// zero clears a range in time that grows with its touched pages. It punches no
// hole, since a NIC would go on using the pages that it registered.
func (m *mapping) zero(offset, length uint64) error {
	return journal.EachExtent(m.file, int64(offset), int64(offset+length), func(start, end int64) error {
		clear(m.bytes[start:end])
		return nil
	})
}

func (m *mapping) close() error { return errors.Join(m.unmap(), m.file.Close()) }
