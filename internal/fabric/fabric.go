// Package fabric is the one interface that the protocol is written against:
// post a batch of one-sided requests on a connection, and poll for its completion.
//
// A fabric promises no more than a reliable RDMA connection does:
//
//   - On one connection, every request follows the Writes and Sends before it,
//     and a Read follows the atomics before it. Nothing else is ordered.
//   - A Write is visible to other connections, and to the node's CPU, only once
//     a later Read on its connection has completed or a later Send has arrived.
//   - Aligned 8-byte words are never torn. Anything longer may be.
//   - A request on a failed connection may have run in whole, in part or not at all.
package fabric

import (
	"context"
	"errors"
	"time"
)

// Op is the kind of a request.
type Op uint8

// The requests. Atomics act on one aligned little-endian word and store its
// former value in the 8 local bytes.
const (
	Read Op = iota
	Write
	FetchAdd
	CompareSwap
	// Send hands at most MaxMessage local bytes to the node's [Session].
	Send
)

// MaxMessage is the most bytes in one Send.
const MaxMessage = 4096

// MaxTransfer is the most bytes in one Read or Write.
const MaxTransfer = 1 << 20

// Request is one work request. It holds no pointer, so that C can read a slice of them.
type Request struct {
	Remote  uint64 // offset in the node's region
	Operand uint64 // FetchAdd's addend, or the value that CompareSwap expects
	Swap    uint64 // the value that CompareSwap stores
	Local   uint32 // offset in the buffer; a multiple of 8 for an atomic
	Length  uint32 // above zero; 8 for an atomic
	Buffer  uint32 // a Buffer's ID
	Op      Op
}

// Buffer is page-aligned local memory that requests may name.
type Buffer struct {
	ID    uint32
	Bytes []byte
}

// Token admits one connection. A node issues it on its control channel.
type Token [32]byte

// ErrBroken is wrapped by the error of a connection that failed.
var ErrBroken = errors.New("connection to memory node broken")

// Endpoint is one worker's side of a fabric: its buffers, connections and completion queue.
// One goroutine at a time may use it and its connections, except for Wake.
type Endpoint interface {
	// Connect reaches the node at addr. Buffers serve all of an endpoint's connections.
	Connect(ctx context.Context, addr string, token Token) (Conn, error)
	// Alloc returns a new buffer. It needs a connection to have been made.
	Alloc(size int) (Buffer, error)
	// Free releases a buffer that no unfinished request names.
	Free(Buffer)
	// Poll advances the counters and errors of every connection, without blocking.
	Poll()
	// Wait sleeps until Poll may have news, Wake is called, or the timeout passes.
	// It may return early. A Wake with no Wait in progress ends the next one.
	Wait(timeout time.Duration)
	// Wake ends a Wait. It is safe from any goroutine, also after Close.
	Wake()
	// Close breaks every connection and frees every buffer.
	Close() error
}

// KernelEndpoint is an Endpoint whose Post and Poll are system calls. Its user does best to post seldom, and to Wait rather than poll.
type KernelEndpoint interface{ UsesKernel() }

// Conn is a reliable connection to one memory node.
type Conn interface {
	// Post starts a non-empty batch of any size and never blocks. It keeps no
	// reference to the slice. The local bytes belong to the fabric until the
	// batch has completed. A failure shows in Progress.
	Post(batch []Request)
	// Progress returns the connection's state as of the last Poll.
	Progress() Progress
}

// Progress counts what a connection has finished. Both kinds finish in order.
type Progress struct {
	Completed uint64 // batches whose every request has completed
	Answered  uint64 // Sends that the node's Session has answered
	// Err wraps ErrBroken once a request was refused, the node went away or
	// revoked the connection, or a batch missed the endpoint's deadline.
	Err error
}

// Host is the memory node as its side of a fabric sees it.
type Host interface {
	// Region is the memory that requests address.
	Region() []byte
	// Admit decides on a new connection. Calling revoke breaks the connection, and
	// returns once none of its requests can land; it may be called more than once,
	// from any goroutine, but not from inside Admit or Receive.
	Admit(token Token, revoke func()) (Session, error)
}

// Session receives the Sends of one connection.
type Session interface {
	// Receive gets each message in order and must copy what it keeps. It calls
	// answer once for each, in order, at any later time and from any goroutine.
	// An error breaks the connection.
	Receive(message []byte, answer func(error))
}
