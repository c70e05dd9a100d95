// Package layout fixes where things lie in a memory node's region, and how an object is framed.
package layout

// Sizes that are part of the storage format.
const (
	// PageSize is the unit in which compute nodes claim memory.
	PageSize = 64 << 10
	// Granule is the span of addresses that share a lock word, and the smallest object slot.
	Granule = 64
	// RingSize is the size of one worker's log on one node, its header included.
	RingSize = 256 << 10
	// MaxWorkers is the most workers that a cluster admits. The lock word's widths set it.
	MaxWorkers = 512
	// MinData is the smallest pool that a node may offer.
	MinData = 4 << 20

	lockWords   = 1 << 18
	maxOverflow = 128 << 20
)

// Region is the geometry of a node's region, in this order: a header page, the
// lock table, one log ring for each worker, the overflow log, and the pool.
type Region struct {
	// Data is the size of the pool, a multiple of PageSize and at least MinData.
	Data uint64 `json:"data"`
}

// LockTable returns the offset and size of the lock table. It is never persisted.
func (Region) LockTable() (offset, size uint64) { return PageSize, lockWords*8 + PageSize }

// Rings returns how many workers can attach.
func (r Region) Rings() int { return int(min(max(r.Data>>22, 32), MaxWorkers)) }

// Ring returns the offset of a worker's log.
func (r Region) Ring(slot int) uint64 {
	offset, size := r.LockTable()
	return offset + size + uint64(slot)*RingSize
}

// Overflow returns the offset and size of the log that holds the one entry too large for a ring.
func (r Region) Overflow() (offset, size uint64) {
	return r.Ring(r.Rings()), min(r.Data/2&^(PageSize-1), maxOverflow)
}

// Pool returns the offset of the pool, which placement cuts into frames.
func (r Region) Pool() uint64 {
	offset, size := r.Overflow()
	return offset + size
}

// Size returns the size of the whole region.
func (r Region) Size() uint64 { return r.Pool() + r.Data }

// OverflowLock is the offset of the lock word that guards the overflow log. No object shares it.
const OverflowLock = PageSize + lockWords*8 + PageSize - 8

// Addr is the place of an object in the cluster-wide address space, which is cut into partitions.
type Addr uint64

// MaxAddr bounds the address space.
const MaxAddr Addr = 1 << 44

// Page returns the address of the page that holds a.
func (a Addr) Page() Addr { return a &^ (PageSize - 1) }

// LockWord returns the offset, on its primary node, of the word that locks the
// object at a. The granules of one page have consecutive words.
func (a Addr) LockWord() uint64 {
	first := uint64(a/PageSize) * 0x9E3779B97F4A7C15 >> 32 % lockWords
	return PageSize + (first+uint64(a%PageSize)/Granule)*8
}
