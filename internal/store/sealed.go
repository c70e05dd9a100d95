package store

import (
	"bytes"
	"encoding/binary"
	"unsafe"

	"github.com/hdtx/hdtx/internal/hardware"
)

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
