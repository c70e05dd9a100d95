package offload

import "github.com/hdtx/hdtx/internal/fabric"

// Region is a memory node's region as its NIC addresses it: registered in pieces of
// 1 << PieceShift bytes, each with one key for both local and remote access.
type Region struct {
	Base, Size uint64
	PieceShift uint8
	Keys       []uint32
}

// SoftRegion is how a software NIC addresses a region.
func SoftRegion(size uint64) Region { return Region{Size: size, PieceShift: 63, Keys: []uint32{1}} }

// RegionOf returns what the patches on a connection must address, in a region of the given size.
func RegionOf(conn fabric.Conn, size uint64) Region {
	if registered, ok := conn.(interface{ Region() Region }); ok {
		return registered.Region()
	}
	return SoftRegion(size)
}

// Segment names registered memory.
type Segment struct {
	Address     uint64
	Length, Key uint32
}

// Segment returns the name of bytes that lie within one piece.
func (r *Region) Segment(offset uint64, length uint32) Segment {
	return Segment{r.Base + offset, length, r.Keys[offset>>r.PieceShift]}
}

// offset is the inverse of Segment. It refuses what a NIC's protection check would.
func (r *Region) offset(s Segment) (offset uint64, ok bool) {
	offset, length := s.Address-r.Base, uint64(s.Length)
	if s.Address < r.Base || length == 0 || offset >= r.Size || length > r.Size-offset {
		return 0, false
	}
	piece := offset >> r.PieceShift
	return offset, (offset+length-1)>>r.PieceShift == piece && r.Keys[piece] == s.Key
}

// PatchSize is the length of a patch. A card would put 32 bytes or fewer in the
// completion, and leave it to the CPU to scatter them.
const PatchSize = copyPatchSize + addendSize

// Patch fills the first PatchSize bytes of b with the message that makes a chain copy length
// bytes between two offsets, and then count itself.
func (r *Region) Patch(b []byte, to, from uint64, length uint32) {
	putRemote(b, r.Segment(to, length))
	putData(b[segmentSize:], r.Segment(from, length))
	be.PutUint64(b[copyPatchSize:], 1)
}
