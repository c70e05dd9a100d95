package history

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"
)

// Recorder collects a history. It is safe for concurrent use, each Txn by one goroutine.
//
// For each attempt, call Begin before its first operation, note its operations on the Txn,
// call Prepare before it can commit, and call End once its outcome is known. An attempt that
// is prepared and never ended has an unknown outcome.
type Recorder struct {
	clock func() int64
	file  *os.File

	mu     sync.Mutex
	begun  int
	latest ledger
	err    error
}

// NewRecorder returns a recorder that keeps its history in memory.
func NewRecorder(clock func() int64) *Recorder { return &Recorder{clock: clock} }

// Create returns a recorder that writes a new file of JSON lines for [Load], which survives
// the killing of the process. Its clock is shared by all processes on the machine.
func Create(path string) (*Recorder, error) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	return &Recorder{clock: monotonic, file: file}, nil
}

func monotonic() int64 {
	var now unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_MONOTONIC, &now); err != nil {
		panic(err) // Every kernel has this clock.
	}
	return now.Nano()
}

// Begin starts an attempt. Its ID is unique in this recorder.
func (r *Recorder) Begin() *Txn {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.begun++
	return &Txn{ID: "T" + strconv.Itoa(r.begun), Invoke: r.clock(), Outcome: Unknown}
}

// Prepare records t's operations, with an unknown outcome.
func (r *Recorder) Prepare(t *Txn) { r.End(t, Unknown) }

// End records t's operations, its outcome and the time.
func (r *Recorder) End(t *Txn, outcome Outcome) {
	r.mu.Lock()
	defer r.mu.Unlock()
	t.Outcome, t.Return = outcome, r.clock()
	if r.file == nil {
		r.latest.put(*t)
	} else if r.err == nil {
		r.err = json.NewEncoder(r.file).Encode(t) // One write, so only the last line can be cut short.
	}
}

// History returns what a recorder from [NewRecorder] has recorded.
func (r *Recorder) History() []Txn {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.latest.txns)
}

// Close closes the file, if any. An error means that the history in it is incomplete.
func (r *Recorder) Close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.file == nil {
		return nil
	}
	return errors.Join(r.err, r.file.Close())
}

// ledger keeps the last record of each transaction.
type ledger struct {
	txns  []Txn
	index map[string]int
}

func (l *ledger) put(t Txn) {
	if i, ok := l.index[t.ID]; ok {
		l.txns[i] = t
		return
	}
	if l.index == nil {
		l.index = map[string]int{}
	}
	l.index[t.ID], l.txns = len(l.txns), append(l.txns, t)
}

// Load merges the files of recorders from [Create], and puts each file's name before its IDs.
// It ignores a last line that was cut short.
func Load(paths ...string) ([]Txn, error) {
	var merged []Txn
	for _, path := range paths {
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		txns, err := decode(file, filepath.Base(path)+":")
		if err = errors.Join(err, file.Close()); err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		merged = append(merged, txns...)
	}
	return merged, nil
}

func decode(source io.Reader, prefix string) ([]Txn, error) {
	var latest ledger
	lines := bufio.NewReader(source)
	for number := 1; ; number++ {
		line, err := lines.ReadBytes('\n')
		if err == io.EOF {
			return latest.txns, nil
		}
		var t Txn
		if err == nil {
			err = json.Unmarshal(line, &t)
		}
		if err != nil {
			return nil, fmt.Errorf("line %d: %w", number, err)
		}
		t.ID = prefix + t.ID
		latest.put(t)
	}
}
