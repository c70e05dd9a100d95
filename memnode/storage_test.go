package memnode

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/internal/journal"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/persist"
)

func setForTest[T any](t *testing.T, setting *T, value T) {
	former := *setting
	*setting = value
	t.Cleanup(func() { *setting = former })
}

// put durably stores a byte in the pool.
func put(n *Node, offset uint64, value byte) {
	_, session := admit(n, 0, func() {})
	offset += n.Info().Region.Pool()
	n.Host().Region()[offset] = value
	answers := make(chan error, 1)
	session.Receive(persist.AppendRange(nil, offset, 1), func(err error) { answers <- err })
	check(<-answers)
}

func wantByte(t *testing.T, n *Node, offset uint64, want byte) {
	t.Helper()
	if got := n.Host().Region()[n.Info().Region.Pool()+offset]; got != want {
		t.Fatalf("byte %d is %d, want %d", offset, got, want)
	}
}

func TestHugePoolStaysSparseAndGrows(t *testing.T) {
	const size = 64 << 30
	o := Options{Dir: filepath.Join(t.TempDir(), "a", "b"), Size: size}
	n := start(t, o)
	put(n, 0, 1)
	put(n, size-1, 2)
	check(n.Connect().Zero(ctx, 2, n.Info().Region.Pool(), size-1))
	wantByte(t, n, 0, 0)
	check(n.Close())
	o.Size = size * 2
	n = start(t, o)
	wantByte(t, n, 0, 0)
	wantByte(t, n, size-1, 2)
	put(n, size*2-1, 3)
	n.Kill()
	n = start(t, Options{Dir: o.Dir})
	wantByte(t, n, size*2-1, 3)
	for _, path := range append(must(filepath.Glob(o.Dir+"/*")), o.Dir) {
		var stat unix.Stat_t
		if check(unix.Stat(path, &stat)); stat.Blocks*512 > 1<<20 || stat.Mode&0o077 != 0 {
			t.Errorf("%s has %d blocks and mode %o", path, stat.Blocks, stat.Mode)
		}
	}
}

// The first release stores a new epoch and leaves the tally's words alone. Taken
// for that epoch's tally, they would make every other node look like an old copy.
func TestATallyEndsWithItsEpochUnderTheFirstRelease(t *testing.T) {
	o, tally := Options{Dir: t.TempDir(), Size: layout.MinData}, control.Tally{Own: 5, All: 4}
	n := start(t, o)
	c := n.Connect()
	must(c.Fence(ctx, 1))
	check(c.RaiseTally(ctx, 1, tally))
	n.Kill()
	if n = start(t, o); n.Info().Tally != tally {
		t.Fatalf("after a restart: %+v", n.Info())
	}
	n.storage.journal.Put(epochOffset, binary.LittleEndian.AppendUint64(nil, 2))
	check(n.Commit())
	n.Kill()
	if info := start(t, o).Info(); info.Epoch != 2 || info.Tally != (control.Tally{}) {
		t.Fatalf("after a fence by the first release: %+v", info)
	}
}

func TestRefusals(t *testing.T) {
	dir := t.TempDir()
	n := start(t, Options{Dir: dir, Size: 8 << 20})
	wantError(t, errOf(Open(Options{Dir: dir})), journal.ErrLocked)
	wantRefusal(t, n.Listen(ListenOptions{Fabric: "udp"}), "unknown fabric")
	put(n, 0, 1)
	check(n.Close())
	for want, o := range map[string]Options{
		"needs a directory":  {},
		"unknown durability": {Dir: dir, Durability: "tape"},
		"is not between":     {Dir: dir, Size: 1},
		"could lose data":    {Dir: dir, Durability: persist.Memory},
		"cannot shrink":      {Dir: dir, Size: 4 << 20},
		"would move it":      {Dir: dir, Size: 1 << 30},
	} {
		wantRefusal(t, errOf(Open(o)), want)
	}
	wantByte(t, start(t, Options{Dir: dir}), 0, 1)
}

func TestMemoryDurability(t *testing.T) {
	setForTest(t, &sharedDir, t.TempDir())
	o := Options{Dir: t.TempDir(), Size: layout.MinData, Durability: persist.Memory}
	n := start(t, o)
	id, shared := n.Info().ID, n.storage.sharedPath()
	put(n, 0, 1)
	n.Kill()
	wantRefusal(t, errOf(Open(Options{Dir: o.Dir})), "not stopped cleanly")
	check(start(t, o).Close())
	wantError(t, errOf(os.Stat(shared)), os.ErrNotExist)
	n = start(t, o)
	if wantByte(t, n, 0, 1); n.Info().ID != id || n.Info().Epoch != 1 {
		t.Fatalf("after a kill and a clean stop: %+v", n.Info())
	}

	put(n, 0, 2)
	n.Kill()
	check(os.Truncate(shared, 4096))
	wantError(t, errOf(Open(o)), journal.ErrTruncated)
	check(os.Remove(shared))
	n = start(t, o)
	if wantByte(t, n, 0, 0); n.Info().ID == id || n.Info().Epoch != 0 {
		t.Fatalf("after losing the region: %+v", n.Info())
	}

	put(n, 0, 3)
	check(n.Close())
	wantByte(t, start(t, Options{Dir: o.Dir}), 0, 3)
}

func TestSharedMemoryTooSmall(t *testing.T) {
	setForTest(t, &sharedDir, t.TempDir())
	wantRefusal(t, errOf(Open(Options{Dir: t.TempDir(), Size: uint64(layout.MaxAddr), Durability: persist.Memory})), "has room for")
	if left := must(os.ReadDir(sharedDir)); len(left) > 0 {
		t.Fatalf("left %v behind", left)
	}
}

func TestPmem(t *testing.T) {
	o := Options{Dir: t.TempDir(), Size: layout.MinData, Durability: persist.Pmem}
	wantRefusal(t, errOf(Open(o)), "DAX")

	setForTest(t, &pmemFlags, unix.MAP_SHARED)
	n := start(t, o)
	wantError(t, n.Listen(ListenOptions{}), errPmemFabric)
	c := n.Connect()
	must(c.Fence(ctx, 4))
	wantError(t, errOf(c.Attach(ctx, 4, 1)), errPmemFabric)
	n.Kill()
	if info := start(t, o).Info(); info.Epoch != 4 {
		t.Fatalf("after a restart: %+v", info)
	}
}

func BenchmarkThrowAwayNode(b *testing.B) {
	for b.Loop() {
		n := must(Open(throwAway))
		admit(n, 1, func() {})
		check(n.Close())
	}
}

// BenchmarkGroupCommit reports the time for each message, with one client and with 64.
func BenchmarkGroupCommit(b *testing.B) {
	for name, clients := range map[string]int{"1": 1, "64": 64} {
		b.Run(name, func(b *testing.B) {
			n := must(Open(Options{Dir: b.TempDir()}))
			defer n.Kill()
			_, session := admit(n, 1, func() {})
			message, inFlight := persist.AppendRange(nil, n.Info().Region.Pool(), 128), make(chan struct{}, clients)
			answer := func(err error) { check(err); <-inFlight }
			for b.Loop() {
				inFlight <- struct{}{}
				session.Receive(message, answer)
			}
			check(n.Commit())
		})
	}
}
