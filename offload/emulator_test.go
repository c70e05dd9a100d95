package offload

import (
	"bytes"
	"encoding/binary"
	"errors"
	"strings"
	"testing"

	"github.com/hdtx/hdtx/internal/fabric"
)

const (
	testSize       = 1024
	source, target = 256, 512
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

type memory []byte

func (m memory) Copy(to, from uint64, length uint32) error {
	copy(m[to:][:length], m[from:][:length])
	return nil
}

func (m memory) word(at uint64) uint64 { return binary.LittleEndian.Uint64(m[at:]) }

func (m memory) FetchAdd(at, addend uint64) (uint64, error) {
	former := m.word(at)
	binary.LittleEndian.PutUint64(m[at:], former+addend)
	return former, nil
}

// newRig returns a region that counts in its first word, and has 1 at source.
func newRig(t testing.TB) (memory, SoftNIC) {
	m := make(memory, testSize)
	m[source] = 1
	nic, err := NewSoftNIC(testSize, 0, m)
	must(t, err)
	return m, nic
}

func patch(to, from uint64, length uint32) []byte {
	region, b := SoftRegion(testSize), make([]byte, PatchSize)
	region.Patch(b, to, from, length)
	return b
}

func TestAChainWaitsThenCopiesThenCounts(t *testing.T) {
	m, nic := newRig(t)
	if ran, err := nic.Step(); ran || err != nil {
		t.Fatalf("before any patch: ran %v, error %v", ran, err)
	}
	must(t, nic.Receive(patch(target, source, 8)))
	for i, want := range [][2]uint64{{0, 0}, {0, 0}, {1, 0}, {1, 1}, {1, 1}} {
		ran, err := nic.Step()
		if got := [2]uint64{m.word(target), m.word(0)}; got != want || err != nil || ran != (i < 4) {
			t.Fatalf("step %d: copy and count are %v, want %v; ran %v, error %v", i, got, want, ran, err)
		}
	}
}

func TestAPatchThatComesAfterTheFetchIsNotSeen(t *testing.T) {
	m, nic := newRig(t)
	must(t, nic.fetch(&nic.work, 2)) // as an unmanaged queue may
	must(t, nic.Receive(patch(target, source, 8)))
	must(t, nic.Run())
	if m.word(target) != 0 || m.word(0) != 0 || nic.Finished() != 1 {
		t.Errorf("copy %d, count %d, finished %d: want one harmless chain", m.word(target), m.word(0), nic.Finished())
	}
}

func TestIndexesWrap(t *testing.T) {
	for _, start := range []uint64{0, 1<<24 - Depth} {
		m, nic := newRig(t)
		nic.chains.posted, nic.arrived, nic.finished = start, start, start
		for _, q := range []*sendQueue{&nic.control, &nic.work} {
			q.ran, q.fetched = 2*start, 2*start
		}
		for k := uint64(1); k <= 1<<16+Depth; k++ {
			binary.LittleEndian.PutUint64(m[source:], k)
			must(t, nic.Receive(patch(target, source, 8)))
			must(t, nic.Run())
			if m.word(target) != k || m.word(0) != k || nic.Finished() != start+k {
				t.Fatalf("chain %d from %d: copy %d, count %d, finished %d", k, start, m.word(target), m.word(0), nic.Finished())
			}
		}
	}
}

func TestCreditsAlwaysFindAChain(t *testing.T) {
	m, nic := newRig(t)
	for sent := uint64(0); sent < 4*Depth; {
		for ; sent-m.word(0) < Credits; sent++ {
			must(t, nic.Receive(patch(target, source, 8)))
		}
		_, err := nic.Step()
		must(t, err)
	}
	for range Batch + 1 {
		if err := nic.Receive(patch(target, source, 8)); err != nil && strings.Contains(err.Error(), "no credit") {
			return
		}
	}
	t.Error("more patches than the queue holds were taken")
}

func TestBadPatchesAreRefused(t *testing.T) {
	wrongKey := patch(target, source, 8)
	wrongKey[11]++
	for name, message := range map[string][]byte{
		"target past the end": patch(testSize-8, source, 16),
		"source past the end": patch(target, testSize, 8),
		"no length":           patch(target, source, 0),
		"huge length":         patch(target, source, 1<<32-1),
		"wrong key":           wrongKey,
		"too long":            append(patch(target, source, 8), 0),
	} {
		m, nic := newRig(t)
		before := bytes.Clone(m)
		if err := errors.Join(nic.Receive(message), nic.Run()); err == nil || !bytes.Equal(m, before) {
			t.Errorf("%s: error %v, region changed: %v", name, err, !bytes.Equal(m, before))
		}
	}
}

func TestAnEntryOfAnEarlierLapIsRefused(t *testing.T) {
	_, nic := newRig(t)
	putControl(nic.chains.Memory[WorkAt:], QueueBlocks, opWrite, nic.chains.Work, 0)
	must(t, nic.Receive(patch(target, source, 8)))
	if err := nic.Run(); err == nil || !strings.Contains(err.Error(), "bad control segment") {
		t.Errorf("got %v", err)
	}
}

// FuzzPatch relies on the bus, which panics outside the region.
func FuzzPatch(f *testing.F) {
	f.Add(patch(target, source, 64))
	f.Add(patch(target, source, 64)[:20])
	f.Fuzz(func(t *testing.T, message []byte) {
		_, nic := newRig(t)
		if err := errors.Join(nic.Receive(message), nic.Run()); (err == nil) != (nic.Finished() == 1) {
			t.Errorf("error %v, yet %d chains finished", err, nic.Finished())
		}
	})
}

func TestChoose(t *testing.T) {
	card, soft, none := Offer{NIC: true, Emulated: true}, Offer{Emulated: true, Obstacle: "no card"}, Offer{Obstacle: "no card"}
	for _, tc := range []struct {
		offer        Offer
		wanted, want Mode
	}{
		{card, Auto, NIC}, {card, "", NIC}, {card, Emulated, Emulated}, {card, Remote, Remote},
		{soft, Auto, Remote}, {soft, Emulated, Emulated}, {soft, NIC, ""}, {none, Emulated, ""}, {none, Remote, Remote},
	} {
		got, reason, err := tc.offer.Choose(tc.wanted)
		refused := errors.Is(err, ErrUnsupported) && strings.Contains(err.Error(), "no card")
		if got != tc.want || refused != (got == "") || refused != (reason == "") {
			t.Errorf("%+v, asked for %q: got %q (%s), error %v", tc.offer, tc.wanted, got, reason, err)
		}
	}
	token := fabric.Token{1, 2, 3}
	if nic := Token(token, NIC); nic == token || nic == Token(token, Emulated) || Token(nic, NIC) != token {
		t.Error("chain tokens must differ from each other, and lead back to the worker's")
	}
}
