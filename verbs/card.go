//go:build cgo && linux

package verbs

// #include "chains.h"
import "C"

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"unsafe"

	"github.com/hdtx/hdtx/offload"
)

// recordSize keeps each doorbell record in a cache line of its own.
const recordSize = 64

var loadMLX5 = sync.OnceValue(func() error {
	if complaint := C.hdtx_load_mlx5(); complaint != nil {
		return fmt.Errorf("%s; install ibverbs-providers", C.GoString(complaint))
	}
	return nil
})

// card has a ConnectX run chains, on two queue pairs that are each connected to themselves.
type card struct {
	chains   *offload.Chains
	context  *C.struct_ibv_context
	doorbell *C.struct_mlx5dv_devx_uar
	records  *registered
	ends     *C.struct_hdtx_raw_cq // a completion for each chain, and for any failure
	arrived  uint64
	undo     []func()
}

// firmware sends a command through call, and returns the reply.
func firmware(action string, command []byte, replySize int, call func(in unsafe.Pointer, inSize C.size_t, out unsafe.Pointer, outSize C.size_t) C.int) ([]byte, error) {
	reply := make([]byte, replySize)
	if err := check(action, call(unsafe.Pointer(&command[0]), C.size_t(len(command)), unsafe.Pointer(&reply[0]), C.size_t(len(reply)))); err != nil {
		status, syndrome := offload.Refusal(reply)
		return nil, fmt.Errorf("%w (status %#x, syndrome %#x)", err, status, syndrome)
	}
	return reply, nil
}

// describeCard returns why the device cannot run chains, if that shows without trying.
func (site *chainSite) describeCard() (*offload.Card, error) {
	d := site.domain
	if !C.hdtx_is_mellanox(d.context) {
		return nil, errors.New("it is not a ConnectX")
	}
	if err := loadMLX5(); err != nil {
		return nil, err
	}
	if !C.hdtx_is_mlx5(d.context) {
		return nil, errors.New("it is older than ConnectX-4")
	}
	if slices.ContainsFunc(site.pieces, func(r *registered) bool { return r.keys.lkey != r.keys.rkey }) {
		return nil, errors.New("its local and remote keys differ")
	}
	query := func(in unsafe.Pointer, inSize C.size_t, out unsafe.Pointer, outSize C.size_t) C.int {
		return C.hdtx_devx_query(d.context, in, inSize, out, outSize)
	}
	general, err := firmware("query capabilities through DEVX", offload.QueryGeneral(), offload.CapabilitySize, query)
	if err != nil {
		return nil, err
	}
	if !offload.HasCrossChannel(general) {
		return nil, errors.New("its firmware has no WAIT and SEND_EN")
	}
	described := &offload.Card{Path: site.path}
	if site.path.Ethernet {
		if described.RoCE, err = firmware("query RoCE capabilities", offload.QueryRoCE(), offload.CapabilitySize, query); err != nil {
			return nil, err
		}
	}
	var number C.uint32_t
	err = check("find the protection domain's number", C.hdtx_domain_number(d.pd, &number))
	described.Domain = uint32(number)
	return described, err
}

func (site *chainSite) useCard(s *chainSet) error {
	described, err := site.describeCard()
	if err != nil {
		return err
	}
	c := &card{chains: &s.Chains, context: site.domain.context, ends: new(C.struct_hdtx_raw_cq)}
	s.executor = c
	arrivals := new(completionQueue)
	if err := arrivals.watch(C.hdtx_create_awaited_cq(c.context, offload.Depth, &arrivals.c)); err != nil {
		return err
	}
	s.arrivals = arrivals
	var awaited C.struct_hdtx_raw_cq
	if err := check("find the completion queue's number", C.hdtx_expose_cq(arrivals.c.cq, &awaited)); err != nil {
		return err
	}
	s.Arrivals = uint32(awaited.number)

	q, err := c.prepare(site.domain)
	if err != nil {
		return err
	}
	// The control queue is made last, to be destroyed before the one that it enables.
	q.Managed, q.RecordAt = true, recordSize
	if s.Work, err = c.newQueuePair(described, q, s.memory.address(offload.WorkAt)); err != nil {
		return err
	}
	q.Managed, q.RecordAt = false, 0
	s.Control, err = c.newQueuePair(described, q, s.memory.address(offload.ControlAt))
	return err
}

