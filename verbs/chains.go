//go:build cgo && linux

package verbs

// #include "chains.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/hdtx/hdtx/offload"
)

// chainTimeout bounds each wait for chains that have started.
const chainTimeout = 5 * time.Second

var errChainTimeout = fmt.Errorf("a release chain did not finish within %v", chainTimeout)

// executor runs one connection's chains.
type executor interface {
	// ring announces chains that have been written.
	ring() error
	// advance takes the number of patches so far, and returns how many chains have finished.
	advance(arrived uint64) (finished uint64, err error)
	// close returns once no chain can touch memory.
	close()
}

// chainSite is the memory that chains work on, and the device that they go through.
type chainSite struct {
	domain *domain
	path   offload.Path
	region offload.Region
	pieces []*registered
}

// chainSet keeps chains posted on one queue pair.
type chainSet struct {
	offload.Chains
	mode     offload.Mode
	memory   *registered
	arrivals *completionQueue
	executor executor
	qp       *C.struct_ibv_qp // the owner's, made with arrivals as its receive completion queue

	arrived, finished uint64
	acknowledged      uint32 // reports, as the latest patch has it
}

// newChainSet returns a set that has no chain posted. Even after an error it must be closed.
func (site *chainSite) newChainSet(mode offload.Mode, count uint64) (s *chainSet, err error) {
	s = &chainSet{mode: mode}
	if s.memory, err = site.domain.alloc(offload.MemorySize, remoteAccess); err != nil {
		return s, err
	}
	s.Memory, s.Address, s.Key = s.memory.bytes, uint64(s.memory.address(0)), uint32(s.memory.keys.lkey)
	s.Count = site.region.Segment(count, 8)
	if mode == offload.NIC {
		return s, site.useCard(s)
	}
	return s, site.useEmulator(s)
}

func cSegment(s offload.Segment) C.struct_hdtx_segment {
	return C.struct_hdtx_segment{address: C.uint64_t(s.Address), length: C.uint32_t(s.Length), key: C.uint32_t(s.Key)}
}

func (s *chainSet) refill() error {
	first, end := s.Refill(s.finished)
	if first == end {
		return nil
	}
	if err := s.executor.ring(); err != nil {
		return err
	}
	for k := first; k < end; k++ {
		list := s.Scatter(k)
		if err := check("post receive", C.hdtx_post_scatter(s.qp, cSegment(list[0]), cSegment(list[1]))); err != nil {
			return err
		}
	}
	return nil
}

// advance takes note of patches, and returns once a window of chains is posted beyond them.
func (s *chainSet) advance() error {
	var completion C.struct_hdtx_completion
	for C.hdtx_next_completion(s.arrivals.c.cq, &completion) {
		if completion.failed {
			return errors.New("the chain connection failed")
		}
		s.arrived, s.acknowledged = s.arrived+1, uint32(completion.acknowledged)
	}
	return spinUntil(func() (_ bool, err error) {
		if s.finished, err = s.executor.advance(s.arrived); err == nil {
			err = s.refill()
		}
		return s.Posted()-s.arrived >= window, err
	})
}

// spinUntil waits for something that the device does in microseconds.
func spinUntil(done func() (bool, error)) error {
	for start := time.Now(); ; runtime.Gosched() {
		waited := time.Since(start)
		if ok, err := done(); ok || err != nil {
			return err
		}
		if waited > chainTimeout {
			return errChainTimeout
		} else if waited > time.Millisecond {
			time.Sleep(waited / 8)
		}
	}
}

// stop returns once no chain can touch the region. One that it cuts short is left to recovery.
func (s *chainSet) stop() {
	if s.executor != nil {
		s.executor.close()
		s.executor = nil
	}
}

// close needs the queue pair to have been destroyed.
func (s *chainSet) close() {
	s.stop()
	if s.arrivals != nil {
		s.arrivals.close()
	}
	if s.memory != nil {
		s.memory.free()
	}
}

// acceptChains prepares the queue pair of a chain connection.
func (s *session) acceptChains(wanted offload.Session) (err error) {
	l := s.listener
	mode, count := wanted.Chains()
	if _, _, err := l.offer.Choose(mode); err != nil {
		return err
	}
	if s.chains, err = l.site.newChainSet(mode, count); err != nil {
		return err
	}
	var qp *C.struct_ibv_qp
	number := C.hdtx_create_patched_qp(s.id, l.domain.pd, s.queue.c.cq, reportQueue, s.chains.arrivals.c.cq, offload.Depth, &qp)
	if err := checkPinning("create queue pair", number); err != nil {
		return err
	}
	s.chains.qp = qp
	return s.chains.refill()
}

// serveChains refills chains and gives credit for them, until the session ends or fails. With a card
// running them, it wakes only for the one Send in each half window that solicits an event.
func (s *session) serveChains(ctx context.Context) {
	var told uint64
	var completion C.struct_hdtx_completion
	_ = s.chains.arrivals.ready.await(ctx, func(uintptr) (ended bool) {
		C.hdtx_arm_cq_for(&s.chains.arrivals.c, s.chains.mode == offload.NIC)
		if ctx.Err() != nil || s.chains.advance() != nil {
			return true
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		for C.hdtx_next_completion(s.queue.c.cq, &completion) {
			if completion.failed {
				return true
			}
			s.retired = uint64(completion.id)
		}
		// Rare reports need no empty Send to acknowledge them, which would use up a chain.
		if arrived := s.chains.arrived; arrived-told >= window/2 {
			told, s.messages = arrived, messageCounts{answered: uint32(arrived), delivered: uint8(arrived)}
		}
		s.acknowledged = s.chains.acknowledged
		s.report()
		return false
	})
}

// Region returns what patches on the connection must address.
func (c *conn) Region() offload.Region { return c.region }

func (w welcome) region(keys []uint32) offload.Region {
	return offload.Region{Base: w.Base, Size: w.Size, PieceShift: w.PieceShift, Keys: keys}
}
