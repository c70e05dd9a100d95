package softnic

import (
	"bytes"
	"math/big"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/hdtx/hdtx/internal/fabric"
)

func TestMoveCopiesExactly(t *testing.T) {
	source := make([]byte, 128)
	for i := range source {
		source[i] = byte(i + 1)
	}
	for offset := range 16 {
		for length := 1; length < 100; length++ {
			got, want := make([]byte, 128), make([]byte, 128)
			move(got[offset:][:length], source[3:][:length], uint64(offset))
			if copy(want[offset:], source[3:][:length]); !bytes.Equal(got, want) {
				t.Fatalf("%d bytes at %d: got %v", length, offset, got)
			}
		}
	}
}

type host []byte

func (h host) Region() []byte                                     { return h }
func (h host) Admit(fabric.Token, func()) (fabric.Session, error) { return h, nil }
func (h host) Receive(_ []byte, answer func(error))               { answer(nil) }

func admit(t *testing.T, region []byte) *Port {
	port, err := Admit(host(region), fabric.Token{}, func() {})
	if err != nil {
		t.Fatal(err)
	}
	return port
}

func TestUnalignedRegionIsRefused(t *testing.T) {
	if _, err := Admit(host(Pages(64)[1:]), fabric.Token{}, func() {}); err == nil {
		t.Fatal("admitted")
	}
}

// Two ports each write their own word and read the other's, in one batch. A Read that
// passed its Write would let two rounds miss each other.
func TestReadDoesNotPassWrite(t *testing.T) {
	const rounds = 100_000
	region := Pages(256)
	var (
		seen    [2][]uint64
		reached [2]atomic.Uint64
		group   sync.WaitGroup
	)
	for i := range uint64(2) {
		port, local := admit(t, region), Pages(16)
		batch := []fabric.Request{{Op: fabric.Write, Remote: 128 * i, Length: 8}, {Op: fabric.Read, Remote: 128 * (1 - i), Local: 8, Length: 8}}
		group.Go(func() {
			for round := range uint64(rounds) {
				// Keep the two in step, or they would seldom overlap.
				for reached[i].Store(round); round%1024 == 0 && reached[1-i].Load() < round; {
					runtime.Gosched()
				}
				*word(local) = round + 1
				port.Run(batch, Buffers{local})
				seen[i] = append(seen[i], *word(local[8:]))
			}
		})
	}
	group.Wait()
	for round, missed := range seen[0] {
		if missed < rounds && seen[1][missed] <= uint64(round) {
			t.Fatalf("rounds %d and %d each missed the other's Write", round, missed)
		}
	}
}

func FuzzRequestStaysInBounds(f *testing.F) {
	f.Add(uint8(fabric.Write), uint64(56), uint32(0), uint32(8), uint32(0))
	f.Add(uint8(fabric.Write), uint64(57), uint32(0), uint32(8), uint32(0))
	f.Add(uint8(fabric.Write), ^uint64(3), uint32(0), uint32(8), uint32(0))
	f.Add(uint8(fabric.Read), uint64(0), ^uint32(3), uint32(8), uint32(0))
	f.Add(uint8(fabric.Read), uint64(64), uint32(0), uint32(0), uint32(0))
	f.Add(uint8(fabric.FetchAdd), uint64(64), uint32(0), uint32(8), uint32(1))
	f.Add(uint8(fabric.Read), uint64(0), uint32(56), uint32(16), uint32(0))
	f.Add(uint8(fabric.Write), uint64(56), uint32(0), uint32(16), uint32(0))
	f.Add(uint8(fabric.FetchAdd), uint64(0), uint32(0), uint32(16), uint32(0))
	f.Fuzz(func(t *testing.T, op uint8, remote uint64, local, length, buffer uint32) {
		const size = 64
		memory := Pages(3 * size)
		port := admit(t, memory[size:2*size])
		r := fabric.Request{Op: fabric.Op(op), Remote: remote, Local: local, Length: length, Buffer: buffer, Operand: 1, Swap: 1}
		buffers := Buffers{bytes.Repeat([]byte{1}, 2*size)[:size]}
		ran := port.Run([]fabric.Request{r}, buffers)
		if legal := buffers.Local(&r) != nil && InBounds(port.Region(), &r); ran != legal {
			t.Fatalf("%+v: ran %v, legal %v", r, ran, legal)
		}
		end := new(big.Int).Add(new(big.Int).SetUint64(remote), big.NewInt(int64(length)))
		if ran && r.Op != fabric.Send && end.Cmp(big.NewInt(size)) > 0 || ran != (port.Err() == nil) {
			t.Fatalf("%+v: ran %v, error %v", r, ran, port.Err())
		}
		if clear(memory[size : 2*size]); !bytes.Equal(memory, make([]byte, 3*size)) {
			t.Fatalf("%+v wrote outside the region", r)
		}
	})
}

func TestQueueMatchesSlice(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	var (
		queue Queue[int]
		model []int
	)
	for i := range 5000 {
		queue.Push(i)
		model = append(model, i)
		dropped := min(len(model), random.IntN(2))
		queue.Drop(dropped)
		model = model[dropped:]
		if at := random.IntN(len(model) + 1); queue.Len() != len(model) || at < len(model) && *queue.At(at) != model[at] {
			t.Fatalf("step %d: the queue differs at %d", i, at)
		}
	}
}
