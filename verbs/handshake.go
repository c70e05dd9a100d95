//go:build cgo && linux

package verbs

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/hdtx/hdtx/internal/fabric"
)

// A connection starts in three steps. The request's private data is a hello, with the
// token. The acceptance's is a welcome, or the rejection's is a line of text. Private
// data is too short for the keys of a large region, so the welcome points to a directory:
//
//	probe u64 | the remote key of each piece, u32
//
// The initiator adds 1 to the probe and then reads the directory. That shows whether atomics
// between the two devices are little-endian, and the probe is that connection's alone.

// magic names the protocol and its version.
const magic = "hdtxrc01"

const (
	probeValue = 0x0102030405060708
	probeSize  = 8
	keySize    = 4
	// maxPieces lets one Read fetch the directory.
	maxPieces = (fabric.MaxTransfer - probeSize) / keySize
	// minPieceShift keeps the parts of one request fewer than the shortest send queue holds.
	minPieceShift = 16
	// maxPieceShift gives 1 GiB, the most that SoftRoCE registers at once.
	maxPieceShift = 30
	// maxRejection is the private data that InfiniBand allows in a rejection.
	maxRejection = 148
)

var errForeignPeer = errors.New("the peer does not speak this version of hdtx's RDMA protocol")

func encodeHello(token fabric.Token) []byte { return append([]byte(magic), token[:]...) }

func decodeHello(data []byte) (fabric.Token, error) {
	token, ok := bytes.CutPrefix(data, []byte(magic))
	if !ok || len(token) < len(fabric.Token{}) {
		return fabric.Token{}, errForeignPeer
	}
	return fabric.Token(token), nil
}

// welcome describes the region to an admitted initiator. Addresses are the node's own.
type welcome struct {
	Base, Size   uint64
	Directory    uint64
	DirectoryKey uint32
	PieceShift   uint8
	PCIAtomics   bool
	SoftRoCE     bool
	Chains       bool // Sends start chains, and are answered only half a window at a time
}

func (w welcome) pieces() uint64 { return (w.Size-1)>>w.PieceShift + 1 }

func (w welcome) directorySize() int { return probeSize + keySize*int(w.pieces()) }

func (w welcome) validate() error {
	if w.Size == 0 || w.PieceShift < minPieceShift || w.PieceShift > maxPieceShift || w.pieces() > maxPieces {
		return fmt.Errorf("a region of %d bytes does not make 1 to %d pieces of 2^%d bytes", w.Size, maxPieces, w.PieceShift)
	}
	return nil
}

func (w welcome) encode() []byte {
	data, _ := binary.Append([]byte(magic), binary.LittleEndian, w) // cannot fail: the size is fixed
	return data
}

func decodeWelcome(data []byte) (welcome, error) {
	var w welcome
	fields, ok := bytes.CutPrefix(data, []byte(magic))
	if _, err := binary.Decode(fields, binary.LittleEndian, &w); !ok || err != nil {
		return w, errForeignPeer
	}
	return w, w.validate()
}

func encodeDirectory(keys []uint32) []byte {
	data, _ := binary.Append(binary.LittleEndian.AppendUint64(nil, probeValue), binary.LittleEndian, keys)
	return data
}

// decodeDirectory takes what adding 1 to the probe returned, and the directory as read after that.
func decodeDirectory(fetched, directory []byte) ([]uint32, error) {
	before, after := binary.LittleEndian.Uint64(fetched), binary.LittleEndian.Uint64(directory)
	if before != probeValue || after != probeValue+1 {
		return nil, fmt.Errorf("atomics between these devices are not little-endian: adding 1 to %#x returned %#x and left %#x",
			uint64(probeValue), before, after)
	}
	keys := make([]uint32, (len(directory)-probeSize)/keySize)
	_, err := binary.Decode(directory[probeSize:], binary.LittleEndian, keys)
	return keys, err
}

func encodeRejection(reason error) []byte {
	data := []byte(magic + reason.Error())
	return data[:min(len(data), maxRejection)]
}

func decodeRejection(data []byte, status int) error {
	if reason, ok := bytes.CutPrefix(data, []byte(magic)); ok {
		return fmt.Errorf("the node refused the connection: %q", bytes.TrimRight(reason, "\x00"))
	}
	return fmt.Errorf("connection refused (reason %d): is a memory node listening there?", status)
}
