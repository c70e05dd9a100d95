// Package persist is the message with which a compute node asks a memory node
// to make parts of its region durable. The node knows nothing else of the protocol.
//
// A message is a list of 16-byte items, little-endian:
//
//	range  offset u64 | length u64            the bytes that the region holds there now
//	value  1<<63 | size<<56 | offset | value  the low size bytes of value, whatever the region holds
//
// A value is for a word that the sender may already have advanced. The node makes
// each message durable whole or not at all, after all that it received before, and then answers.
package persist

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// ItemSize is the size of one item.
const ItemSize = 16

// Durability says what an acknowledged commit survives.
type Durability string

const (
	// Disk commits are synced to a file on every replica.
	Disk Durability = "disk"
	// Pmem commits are flushed to persistent memory by a Read after the Write.
	Pmem Durability = "pmem"
	// Memory commits are in every replica's memory.
	Memory Durability = "memory"
)

// AppendRange adds a range to a message.
func AppendRange(message []byte, offset, length uint64) []byte {
	return binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(message, offset), length)
}

// AppendValue adds a value of 1 to 8 bytes to a message.
func AppendValue(message []byte, offset uint64, size int, value uint64) []byte {
	return AppendRange(message, 1<<63|uint64(size)<<56|offset, value)
}

// Each calls fn with the offset and bytes of each item, which point into message or region.
// It stops at an item that is malformed or outside the region.
func Each(message, region []byte, fn func(offset uint64, data []byte)) error {
	if len(message)%ItemSize != 0 {
		return errors.New("persist message ends inside an item")
	}
	for ; len(message) > 0; message = message[ItemSize:] {
		first, length := binary.LittleEndian.Uint64(message), binary.LittleEndian.Uint64(message[8:])
		offset, isValue := first&(1<<56-1), first>>63 == 1
		if isValue {
			length = first >> 56 & 0x7F
		}
		switch {
		case isValue && length > 8, length > uint64(len(region)), offset > uint64(len(region))-length:
			return fmt.Errorf("persist item of %d bytes at %d is outside the region", length, offset)
		case isValue:
			fn(offset, message[8:8+length])
		default:
			fn(offset, region[offset:offset+length])
		}
	}
	return nil
}
