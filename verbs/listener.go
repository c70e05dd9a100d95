//go:build cgo && linux

package verbs

// #include "bridge.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/offload"
)

// eventRetry is the pause after a failure to read an event.
const eventRetry = 10 * time.Millisecond

// Listener serves a host's region. The device carries out Reads, Writes and
// atomics alone; the listener's goroutines run only for connections and Sends.
type Listener struct {
	host   fabric.Host
	addr   netip.AddrPort
	events *eventChannel
	id     *C.struct_rdma_cm_id
	domain *domain

	pieces    []*registered
	welcome   welcome // all but the directory's place, which is each connection's own
	directory []byte
	site      chainSite
	offer     offload.Offer

	stop      context.CancelFunc
	running   sync.WaitGroup
	closeOnce sync.Once

	mu       sync.Mutex
	sessions map[C.uintptr_t]*session // by the tag of their id
}

// Listen registers the host's region and accepts connections at addr, which is host:port.
//
// Atomics are atomic only within one device, so a listener serves one: the device that
// has the address or, for a wildcard, the one that has [LocalAddress].
// The region must stay mapped until Close has returned.
func Listen(addr string, host fabric.Host) (*Listener, error) {
	return listen(addr, host, tuning{pieceShift: maxPieceShift})
}

// tuning holds what tests vary to reach the paths of large regions and other devices.
type tuning struct {
	pieceShift uint8
	pciAtomics bool
}

func listen(addr string, host fabric.Host, tuning tuning) (*Listener, error) {
	if err := available(); err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	l := &Listener{host: host, stop: stop, sessions: make(map[C.uintptr_t]*session)}
	err := l.bind(ctx, addr)
	if err == nil {
		err = l.registerRegion(tuning)
	}
	if err == nil {
		err = check("listen", C.hdtx_listen(l.id))
	}
	if err != nil {
		_ = l.Close()
		return nil, fmt.Errorf("listen on %s over RDMA: %w", addr, err)
	}
	l.running.Go(func() { l.dispatch(ctx) })
	return l, nil
}

func (l *Listener) bind(ctx context.Context, addr string) error {
	wanted, err := lookUp(ctx, addr)
	if err != nil {
		return err
	}
	if l.events, err = newEventChannel(); err != nil {
		return err
	}
	l.id, err = l.events.bind(wanted)
	if errors.Is(err, unix.ENODEV) || errors.Is(err, unix.EADDRNOTAVAIL) {
		return explainWrongAddress()
	} else if err != nil {
		return err
	}
	binding := C.hdtx_binding_of(l.id)
	l.addr = netip.AddrPortFrom(wanted.Addr(), uint16(binding.ip_port))
	if binding.context == nil {
		if !wanted.Addr().IsUnspecified() {
			return explainWrongAddress()
		}
		if _, binding.context, err = firstActiveAddress(); err != nil {
			return err
		}
	}
	l.domain, err = newDomain(binding.context)
	return err
}

func explainWrongAddress() error {
	ip, _, err := firstActiveAddress()
	if err != nil {
		return err
	}
	return fmt.Errorf("no RDMA device has that address; one has %v", ip)
}

func (l *Listener) registerRegion(tuning tuning) error {
	region := l.host.Region()
	l.welcome = welcome{
		Size:       uint64(len(region)),
		PieceShift: tuning.pieceShift,
		PCIAtomics: tuning.pciAtomics || bool(l.domain.device.pci_atomics),
		SoftRoCE:   bool(l.domain.device.is_softroce),
	}
	if err := l.welcome.validate(); err != nil {
		return err
	}
	var keys []uint32
	for bytes := range slices.Chunk(region, 1<<tuning.pieceShift) {
		piece, err := l.domain.register(bytes, remoteAccess)
		if err != nil {
			return err
		}
		l.pieces = append(l.pieces, piece)
		keys = append(keys, uint32(piece.keys.rkey))
	}
	l.welcome.Base = uint64(l.pieces[0].address(0))
	l.directory = encodeDirectory(keys)
	l.probeChains(keys)
	return nil
}

// dispatch starts a session for each request, and ends those whose initiator has gone.
func (l *Listener) dispatch(ctx context.Context) {
	var lastTag C.uintptr_t
	for ctx.Err() == nil {
		event, err := l.events.next(ctx)
		if err != nil {
			// The event stays queued, or concerns one connection, which then times out.
			select {
			case <-ctx.Done():
			case <-time.After(eventRetry):
			}
			continue
		}
		l.mu.Lock()
		switch event.kind {
		case C.HDTX_EVENT_REQUEST:
			lastTag++
			l.startSession(ctx, lastTag, event)
		case C.HDTX_EVENT_ADVANCED:
		default:
			if s := l.sessions[event.tag]; s != nil {
				s.end()
			}
		}
		l.mu.Unlock()
	}
}

// startSession needs l.mu.
func (l *Listener) startSession(ctx context.Context, tag C.uintptr_t, request *C.struct_hdtx_event) {
	C.hdtx_tag_id(request.request, tag)
	ctx, end := context.WithCancel(ctx)
	s := &session{listener: l, id: request.request, end: end, released: make(chan struct{})}
	l.sessions[tag] = s
	l.running.Go(func() {
		s.run(ctx, privateData(request))
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.sessions, tag)
	})
}

// Addr returns the address that the listener holds, with the port that was chosen for port 0.
func (l *Listener) Addr() string { return l.addr.String() }

// Close breaks every connection and deregisters the region. It waits for calls
// of Admit and Receive to return, so neither may call it.
func (l *Listener) Close() error {
	l.closeOnce.Do(func() {
		l.stop()
		l.running.Wait()
		if l.id != nil {
			C.hdtx_destroy_id(l.id)
		}
		if l.events != nil {
			l.events.close()
		}
		for _, piece := range l.pieces {
			piece.deregister()
		}
		if l.domain != nil {
			l.domain.close()
		}
	})
	return nil
}
