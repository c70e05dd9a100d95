package clustersim

import (
	"math/rand/v2"
	"time"

	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/persist"
	"github.com/hdtx/hdtx/internal/placement"
	"github.com/hdtx/hdtx/internal/redo"
	"github.com/hdtx/hdtx/internal/sim"
	"github.com/hdtx/hdtx/offload"
)

// A segment of an index has allBuckets buckets, and splits when one has more than bucketCapacity keys.
const allBuckets, bucketCapacity = 255, 22

// shape is what a seed fixes for a whole run. Each run turns up only some of the knobs,
// since a mix of everything makes every rare interleaving rarer.
type shape struct {
	memoryNodes, replicas int
	durability            persist.Durability
	pool                  uint64
	tight                 bool  // there are more sizes of value than the pool has pages for
	workers               []int // of each compute node
	noScheduler           bool
	release               offload.Mode
	linger, maxStall      time.Duration
	liberties             sim.Faults
	dawdle                float64 // that a worker is held up between two steps of its loop

	clients, transactions int
	hotKeys               int
	coldKeys              int // inserted several at a time, to split the index
	buckets               int // that the keys are chosen to fall in
	sizes                 []int
	sideTable             bool // a second table is created, sealed and dropped under load

	// Probabilities for each transaction.
	declared, readOnly, scans, deletes, slow, cancelled float64
	crossed                                             float64 // it reads one key and writes another, which is how write skew begins
	blind                                               float64 // it only puts one key; if not zero, the main table is for blind writes

	faults     int
	checkStore bool // at the end; it locks every page, which costs more than the rest of a run
}

func newShape(r *rand.Rand, failures bool) shape {
	s := shape{
		memoryNodes: pick(r, 1, 2, 2, 3, 3, 3, 4, 4),
		durability:  pick(r, persist.Memory, persist.Memory, persist.Disk),
		pool:        2 * layout.MinData,
		workers:     pick(r, []int{1, 1}, []int{2, 1}, []int{1, 1, 1}, []int{2, 2}, []int{2, 1, 1}),
		noScheduler: r.IntN(8) == 0,
		linger:      pick(r, 20*time.Microsecond, 200*time.Microsecond, 5*time.Millisecond),
		maxStall:    pick(r, 50*time.Microsecond, 300*time.Microsecond, time.Millisecond),
		liberties:   sim.Liberties(),
		dawdle:      pick(r, 0, 0.02, 0.1),

		clients: 3 + r.IntN(5), transactions: 120,
		hotKeys:   2 + r.IntN(5),
		buckets:   pick(r, 1, 3, 3, 8, allBuckets),
		sizes:     pick(r, []int{16}, []int{200}, []int{300}, []int{16, 200}, []int{16, 90, 200, 700}, []int{190, 200, 210, 17_000}),
		sideTable: r.IntN(8) == 0,

		declared: pick(r, 0, 0.3, 0.9), readOnly: pick(r, 0.1, 0.3), scans: pick(r, 0, 0.03, 0.1),
		deletes: pick(r, 0, 0, 0.1, 0.3), slow: pick(r, 0, 0, 0.03), cancelled: pick(r, 0, 0.05), crossed: pick(r, 0, 0.2, 0.95),
	}
	s.replicas = min(pick(r, 1, 2, 2, 2, placement.MaxReplicas), s.memoryNodes)
	s.liberties.Stall = pick(r, 0.002, 0.02, 0.05)
	switch r.IntN(16) {
	case 0, 1:
		s.coldKeys, s.buckets, s.transactions, s.sizes = 50, 1, 70, s.sizes[:1]
	case 2: // Rings wrap.
		s.sizes, s.transactions, s.workers = []int{200, 12_000, 40_000}, 50, []int{1, 1}
	case 3:
		s.sizes, s.transactions = []int{16, 200, 200, 200, 200, 20_000, redo.MaxInlineBody}, 30
	case 4:
		s.tight, s.pool, s.sideTable, s.memoryNodes = true, layout.MinData, false, s.replicas
		s.hotKeys, s.sizes = 12, []int{30_000}
		for size := valueHeader; size < 4000; size += max(size/6, 8) {
			s.sizes = append(s.sizes, size)
		}
	}
	if s.buckets == allBuckets {
		s.scans /= 5
	}
	s.checkStore = r.IntN(16) == 0 || failures && (s.coldKeys > 0 || s.sideTable)
	if failures {
		s.faults = 1 + r.IntN(6)
	}
	s.release = pick(r, offload.Remote, offload.Remote, offload.Emulated)
	s.blind = pick(r, 0, 0, 0, 0, 0, 0, 0.4, 0.85)
	return s
}

func (s *shape) fabric(seed uint64) sim.Options {
	options := sim.Options{Seed: seed, Faults: s.liberties, Linger: s.linger, MaxStall: s.maxStall, Deadline: maxTime}
	if s.faults > 0 {
		options.Deadline = 20 * failureTimeout
	}
	return options
}
