//go:build cgo && linux

package verbs

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"regexp"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/fabric/fabrictest"
)

func TestVerbsDevicesIncludeTheLocalAddress(t *testing.T) {
	ip := localAddress(t)
	devices, err := Devices()
	must(t, err)
	if !slices.ContainsFunc(devices, func(d Device) bool {
		hasAddress := d.LinkLayer == "InfiniBand" || slices.Contains(d.GIDs, ip)
		return hasAddress && d.Name != "" && d.State == "active" && d.MTU >= 256 && d.Atomics != "none"
	}) {
		t.Fatalf("no usable port has %s: %+v", ip, devices)
	}
}

func TestWithoutADeviceEveryCallSaysWhy(t *testing.T) {
	reason := Available()
	if reason == nil {
		t.Skip("this host has an RDMA device")
	}
	_, fromEndpoint := NewEndpoint(Options{})
	_, fromListen := Listen("127.0.0.1:0", nil)
	_, fromAddress := LocalAddress()
	for _, err := range []error{reason, fromEndpoint, fromListen, fromAddress} {
		if !errors.Is(err, ErrUnavailable) || err.Error() != reason.Error() {
			t.Errorf("got %v, want %v", err, reason)
		}
	}
}

func TestFailureToPinNamesTheLimit(t *testing.T) {
	var saved unix.Rlimit
	must(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &saved))
	defer func() { must(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &saved)) }()
	must(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 64 << 10, Max: saved.Max}))
	const enomem = 12
	wantError(t, checkPinning("register", enomem), "only 64 KiB may be locked: raise `ulimit -l`")
}

func TestVerbsConnectSaysWhyItFailed(t *testing.T) {
	l := serve(t, fabrictest.NewHost(t, regionSize), standard)
	e := newEndpoint(t, Options{})
	_, err := e.Connect(t.Context(), l.Addr(), fabric.Token{})
	wantError(t, err, `refused the connection: "unknown token"`)
	_, err = e.Connect(t.Context(), localAddress(t), fabrictest.Token)
	wantError(t, err, "address "+localAddress(t))
	_, err = Listen(l.Addr(), fabrictest.NewHost(t, regionSize))
	wantError(t, err, "address already in use")
	must(t, l.Close())
	_, err = e.Connect(t.Context(), l.Addr(), fabrictest.Token)
	wantError(t, err, "is a memory node listening there?")
}

func TestVerbsConnectToASilentNodeEnds(t *testing.T) {
	host := gatedHost{Host: fabrictest.NewHost(t, regionSize), admitGate: make(chan struct{})}
	l := serve(t, host, standard)
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	e := newEndpoint(t, Options{})
	_, err := e.Connect(ctx, l.Addr(), fabrictest.Token)
	e.stepTimeout = 100 * time.Millisecond
	_, unbounded := e.Connect(t.Context(), l.Addr(), fabrictest.Token)
	close(host.admitGate)
	wantError(t, unbounded, "did not reply within 100ms")
	if !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("got %v, want the context's error", err)
	}
	c := dial(t, l.Addr(), Options{})
	c.do(c.repeat(fabric.Read, 1)...)
}

func TestVerbsWildcardListener(t *testing.T) {
	ip := localAddress(t)
	l, err := Listen(":0", fabrictest.NewHost(t, regionSize))
	must(t, err)
	defer func() { must(t, l.Close()) }()
	_, port, err := net.SplitHostPort(l.Addr())
	must(t, err)
	c := dial(t, net.JoinHostPort(ip, port), Options{})
	c.do(c.repeat(fabric.Read, 1)...)
	must(t, l.Close())
	c.wantBroken("the node closed the connection")
}

func TestVerbsConnectionLimit(t *testing.T) {
	l := serve(t, fabrictest.NewHost(t, regionSize), tuning{pieceShift: minPieceShift})
	c := dial(t, l.Addr(), Options{})
	c.endpoint.domain.device.max_completions = deepQueue + 2*shallowQueue + 3*window
	for range 2 {
		var err error
		c.conn, err = c.endpoint.connect(t.Context(), l.Addr(), fabrictest.Token)
		must(t, err)
		c.do(c.repeat(fabric.FetchAdd, 3*shallowQueue)...)
	}
	_, err := c.endpoint.Connect(t.Context(), l.Addr(), fabrictest.Token)
	wantError(t, err, "at most 3 connections")
}

func TestVerbsCloseReleasesEverything(t *testing.T) {
	host := fabrictest.NewHost(t, regionSize)
	cycle := func() (held string) {
		l := serve(t, host, standard)
		c := dial(t, l.Addr(), Options{})
		c.do(c.repeat(fabric.Send, 3)...)
		_, err := c.endpoint.Connect(t.Context(), l.Addr(), fabric.Token{})
		wantError(t, err, "refused")
		must(t, c.endpoint.Close())
		must(t, l.Close())
		descriptors, err := os.ReadDir("/proc/self/fd")
		must(t, err)
		status, err := os.ReadFile("/proc/self/status")
		must(t, err)
		return fmt.Sprintf("%d descriptors, %s", len(descriptors), regexp.MustCompile(`VmPin:.*`).Find(status))
	}
	before := cycle()
	for range 3 {
		if after := cycle(); after != before {
			t.Fatalf("the process held %s, and now %s", before, after)
		}
	}
}
