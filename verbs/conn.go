//go:build cgo && linux

package verbs

/*
#cgo noescape hdtx_post
#cgo nocallback hdtx_post
#include "bridge.h"
*/
import "C"

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/offload"
)

// C reads a []fabric.Request in place. This compiles only while the two languages agree.
var _ = [1]struct{}{}[0|
	(unsafe.Sizeof(fabric.Request{})^unsafe.Sizeof(C.struct_hdtx_request{}))|
	(unsafe.Offsetof(fabric.Request{}.Remote)^unsafe.Offsetof(C.struct_hdtx_request{}.remote))|
	(unsafe.Offsetof(fabric.Request{}.Operand)^unsafe.Offsetof(C.struct_hdtx_request{}.operand))|
	(unsafe.Offsetof(fabric.Request{}.Swap)^unsafe.Offsetof(C.struct_hdtx_request{}.swap))|
	(unsafe.Offsetof(fabric.Request{}.Local)^unsafe.Offsetof(C.struct_hdtx_request{}.local))|
	(unsafe.Offsetof(fabric.Request{}.Length)^unsafe.Offsetof(C.struct_hdtx_request{}.length))|
	(unsafe.Offsetof(fabric.Request{}.Buffer)^unsafe.Offsetof(C.struct_hdtx_request{}.buffer))|
	(unsafe.Offsetof(fabric.Request{}.Op)^unsafe.Offsetof(C.struct_hdtx_request{}.op))|
	uintptr(fabric.Read^C.HDTX_READ)|uintptr(fabric.Write^C.HDTX_WRITE)|uintptr(fabric.Send^C.HDTX_SEND)|
	uintptr(fabric.FetchAdd^C.HDTX_FETCH_ADD)|uintptr(fabric.CompareSwap^C.HDTX_COMPARE_SWAP)|
	(fabric.MaxMessage^C.HDTX_MAX_MESSAGE)|(fabric.MaxTransfer^C.HDTX_MAX_TRANSFER)]

// conn implements fabric.Conn.
type conn struct {
	c     *C.struct_hdtx_conn // nil once broken
	final fabric.Progress     // once broken

	endpoint *endpoint
	addr     string
	events   *eventChannel
	id       *C.struct_rdma_cm_id

	region       offload.Region
	startsChains bool

	requests, answers stall
	lost              atomic.Bool
	stopWatching      context.CancelFunc
	watcher           sync.WaitGroup
}

func (c *conn) Post(batch []fabric.Request) {
	if c.c != nil {
		C.hdtx_post(c.c, (*C.struct_hdtx_request)(unsafe.Pointer(unsafe.SliceData(batch))), C.size_t(len(batch)))
	}
}

func (c *conn) Progress() fabric.Progress {
	if c.c == nil {
		return c.final
	}
	return fabric.Progress{Completed: uint64(c.c.completed), Answered: uint64(c.c.answered)}
}

// watch learns at once of a node that revokes the connection or exits. Without it,
// a busy connection would notice after its retries, and an idle one never.
func (c *conn) watch() {
	var ctx context.Context
	ctx, c.stopWatching = context.WithCancel(context.Background())
	c.watcher.Go(func() {
		if _, _ = c.events.next(ctx); ctx.Err() == nil {
			c.lost.Store(true)
			c.endpoint.alert()
		}
	})
}

// diagnose returns why the connection must be broken, or nil.
func (c *conn) diagnose(ticked bool) error {
	e := c.endpoint
	switch {
	case c.c.failure == C.HDTX_FAILED_REQUEST:
		r := (*fabric.Request)(unsafe.Pointer(&c.c.refused))
		return fmt.Errorf("request %+v is malformed, or outside its buffer or the region of %d bytes", *r, c.c.target.size)
	case c.lost.Load():
		return errors.New("the node closed the connection")
	case c.c.failure == C.HDTX_FAILED_COMPLETION:
		return errors.New(C.GoString(C.hdtx_status_text(c.c.cause)))
	case c.c.failure == C.HDTX_FAILED_POST:
		return check("post", c.c.cause)
	case c.c.failure == C.HDTX_FAILED_REPORT:
		return errors.New("the node reported a message that was not sent")
	case ticked && c.requests.observe(uint64(c.c.posted), uint64(c.c.retired), e.tick()) >= e.deadline:
		return fmt.Errorf("no request completed for %v", e.deadline)
	case ticked && !c.startsChains && c.answers.observe(uint64(c.c.sent), uint64(c.c.answered), e.tick()) >= e.answerDeadline:
		return fmt.Errorf("no message was answered for %v", e.answerDeadline)
	}
	return nil
}

// release breaks the connection, which may be only partly made, and frees what it holds.
// The queue pair is gone when it returns, so the device no longer touches any buffer for it.
func (c *conn) release(cause error) {
	if c.final.Err != nil {
		return
	}
	c.final = c.Progress()
	c.final.Err = fmt.Errorf("%w: %s: %w", fabric.ErrBroken, c.addr, cause)
	if c.stopWatching != nil {
		c.stopWatching()
		c.watcher.Wait()
	}
	if c.id != nil {
		C.hdtx_destroy_id(c.id)
	}
	c.events.close()
	if c.c != nil {
		C.hdtx_destroy_conn(c.c)
		c.c = nil
		c.endpoint.conns = slices.DeleteFunc(c.endpoint.conns, func(other *conn) bool { return other == c })
	}
}

// stall measures for how long started work has gone without any of it finishing.
type stall struct {
	finished uint64
	waiting  bool
	length   time.Duration
}

// observe takes the counters at a tick, and returns the length of the stall so far.
func (s *stall) observe(started, finished uint64, tick time.Duration) time.Duration {
	if s.waiting && finished == s.finished {
		s.length += tick
	} else {
		*s = stall{finished: finished, waiting: started > finished}
	}
	return s.length
}
