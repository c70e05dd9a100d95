//go:build cgo && linux

package verbs

// #include "bridge.h"
import "C"

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// descriptor lets a goroutine sleep on a library's file descriptor in Go's poller, holding no thread.
type descriptor struct {
	file *os.File
	raw  syscall.RawConn
}

// newDescriptor makes fd non-blocking and watches a duplicate, since the library closes its own.
func newDescriptor(fd C.int) (*descriptor, error) {
	if err := unix.SetNonblock(int(fd), true); err != nil {
		return nil, fmt.Errorf("watch RDMA channel: %w", err)
	}
	duplicate, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("watch RDMA channel: %w", err)
	}
	d := &descriptor{file: os.NewFile(uintptr(duplicate), "RDMA channel")}
	if d.raw, err = d.file.SyscallConn(); err != nil {
		d.close()
		return nil, fmt.Errorf("watch RDMA channel: %w", err)
	}
	return d, nil
}

// await calls done at once and whenever the descriptor turns readable, until it returns true or ctx ends.
func (d *descriptor) await(ctx context.Context, done func(uintptr) bool) error {
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		d.interrupt()
		close(interrupted)
	})
	err := d.raw.Read(done)
	if stop() {
		return err
	}
	<-interrupted
	_ = d.file.SetReadDeadline(time.Time{}) // the next sleeper has a context of its own
	if err != nil {
		return context.Cause(ctx)
	}
	return nil
}

// interrupt ends a sleep from any goroutine, without a system call. It does nothing after close.
func (d *descriptor) interrupt() { _ = d.file.SetReadDeadline(time.Unix(1, 0)) }

func (d *descriptor) close() { _ = d.file.Close() }

// completionQueue is a completion queue that a goroutine can sleep on.
type completionQueue struct {
	c     C.struct_hdtx_cq
	ready *descriptor
}

func (d *domain) newCompletionQueue(size int) (*completionQueue, error) {
	q := new(completionQueue)
	if err := q.watch(C.hdtx_create_cq(d.context, C.int(size), &q.c)); err != nil {
		return nil, err
	}
	return q, nil
}

// watch takes the result of creating the queue. After an error there is nothing to close.
func (q *completionQueue) watch(created C.int) error {
	err := checkPinning("create completion queue", created)
	if err != nil {
		return err
	}
	if q.ready, err = newDescriptor(q.c.fd); err != nil {
		C.hdtx_destroy_cq(&q.c)
	}
	return err
}

// arm makes the next completion wake whoever sleeps on ready.
func (q *completionQueue) arm() { C.hdtx_arm_cq(&q.c) }

func (q *completionQueue) close() {
	q.ready.close()
	C.hdtx_destroy_cq(&q.c)
}

// eventChannel carries the connection manager's events for the ids made on it.
type eventChannel struct {
	c     *C.struct_rdma_event_channel
	ready *descriptor
}

func newEventChannel() (*eventChannel, error) {
	var channel *C.struct_rdma_event_channel
	var fd C.int
	if err := check("open the RDMA connection manager (is rdma_ucm loaded?)", C.hdtx_create_channel(&channel, &fd)); err != nil {
		return nil, err
	}
	ready, err := newDescriptor(fd)
	if err != nil {
		C.hdtx_destroy_channel(channel)
		return nil, err
	}
	return &eventChannel{c: channel, ready: ready}, nil
}

func (ch *eventChannel) newID() (*C.struct_rdma_cm_id, error) {
	var id *C.struct_rdma_cm_id
	err := check("create RDMA id", C.hdtx_create_id(ch.c, &id))
	return id, err
}

// bind returns a new id that holds a local address.
func (ch *eventChannel) bind(addr netip.AddrPort) (*C.struct_rdma_cm_id, error) {
	id, err := ch.newID()
	if err != nil {
		return nil, err
	}
	if err := check("bind", C.hdtx_bind(id, cAddress(addr))); err != nil {
		C.hdtx_destroy_id(id)
		return nil, err
	}
	return id, nil
}

// next waits for an event that matters.
func (ch *eventChannel) next(ctx context.Context) (*C.struct_hdtx_event, error) {
	event := new(C.struct_hdtx_event)
	var number C.int
	err := ch.ready.await(ctx, func(uintptr) bool {
		for {
			number = C.hdtx_next_event(ch.c, event)
			if unix.Errno(number) != unix.EINTR && (number != 0 || event.kind != C.HDTX_EVENT_IGNORED) {
				return unix.Errno(number) != unix.EAGAIN
			}
		}
	})
	if err != nil {
		return nil, err
	}
	return event, check("read RDMA event", number)
}

// close needs every id of the channel to have been destroyed.
func (ch *eventChannel) close() {
	ch.ready.close()
	C.hdtx_destroy_channel(ch.c)
}

func privateData(event *C.struct_hdtx_event) []byte {
	return unsafe.Slice((*byte)(&event.data[0]), len(event.data))
}

// lookUp resolves host:port, preferring IPv4. An empty host is the IPv4 wildcard.
func lookUp(ctx context.Context, addr string) (netip.AddrPort, error) {
	host, service, err := net.SplitHostPort(addr)
	if err != nil {
		return netip.AddrPort{}, err
	}
	port, err := net.DefaultResolver.LookupPort(ctx, "tcp", service)
	if err != nil {
		return netip.AddrPort{}, err
	}
	ip := netip.IPv4Unspecified()
	if host != "" {
		found, err := net.DefaultResolver.LookupIPAddr(ctx, host)
		if err != nil {
			return netip.AddrPort{}, err
		}
		for i, candidate := range found {
			if parsed, _ := netip.AddrFromSlice(candidate.IP); i == 0 || !ip.Is4() && parsed.Unmap().Is4() {
				ip = parsed.Unmap().WithZone(candidate.Zone)
			}
		}
	}
	return netip.AddrPortFrom(ip, uint16(port)), nil
}

func cAddress(addr netip.AddrPort) C.struct_hdtx_address {
	c := C.struct_hdtx_address{port: C.uint16_t(addr.Port()), is_ipv4: C.bool(addr.Addr().Is4())}
	for i, b := range addr.Addr().AsSlice() {
		c.ip[i] = C.uint8_t(b)
	}
	if zone := addr.Addr().Zone(); zone != "" {
		if link, err := net.InterfaceByName(zone); err == nil {
			c.zone = C.uint32_t(link.Index)
		}
	}
	return c
}
