//go:build cgo && linux

package verbs

// #include "bridge.h"
import "C"

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync/atomic"
	"unsafe"
)

// Available returns nil if this host has an active RDMA port with atomics.
// Otherwise its error wraps [ErrUnavailable] and says what to install or load.
func Available() error {
	devices, err := Devices()
	if err != nil {
		return err
	}
	if slices.ContainsFunc(devices, func(d Device) bool { return d.State == "active" && d.Atomics != "none" }) {
		return nil
	}
	first := devices[0]
	return fmt.Errorf("%w: no port is both active and capable of atomics (%s port %d is %s, atomics: %s); see `rdma link`",
		ErrUnavailable, first.Name, first.Port, first.State, first.Atomics)
}

var wasAvailable atomic.Bool

// available is Available, but remembers success: reading every GID table is too slow for each reconnection.
func available() error {
	if wasAvailable.Load() {
		return nil
	}
	err := Available()
	wasAvailable.Store(err == nil)
	return err
}

// Devices lists the ports of this host's RDMA devices. If there is none, its error says why.
func Devices() ([]Device, error) {
	if err := load(); err != nil {
		return nil, err
	}
	var count C.int
	list := C.hdtx_list_devices(&count)
	if list == nil {
		return nil, explainNoDevice()
	}
	defer C.hdtx_free_devices(list)
	var devices []Device
	for _, context := range unsafe.Slice(list, count) {
		ports, err := describe(context)
		if err != nil {
			return nil, err
		}
		devices = append(devices, ports...)
	}
	if len(devices) == 0 {
		return nil, explainNoDevice()
	}
	return devices, nil
}

func explainNoDevice() error {
	known, _ := os.ReadDir("/sys/class/infiniband")
	switch {
	case C.hdtx_count_devices() > 0:
		return fmt.Errorf("%w: the RDMA device cannot be opened; run `modprobe rdma_ucm`, "+
			"and give this user access to /dev/infiniband", ErrUnavailable)
	case len(known) > 0:
		return fmt.Errorf("%w: the kernel has the RDMA device %s but libibverbs does not see it; install ibverbs-providers, "+
			"run `modprobe -a ib_uverbs rdma_ucm`, and pass /dev/infiniband to a container", ErrUnavailable, known[0].Name())
	}
	return fmt.Errorf("%w: this host has no RDMA device; load the NIC's driver (such as mlx5_ib), or make a SoftRoCE device "+
		"with `modprobe -a rdma_rxe rdma_ucm && rdma link add rxe0 type rxe netdev INTERFACE`", ErrUnavailable)
}

func describe(context *C.struct_ibv_context) ([]Device, error) {
	var device C.struct_hdtx_device
	if err := check("query RDMA device", C.hdtx_query_device(context, &device)); err != nil {
		return nil, err
	}
	var ports []Device
	for number := C.int(1); number <= device.ports; number++ {
		var port C.struct_hdtx_port
		if err := check("query RDMA port", C.hdtx_query_port(context, number, &port)); err != nil {
			return nil, err
		}
		var gids []string
		for index := range port.gids {
			var gid [16]byte
			if !C.hdtx_query_gid(context, number, index, (*C.uint8_t)(&gid[0])) {
				continue
			}
			// RoCE lists an address once for each protocol version.
			if text := netip.AddrFrom16(gid).Unmap().String(); !slices.Contains(gids, text) {
				gids = append(gids, text)
			}
		}
		ports = append(ports, Device{
			Name:      C.GoString(device.name),
			Port:      int(number),
			State:     C.GoString(port.state),
			LinkLayer: C.GoString(port.link_layer),
			MTU:       int(port.mtu),
			GIDs:      gids,
			Atomics:   C.GoString(device.atomics),
		})
	}
	return ports, nil
}

// LocalAddress returns an IP address of this host, without a port, that belongs to an active RDMA port.
func LocalAddress() (string, error) {
	if err := Available(); err != nil {
		return "", err
	}
	ip, _, err := firstActiveAddress()
	if err != nil {
		return "", err
	}
	return ip.String(), nil
}

// firstActiveAddress tries IPv4 before IPv6. Loopback comes first, but only an emulated device has it.
func firstActiveAddress() (netip.Addr, *C.struct_ibv_context, error) {
	assigned, err := net.InterfaceAddrs()
	if err != nil {
		return netip.Addr{}, nil, err
	}
	var ips []netip.Addr
	for _, addr := range assigned {
		if prefix, err := netip.ParsePrefix(addr.String()); err == nil && !prefix.Addr().IsLinkLocalUnicast() {
			ips = append(ips, prefix.Addr())
		}
	}
	slices.SortStableFunc(ips, func(a, b netip.Addr) int { return a.BitLen() - b.BitLen() })
	events, err := newEventChannel()
	if err != nil {
		return netip.Addr{}, nil, err
	}
	defer events.close()
	for _, ip := range ips {
		id, err := events.bind(netip.AddrPortFrom(ip, 0))
		if err != nil {
			continue
		}
		binding := C.hdtx_binding_of(id)
		C.hdtx_destroy_id(id)
		var port C.struct_hdtx_port
		if binding.context != nil && C.hdtx_query_port(binding.context, binding.device_port, &port) == 0 && port.active {
			return ip, binding.context, nil
		}
	}
	return netip.Addr{}, nil, fmt.Errorf("%w: no active RDMA port has an IP address; "+
		"give one to the interface that `rdma link` names, or to IPoIB on InfiniBand", ErrUnavailable)
}

// domain is a protection domain, which holds all the memory and connections of one endpoint or listener.
type domain struct {
	context *C.struct_ibv_context
	device  C.struct_hdtx_device
	pd      *C.struct_ibv_pd
}

func newDomain(context *C.struct_ibv_context) (*domain, error) {
	if context == nil {
		return nil, errors.New("no RDMA device has that address")
	}
	d := &domain{context: context}
	if err := check("query RDMA device", C.hdtx_query_device(context, &d.device)); err != nil {
		return nil, err
	}
	if !d.device.has_atomics {
		return nil, fmt.Errorf("%w: the device %s has no atomics", ErrUnavailable, d.name())
	}
	if err := check("allocate protection domain", C.hdtx_alloc_pd(context, &d.pd)); err != nil {
		return nil, err
	}
	return d, nil
}

func (d *domain) name() string { return C.GoString(d.device.name) }

func (d *domain) close() { C.hdtx_free_pd(d.pd) }
