package journal

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
)

const (
	manifestName = "manifest"
	imageName    = "image"
	// RegionName is the file that holds the region with pmem durability.
	RegionName = "region"
)

var logNames = [2]string{"log0", "log1"}

// Dir is a node's directory, locked against other processes. It is not safe for concurrent use.
type Dir struct {
	fs       FS
	path     string
	lock     io.Closer
	manifest Manifest
}

// OpenDir locks a directory, which it creates if need be, and reads its manifest.
func OpenDir(fsys FS, path string) (*Dir, error) {
	lock, err := fsys.Lock(path)
	if err != nil {
		return nil, err
	}
	d := &Dir{fs: fsys, path: path, lock: lock}
	if err := d.readManifest(); err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	return d, nil
}

// Close unlocks the directory.
func (d *Dir) Close() error { return d.lock.Close() }

// Path returns the path of a file in the directory.
func (d *Dir) Path(name string) string { return filepath.Join(d.path, name) }

// Manifest returns what was last stored, or the zero value.
func (d *Dir) Manifest() Manifest { return d.manifest }

func (d *Dir) readManifest() error {
	f, err := d.fs.Open(d.Path(manifestName))
	if errors.Is(err, fs.ErrNotExist) {
		return d.checkUnused()
	}
	if err != nil {
		return err
	}
	b, err := io.ReadAll(io.NewSectionReader(f, 0, pageSize))
	if err = errors.Join(err, f.Close()); err == nil {
		d.manifest, err = parseManifest(d.Path(manifestName), b)
	}
	return err
}

// checkUnused keeps a lost manifest from passing for a new directory. The manifest is always made first.
func (d *Dir) checkUnused() error {
	for _, name := range []string{imageName, logNames[0], logNames[1], RegionName} {
		f, err := d.fs.Open(d.Path(name))
		if err == nil {
			return errors.Join(fmt.Errorf("%s is %w: it has the file %s but no %s", d.path, ErrDamaged, name, manifestName), f.Close())
		}
		if !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// Store replaces the manifest atomically and durably, after the names of files made before it.
func (d *Dir) Store(m Manifest) error {
	b, err := m.encode()
	if err != nil {
		return err
	}
	const temporary = manifestName + ".new"
	if err := d.create(temporary, b, int64(len(b)), nil); err != nil {
		return err
	}
	if m.State != d.manifest.State || m.Durability != d.manifest.Durability {
		if err := d.fs.SyncDir(d.path); err != nil {
			return err
		}
	}
	if err := d.fs.Rename(d.Path(temporary), d.Path(manifestName)); err != nil {
		return err
	}
	if err := d.fs.SyncDir(d.path); err != nil {
		return err
	}
	d.manifest = m
	return nil
}

// create makes a synced sparse file. fill, if not nil, writes what follows the header.
func (d *Dir) create(name string, header []byte, size int64, fill func(File) error) (err error) {
	f, err := d.fs.Create(d.Path(name))
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, f.Close()) }()
	if err := f.Truncate(size); err != nil {
		return err
	}
	if _, err := f.WriteAt(header, 0); err != nil {
		return err
	}
	if fill != nil {
		if err := fill(f); err != nil {
			return err
		}
	}
	return f.Sync()
}

// open opens a file that the manifest implies, and checks its header and size.
func (d *Dir) open(name string, magic Magic, size int64) (File, error) {
	path := d.Path(name)
	f, err := d.fs.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%s is %w: %s is missing", d.path, ErrDamaged, path)
	}
	if err != nil {
		return nil, err
	}
	header, err := io.ReadAll(io.NewSectionReader(f, 0, HeaderSize))
	if err == nil {
		err = magic.Check(path, header, d.manifest.ID)
	}
	if err == nil {
		err = CheckSize(path, f, size)
	}
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}
