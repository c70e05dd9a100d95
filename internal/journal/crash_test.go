package journal_test

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/hdtx/hdtx/internal/journal"
	"github.com/hdtx/hdtx/internal/journal/journaltest"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/persist"
)

// window is how much of the pool the tests use.
const window = 24 << 10

var (
	geometry = layout.Region{Data: layout.MinData}
	pool     = geometry.Pool()
	memory   = make([]byte, geometry.Size())
	live     = memory[pool:][:window]
	manual   = journal.Options{Region: geometry, LogSize: 32 << 10, Manual: true}
)

func open(fs journal.FS, options journal.Options) (*journal.Journal, error) {
	clear(live)
	dir, err := journal.OpenDir(fs, "d")
	if err != nil {
		return nil, err
	}
	if dir.Manifest().State == journal.Empty {
		if err := dir.Store(journal.Manifest{ID: "01", Region: geometry, Salt: 7}); err != nil {
			return nil, err
		}
	}
	return journal.Open(dir, memory, options)
}

// A history holds the states that a start may find: the last acknowledged one, and each one after it.
type history struct {
	rand   *rand.ChaCha8
	states [][]byte
}

func newHistory(seed int) *history {
	return &history{rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)}), [][]byte{make([]byte, window)}}
}

var errWrongState = errors.New("the start lost an acknowledged message, or kept part of one")

// run starts a journal, checks what it finds, and works until the file system fails.
func (h *history) run(fs journal.FS, steps int) error {
	j, err := open(fs, manual)
	if err != nil {
		return err
	}
	found := false
	for _, state := range h.states {
		found = found || bytes.Equal(state, live)
	}
	if !found {
		return errWrongState
	}
	h.states = [][]byte{bytes.Clone(live)}
	r := rand.New(h.rand)
	span := func() (offset, length int) {
		length = 1 + r.IntN([]int{100, 5000, 20000}[r.IntN(3)])
		return r.IntN(window - length), length
	}
	acknowledge := func(err error) {
		if err == nil {
			h.states = h.states[1:]
		}
	}
	for ; steps > 0 && err == nil; steps-- {
		next := bytes.Clone(h.states[len(h.states)-1])
		switch kind := r.IntN(10); {
		case kind < 5:
			_, _ = h.rand.Read(live) // Only the bytes that the message names may be kept.
			var message []byte
			for range 1 + r.IntN(3) {
				offset, length := span()
				copy(next[offset:], live[offset:offset+length])
				message = persist.AppendRange(message, pool+uint64(offset), uint64(length))
			}
			next[0] = byte(steps)
			h.states = append(h.states, next)
			j.Append(persist.AppendValue(message, pool, 1, uint64(steps)), acknowledge)
		case kind < 8:
			err = j.Commit()
		case kind < 9:
			offset, length := span()
			clear(next[offset : offset+length])
			h.states = append(h.states, next)
			j.Zero(pool+uint64(offset), uint64(length))
			err = j.Commit()
			acknowledge(err)
		default:
			err = j.Checkpoint()
		}
	}
	return errors.Join(err, j.Abandon())
}

// crashEverywhere crashes a workload at each of its file operations, and then the starts that follow.
func crashEverywhere(seed int) error {
	for at := 0; ; at++ {
		fs, h := journaltest.New(uint64(seed<<16+at)), newHistory(seed)
		fs.CrashAfter(at)
		err := h.run(fs, 25)
		finished := err == nil
		r := rand.New(rand.NewPCG(uint64(seed), uint64(at)))
		for round := 0; round < 3 && (err == nil || errors.Is(err, journaltest.ErrCrashed)); round++ {
			if r.IntN(3) == 0 {
				fs.Restart()
			} else {
				fs.PowerLoss()
			}
			if round < 2 {
				fs.CrashAfter(r.IntN(30))
			}
			err = h.run(fs, 4)
		}
		if err != nil {
			return fmt.Errorf("seed %d, crash at operation %d: %w", seed, at, err)
		}
		if finished {
			return nil
		}
	}
}

func TestCrashAtEveryOperation(t *testing.T) {
	for seed := range 5 {
		if err := crashEverywhere(seed); err != nil {
			t.Fatal(err)
		}
	}
}

func TestCheckerFindsDroppedSyncs(t *testing.T) {
	for seed := range 20 {
		fs, h := journaltest.New(uint64(seed)), newHistory(seed)
		must(t, h.run(fs, 0))
		fs.Restart()
		fs.DropSyncs(true)
		must(t, h.run(fs, 25))
		fs.PowerLoss()
		if errors.Is(h.run(fs, 0), errWrongState) {
			return
		}
	}
	t.Fatal("no loss was found on a disk that ignores syncs")
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
