package memnode

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/fabric/tcp"
	"github.com/hdtx/hdtx/internal/journal/journaltest"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/persist"
	"github.com/hdtx/hdtx/internal/redo"
)

const secret = "a secret for the tests"

var (
	ctx       = context.Background()
	throwAway = Options{Size: layout.MinData, Durability: persist.Memory}
	patient   = control.Heartbeat{Timeout: time.Minute}
)

// must stops the test on an error, with a panic so that it can wrap a call.
func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func errOf[T any](_ T, err error) error { return err }

func wantError(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got %v, want %v", err, want)
	}
}

func wantRefusal(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, want %q", err, text)
	}
}

func wantRings(t *testing.T, n *Node, want ...int) {
	t.Helper()
	if got := n.Info().Rings; !slices.Equal(got, want) {
		t.Fatalf("rings %v, want %v", got, want)
	}
}

func wantEvent(t *testing.T, c control.Node, kind control.EventKind, epoch uint64) {
	t.Helper()
	if got := <-c.Events(); got.Kind != kind || got.Epoch != epoch {
		t.Fatalf("event %+v, want kind %d in epoch %d", got, kind, epoch)
	}
}

func start(t *testing.T, o Options) *Node {
	n := must(Open(o))
	t.Cleanup(n.Kill)
	return n
}

func simulated(fs *journaltest.FS) Options {
	return Options{Dir: "d", Size: layout.MinData, FS: fs, Manual: true}
}

// admit fences the node to its next epoch and opens a session.
func admit(n *Node, workers int, revoke func()) (control.Node, fabric.Session) {
	c, epoch := n.Connect(), n.Info().Epoch+1
	must(c.Fence(ctx, epoch))
	return c, must(n.Host().Admit(must(c.Attach(ctx, epoch, workers))[0].Token, revoke))
}

func TestControl(t *testing.T) {
	for name, secret := range map[string]string{"in process": "", "plain": "", "tls": secret} {
		t.Run(name, func(t *testing.T) {
			n := start(t, throwAway)
			connect := n.Connect
			if name != "in process" {
				check(n.Listen(ListenOptions{Secret: secret, Heartbeat: patient}))
				connect = func() control.Node {
					return must(control.Dial(ctx, n.Addr(), control.Options{Secret: secret, Heartbeat: patient}))
				}
			}
			testControl(t, n, connect(), connect())
		})
	}
}

func testControl(t *testing.T, n *Node, a, b control.Node) {
	must(b.Info(ctx))
	wantError(t, errOf(a.Attach(ctx, 0, 1)), control.ErrDirty)
	must(a.Fence(ctx, 1))
	wantEvent(t, b, control.Fenced, 1)
	wantError(t, errOf(a.Attach(ctx, 2, 1)), control.ErrDirty)
	wantError(t, errOf(a.Attach(ctx, 1, 33)), control.ErrNoRings)
	wantRefusal(t, errOf(a.Attach(ctx, 1, -1)), "cannot attach")

	revoked := 0
	revoke := func() { revoked++ }
	grants := must(a.Attach(ctx, 1, 2))
	must(n.Host().Admit(grants[0].Token, revoke))
	wantError(t, errOf(n.Host().Admit(grants[0].Token, revoke)), errToken)
	check(a.Detach(ctx, 1))
	wantRings(t, n)
	wantError(t, errOf(n.Host().Admit(grants[1].Token, revoke)), errToken)
	if info := must(b.Info(ctx)); revoked != 1 || info.Dirty {
		t.Fatalf("after Detach: %d revoked, %+v", revoked, info)
	}

	must(a.Attach(ctx, 1, 2))
	grants = must(b.Attach(ctx, 1, 2))
	must(n.Host().Admit(grants[0].Token, revoke))
	check(a.Close())
	wantEvent(t, b, control.Dirty, 1)
	wantError(t, errOf(a.Info(ctx)), control.ErrClosed)
	wantError(t, errOf(b.Attach(ctx, 1, 0)), control.ErrDirty)
	lock := &n.Host().Region()[layout.OverflowLock]
	*lock = 1
	if info := must(b.Fence(ctx, 1)); !info.Dirty || *lock != 1 || n.Stats().Fences != 1 {
		t.Fatalf("a fence to the same epoch changed something: %+v", info)
	}
	if info := must(b.Fence(ctx, 2)); info.Dirty || n.Info().Epoch != 2 || *lock != 0 || revoked != 2 {
		t.Fatalf("after the fence: %d revoked, lock %d, %+v", revoked, *lock, info)
	}
	wantEvent(t, b, control.Fenced, 2)
	wantError(t, errOf(n.Host().Admit(grants[1].Token, revoke)), errToken)
	wantError(t, errOf(b.Fence(ctx, 1)), control.ErrStale)
	wantError(t, b.Detach(ctx, 1), control.ErrStale)
	wantError(t, b.FreeRings(ctx, 1, nil), control.ErrStale)
	must(b.Attach(ctx, 2, 1))
	check(b.FreeRings(ctx, 2, []int{1}))
	wantRings(t, n, 1, 4)
	wantRefusal(t, b.Zero(ctx, 2, 0, 8), "cannot zero")
	wantRefusal(t, b.Zero(ctx, 2, n.Info().Region.Pool(), 1<<64-1), "cannot zero")

	check(n.Close())
	wantEvent(t, b, control.Broken, 0)
	wantError(t, errOf(b.Info(ctx)), control.ErrClosed)
}

