//go:build cgo && linux

package verbs

// #include "bridge.h"
import "C"

import (
	"context"
	"fmt"
	"unsafe"

	"github.com/hdtx/hdtx/internal/fabric"
)

// The depths of a send queue. A connection that fails flushes every work request into the
// completion queue, so each one reserves room there for all that it can hold.
const (
	deepQueue    = 1024
	shallowQueue = 128
)

func (e *endpoint) Connect(ctx context.Context, addr string, token fabric.Token) (fabric.Conn, error) {
	c, err := e.connect(ctx, addr, token)
	if err != nil {
		return nil, fmt.Errorf("connect to %s over RDMA: %w", addr, err)
	}
	return c, nil
}

func (e *endpoint) connect(ctx context.Context, addr string, token fabric.Token) (*conn, error) {
	if e.closed {
		return nil, errClosed
	}
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	events, err := newEventChannel()
	if err != nil {
		return nil, err
	}
	c := &conn{endpoint: e, addr: addr, events: events}
	if err := c.open(ctx, token); err != nil {
		c.release(err)
		return nil, err
	}
	return c, nil
}

func (c *conn) open(ctx context.Context, token fabric.Token) error {
	if err := c.findRoute(ctx); err != nil {
		return err
	}
	if err := c.createQueuePair(); err != nil {
		return err
	}
	hello := encodeHello(token)
	accepted, err := c.step(ctx, "connect", C.hdtx_connect(c.id, unsafe.Pointer(&hello[0]), C.uint8_t(len(hello))))
	if err != nil {
		return err
	}
	w, err := decodeWelcome(accepted)
	if err != nil {
		return err
	}
	c.watch()
	keys, err := c.fetchKeys(ctx, w)
	if err != nil {
		return err
	}
	c.c.completed, c.c.batches = 0, 0
	c.region, c.startsChains = w.region(keys), w.Chains
	return c.aim(w, keys)
}

func (c *conn) findRoute(ctx context.Context) error {
	addr, err := lookUp(ctx, c.addr)
	if err != nil {
		return err
	}
	if c.id, err = c.events.newID(); err != nil {
		return err
	}
	if _, err := c.step(ctx, noRoute, C.hdtx_resolve_address(c.id, cAddress(addr))); err != nil {
		return err
	}
	_, err = c.step(ctx, noRoute, C.hdtx_resolve_route(c.id))
	return err
}

const noRoute = "no RDMA route to the node (is it up, and is that the address of its RDMA port?)"

// step takes the result of starting a step of the connection manager, and waits
// for the step to end. It returns the private data that the node sent.
func (c *conn) step(ctx context.Context, action string, started C.int) ([]byte, error) {
	if err := check(action, started); err != nil {
		return nil, err
	}
	// The connection manager itself would try a silent host for over a minute.
	timeout := c.endpoint.stepTimeout
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("the node did not reply within %v", timeout))
	defer cancel()
	event, err := c.events.next(ctx)
	if err != nil {
		return nil, err
	}
	switch event.kind {
	case C.HDTX_EVENT_ADVANCED:
		return privateData(event), nil
	case C.HDTX_EVENT_REJECTED:
		return nil, decodeRejection(privateData(event), int(event.status))
	case C.HDTX_EVENT_NO_ROUTE:
		action = noRoute
	}
	if event.status < 0 {
		return nil, check(action, -event.status)
	}
	return nil, fmt.Errorf("%s: %s, status %d", action, C.GoString(event.name), event.status)
}

func (c *conn) createQueuePair() error {
	e := c.endpoint
	if err := e.useDevice(C.hdtx_binding_of(c.id).context); err != nil {
		return err
	}
	limit := e.domain.completionLimit()
	free := limit
	for _, other := range e.conns {
		free -= int(other.c.depth) + window
	}
	depth := deepQueue
	if free < limit/2 {
		depth = shallowQueue
	}
	if free < depth+window {
		return fmt.Errorf("an endpoint on %s holds at most %d connections", e.domain.name(), len(e.conns))
	}
	var created *C.struct_hdtx_conn
	if err := checkPinning("create queue pair", C.hdtx_create_conn(e.c, c.id, e.domain.pd, C.uint32_t(depth), &created)); err != nil {
		return err
	}
	c.c = created
	e.conns = append(e.conns, c)
	return nil
}

// aim points the connection's requests at the memory that w describes.
func (c *conn) aim(w welcome, keys []uint32) error {
	target := C.struct_hdtx_target{
		base:           C.uint64_t(w.Base),
		size:           C.uint64_t(w.Size),
		piece_shift:    C.uint32_t(w.PieceShift),
		fence_reads:    C.bool(w.PCIAtomics),
		split_odd_ends: C.bool(w.SoftRoCE),
	}
	return check("store keys", C.hdtx_set_target(c.c, target, (*C.uint32_t)(&keys[0]), C.size_t(len(keys))))
}

// fetchKeys probes the atomics and reads the directory, in one round trip.
func (c *conn) fetchKeys(ctx context.Context, w welcome) ([]uint32, error) {
	e, size := c.endpoint, w.directorySize()
	directory := welcome{Base: w.Directory, Size: uint64(size), PieceShift: maxPieceShift, PCIAtomics: w.PCIAtomics}
	if err := c.aim(directory, []uint32{w.DirectoryKey}); err != nil {
		return nil, err
	}
	buffer, err := e.Alloc(probeSize + size)
	if err != nil {
		return nil, err
	}
	defer e.Free(buffer)
	defer e.Wake() // the waits below may use up a Wake, or news, that the caller is owed
	defer context.AfterFunc(ctx, e.Wake)()

	c.Post([]fabric.Request{
		{Op: fabric.FetchAdd, Operand: 1, Buffer: buffer.ID, Length: probeSize},
		{Op: fabric.Read, Buffer: buffer.ID, Local: probeSize, Length: uint32(size)},
	})
	for {
		e.Poll()
		switch progress := c.Progress(); {
		case progress.Err != nil:
			return nil, progress.Err
		case progress.Completed > 0:
			return decodeDirectory(buffer.Bytes[:probeSize], buffer.Bytes[probeSize:])
		case ctx.Err() != nil:
			c.release(context.Cause(ctx)) // before the buffer is freed
			return nil, context.Cause(ctx)
		}
		e.Wait(e.deadline)
	}
}
