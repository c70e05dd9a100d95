package journal

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// ErrLocked means that another node has the directory open.
var ErrLocked = errors.New("in use by another process")

// FS is the file system under a directory. A change of names is durable only after SyncDir.
type FS interface {
	// Lock creates the directory if need be, and excludes other callers or returns ErrLocked.
	Lock(dir string) (io.Closer, error)
	// Create opens an empty file, in place of any with that name.
	Create(name string) (File, error)
	// Open opens an existing file for reading and writing.
	Open(name string) (File, error)
	Rename(from, to string) error
	Remove(name string) error
	SyncDir(dir string) error
}

// File is a sparse file. Until Sync, a power loss may undo changes to any of its 512-byte sectors.
type File interface {
	io.ReaderAt
	io.WriterAt
	io.Closer
	Size() (int64, error)
	Truncate(size int64) error
	// Punch zeroes a range and gives its space back.
	Punch(offset, length int64) error
	// NextData returns the first range at or after offset that is not a hole, or io.EOF.
	NextData(offset int64) (start, end int64, err error)
	Sync() error
}

// EachExtent calls fn for each part of [from, to) that is not a hole.
func EachExtent(f File, from, to int64, fn func(start, end int64) error) error {
	for from < to {
		start, end, err := f.NextData(from)
		if errors.Is(err, io.EOF) || err == nil && start >= to {
			return nil
		}
		if err != nil {
			return err
		}
		if err := fn(start, min(end, to)); err != nil {
			return err
		}
		from = end
	}
	return nil
}

// OS is the operating system's file system. What it creates is private to its owner.
type OS struct{}

// Lock implements FS with flock, which the kernel releases when the process dies.
func (o OS) Lock(dir string) (io.Closer, error) {
	if err := o.makeDir(filepath.Clean(dir)); err != nil {
		return nil, err
	}
	f, err := os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	if err := (OSFile{f}).Lock(); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// makeDir creates dir and its missing parents durably.
func (o OS) makeDir(dir string) error {
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	parent := filepath.Dir(dir)
	if parent != dir {
		if err := o.makeDir(parent); err != nil {
			return err
		}
	}
	if err := os.Mkdir(dir, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return o.SyncDir(parent)
}

// Create implements FS.
func (OS) Create(name string) (File, error) { return openOS(name, os.O_CREATE|os.O_TRUNC) }

// Open implements FS.
func (OS) Open(name string) (File, error) { return openOS(name, 0) }

func openOS(name string, flags int) (File, error) {
	f, err := os.OpenFile(name, os.O_RDWR|flags, 0o600)
	if err != nil {
		return nil, err
	}
	return OSFile{f}, nil
}

// Rename implements FS.
func (OS) Rename(from, to string) error { return os.Rename(from, to) }

// Remove implements FS.
func (OS) Remove(name string) error { return os.Remove(name) }

// SyncDir implements FS.
func (OS) SyncDir(dir string) error {
	f, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}

// OSFile makes a File of an open file.
type OSFile struct{ *os.File }

// Lock excludes other openers of the file until it is closed, or returns ErrLocked.
func (f OSFile) Lock() error {
	err := unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return fmt.Errorf("%s is %w", f.Name(), ErrLocked)
	}
	return f.wrap("flock", err)
}

// Size implements File.
func (f OSFile) Size() (int64, error) {
	info, err := f.Stat()
	if err != nil {
		return 0, err
	}
	return info.Size(), nil
}

// Punch implements File. Where the file system cannot punch holes, it writes zeros.
func (f OSFile) Punch(offset, length int64) error {
	err := unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, length)
	if errors.Is(err, unix.EOPNOTSUPP) {
		return EachExtent(f, offset, offset+length, func(start, end int64) error { return writeZeros(f, start, end) })
	}
	return f.wrap("punch", err)
}

// NextData implements File.
func (f OSFile) NextData(offset int64) (start, end int64, err error) {
	start, err = f.Seek(offset, unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) {
		return 0, 0, io.EOF
	}
	if err == nil {
		end, err = f.Seek(start, unix.SEEK_HOLE)
	}
	return start, end, err
}

// Sync implements File with fdatasync.
func (f OSFile) Sync() error { return f.syncBy(unix.Syscall) }

func (f OSFile) wrap(op string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: op, Path: f.Name(), Err: err}
}

var zeros [1 << 20]byte

func writeZeros(f File, from, to int64) error {
	for ; from < to; from += int64(len(zeros)) {
		if _, err := f.WriteAt(zeros[:min(to-from, int64(len(zeros)))], from); err != nil {
			return err
		}
	}
	return nil
}
