package doctor

import (
	"encoding/binary"
	"errors"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/redo"
	"github.com/hdtx/hdtx/lock"
	"github.com/hdtx/hdtx/offload"
	"github.com/hdtx/hdtx/verbs"
)

func TestEachFaultOfAPortHasAFix(t *testing.T) {
	good := verbs.Device{Name: "mlx5_0", Port: 1, State: "active", LinkLayer: "Ethernet", MTU: 4096, GIDs: []string{"fe80::1", "10.0.0.1"}, Atomics: "device"}
	for fix, c := range map[string]struct {
		level Level
		plant func(*verbs.Device)
	}{
		"":               {OK, func(*verbs.Device) {}},
		"INTERFACE up":   {Failure, func(d *verbs.Device) { d.State = "down" }},
		"opensm":         {Failure, func(d *verbs.Device) { d.State, d.LinkLayer = "init", "InfiniBand" }},
		"--fabric tcp":   {Failure, func(d *verbs.Device) { d.Atomics = "none" }},
		"ip address add": {Failure, func(d *verbs.Device) { d.GIDs = d.GIDs[:1] }},
		"mtu 4200":       {Warning, func(d *verbs.Device) { d.MTU = 1024 }},
	} {
		d := good
		c.plant(&d)
		if f := checkDevices([]verbs.Device{d}, nil)[1]; f.Level != c.level || !strings.Contains(f.Fix, fix) {
			t.Errorf("want %s and %q, got %+v", c.level, fix, f)
		}
		if f := checkDevices([]verbs.Device{d, good}, nil)[1]; f.Level == Failure {
			t.Errorf("a second port that works should be enough: %+v", f)
		}
	}
	if f := checkDevices(nil, errors.New("no library; install it"))[0]; f != (Finding{"rdma", Failure, "no library", "install it"}) {
		t.Error(f)
	}
}

func TestEachObstacleToWaitEnableHasAFix(t *testing.T) {
	for obstacle, fix := range map[string]string{
		"it is not a ConnectX":                                   "--release remote",
		"a chain does not flush its copy to persistent memory":   "--release remote",
		"libmlx5.so.1: no such file; install ibverbs-providers":  "apt install ibverbs-providers",
		"its firmware has no WAIT and SEND_EN":                   "mstflint",
		"query capabilities through DEVX: not supported":         "mstflint",
		"self-test, after 0 chains: the chains did not wait":     "mstflint",
		"the device mlx5_0 cannot reach itself: find the GID of": "ip address add",
	} {
		f := checkChains(chainsCheck, "there: ", offload.Offer{Emulated: true, Obstacle: obstacle})
		if f.Level != Warning || !strings.Contains(f.Detail, obstacle) || !strings.Contains(f.Fix, fix) {
			t.Errorf("%s: want %q, got %+v", obstacle, fix, f)
		}
	}
	if f := checkChains(chainsCheck, "", offload.Offer{NIC: true}); f.Level != OK || f.Fix != "" {
		t.Error(f)
	}
}

func TestMemlockAndDirectory(t *testing.T) {
	if low, exempt := checkMemlock(8<<20, false), checkMemlock(8<<20, true); low.Level != Failure || exempt.Level != OK {
		t.Error(low, exempt)
	}
	dir := t.TempDir()
	if f := Directory(filepath.Join(dir, "missing"), false); f[0].Level != Failure {
		t.Error(f)
	}
	if disk, pmem := Directory(dir, false), Directory(dir, true); disk[0].Level != OK || disk[1].Level != OK || pmem[1].Level != Failure {
		t.Error(disk, pmem)
	}
}

func TestQueuesAndPendingReleasesAreCounted(t *testing.T) {
	var table []byte
	for _, word := range []uint64{0, lock.Normal.Take(), 3*lock.Normal.Take() + 2*lock.Priority.Take(), lock.Pin, lock.Pin + lock.Normal.Take()} {
		table = binary.LittleEndian.AppendUint64(table, word)
	}
	n := MemoryNode{Addr: "a"}
	if n.countLocks(table); n.HeldLocks != 3 || !slices.Equal(n.locks, []Lock{{"a", 2, 3, 2, 0}, {"a", 4, 1, 0, 1}}) {
		t.Errorf("%+v", n)
	}
	ring := make([]byte, layout.RingSize)
	redo.Header{Epoch: 1, Session: 7, Mark: redo.Mark{Finished: 1}}.Put(ring)
	for i := range 3 {
		e := redo.Entry{Position: redo.Position(i * redo.EntryHeaderSize), Sequence: uint32(i + 1), Participants: 1}
		e.Put(ring[e.Position.Offset():], e.Digest(7))
	}
	if n.countPending(ring); n.PendingReleases != 2 {
		t.Errorf("%d pending releases", n.PendingReleases)
	}
}
