//go:build cgo && linux

package verbs

/*
#cgo noescape hdtx_poll
#cgo nocallback hdtx_poll
#cgo noescape hdtx_prepare_sleep
#cgo nocallback hdtx_prepare_sleep
#include "bridge.h"
*/
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hdtx/hdtx/internal/fabric"
)

const (
	defaultDeadline = 5 * time.Second
	// answerDeadline is long because the node may hold an answer until it has synced a file.
	answerDeadline = time.Minute
	// stepTimeout bounds each step of making a connection.
	stepTimeout = 10 * time.Second
	// ticksPerDeadline is how often in one deadline Poll looks for stalled connections.
	ticksPerDeadline = 4
	// maxCompletions is the size of an endpoint's completion queue, and SoftRoCE's limit.
	maxCompletions = 32767
)

var errClosed = errors.New("the endpoint is closed")

// endpoint implements fabric.Endpoint. Other goroutines, the timer and the watchers
// of connections, only set a flag and wake it; Poll acts on the flag.
type endpoint struct {
	c         *C.struct_hdtx_endpoint // nil until the first connection chooses a device, and after Close
	attention atomic.Bool             // a tick is due, or a connection was lost
	tickDue   atomic.Bool

	domain  *domain
	queue   *completionQueue
	conns   []*conn       // those that are not broken
	buffers []*registered // by ID; nil where freed
	closed  bool

	deadline, answerDeadline, stepTimeout time.Duration
	ticker                                *time.Timer

	wakes    chan struct{}
	sleeping atomic.Pointer[descriptor]
	hasNews  func(uintptr) bool // made once, so that Wait does not allocate
}

// NewEndpoint returns an endpoint. Its first connection chooses the device that all must use.
func NewEndpoint(options Options) (fabric.Endpoint, error) {
	if options.Deadline < 0 {
		return nil, fmt.Errorf("the deadline %v is negative", options.Deadline)
	}
	if err := available(); err != nil {
		return nil, err
	}
	e := &endpoint{deadline: cmp.Or(options.Deadline, defaultDeadline), wakes: make(chan struct{}, 1)}
	e.answerDeadline = max(answerDeadline, e.deadline)
	e.stepTimeout = max(stepTimeout, e.deadline)
	e.hasNews = func(uintptr) bool { return bool(C.hdtx_prepare_sleep(e.c)) }
	return e, nil
}

// useDevice sets the endpoint up on a device, or checks that it is there already.
func (e *endpoint) useDevice(context *C.struct_ibv_context) error {
	if e.domain != nil {
		if context != e.domain.context {
			return fmt.Errorf("the route does not go through %s, and one RDMA device must reach every node", e.domain.name())
		}
		return nil
	}
	domain, err := newDomain(context)
	if err != nil {
		return err
	}
	queue, err := domain.newCompletionQueue(domain.completionLimit())
	if err != nil {
		domain.close()
		return err
	}
	if e.c = C.hdtx_create_endpoint(queue.c); e.c == nil {
		queue.close()
		domain.close()
		return errors.New("create endpoint: out of memory")
	}
	e.domain, e.queue = domain, queue
	e.ticker = time.AfterFunc(e.tick(), func() {
		e.tickDue.Store(true)
		e.alert()
	})
	return nil
}

func (d *domain) completionLimit() int { return min(int(d.device.max_completions), maxCompletions) }

func (e *endpoint) tick() time.Duration { return max(e.deadline/ticksPerDeadline, time.Millisecond) }

// alert makes the next Poll inspect every connection. It is safe from any goroutine.
func (e *endpoint) alert() {
	e.attention.Store(true)
	e.Wake()
}

func (e *endpoint) Alloc(size int) (fabric.Buffer, error) {
	switch {
	case e.closed:
		return fabric.Buffer{}, errClosed
	case e.c == nil:
		return fabric.Buffer{}, errors.New("a buffer needs a connection to have been made")
	case size <= 0 || uint64(size) > math.MaxUint32:
		return fabric.Buffer{}, fmt.Errorf("a buffer must hold at least 1 byte and under 4 GiB, not %d bytes", size)
	}
	memory, err := e.domain.alloc(size, localAccess)
	if err != nil {
		return fabric.Buffer{}, err
	}
	id := slices.Index(e.buffers, nil)
	if id < 0 {
		id, e.buffers = len(e.buffers), append(e.buffers, nil)
	}
	number := C.hdtx_set_buffer(e.c, C.uint32_t(id), memory.address(0), C.uint32_t(size), memory.keys.lkey)
	if err := check("add buffer", number); err != nil {
		memory.free()
		return fabric.Buffer{}, err
	}
	e.buffers[id] = memory
	return fabric.Buffer{ID: uint32(id), Bytes: memory.bytes}, nil
}

func (e *endpoint) Free(buffer fabric.Buffer) {
	if int(buffer.ID) >= len(e.buffers) || e.buffers[buffer.ID] == nil {
		return
	}
	C.hdtx_set_buffer(e.c, C.uint32_t(buffer.ID), 0, 0, 0)
	e.buffers[buffer.ID].free()
	e.buffers[buffer.ID] = nil
}

func (e *endpoint) Poll() {
	if e.c != nil && (bool(C.hdtx_poll(e.c)) || e.attention.Load()) {
		e.inspect()
	}
}

// inspect breaks the connections that failed, were lost or have stalled.
//
// Stalls are measured in ticks that Poll has seen, each set off by the one before.
// A pause of this process, however long, therefore counts as one tick.
func (e *endpoint) inspect() {
	e.attention.Store(false)
	ticked := e.tickDue.Swap(false)
	if ticked {
		e.ticker.Reset(e.tick())
	}
	for _, c := range slices.Backward(e.conns) {
		if cause := c.diagnose(ticked); cause != nil {
			c.release(cause)
		}
	}
}

func (e *endpoint) Wait(timeout time.Duration) {
	if e.c == nil {
		select {
		case <-e.wakes:
		case <-time.After(timeout):
		}
		return
	}
	// The deadline is set before Wake can see the sleeper, or it would undo Wake's.
	ready := e.queue.ready
	_ = ready.file.SetReadDeadline(time.Now().Add(timeout))
	e.sleeping.Store(ready)
	if !e.takeWake() {
		_ = ready.raw.Read(e.hasNews) // the only error is the deadline
		e.takeWake()
	}
	e.sleeping.Store(nil)
}

func (e *endpoint) takeWake() bool {
	select {
	case <-e.wakes:
		return true
	default:
		return false
	}
}

func (e *endpoint) Wake() {
	select {
	case e.wakes <- struct{}{}:
		if ready := e.sleeping.Load(); ready != nil {
			ready.interrupt()
		}
	default:
	}
}

func (e *endpoint) Close() error {
	e.closed = true
	if e.c == nil {
		return nil
	}
	e.ticker.Stop()
	for _, c := range slices.Backward(e.conns) {
		c.release(errClosed)
	}
	for id := range e.buffers {
		e.Free(fabric.Buffer{ID: uint32(id)})
	}
	C.hdtx_destroy_endpoint(e.c)
	e.c = nil
	e.queue.close()
	e.domain.close()
	return nil
}
