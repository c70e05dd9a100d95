// Package store builds tables of keys and values out of fcp objects: records, a hash index
// that grows online, an allocator and a catalog. docs/storage.md gives the formats.
//
// A [Store] is one worker's view. Like the coordinator under it, it never blocks, starts no
// goroutine and is used by one goroutine at a time. Every change that it makes to remote
// memory, a split or the claim of a page too, is an fcp transaction, so a crash leaves nothing half done.
package store

import (
	"errors"
	"math/rand/v2"
	"time"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/scratch"
)

// Limits on what users store.
const (
	MaxKeySize   = 4 << 10
	MaxValueSize = 8 << 20
	MaxNameSize  = 255
	MaxTxRecords = 100_000
	MaxTxBytes   = 32 << 20
)

// The errors that users see; package compute says when.
var (
	ErrNotFound      = errors.New("key not found")
	ErrTableNotFound = errors.New("table not found")
	ErrTableExists   = errors.New("table already exists")
	ErrSealed        = errors.New("table is sealed")
	ErrFull          = errors.New("memory pool is full")
)

// Hooks are how a store reaches outside its worker. They must not block.
type Hooks struct {
	// Barrier calls done, on the worker, once every compute node has run Refresh.
	Barrier func(done func(error))
}

// Store is one worker's caches, free lists and background tasks.
type Store struct {
	hooks   Hooks
	c       *fcp.Coordinator
	seed    layout.Seed
	random  *rand.Rand
	now     time.Duration
	stopped bool

	// generation counts the times that what was known of tables has been dropped.
	generation uint64
	tables     map[uint32]*tableState
	recent     [64]*tableState
	// committing and committingEarlier count commits begun in this generation and in earlier ones.
	committing, committingEarlier int
	refreshed                     []func()

	addresses addressCache
	sealed    sealedCache
	pool      *allocator
	splits    map[layout.Addr]*job

	runnable scratch.Queue[*Task]
	tasks    map[*Task]struct{}
}

// New returns a store whose caches take at most cacheBytes. It needs Start before any other use.
func New(cacheBytes int64, hooks Hooks) *Store {
	return &Store{
		hooks: hooks, tables: map[uint32]*tableState{}, splits: map[layout.Addr]*job{}, tasks: map[*Task]struct{}{},
		addresses: newAddressCache(cacheBytes * 5 / 8), sealed: newSealedCache(cacheBytes * 3 / 8),
	}
}

// Start begins an epoch.
func (s *Store) Start(c *fcp.Coordinator) {
	s.c, s.seed = c, c.Config().Seed
	s.random = rand.New(rand.NewPCG(c.Session(), c.Config().Epoch))
	s.pool, s.stopped = newAllocator(s), false
	s.sealed.clear() // Recovery may have applied the last writes to a table just sealed.
	s.forgetTables()
}

// Stop notes that the epoch has ended for this worker. Recovery settles its commits before anybody goes on.
func (s *Store) Stop() {
	s.stopped = true
	s.reportRefreshed()
}

// Refresh drops what the store knows of tables, and calls done once no commit of a running epoch rests on it.
func (s *Store) Refresh(done func()) {
	s.forgetTables()
	s.refreshed = append(s.refreshed, done)
	s.reportRefreshed()
}

func (s *Store) forgetTables() {
	s.generation++
	s.committing, s.committingEarlier = 0, s.committingEarlier+s.committing
	s.recent = [len(s.recent)]*tableState{}
	for id, ts := range s.tables {
		if ts.status == unknown || ts.status == dropped {
			delete(s.tables, id)
		}
		ts.status = unknown
	}
}

func (s *Store) commitEnded(generation uint64) {
	if generation == s.generation {
		s.committing--
		return
	}
	s.committingEarlier--
	s.reportRefreshed()
}

func (s *Store) reportRefreshed() {
	if s.committingEarlier == 0 || s.stopped {
		for _, done := range s.refreshed {
			done()
		}
		s.refreshed = nil
	}
}

// freshStamp starts the stamps of a new object. It is random, so that an address that is
// freed and used again does not show a stamp that some reader remembers.
func (s *Store) freshStamp() uint64 { return nextStamp(s.random.Uint64()) }

func nextStamp(stamp uint64) uint64 { return max((stamp+1)&layout.StampMask, 1) }
