package memnode

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/hdtx/hdtx/internal/journal"
)

// sharedDir holds the regions that outlive their process.
var sharedDir = "/dev/shm"

func (s *storage) sharedPath() string { return filepath.Join(sharedDir, "hdtx-"+s.id) }

// openShared finds, loads or makes the region of a directory with memory durability.
// The manifest is Live before anything is acknowledged, so a stale image is never loaded.
func (s *storage) openShared(o Options) (err error) {
	if m := s.dir.Manifest(); m.State == journal.Live {
		f, err := openPrivate(s.sharedPath(), 0)
		if err == nil {
			return s.adoptShared(f, m)
		}
		if !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		o.Logger.Warn("the shared memory is gone and was not saved: starting as a new node", zap.String("former_id", s.id))
		if err := s.startAfresh(o); err != nil {
			return err
		}
	}
	f, err := openPrivate(s.sharedPath(), os.O_CREATE)
	if err != nil {
		return err
	}
	if err := s.fillShared(f); err != nil {
		return errors.Join(err, os.Remove(f.Name()))
	}
	if err := s.markLive(); err != nil {
		return err
	}
	return s.dir.RemoveImage()
}

func (s *storage) adoptShared(f *os.File, m journal.Manifest) error {
	if err := checkRegionFile(f, m); err != nil {
		return errors.Join(err, f.Close())
	}
	if err := s.mapShared(f); err != nil {
		return err
	}
	return s.markLive()
}

func (s *storage) fillShared(f *os.File) error {
	if err := f.Truncate(0); err != nil {
		return errors.Join(err, f.Close())
	}
	if err := s.mapShared(f); err != nil {
		return err
	}
	if s.dir.Manifest().State == journal.Saved {
		if err := s.dir.LoadImage(s.bytes); err != nil {
			return err
		}
	}
	s.stamp()
	return nil
}

func (s *storage) mapShared(f *os.File) (err error) {
	if err := checkRoom(f, s.geometry.Size()); err != nil {
		return errors.Join(err, f.Close())
	}
	s.mapping, err = mapFile(f, s.geometry.Size(), unix.MAP_SHARED)
	return err
}

// SharedRoom returns how many bytes are free for regions with a directory and memory durability, or zero if that is not known.
func SharedRoom() int64 {
	var system unix.Statfs_t
	if unix.Statfs(sharedDir, &system) != nil {
		return 0
	}
	return int64(system.Bavail) * system.Bsize
}

// checkRoom refuses a region that could not be filled: touching a page that does not fit raises SIGBUS.
func checkRoom(f *os.File, size uint64) error {
	var system unix.Statfs_t
	var file unix.Stat_t
	if err := errors.Join(unix.Fstatfs(int(f.Fd()), &system), unix.Fstat(int(f.Fd()), &file)); err != nil {
		return fmt.Errorf("measure %s: %w", f.Name(), err)
	}
	room := system.Bavail*uint64(system.Bsize) + uint64(file.Blocks)*512
	if unlimited := system.Blocks == 0; !unlimited && room < size {
		return fmt.Errorf("%s has room for %d MiB and the region needs %d MiB: enlarge it or choose a smaller size", sharedDir, room>>20, size>>20+1)
	}
	return nil
}

// saveShared moves the region to the image. If that fails, the shared memory stays.
func (s *storage) saveShared() error {
	if err := s.dir.SaveImage(s.bytes, s.file); err != nil {
		return err
	}
	if err := os.Remove(s.sharedPath()); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
