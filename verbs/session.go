//go:build cgo && linux

package verbs

// #include "bridge.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/offload"
)

const (
	// window is the credit of each direction; bridge.h describes the scheme.
	window = C.HDTX_WINDOW
	// receiveSlots holds a window of messages, and an acknowledgement for each half window of reports.
	receiveSlots = window + 2
	reportQueue  = 2 * window
	// One report in signalEvery completes visibly, and frees the send queue up to itself.
	signalEvery = reportQueue / 4
)

var errRevoked = errors.New("the connection was revoked")

// session is the listener's side of one connection. One goroutine, in run, makes and frees all that it holds.
type session struct {
	listener *Listener
	id       *C.struct_rdma_cm_id
	queue    *completionQueue
	memory   *registered // the receive slots, then the directory
	chains   *chainSet   // nil except on a chain connection

	end      context.CancelFunc
	admitted atomic.Bool
	released chan struct{}

	mu                 sync.Mutex
	canReport          bool
	messages, reported messageCounts
	posted, retired    uint64 // reports
	acknowledged       uint32 // reports
}

type messageCounts struct {
	answered  uint32
	delivered uint8
}

func (s *session) run(ctx context.Context, hello []byte) {
	defer s.release()
	receiver, err := s.admit(ctx, hello)
	if err == nil {
		err = s.accept(receiver)
	}
	if err != nil {
		reason := encodeRejection(err)
		C.hdtx_reject(s.id, unsafe.Pointer(&reason[0]), C.uint8_t(len(reason)))
		return
	}
	if s.chains != nil {
		s.serveChains(ctx)
	} else {
		s.serve(ctx, receiver)
	}
}

func (s *session) admit(ctx context.Context, hello []byte) (fabric.Session, error) {
	token, err := decodeHello(hello)
	if err != nil {
		return nil, err
	}
	if domain := s.listener.domain; C.hdtx_binding_of(s.id).context != domain.context {
		return nil, fmt.Errorf("this node serves only the addresses of its device %s", domain.name())
	}
	receiver, err := s.listener.host.Admit(token, s.revoke)
	if err != nil {
		return nil, err
	}
	s.admitted.Store(true)
	if ctx.Err() != nil {
		return nil, errRevoked
	}
	return receiver, nil
}

// revoke need not wait for a session that is still in Admit: that one will see
// that it has ended before it makes a queue pair.
func (s *session) revoke() {
	s.end()
	if s.admitted.Load() {
		<-s.released
	}
}

func (s *session) accept(receiver fabric.Session) (err error) {
	l, directoryOffset := s.listener, receiveSlots*fabric.MaxMessage
	chained, startsChains := receiver.(offload.Session)
	if startsChains {
		directoryOffset = 0
	}
	if s.queue, err = l.domain.newCompletionQueue(receiveSlots + reportQueue); err != nil {
		return err
	}
	if s.memory, err = l.domain.alloc(directoryOffset+len(l.directory), remoteAccess); err != nil {
		return err
	}
	copy(s.memory.bytes[directoryOffset:], l.directory)
	if startsChains {
		err = s.acceptChains(chained)
	} else {
		err = s.acceptMessages()
	}
	if err != nil {
		return err
	}
	s.canReport = true
	w := l.welcome
	w.Chains = startsChains
	w.Directory, w.DirectoryKey = uint64(s.memory.address(directoryOffset)), uint32(s.memory.keys.rkey)
	data := w.encode()
	return check("accept", C.hdtx_accept(s.id, unsafe.Pointer(&data[0]), C.uint8_t(len(data))))
}

func (s *session) acceptMessages() error {
	if err := checkPinning("create queue pair", C.hdtx_create_qp(s.id, s.listener.domain.pd, s.queue.c.cq, reportQueue, receiveSlots, nil)); err != nil {
		return err
	}
	for slot := range receiveSlots {
		if err := s.expectMessage(slot); err != nil {
			return err
		}
	}
	return nil
}

func (s *session) expectMessage(slot int) error {
	address := s.memory.address(slot * fabric.MaxMessage)
	return check("post receive", C.hdtx_post_receive(s.id, C.uint64_t(slot), address, s.memory.keys.lkey))
}

// serve hands messages to the receiver until the session ends or its queue pair fails.
func (s *session) serve(ctx context.Context, receiver fabric.Session) {
	answer := s.answer
	var completion C.struct_hdtx_completion
	drain := func() (ended bool) {
		for ctx.Err() == nil && C.hdtx_next_completion(s.queue.c.cq, &completion) {
			if !s.handle(&completion, receiver, answer) {
				return true
			}
		}
		return ctx.Err() != nil
	}
	_ = s.queue.ready.await(ctx, func(uintptr) bool {
		if drain() {
			return true
		}
		s.queue.arm()
		return drain() // a completion from before the arming raises no event
	})
}

// handle acts on one completion, and returns whether the connection still works.
func (s *session) handle(completion *C.struct_hdtx_completion, receiver fabric.Session, answer func(error)) bool {
	if completion.failed {
		return false
	}
	isMessage := bool(completion.is_receive) && completion.length > 0
	if isMessage {
		start := int(completion.id) * fabric.MaxMessage
		end := start + int(completion.length)
		receiver.Receive(s.memory.bytes[start:end:end], answer)
	}
	if completion.is_receive && s.expectMessage(int(completion.id)) != nil {
		return false
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if completion.is_receive {
		s.acknowledged = uint32(completion.acknowledged)
	} else {
		s.retired = uint64(completion.id)
	}
	if isMessage {
		s.messages.delivered++
	}
	s.report()
	return true
}

func (s *session) answer(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err != nil {
		s.canReport = false // counts are cumulative, so a later one would vouch for this message
		s.end()
		return
	}
	s.messages.answered++
	s.report()
}

// report tells the initiator of new answers, or of half a window of credit. When there is
// no room for that, a completion is on its way and handle tries again. It needs s.mu.
func (s *session) report() {
	hasNews := s.messages.answered != s.reported.answered || s.messages.delivered-s.reported.delivered >= window/2
	hasRoom := s.posted-s.retired < reportQueue && uint32(s.posted)-s.acknowledged < window
	if !s.canReport || !hasNews || !hasRoom {
		return
	}
	s.posted++
	s.reported = s.messages
	answered, delivered := C.uint32_t(s.reported.answered), C.uint8_t(s.reported.delivered)
	if C.hdtx_post_report(s.id, C.uint64_t(s.posted), answered, delivered, s.posted%signalEvery == 0) != 0 {
		s.canReport = false
		s.end()
	}
}

func (s *session) release() {
	s.end()
	s.mu.Lock()
	s.canReport = false
	s.mu.Unlock()
	if s.chains != nil {
		s.chains.stop()
		defer s.chains.close()
	}
	C.hdtx_destroy_id(s.id)
	close(s.released)
	if s.memory != nil {
		s.memory.free()
	}
	if s.queue != nil {
		s.queue.close()
	}
}
