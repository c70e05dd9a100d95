package bench

import (
	"sync"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"
)

type outcome uint8

const (
	committed outcome = iota
	rolledBack
	unknown
)

// sample is one finished transaction.
type sample struct {
	latency  time.Duration
	rounds   uint16
	retries  uint16
	kind     uint8
	outcome  outcome
	priority bool
}

// figures sums up samples. Latency and rounds are those of commits.
type figures struct {
	outcomes        [unknown + 1]uint64
	rounds, retries uint64
	totalLatency    time.Duration
	latency         *hdrhistogram.Histogram
}

const maxLatency = time.Hour

func newFigures() figures {
	return figures{latency: hdrhistogram.New(1, int64(maxLatency), 2)}
}

func (f *figures) record(s *sample) {
	f.outcomes[s.outcome]++
	f.retries += uint64(s.retries)
	if s.outcome == committed {
		f.rounds += uint64(s.rounds)
		f.totalLatency += s.latency
		_ = f.latency.RecordValue(int64(min(s.latency, maxLatency))) // It fails only out of range.
	}
}

func (f *figures) add(other *figures) {
	for i, n := range other.outcomes {
		f.outcomes[i] += n
	}
	f.rounds += other.rounds
	f.retries += other.retries
	f.totalLatency += other.totalLatency
	f.latency.Merge(other.latency)
}

// sheet holds figures by transaction type, and once more those of priority transactions.
type sheet struct {
	types    []figures
	priority figures
}

func newSheet(types int) *sheet {
	s := &sheet{types: make([]figures, types), priority: newFigures()}
	for i := range s.types {
		s.types[i] = newFigures()
	}
	return s
}

// recorder keeps a sheet for each processor, not for each client: a thousand clients'
// histograms would not stay in cache, and a shared one would move between cores.
type recorder struct {
	types int
	idle  sync.Pool

	mu     sync.Mutex
	sheets []*sheet // all that were made, since the pool may drop any
}

func (r *recorder) record(samples []sample) {
	s, ok := r.idle.Get().(*sheet)
	if !ok {
		s = newSheet(r.types)
		r.mu.Lock()
		r.sheets = append(r.sheets, s)
		r.mu.Unlock()
	}
	for i := range samples {
		s.types[samples[i].kind].record(&samples[i])
		if samples[i].priority {
			s.priority.record(&samples[i])
		}
	}
	r.idle.Put(s)
}

// total merges the sheets once every client has stopped.
func (r *recorder) total() *sheet {
	total := newSheet(r.types)
	for _, s := range r.sheets {
		for i := range s.types {
			total.types[i].add(&s.types[i])
		}
		total.priority.add(&s.priority)
	}
	return total
}
