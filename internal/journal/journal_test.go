package journal_test

import (
	"errors"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/hdtx/hdtx/internal/journal"
	"github.com/hdtx/hdtx/internal/journal/journaltest"
	"github.com/hdtx/hdtx/internal/persist"
)

func mustOpen(t *testing.T, fs journal.FS, options journal.Options) *journal.Journal {
	t.Helper()
	j, err := open(fs, options)
	must(t, err)
	return j
}

// commit stores a value in the pool's first byte, and returns the answer.
func commit(j *journal.Journal, value uint64) error {
	answer := errors.New("no answer")
	j.Append(persist.AppendValue(nil, pool, 1, value), func(err error) { answer = err })
	_ = j.Commit()
	return answer
}

func TestDamageIsRefusedByName(t *testing.T) {
	flip := func(at int64) func(journal.File) error {
		return func(f journal.File) error {
			_, err := f.WriteAt([]byte{0xEE}, at)
			return err
		}
	}
	cut := func(size int64) func(journal.File) error {
		return func(f journal.File) error { return f.Truncate(size) }
	}
	// log0 gets a full generation of four groups, and log1 three more.
	for _, c := range []struct {
		name, file string
		harm       func(journal.File) error
		want       error
	}{
		{"short manifest", "manifest", cut(70), journal.ErrTruncated},
		{"short image", "image", cut(1 << 20), journal.ErrTruncated},
		{"short log", "log1", cut(8192), journal.ErrTruncated},
		{"empty log", "log0", cut(0), journal.ErrTruncated},
		{"manifest version", "manifest", flip(8), journal.ErrVersion},
		{"image version", "image", flip(8), journal.ErrVersion},
		{"log version", "log0", flip(8), journal.ErrVersion},
		{"manifest body", "manifest", flip(80), journal.ErrDamaged},
		{"another node's image", "image", flip(16), journal.ErrDamaged},
		{"group header", "log1", flip(4096), journal.ErrDamaged},
		{"group items", "log1", flip(8192 + 45), journal.ErrDamaged},
		{"end of the older generation", "log0", flip(4*4096 + 45), journal.ErrDamaged},
		{"torn tail", "log1", flip(3*4096 + 45), nil},
	} {
		t.Run(c.name, func(t *testing.T) {
			fs := journaltest.New(1)
			j := mustOpen(t, fs, manual)
			for value := range uint64(7) {
				must(t, commit(j, value+1))
			}
			fs.Restart()
			f, err := fs.Open("d/" + c.file)
			must(t, err)
			must(t, c.harm(f))
			_, err = open(fs, manual)
			if !errors.Is(err, c.want) || err != nil && !strings.Contains(err.Error(), c.file) || err == nil && live[0] != 6 {
				t.Fatalf("got %v and value %d, want %v", err, live[0], c.want)
			}
		})
	}
}

func TestMissingFileIsRefused(t *testing.T) {
	for _, name := range []string{"manifest", "image", "log0", "log1"} {
		fs := journaltest.New(1)
		must(t, mustOpen(t, fs, manual).Close())
		fs.Restart()
		must(t, fs.Remove("d/"+name))
		if _, err := open(fs, manual); !errors.Is(err, journal.ErrDamaged) || !strings.Contains(err.Error(), name) {
			t.Errorf("without %s: %v", name, err)
		}
	}
}

func TestFailureIsNeverAcknowledged(t *testing.T) {
	for want, fault := range map[error]func(*journaltest.FS){
		syscall.EIO:    func(fs *journaltest.FS) { fs.FailSyncs(true) },
		syscall.ENOSPC: func(fs *journaltest.FS) { fs.SetCapacity(fs.Used()) },
	} {
		fs, options, failures := journaltest.New(1), manual, 0
		options.OnFailure = func(error) { failures++ }
		j := mustOpen(t, fs, options)
		fault(fs)
		first := commit(j, 1)
		fs.FailSyncs(false)
		fs.SetCapacity(0)
		if second := commit(j, 2); !errors.Is(first, want) || !errors.Is(second, want) || failures != 1 {
			t.Errorf("answers %v and %v with %d reports, want %v", first, second, failures, want)
		}
	}
}

// A start reads the pages of a failed sync from the cache, and must not fold what the disk may lack.
func TestCrashInStartAfterFailedSync(t *testing.T) {
	for seed := range 300 {
		fs := journaltest.New(uint64(seed))
		j := mustOpen(t, fs, manual)
		fs.FailSyncs(true)
		j.Append(persist.AppendValue(persist.AppendValue(nil, pool, 1, 1), pool+window-1, 1, 1), func(error) {})
		if j.Commit() == nil {
			t.Fatal("the sync did not fail")
		}
		fs.FailSyncs(false)
		fs.Restart()
		fs.CrashAfter(seed % 10)
		_, _ = open(fs, manual)
		fs.PowerLoss()
		if mustOpen(t, fs, manual); live[0] != live[window-1] {
			t.Fatalf("seed %d: half a message was kept", seed)
		}
	}
}

func TestBadMessagesAreAnsweredInOrder(t *testing.T) {
	j := mustOpen(t, journaltest.New(1), manual)
	good := persist.AppendValue(nil, pool, 1, 1)
	var huge []byte
	for range 100 {
		huge = persist.AppendRange(huge, pool, geometry.Data)
	}
	var got string
	for _, message := range [][]byte{good, good[:9], persist.AppendRange(nil, 0, 8), persist.AppendRange(nil, pool, 1<<40), huge, nil, good} {
		j.Append(message, func(err error) { got += map[bool]string{true: "y", false: "n"}[err == nil] })
	}
	must(t, j.Commit())
	if got != "ynnnnyy" || j.Stats().Syncs != 1 {
		t.Fatalf("answers %s after %d syncs", got, j.Stats().Syncs)
	}
}

func TestConcurrentClientsInBoundedSpace(t *testing.T) {
	const clients, rounds = 64, 100
	fs, options := journaltest.New(1), manual
	options.Manual = false
	j := mustOpen(t, fs, options)
	var running sync.WaitGroup
	for client := range uint64(clients) {
		running.Go(func() {
			answers := make(chan error, 1)
			for value := range uint64(rounds) {
				j.Append(persist.AppendValue(nil, pool+client, 1, value+1), func(err error) { answers <- err })
				if err := <-answers; err != nil {
					t.Error(err)
				}
			}
		})
	}
	running.Wait()
	must(t, j.Abandon())
	if fs.Used() > 64<<10 || j.Stats().Checkpoints == 0 {
		t.Errorf("%d bytes used after %+v", fs.Used(), j.Stats())
	}
	fs.PowerLoss()
	mustOpen(t, fs, manual)
	for client, value := range live[:clients] {
		if value != rounds {
			t.Errorf("client %d has %d", client, value)
		}
	}
}

func TestAppendDoesNotAllocate(t *testing.T) {
	j := mustOpen(t, journaltest.New(1), journal.Options{Region: geometry, Manual: true})
	message := persist.AppendRange(nil, pool, 64)
	if n := testing.AllocsPerRun(1000, func() { j.Append(message, func(error) {}) }); n != 0 {
		t.Fatalf("%v allocations", n)
	}
}
