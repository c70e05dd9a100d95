//go:build cgo && linux

package verbs

// #include "chains.h"
import "C"

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/hdtx/hdtx/offload"
)

// selfTestChains takes every queue's 16-bit index past its end.
const selfTestChains = 1<<16 + offload.Depth

// Offer says who can run release chains for this listener's connections.
func (l *Listener) Offer() offload.Offer { return l.offer }

// probeChains finds out what to offer. The card runs chains only if it has just done so correctly.
func (l *Listener) probeChains(keys []uint32) {
	l.site = chainSite{domain: l.domain, region: l.welcome.region(keys), pieces: l.pieces}
	if err := l.site.findPath(l.addr.Addr()); err != nil {
		l.offer.Obstacle = fmt.Sprintf("the device %s cannot reach itself: %v", l.domain.name(), err)
		return
	}
	_, err := l.site.describeCard()
	if err == nil {
		err = l.site.selfTest(offload.NIC, selfTestChains)
	}
	if l.offer = (offload.Offer{Emulated: true, NIC: err == nil}); err != nil {
		l.offer.Obstacle = fmt.Sprintf("the device %s cannot run chains: %v", l.domain.name(), err)
	}
}

func (site *chainSite) findPath(ip netip.Addr) (err error) {
	if ip.IsUnspecified() {
		if ip, _, err = firstActiveAddress(); err != nil {
			return err
		}
	}
	var found C.struct_hdtx_path
	gid := ip.As16()
	if err := check("find the GID of "+ip.String(), C.hdtx_find_path(site.domain.context, site.domain.device.ports, (*C.uint8_t)(&gid[0]), &found)); err != nil {
		return err
	}
	site.path = offload.Path{
		Port: uint8(found.port), MTU: uint8(found.mtu), LID: uint16(found.lid), Ethernet: bool(found.ethernet), GIDIndex: uint8(found.gid_index), GID: gid,
	}
	links, err := net.Interfaces()
	for _, link := range links {
		addrs, _ := link.Addrs() // One that has just gone is not the listener's.
		if slices.ContainsFunc(addrs, func(a net.Addr) bool { n, ok := a.(*net.IPNet); return ok && n.IP.Equal(gid[:]) }) {
			copy(site.path.MAC[:], link.HardwareAddr)
		}
	}
	return err
}

// The self-test's region has a count, and then for each chain of a batch a patch, a source and a target.
const (
	trialSlot    = 256
	trialPatches = trialSlot
	trialSources = trialPatches + offload.Batch*trialSlot
	trialTargets = trialSources + offload.Batch*trialSlot
	trialSize    = trialTargets + offload.Batch*trialSlot
	// trialPause gives a chain that must not run the time to do so.
	trialPause = 2 * time.Millisecond
)

// trial is a chain connection from a queue pair to itself, on scratch memory.
type trial struct {
	site   chainSite
	memory *registered
	sent   *completionQueue
	set    *chainSet
	count  uint64
}

// selfTest runs at least so many chains, and checks that each runs when it should and only then.
func (site *chainSite) selfTest(mode offload.Mode, chains uint64) error {
	return site.withTrial(mode, func(t *trial) error {
		if err := t.run(chains); err != nil {
			return fmt.Errorf("self-test, after %d chains: %w", t.count, err)
		}
		return nil
	})
}

func (site *chainSite) withTrial(mode offload.Mode, use func(*trial) error) (err error) {
	t := &trial{site: chainSite{domain: site.domain, path: site.path}}
	if t.memory, err = site.domain.alloc(trialSize, remoteAccess); err != nil {
		return err
	}
	defer t.memory.free()
	t.site.pieces = []*registered{t.memory}
	t.site.region = offload.Region{Base: uint64(t.memory.address(0)), Size: trialSize, PieceShift: maxPieceShift, Keys: []uint32{uint32(t.memory.keys.rkey)}}
	if t.sent, err = site.domain.newCompletionQueue(offload.Batch); err != nil {
		return err
	}
	defer t.sent.close()
	t.set, err = t.site.newChainSet(mode, 0)
	defer t.set.close()
	if err != nil {
		return err
	}
	if t.set.qp, err = t.site.newLoopback(t.sent, offload.Batch, t.set.arrivals, offload.Depth); err != nil {
		return err
	}
	defer C.hdtx_destroy_qp(t.set.qp)
	return use(t)
}

func (t *trial) run(chains uint64) error {
	if err := t.set.refill(); err != nil {
		return err
	}
	time.Sleep(trialPause)
	if _, err := t.set.executor.advance(0); err != nil || t.counted() != 0 {
		return errors.Join(errors.New("the chains did not wait for their patches"), err)
	}
	for t.count < chains {
		if err := t.runBatch(); err != nil {
			return err
		}
	}
	before := bytes.Clone(t.memory.bytes)
	if err := check("break the connection", C.hdtx_fail_qp(t.set.qp)); err != nil {
		return err
	}
	if time.Sleep(trialPause); !bytes.Equal(before, t.memory.bytes) {
		return errors.New("breaking the connection changed the region")
	}
	return nil
}

func (t *trial) counted() uint64 { return binary.LittleEndian.Uint64(t.memory.bytes) }

func (t *trial) runBatch() error {
	region := t.memory.bytes
	for at := 0; at < offload.Batch*trialSlot; at += trialSlot {
		for word := at; word < at+trialSlot; word += 8 {
			binary.LittleEndian.PutUint64(region[trialSources+word:], t.count<<32|uint64(word+1))
		}
		t.site.region.Patch(region[trialPatches+at:], uint64(trialTargets+at), uint64(trialSources+at), trialSlot)
		patch := t.memory.local(trialPatches+at, offload.PatchSize)
		if err := check("post", C.hdtx_post_one(t.set.qp, C.HDTX_SEND, patch, C.struct_hdtx_segment{}, 0)); err != nil {
			return err
		}
	}
	for range offload.Batch {
		if err := t.sent.awaitCompletion(); err != nil {
			return err
		}
	}
	want := t.count + offload.Batch
	if err := spinUntil(func() (_ bool, err error) {
		if t.set.mode == offload.Emulated { // A card must get there with no help.
			err = t.set.advance()
		}
		return t.counted() >= want, err
	}); err != nil {
		return fmt.Errorf("%w; the count is %#x", err, t.counted())
	}
	if t.counted() != want || !bytes.Equal(region[trialSources:trialTargets], region[trialTargets:]) {
		return fmt.Errorf("the count is %#x and should be %#x, or a chain was counted without its copy", t.counted(), want)
	}
	t.count = want
	return t.set.advance()
}