func TestRingsAndEpochSurvivePowerLoss(t *testing.T) {
	fs := journaltest.New(1)
	n := start(t, simulated(fs))
	reboot := func() {
		fs.PowerLoss()
		n.Kill()
		n = start(t, simulated(fs))
	}
	c, session := admit(n, 3, func() {})
	id, answered := n.Info().ID, 0
	for _, slot := range []int{0, 2} {
		offset := n.Info().Region.Ring(slot)
		redo.Header{Epoch: 1, Session: 9}.Put(n.Host().Region()[offset:])
		session.Receive(persist.AppendRange(nil, offset, redo.RingHeaderSize), func(err error) { check(err); answered++ })
	}
	if answered != 0 || n.Pending() != 2 {
		t.Fatal("a Send was answered before its sync")
	}
	must(c.Fence(ctx, 5))
	reboot()
	if info := n.Info(); answered != 2 || info.ID != id || info.Epoch != 5 || !info.Dirty {
		t.Fatalf("%d answered, %+v", answered, info)
	}
	wantRings(t, n, 0, 2)
	check(n.Connect().FreeRings(ctx, 5, []int{2}))
	reboot()
	wantRings(t, n, 2)
}

func TestFailedSyncIsFatal(t *testing.T) {
	for _, manual := range []bool{true, false} {
		fs := journaltest.New(1)
		o := simulated(fs)
		o.Manual = manual
		n, revoked, answers := start(t, o), make(chan struct{}), make(chan error, 1)
		c, session := admit(n, 1, func() { close(revoked) })
		fs.FailSyncs(true)
		session.Receive(persist.AppendRange(nil, n.Info().Region.Pool(), 8), func(err error) { answers <- err })
		if manual {
			wantError(t, n.Commit(), syscall.EIO)
		}
		wantError(t, <-answers, syscall.EIO)
		<-n.Done()
		<-revoked
		wantEvent(t, c, control.Fenced, 1)
		wantEvent(t, c, control.Broken, 0)
		wantError(t, n.Close(), syscall.EIO)
	}
}

func TestTCPFabricOnTheControlPort(t *testing.T) {
	for _, secret := range []string{"", secret} {
		t.Run(fmt.Sprint("tls=", secret != ""), func(t *testing.T) {
			o := Options{Dir: t.TempDir(), Size: layout.MinData}
			n := start(t, o)
			check(n.Listen(ListenOptions{Secret: secret, Heartbeat: patient}))
			c := must(control.Dial(ctx, n.Addr(), control.Options{Secret: secret, Heartbeat: patient}))
			info := must(c.Fence(ctx, 1))
			endpoint := tcp.NewEndpoint(tcp.Options{Dial: control.DataDialer(secret)})
			defer func() { check(errors.Join(endpoint.Close(), c.Close())) }()
			conn := must(endpoint.Connect(ctx, info.DataAddr, must(c.Attach(ctx, 1, 1))[0].Token))
			buffer, pool := must(endpoint.Alloc(4096)), info.Region.Pool()
			copy(buffer.Bytes, persist.AppendRange([]byte("keptlost"), pool, 4))
			conn.Post([]fabric.Request{
				{Op: fabric.Write, Buffer: buffer.ID, Remote: pool, Length: 8},
				{Op: fabric.Send, Buffer: buffer.ID, Local: 8, Length: persist.ItemSize},
			})
			for endpoint.Poll(); conn.Progress().Answered == 0; endpoint.Poll() {
				check(conn.Progress().Err)
				endpoint.Wait(time.Second)
			}
			must(c.Fence(ctx, 2))
			for endpoint.Poll(); conn.Progress().Err == nil; endpoint.Poll() {
				endpoint.Wait(time.Second)
			}
			n.Kill()
			if got := string(start(t, o).Host().Region()[pool:][:8]); got != "kept\x00\x00\x00\x00" {
				t.Fatalf("the pool starts with %q", got)
			}
		})
	}
}
