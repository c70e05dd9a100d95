// Package softnic runs one-sided requests against a region with the CPU. It is the
// NIC of the local, tcp and simulated fabrics.
//
// [Execute] runs one request. A [Port] is the node's side of one connection: it checks
// requests, keeps their order, delivers Sends and can be revoked. [Buffers] and [Bell]
// are the parts that every endpoint needs.
package softnic

import (
	"encoding/binary"
	"fmt"
	"sync/atomic"
	"unsafe"

	"github.com/hdtx/hdtx/internal/fabric"
)

const wordSize = 8

// WellFormed reports whether r's operation, length and alignment are legal.
func WellFormed(r *fabric.Request) bool {
	switch r.Op {
	case fabric.Read, fabric.Write:
		return r.Length-1 < fabric.MaxTransfer
	case fabric.FetchAdd, fabric.CompareSwap:
		return r.Length == wordSize && (r.Remote|uint64(r.Local))%wordSize == 0
	case fabric.Send:
		return r.Length-1 < fabric.MaxMessage
	}
	return false
}

// InBounds reports whether r stays inside region.
func InBounds(region []byte, r *fabric.Request) bool {
	size := uint64(len(region))
	return r.Op == fabric.Send || r.Remote <= size && uint64(r.Length) <= size-r.Remote
}

// Refusal returns the error for a request that is malformed, or outside its buffer or region.
func Refusal(r *fabric.Request) error {
	cause := "is outside its buffer or the region"
	if !WellFormed(r) {
		cause = "has a bad operation, length or alignment"
	}
	return fmt.Errorf("%w: request %+v %s", fabric.ErrBroken, *r, cause)
}

// Execute runs a Read, Write or atomic that is [WellFormed] and [InBounds], on a region
// that starts on a word. local holds r.Length bytes. It puts no fence between requests.
func Execute(region []byte, r *fabric.Request, local []byte) {
	remote := region[r.Remote:][:r.Length]
	switch r.Op {
	case fabric.Read:
		move(local, remote, r.Remote)
	case fabric.Write:
		move(remote, local, r.Remote)
	case fabric.FetchAdd:
		binary.LittleEndian.PutUint64(local, atomic.AddUint64(word(remote), r.Operand)-r.Operand)
	case fabric.CompareSwap:
		binary.LittleEndian.PutUint64(local, compareSwap(word(remote), r.Operand, r.Swap))
	}
}

func word(b []byte) *uint64 { return (*uint64)(unsafe.Pointer(&b[0])) }

// compareSwap returns the value that it found, which sync/atomic does not.
func compareSwap(w *uint64, expected, swap uint64) uint64 {
	for {
		found := atomic.LoadUint64(w)
		if found != expected || atomic.CompareAndSwapUint64(w, expected, swap) {
			return found
		}
	}
}

// move copies src to dst in rising order, touching each aligned word of the region once
// and whole. offset is where the copy starts in the region.
//
// The built-in copy will not do: it covers odd lengths with overlapping stores, and the
// second store of a word would undo what another connection did after seeing the first.
// The protocol races on the region by design, so the race detector is kept out.
//
//go:norace
//go:nocheckptr
func move(dst, src []byte, offset uint64) {
	n := len(src)
	d, s := unsafe.Pointer(unsafe.SliceData(dst[:n])), unsafe.Pointer(unsafe.SliceData(src))
	i := 0
	for head := min(n, int(-offset%wordSize)); i < head; i++ {
		*(*byte)(unsafe.Add(d, i)) = *(*byte)(unsafe.Add(s, i))
	}
	if whole := (n - i) &^ (wordSize - 1); whole > 0 {
		moveWords(unsafe.Add(d, i), unsafe.Add(s, i), uintptr(whole))
		i += whole
	}
	for ; i < n; i++ {
		*(*byte)(unsafe.Add(d, i)) = *(*byte)(unsafe.Add(s, i))
	}
}

// moveWords is move for at least one whole word.
//
//go:norace
//go:nocheckptr
func moveWords(to, from unsafe.Pointer, size uintptr) {
	i := size & wordSize
	if i != 0 {
		*(*uint64)(to) = *(*uint64)(from)
	}
	for ; i < size; i += 2 * wordSize {
		d, s := (*[2]uint64)(unsafe.Add(to, i)), (*[2]uint64)(unsafe.Add(from, i))
		d[0] = s[0]
		d[1] = s[1]
	}
}
