package store

import (
	"bytes"
	"encoding/binary"
	"math/bits"
	"unsafe"

	"github.com/hdtx/hdtx/internal/hardware"
)

// addressCache maps a key's hash to 48 bits, within a fixed amount of memory. Its answers are
// hints: one may be stale or belong to another key, so the caller checks what it finds there.
//
// It starts small. To grow without a pause it builds an empty table a piece at a time, since fresh
// memory is slow to touch. Then it moves an entry over from the previous table when that entry is used.
type addressCache struct {
	sets, previous, next cacheTable
	maxSets              int
	used                 int
}

// cacheTable is sets, in pieces of setsPerPiece or in one smaller piece.
type cacheTable struct {
	pieces [][]cacheSet
	size   int
}

const setsPerPiece = 2 * hardware.HugePage / cacheSetSize

// extend adds one piece towards the given size.
func (t *cacheTable) extend(size int) {
	piece := hardware.MakeHuge[cacheSet](min(size-t.size, setsPerPiece))
	clear(piece) // Its page faults must not all come at once.
	t.pieces, t.size = append(t.pieces, piece), t.size+len(piece)
}

func (t *cacheTable) setFor(hash uint64) *cacheSet {
	i, _ := bits.Mul64(hash, uint64(t.size))
	return &t.pieces[i/setsPerPiece][i%setsPerPiece]
}

// cacheSet is one cache line of entries, each 16 bits of hash and a value. Recent ones are first.
type cacheSet [8]uint64

const (
	cacheSetSize = 64
	putsPerPiece = 512
	cacheGrowth  = 4
	valueMask    = 1<<48 - 1
)

func newAddressCache(bytes int64) addressCache {
	// Room is left for the previous table.
	maxSets := max(int(bytes/cacheSetSize*cacheGrowth/(cacheGrowth+1)), 1)
	first := maxSets
	for first >= 256*cacheGrowth {
		first /= cacheGrowth
	}
	c := addressCache{maxSets: maxSets}
	c.sets.extend(first)
	return c
}

func (s *cacheSet) find(hash uint64) int {
	for i, e := range s {
		if uint16(e>>48) == uint16(hash) && e != 0 {
			return i
		}
	}
	return -1
}

func (c *addressCache) prefetch(hash uint64) { hardware.Prefetch(unsafe.Pointer(c.sets.setFor(hash))) }

// get returns zero for a miss.
func (c *addressCache) get(hash uint64) uint64 {
	s := c.sets.setFor(hash)
	if i := s.find(hash); i >= 0 {
		e := s[i]
		if i > len(s)/2 {
			s[i], s[i-1] = s[i-1], e
		}
		return e & valueMask
	}
	if c.previous.size > 0 {
		s = c.previous.setFor(hash)
		if i := s.find(hash); i >= 0 {
			value := s[i] & valueMask
			s[i] = 0
			c.put(hash, value)
			return value
		}
	}
	return 0
}

func (c *addressCache) put(hash, value uint64) {
	s := c.sets.setFor(hash)
	e := hash<<48 | value
	if i := s.find(hash); i >= 0 {
		s[i] = e
		return
	}
	for i := 0; i < len(s) && e != 0; i++ {
		s[i], e = e, s[i]
	}
	if e != 0 {
		return // The oldest entry fell out.
	}
	c.used++
	if size := cacheGrowth * c.sets.size; c.used > 3*c.sets.size && size <= c.maxSets && c.used%putsPerPiece == 0 {
		c.previous = cacheTable{}
		if c.next.extend(size); c.next.size == size {
			c.previous, c.sets, c.next, c.used = c.sets, c.next, cacheTable{}, 0
		}
	}
}

func (c *addressCache) forget(hash uint64) {
	s := c.sets.setFor(hash)
	if i := s.find(hash); i >= 0 {
		s[i] = 0
		c.used--
	}
}

// sealedCache holds records of sealed tables, and keys that they lack. Table ids are never reused,
// so nothing in it goes stale. It is a ring of chunks, and a full ring drops its oldest chunk.
// Chunks are never overwritten, so the values that it returns stay valid.
type sealedCache struct {
	index     addressCache // to a chunk's serial number and an offset
	slab      []byte
	chunks    [][]byte
	serial    uint64 // of the latest chunk
	oldest    uint64 // that may be used
	maxChunks uint64
}

const (
	sealedChunkSize  = 64 << 10
	sealedHeaderSize = 8 // table, key size, value size
	absentValue      = 0xFFFF
)

func newSealedCache(bytes int64) sealedCache {
	return sealedCache{index: newAddressCache(bytes / 3), maxChunks: uint64(max(bytes*5/8/sealedChunkSize, 1))}
}

// clear makes every chunk too old to be found.
func (c *sealedCache) clear() { c.oldest = c.serial + 1 }

func (c *sealedCache) chunk(serial uint64) *[]byte {
	return &c.chunks[uint32(serial-1)%uint32(c.maxChunks)]
}

// find returns the rest of a chunk from a record that may be the key's, or nil.
func (c *sealedCache) find(hash uint64) []byte {
	at := c.index.get(hash)
	if at == 0 || at>>16 < c.oldest || c.serial-at>>16 >= c.maxChunks {
		return nil
	}
	return (*c.chunk(at >> 16))[uint16(at):]
}

func (c *sealedCache) prefetch(hash uint64) {
	if b := c.find(hash); b != nil {
		hardware.Prefetch(unsafe.Pointer(&b[0]))
		hardware.Prefetch(unsafe.Pointer(&b[min(len(b)-1, cacheSetSize)]))
	}
}

// newChunk cuts chunks from ever larger slabs, so that a large cache gets huge pages.
func (c *sealedCache) newChunk() []byte {
	if len(c.slab) == 0 {
		c.slab = hardware.MakeHuge[byte](int(min(c.serial, c.maxChunks/16+1, 128)) * sealedChunkSize)
	}
	chunk := c.slab[:0:sealedChunkSize]
	c.slab = c.slab[sealedChunkSize:]
	return chunk
}

func (c *sealedCache) get(table uint32, hash uint64, key []byte) (value []byte, present, hit bool) {
	b := c.find(hash)
	if b == nil {
		return nil, false, false
	}
	keyEnd, valueSize := sealedHeaderSize+int(binary.LittleEndian.Uint16(b[4:])), int(binary.LittleEndian.Uint16(b[6:]))
	switch {
	case binary.LittleEndian.Uint32(b) != table || !bytes.Equal(b[sealedHeaderSize:keyEnd], key):
		return nil, false, false
	case valueSize == absentValue:
		return nil, false, true
	}
	return b[keyEnd : keyEnd+valueSize : keyEnd+valueSize], true, true
}

func (c *sealedCache) put(table uint32, hash uint64, key, value []byte, present bool) {
	size := sealedHeaderSize + len(key) + len(value)
	if size > sealedChunkSize/2 {
		return
	}
	if c.serial < max(c.oldest, 1) || len(*c.chunk(c.serial))+size > sealedChunkSize {
		if c.serial++; c.serial <= c.maxChunks {
			c.chunks = append(c.chunks, nil)
		}
		*c.chunk(c.serial) = c.newChunk()
	}
	chunk, valueSize := c.chunk(c.serial), uint16(absentValue)
	if present {
		valueSize = uint16(len(value))
	}
	c.index.put(hash, c.serial<<16|uint64(len(*chunk)))
	b := binary.LittleEndian.AppendUint32(*chunk, table)
	b = binary.LittleEndian.AppendUint16(binary.LittleEndian.AppendUint16(b, uint16(len(key))), valueSize)
	*chunk = append(append(b, key...), value...)
}
