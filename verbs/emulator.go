//go:build cgo && linux

package verbs

// #include "chains.h"
import "C"

import (
	"encoding/binary"
	"errors"

	"github.com/hdtx/hdtx/offload"
)

// emulator interprets chains on the CPU. It reaches the region through a queue pair that is
// connected to itself, since only the device's own atomics are atomic with its peers'.
type emulator struct {
	*offload.Emulator
	site    *chainSite
	queue   *completionQueue
	qp      *C.struct_ibv_qp
	result  *registered
	arrived uint64
}

func (site *chainSite) useEmulator(s *chainSet) (err error) {
	const entriesInChain = 2
	s.Numbers = offload.EmulatedNumbers
	e := &emulator{site: site}
	e.Emulator, s.executor = offload.NewEmulator(&s.Chains, site.region, e), e
	if s.arrivals, err = site.domain.newCompletionQueue(offload.Depth); err != nil {
		return err
	}
	if e.queue, err = site.domain.newCompletionQueue(2 * entriesInChain); err != nil {
		return err
	}
	if e.result, err = site.domain.alloc(8, localAccess); err != nil {
		return err
	}
	e.qp, err = site.newLoopback(e.queue, 2*entriesInChain, e.queue, 1)
	return err
}

func (site *chainSite) newLoopback(sent *completionQueue, sends C.uint32_t, received *completionQueue, receives C.uint32_t) (qp *C.struct_ibv_qp, err error) {
	p := site.path
	path := C.struct_hdtx_path{port: C.uint8_t(p.Port), mtu: C.uint8_t(p.MTU), gid_index: C.uint8_t(p.GIDIndex), lid: C.uint16_t(p.LID), ethernet: C.bool(p.Ethernet)}
	for i, b := range p.GID {
		path.gid[i] = C.uint8_t(b)
	}
	number := C.hdtx_create_loopback(site.domain.pd, path, sent.c.cq, sends, received.c.cq, receives, &qp)
	return qp, checkPinning("connect a queue pair to itself", number)
}

// local names registered memory for this process's own requests.
func (r *registered) local(offset int, length uint32) C.struct_hdtx_segment {
	return C.struct_hdtx_segment{address: C.uint64_t(r.address(offset)), length: C.uint32_t(length), key: r.keys.lkey}
}

// awaitCompletion takes the next completion of a request that has been posted.
func (q *completionQueue) awaitCompletion() error {
	var completion C.struct_hdtx_completion
	err := spinUntil(func() (bool, error) { return bool(C.hdtx_next_completion(q.c.cq, &completion)), nil })
	if completion.failed {
		return errors.New("a loopback request failed")
	}
	return err
}

func (e *emulator) ring() error { return e.Ring() }

func (e *emulator) advance(arrived uint64) (uint64, error) {
	for ; e.arrived < arrived; e.arrived++ {
		e.Arrived()
	}
	err := e.Run()
	return e.Finished(), err
}

func (e *emulator) Copy(to, from uint64, length uint32) error {
	region := &e.site.region
	source := e.site.pieces[from>>region.PieceShift].local(int(from&(1<<region.PieceShift-1)), length)
	return check("post", C.hdtx_post_one(e.qp, C.HDTX_WRITE, source, cSegment(region.Segment(to, length)), 0))
}

// FetchAdd ends every chain, and waits. So none is running when advance returns.
func (e *emulator) FetchAdd(at, addend uint64) (uint64, error) {
	err := check("post", C.hdtx_post_one(e.qp, C.HDTX_FETCH_ADD, e.result.local(0, 8), cSegment(e.site.region.Segment(at, 8)), C.uint64_t(addend)))
	if err == nil {
		err = e.queue.awaitCompletion()
	}
	return binary.LittleEndian.Uint64(e.result.bytes), err
}

func (e *emulator) close() {
	if e.qp != nil {
		C.hdtx_destroy_qp(e.qp)
	}
	if e.result != nil {
		e.result.free()
	}
	if e.queue != nil {
		e.queue.close()
	}
}
