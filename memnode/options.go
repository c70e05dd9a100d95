package memnode

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io"

	"go.uber.org/zap"

	"github.com/hdtx/hdtx/internal/journal"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/persist"
)

// DefaultSize is the size of a new node's pool.
const DefaultSize = 1 << 30

// Options are the settings of a node.
type Options struct {
	// Dir holds the node's files. With memory durability it may be empty: nothing then outlives the process.
	Dir string
	// Size is that of the pool, rounded down to 64 KiB. Zero means what Dir has, or else DefaultSize.
	Size uint64
	// Durability is disk if empty.
	Durability persist.Durability
	// LogSize bounds the write-ahead log of a new disk node. Zero means 64 MiB.
	LogSize int64
	// Logger may be nil.
	Logger *zap.Logger

	// FS is the file system under Dir. Nil means the operating system's.
	FS journal.FS
	// Rand is the source of the node's ID and tokens. Nil means crypto/rand.
	Rand io.Reader
	// Manual starts no goroutines, for a simulator. With disk durability, Sends are then answered
	// by Commit, by Checkpoint, by control requests that store something, or when the buffer is full.
	Manual bool
}

func (o Options) complete() (Options, error) {
	o.Durability = cmp.Or(o.Durability, persist.Disk)
	switch {
	case o.Durability != persist.Disk && o.Durability != persist.Memory && o.Durability != persist.Pmem:
		return o, fmt.Errorf("unknown durability %q: use disk, pmem or memory", o.Durability)
	case o.Dir == "" && o.Durability != persist.Memory:
		return o, fmt.Errorf("%s durability needs a directory", o.Durability)
	case o.FS != nil && o.Durability == persist.Pmem:
		return o, errors.New("pmem durability needs the operating system's file system")
	case o.Size != 0 && (o.Size < layout.MinData || o.Size > uint64(layout.MaxAddr)):
		return o, fmt.Errorf("size %d is not between %d MiB and %d TiB", o.Size, layout.MinData>>20, layout.MaxAddr>>40)
	}
	o.Size &^= layout.PageSize - 1
	if o.Logger == nil {
		o.Logger = zap.NewNop()
	}
	if o.FS == nil {
		o.FS = journal.OS{}
	}
	if o.Rand == nil {
		o.Rand = rand.Reader
	}
	return o, nil
}

// geometry returns the region for a directory with the given manifest, or why the options do not suit it.
func (o Options) geometry(m journal.Manifest) (layout.Region, error) {
	if m.State == journal.Empty {
		return layout.Region{Data: cmp.Or(o.Size, DefaultSize)}, nil
	}
	region := layout.Region{Data: cmp.Or(o.Size, m.Region.Data)}
	switch {
	case m.Durability == o.Durability, m.State == journal.Saved && o.Durability == persist.Disk:
	case m.Durability == persist.Memory && o.Durability == persist.Disk:
		return region, fmt.Errorf("%s has memory durability and was not stopped cleanly: start and stop it with memory before changing to disk", o.Dir)
	default:
		return region, fmt.Errorf("%s has %s durability: opening it with %s could lose data", o.Dir, m.Durability, o.Durability)
	}
	switch {
	case region.Data < m.Region.Data:
		return region, fmt.Errorf("%s has a pool of %d bytes, which cannot shrink to %d", o.Dir, m.Region.Data, region.Data)
	case region.Pool() != m.Region.Pool() || region.Rings() != m.Region.Rings():
		return region, fmt.Errorf("%s has a pool of %d bytes, and growing it to %d would move it: only pools of 2 GiB or more can always grow; add a node instead",
			o.Dir, m.Region.Data, region.Data)
	}
	return region, nil
}
