package memnode

import (
	"context"
	"errors"
	"sync"
	"time"
	"unsafe"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/hdtx/hdtx/internal/hardware"
	"github.com/hdtx/hdtx/internal/journal"
)

// The kernel unmaps a killed process's pages, one by one, before it closes its sockets, so compute nodes would
// hear of the death later the more data there is. Huge pages cut that work 512 times, and spare the software NIC
// misses of the TLB. Shared memory does not get them by default, and asking for them up front would fill a sparse region,
// so full spans are merged instead.
const (
	hugePage = hardware.HugePage
	// denseBytes of a span must be in use. Merging allocates the rest.
	denseBytes    = hugePage * 7 / 8
	mergeInterval = 250 * time.Millisecond
)

// mapAligned maps a file at a multiple of hugePage. release unmaps it.
func mapAligned(fd int, size uint64, flags int) (bytes []byte, release func() error, err error) {
	room, err := unix.Mmap(-1, 0, int(size+hugePage), unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err != nil {
		return nil, nil, err
	}
	release = func() error { return unix.Munmap(room) }
	bytes = room[-uintptr(unsafe.Pointer(&room[0]))%hugePage:][:size:size]
	if _, err := unix.MmapPtr(fd, 0, unsafe.Pointer(&bytes[0]), uintptr(size), unix.PROT_READ|unix.PROT_WRITE, flags|unix.MAP_FIXED); err != nil {
		return nil, nil, errors.Join(err, release())
	}
	return bytes, release, nil
}

// merger turns the dense spans of a mapping into huge pages.
type merger struct {
	*mapping
	merged map[int64]bool
	blocks int64 // the file's, at the last pass
}

// UseHugePages merges the region in the background, until Close. It is for the software NIC: a real one holds the pages.
func (n *Node) UseHugePages() {
	m := &merger{mapping: n.storage.mapping, merged: map[int64]bool{}}
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { m.run(ctx, n.logger) })
	n.stopMerging = func() {
		cancel()
		running.Wait()
	}
}

// run merges as the mapping fills, until ctx ends or the kernel refuses.
func (m *merger) run(ctx context.Context, log *zap.Logger) {
	ticker := time.NewTicker(mergeInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-ctx.Done():
			return
		}
		if err := m.pass(ctx); err != nil && ctx.Err() == nil {
			log.Info("no huge pages: with much data, this node is slower and its death is noticed later", zap.Error(err))
			return
		}
	}
}

func (m *merger) pass(ctx context.Context) error {
	var file unix.Stat_t
	if err := unix.Fstat(int(m.file.Fd()), &file); err != nil || (file.Blocks-m.blocks)*512 < hugePage {
		return err
	}
	m.blocks = file.Blocks
	var span, used int64
	return journal.EachExtent(m.file, 0, int64(len(m.bytes))&^(hugePage-1), func(start, end int64) error {
		for ; start < end && ctx.Err() == nil; start = span + hugePage {
			if start&^(hugePage-1) != span {
				span, used = start&^(hugePage-1), 0
			}
			if used += min(end, span+hugePage) - start; used < denseBytes || m.merged[span] {
				continue
			}
			// Any other error is passing, such as a lack of free huge pages.
			err := unix.Madvise(m.bytes[span:][:hugePage], unix.MADV_COLLAPSE)
			if m.merged[span] = err == nil; errors.Is(err, unix.EINVAL) {
				return err
			}
		}
		return ctx.Err()
	})
}
