// Package tcp is the fabric for clusters without RDMA: requests travel in frames over a
// byte stream, and a software NIC in the memory node runs them.
//
// Integers are little-endian. The client opens with the 8 bytes of [magic] and its token.
// After that each side sends frames: a 4-byte kind, a 4-byte size, and that many bytes.
//
//	client  requests  for each: length<<8|op (4), offset (8), then a Write's or Send's
//	                  bytes, or an atomic's operand (8) and swap value (8)
//	node    welcome   empty; the token was accepted
//	node    results   one for each requests frame, in order: what its Reads and atomics
//	                  found, each padded to 8 bytes
//	node    answers   how many Sends have been answered so far (8)
//	node    failure   why the node is closing the connection, as text
package tcp

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/fabric/softnic"
)

// magic ends with the version of the wire format.
const magic = "hdtxtcp1"

const (
	kindRequests = iota + 1
	kindWelcome
	kindResults
	kindAnswers
	kindFailure
)

const (
	headerSize   = 8
	requestSize  = 12
	operandsSize = 16
	maxFailure   = 512
	// frameTarget is the size, requests and results together, at which a frame is ended.
	frameTarget = 64 << 10
	// maxBody leaves room for the largest request in a frame that is just under the target.
	maxBody = frameTarget + requestSize + fabric.MaxTransfer
)

// The buffers that decoded requests name.
const (
	bodyBuffer = iota
	resultsBuffer
)

var (
	le           = binary.LittleEndian
	errMalformed = errors.New("malformed frame")
)

func appendHeader(b []byte, kind uint32, size int) []byte {
	return le.AppendUint32(le.AppendUint32(b, kind), uint32(size))
}

func appendFailure(b []byte, err error) []byte {
	text := err.Error()
	text = text[:min(len(text), maxFailure)]
	return append(appendHeader(b, kindFailure, len(text)), text...)
}

// resultSize is the room that r takes in a results frame.
func resultSize(r *fabric.Request) int {
	if r.Op == fabric.Write || r.Op == fabric.Send {
		return 0
	}
	return (int(r.Length) + 7) &^ 7
}

func appendRequest(b []byte, r *fabric.Request, local []byte) []byte {
	b = le.AppendUint64(le.AppendUint32(b, r.Length<<8|uint32(r.Op)), r.Remote)
	switch r.Op {
	case fabric.Write, fabric.Send:
		b = append(b, local...)
	case fabric.FetchAdd, fabric.CompareSwap:
		b = le.AppendUint64(le.AppendUint64(b, r.Operand), r.Swap)
	}
	return b
}

// decodeRequests appends the requests in body to batch, and returns the size of their results.
func decodeRequests(batch []fabric.Request, body []byte) ([]fabric.Request, int, error) {
	results := 0
	for at := 0; at < len(body); {
		if len(body)-at < requestSize || at+results >= frameTarget {
			return nil, 0, errMalformed
		}
		head := le.Uint32(body[at:])
		r := fabric.Request{
			Op: fabric.Op(head), Length: head >> 8, Remote: le.Uint64(body[at+4:]),
			Buffer: resultsBuffer, Local: uint32(results),
		}
		at += requestSize
		switch r.Op {
		case fabric.Write, fabric.Send:
			r.Buffer, r.Local = bodyBuffer, uint32(at)
			at += int(r.Length)
		case fabric.FetchAdd, fabric.CompareSwap:
			if len(body)-at < operandsSize {
				return nil, 0, errMalformed
			}
			r.Operand, r.Swap = le.Uint64(body[at:]), le.Uint64(body[at+8:])
			at += operandsSize
		}
		if at > len(body) || !softnic.WellFormed(&r) {
			return nil, 0, errMalformed
		}
		results += resultSize(&r)
		batch = append(batch, r)
	}
	return batch, results, nil
}

// inbox cuts a byte stream into frames. It grows to hold one frame, and no further.
type inbox struct {
	bytes []byte
	start int // of what next has not returned
}

// next returns the oldest whole frame, or kind 0. The body is good until fill is called.
func (in *inbox) next() (kind uint32, body []byte, err error) {
	unread := in.bytes[in.start:]
	if len(unread) < headerSize {
		return 0, nil, nil
	}
	kind, size := le.Uint32(unread), int(le.Uint32(unread[4:]))
	if kind == 0 || size > maxBody {
		return 0, nil, fmt.Errorf("%w: kind %d, %d bytes", errMalformed, kind, size)
	}
	if len(unread) < headerSize+size {
		return 0, nil, nil
	}
	in.start += headerSize + size
	return kind, unread[headerSize:][:size], nil
}

// fill calls read once, after next has returned kind 0, and reports whether it used all the room.
func (in *inbox) fill(read func([]byte) (int, error)) (full bool, err error) {
	if in.start > 0 {
		in.bytes, in.start = in.bytes[:copy(in.bytes, in.bytes[in.start:])], 0
	}
	in.bytes = slices.Grow(in.bytes, frameTarget)
	room := in.bytes[len(in.bytes):cap(in.bytes)]
	n, err := read(room)
	in.bytes = in.bytes[:len(in.bytes)+n]
	if n > 0 {
		return n == len(room), nil // A stream repeats its error.
	}
	return false, err
}
