// Package journaltest is an in-memory file system that loses power, fails syncs and
// runs out of space on demand. The same seed and the same calls give the same result.
package journaltest

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"

	"github.com/hdtx/hdtx/internal/journal"
)

// ErrCrashed is the error of every operation after a crash, and of files that were opened before it.
var ErrCrashed = errors.New("simulated crash")

// FS is one machine's disk. It is safe for concurrent use.
type FS struct {
	mu      sync.Mutex
	rand    *rand.Rand
	names   map[string]*inode
	durable map[string]*inode
	changes []nameChange // since the last SyncDir
	locks   map[string]bool
	boot    int

	operations int
	crashAt    int // negative for never
	failSyncs  bool
	dropSyncs  bool
	capacity   int64
}

// nameChange removes one name and binds another. Either may be empty.
type nameChange struct {
	from, to string
	inode    *inode
}

func (c nameChange) apply(names map[string]*inode) {
	delete(names, c.from)
	if c.to != "" {
		names[c.to] = c.inode
	}
}

// New returns an empty file system whose power losses follow the seed.
func New(seed uint64) *FS {
	return &FS{
		rand:    rand.New(rand.NewPCG(seed, 0)),
		names:   map[string]*inode{},
		durable: map[string]*inode{},
		locks:   map[string]bool{},
		crashAt: -1,
	}
}

// Operations returns how many changes and syncs have been made.
func (f *FS) Operations() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.operations
}

// CrashAfter lets n more changes or syncs succeed. The rest fail, until Restart or PowerLoss.
func (f *FS) CrashAfter(n int) { f.set(func() { f.crashAt = f.operations + n }) }

// FailSyncs makes the syncs of files fail with EIO. As on Linux, a later sync does
// not write the pages of a failed one, though they can still be read.
func (f *FS) FailSyncs(fail bool) { f.set(func() { f.failSyncs = fail }) }

// DropSyncs makes the syncs of files succeed and do nothing: a fault for checkers to find.
func (f *FS) DropSyncs(drop bool) { f.set(func() { f.dropSyncs = drop }) }

// SetCapacity makes writes fail with ENOSPC when they need more space in all. Zero means no limit.
func (f *FS) SetCapacity(bytes int64) { f.set(func() { f.capacity = bytes }) }

// Used returns the space that files take.
func (f *FS) Used() int64 {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.used()
}

// Restart is the death of the process: open files and locks are gone, and what is unsynced stays so.
func (f *FS) Restart() { f.set(f.restart) }

// PowerLoss is a Restart that also keeps, drops or tears each unsynced page,
// and keeps or drops each unsynced change of a name or size.
func (f *FS) PowerLoss() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.restart()
	for _, change := range f.changes {
		if f.rand.IntN(2) == 0 {
			change.apply(f.durable)
		}
	}
	f.names, f.changes = maps.Clone(f.durable), nil
	for _, name := range slices.Sorted(maps.Keys(f.names)) {
		f.names[name].losePower(f.rand)
	}
}

func (f *FS) set(change func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	change()
}

func (f *FS) restart() {
	f.boot++
	f.crashAt = -1
	clear(f.locks)
}

func (f *FS) used() (bytes int64) {
	for _, n := range f.names {
		bytes += int64(len(n.pages)) * pageSize
	}
	return bytes
}

// change runs one operation at which a crash can strike.
func (f *FS) change(op, name string, run func() error) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	err := ErrCrashed
	if f.operations != f.crashAt {
		f.operations++
		err = run()
	}
	if err != nil {
		return &fs.PathError{Op: op, Path: name, Err: err}
	}
	return nil
}

func (f *FS) rebind(change nameChange) error {
	if change.inode == nil {
		return fs.ErrNotExist
	}
	change.apply(f.names)
	f.changes = append(f.changes, change)
	return nil
}

type lock struct {
	fs   *FS
	dir  string
	boot int
}

func (l lock) Close() error {
	l.fs.set(func() {
		if l.boot == l.fs.boot {
			delete(l.fs.locks, l.dir)
		}
	})
	return nil
}

// Lock implements journal.FS.
func (f *FS) Lock(dir string) (io.Closer, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.locks[dir] {
		return nil, fmt.Errorf("%s is %w", dir, journal.ErrLocked)
	}
	f.locks[dir] = true
	return lock{f, dir, f.boot}, nil
}

// Create implements journal.FS.
func (f *FS) Create(name string) (journal.File, error) {
	err := f.change("create", name, func() error {
		if n := f.names[name]; n != nil {
			n.truncate(0)
			return nil
		}
		return f.rebind(nameChange{to: name, inode: newInode()})
	})
	if err != nil {
		return nil, err
	}
	return f.Open(name)
}

// Open implements journal.FS.
func (f *FS) Open(name string) (journal.File, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.names[name] == nil {
		return nil, &fs.PathError{Op: "open", Path: name, Err: fs.ErrNotExist}
	}
	return &file{f, f.names[name], name, f.boot}, nil
}

// Rename implements journal.FS.
func (f *FS) Rename(from, to string) error {
	return f.change("rename", from, func() error { return f.rebind(nameChange{from, to, f.names[from]}) })
}

// Remove implements journal.FS.
func (f *FS) Remove(name string) error {
	return f.change("remove", name, func() error { return f.rebind(nameChange{from: name, inode: f.names[name]}) })
}

// SyncDir implements journal.FS, for all directories at once.
func (f *FS) SyncDir(dir string) error {
	return f.change("sync", dir, func() error {
		f.durable, f.changes = maps.Clone(f.names), nil
		return nil
	})
}