// prepare makes what the two queue pairs share.
func (c *card) prepare(d *domain) (q offload.QueuePair, err error) {
	ends, err := d.newCompletionQueue(2 * offload.QueueBlocks) // A failure flushes every entry.
	if err != nil {
		return q, err
	}
	c.undo = append(c.undo, ends.close)
	if err := check("expose a completion queue", C.hdtx_expose_cq(ends.c.cq, c.ends)); err != nil {
		return q, err
	}
	var doorbell *C.struct_mlx5dv_devx_uar
	var page C.uint32_t
	if err := check("allocate a doorbell", C.hdtx_alloc_doorbell(c.context, &doorbell, &page)); err != nil {
		return q, err
	}
	c.doorbell, c.undo = doorbell, append(c.undo, func() { C.hdtx_free_doorbell(doorbell) })
	if c.records, err = d.alloc(2*recordSize, localAccess); err != nil {
		return q, err
	}
	c.undo = append(c.undo, c.records.free)
	q.CQ, q.Page = uint32(c.ends.number), uint32(page)
	q.Records, err = c.register(c.records.address(0), len(c.records.bytes))
	return q, err
}

func (c *card) register(address C.uintptr_t, size int) (uint32, error) {
	var memory *C.struct_mlx5dv_devx_umem
	var id C.uint32_t
	if err := checkPinning("register a queue through DEVX", C.hdtx_devx_register(c.context, address, C.size_t(size), &memory, &id)); err != nil {
		return 0, err
	}
	c.undo = append(c.undo, func() { C.hdtx_devx_deregister(memory) })
	return uint32(id), nil
}

func (c *card) newQueuePair(described *offload.Card, q offload.QueuePair, queue C.uintptr_t) (number uint32, err error) {
	if q.Queue, err = c.register(queue, offload.QueueSize); err != nil {
		return 0, err
	}
	var object *C.struct_mlx5dv_devx_obj
	reply, err := firmware("create a cross-channel queue pair", described.Create(q), offload.ReplySize,
		func(in unsafe.Pointer, inSize C.size_t, out unsafe.Pointer, outSize C.size_t) C.int {
			return C.hdtx_devx_create(c.context, in, inSize, out, outSize, &object)
		})
	if err != nil {
		return 0, err
	}
	c.undo = append(c.undo, func() { C.hdtx_devx_destroy(object) })
	number = offload.Created(reply)
	for _, command := range described.Connect(number) {
		if _, err := firmware("connect a cross-channel queue pair", command, offload.ReplySize,
			func(in unsafe.Pointer, inSize C.size_t, out unsafe.Pointer, outSize C.size_t) C.int {
				return C.hdtx_devx_modify(object, in, inSize, out, outSize)
			}); err != nil {
			return 0, err
		}
	}
	return number, nil
}

func (c *card) ring() error {
	counter, entry := c.chains.Doorbell()
	C.hdtx_ring_doorbell(c.doorbell, c.records.address(0), C.uint16_t(counter), unsafe.Pointer(&entry[0]))
	return nil
}

func (c *card) advance(arrived uint64) (uint64, error) {
	c.arrived = arrived
	if failure := C.hdtx_drain_raw_cq(c.ends); failure != 0 {
		return 0, fmt.Errorf("a release chain failed with syndrome %#x", uint8(failure))
	}
	// A chain can finish before its patch has been noticed, and its receive's completion still needs room.
	return min(uint64(c.ends.taken), arrived), nil
}

// close lets the chains of known patches end. Destroying the queue pairs stops any other.
func (c *card) close() {
	if c.arrived > 0 {
		_ = spinUntil(func() (bool, error) {
			finished, err := c.advance(c.arrived)
			return finished == c.arrived, err
		})
	}
	for _, undo := range slices.Backward(c.undo) {
		undo()
	}
}
