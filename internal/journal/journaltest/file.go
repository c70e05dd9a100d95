package journaltest

import (
	"io"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"syscall"
)

const (
	pageSize   = 4096
	sectorSize = 512
)

// A page never changes once it is in an inode. A hole is nil.
type page [pageSize]byte

func (p *page) clone() *page {
	c := new(page)
	if p != nil {
		*c = *p
	}
	return c
}

// history is what a page has held since it was last durable, its present content excepted.
type history struct {
	versions []*page
	// abandoned is set by a failed sync, and cleared by the next write.
	abandoned bool
}

type inode struct {
	pages             map[int64]*page
	unsynced          map[int64]history
	size, durableSize int64
}

func newInode() *inode { return &inode{pages: map[int64]*page{}, unsynced: map[int64]history{}} }

func (n *inode) replace(index int64, p *page) {
	n.unsynced[index] = history{versions: append(n.unsynced[index].versions, n.pages[index])}
	n.place(index, p)
}

func (n *inode) place(index int64, p *page) {
	if p == nil {
		delete(n.pages, index)
	} else {
		n.pages[index] = p
	}
}

func (n *inode) punch(from, to int64) {
	for index, p := range n.pages {
		start, end := max(from-index*pageSize, 0), min(to-index*pageSize, pageSize)
		if start >= end {
			continue
		}
		var rest *page
		if end-start < pageSize {
			rest = p.clone()
			clear(rest[start:end])
		}
		n.replace(index, rest)
	}
}

func (n *inode) truncate(size int64) {
	n.punch(size, math.MaxInt64)
	n.size = size
}

func (n *inode) losePower(r *rand.Rand) {
	for _, index := range slices.Sorted(maps.Keys(n.unsynced)) {
		versions := append(n.unsynced[index].versions, n.pages[index])
		p := versions[r.IntN(len(versions))]
		if r.IntN(3) == 0 {
			p = new(page)
			for at := 0; at < pageSize; at += sectorSize {
				if v := versions[r.IntN(len(versions))]; v != nil {
					copy(p[at:at+sectorSize], v[at:])
				}
			}
		}
		n.place(index, p)
	}
	if r.IntN(2) == 0 {
		n.size = n.durableSize
	}
	n.truncate(n.size)
	n.durableSize = n.size
	clear(n.unsynced)
}

type file struct {
	fs    *FS
	inode *inode
	name  string
	boot  int
}

func (f *file) change(op string, run func() error) error {
	return f.fs.change(op, f.name, func() error {
		if f.boot != f.fs.boot {
			return ErrCrashed
		}
		return run()
	})
}

func (f *file) ReadAt(b []byte, offset int64) (n int, err error) {
	f.fs.mu.Lock()
	defer f.fs.mu.Unlock()
	if left := max(f.inode.size-offset, 0); int64(len(b)) > left {
		b, err = b[:left], io.EOF
	}
	clear(b)
	for n < len(b) {
		at := offset + int64(n)
		if p := f.inode.pages[at/pageSize]; p != nil {
			copy(b[n:], p[at%pageSize:])
		}
		n += int(pageSize - at%pageSize)
	}
	return len(b), err
}

func (f *file) WriteAt(b []byte, offset int64) (n int, err error) {
	err = f.change("write", func() error {
		for n < len(b) {
			at := offset + int64(n)
			old := f.inode.pages[at/pageSize]
			if old == nil && f.fs.capacity > 0 && f.fs.used()+pageSize > f.fs.capacity {
				return syscall.ENOSPC
			}
			p := old.clone()
			n += copy(p[at%pageSize:], b[n:])
			f.inode.replace(at/pageSize, p)
			f.inode.size = max(f.inode.size, offset+int64(n))
		}
		return nil
	})
	return n, err
}

func (f *file) Size() (int64, error) {
	f.fs.mu.Lock()
	defer f.fs.mu.Unlock()
	return f.inode.size, nil
}

func (f *file) Truncate(size int64) error {
	return f.change("truncate", func() error {
		f.inode.truncate(size)
		return nil
	})
}

func (f *file) Punch(offset, length int64) error {
	return f.change("punch", func() error {
		f.inode.punch(offset, offset+length)
		return nil
	})
}

func (f *file) NextData(offset int64) (start, end int64, err error) {
	f.fs.mu.Lock()
	defer f.fs.mu.Unlock()
	start = f.inode.size
	for index := range f.inode.pages {
		if index >= offset/pageSize {
			start = min(start, max(index*pageSize, offset))
		}
	}
	if start >= f.inode.size {
		return 0, 0, io.EOF
	}
	index := start / pageSize
	for f.inode.pages[index] != nil {
		index++
	}
	return start, min(index*pageSize, f.inode.size), nil
}

func (f *file) Sync() error {
	return f.change("sync", func() error {
		switch {
		case f.fs.failSyncs:
			for index, h := range f.inode.unsynced {
				f.inode.unsynced[index] = history{h.versions, true}
			}
			return syscall.EIO
		case !f.fs.dropSyncs:
			maps.DeleteFunc(f.inode.unsynced, func(_ int64, h history) bool { return !h.abandoned })
			f.inode.durableSize = f.inode.size
		}
		return nil
	})
}

func (f *file) Close() error { return nil }
