package offload

import "encoding/binary"

// An mlx5 work-queue entry is a list of 16-byte segments, big-endian. Each of ours takes one block.
const (
	segmentSize = 16
	blockSize   = 64

	// After the control segment of a WRITE, an atomic, and a WAIT or SEND_EN.
	remoteAt, writeDataAt  = 16, 32
	addendAt, atomicDataAt = 32, 48
	targetAt               = 16

	copyPatchSize = 2 * segmentSize
	addendSize    = 8

	wantsCompletion = 0x08
	// Completions, queue pairs and completion queues are numbered in 24 bits.
	numberMask = 1<<24 - 1
)

type opcode uint8

const (
	opWrite      opcode = 0x08
	opWait       opcode = 0x0f
	opFetchAdd   opcode = 0x12
	opSendEnable opcode = 0x17
)

// segments returns the length of an entry, or zero for an opcode that chains do not use.
func (op opcode) segments() uint8 {
	switch op {
	case opWait, opSendEnable:
		return 2
	case opWrite:
		return 3
	case opFetchAdd:
		return 4
	}
	return 0
}

var be = binary.BigEndian

// control is an entry's first segment.
type control struct {
	index    uint16 // of the entry's block, since the queue was made
	op       opcode
	queue    uint32
	segments uint8
	flags    uint8
}

// putControl starts an entry, and clears the rest of its block.
func putControl(b []byte, index uint16, op opcode, queue uint32, flags uint8) {
	clear(b[:blockSize])
	be.PutUint32(b, uint32(index)<<8|uint32(op))
	be.PutUint32(b[4:], queue<<8|uint32(op.segments()))
	b[11] = flags
}

func parseControl(b []byte) control {
	return control{be.Uint16(b[1:]), opcode(b[3]), be.Uint32(b[4:]) >> 8, b[7], b[11]}
}

func putRemote(b []byte, s Segment) {
	be.PutUint64(b, s.Address)
	be.PutUint64(b[8:], uint64(s.Key)<<32)
}

func parseRemote(b []byte, length uint32) Segment {
	return Segment{be.Uint64(b), length, be.Uint32(b[8:])}
}

func putData(b []byte, s Segment) {
	be.PutUint32(b, s.Length)
	be.PutUint32(b[4:], s.Key)
	be.PutUint64(b[8:], s.Address)
}

func parseData(b []byte) Segment { return Segment{be.Uint64(b[8:]), be.Uint32(b), be.Uint32(b[4:])} }

// putTarget names what a WAIT awaits or a SEND_EN enables.
func putTarget(b []byte, index, number uint32) {
	be.PutUint32(b[8:], index)
	be.PutUint32(b[12:], number)
}

func parseTarget(b []byte) (index, number uint32) { return be.Uint32(b[8:]), be.Uint32(b[12:]) }
