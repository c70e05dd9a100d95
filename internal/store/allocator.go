package store

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/scratch"
)

// The allocator costs a transaction no request of its own. A slot is in use exactly when a
// live object starts there, so writing a record is what allocates it, zeroing its header is
// what frees it, and neither an abort nor a crash can leak one. Any worker may free a slot,
// but only the worker that has claimed a page fills its slots. Claims end with the epoch.
//
//	allocator.go  the slots that this worker has at hand
//	claim.go      claiming and releasing pages
//	survey.go     finding pages that have room
//	compact.go    emptying pages, so that they can change their class

const (
	maxClaimBatch = 16
	// busyInterval is how soon after a refill the next one must come for the batch to grow.
	busyInterval = 20 * time.Millisecond
	// idleRestocks is how many restocks a class may go unused before its pages are given up.
	idleRestocks = 64
)

// allocator is one worker's free memory during one epoch.
type allocator struct {
	s      *Store
	stocks []stock // by class
	owned  map[layout.Addr]*page
	spent  []*page // owned pages that may have nothing left to give
	survey

	demands   scratch.Queue[*demand]
	restocks  int
	working   *job
	retired   bool
	fullUntil time.Duration // before which another search is pointless
}

// stock is the free slots of one class.
type stock struct {
	pages    []*page // those with free slots
	free     int
	batch    int // pages to claim at once
	refilled time.Duration
	low      bool
	takenAt  int // the allocator's count of restocks when a slot was last taken
}

// demand is the slots, by class, that one transaction needs to have at hand together.
type demand struct {
	slots []int
	job
}

// page is a page that this worker has claimed.
type page struct {
	pool     *allocator
	addr     layout.Addr
	class    class
	free     []uint16 // slot numbers
	reserved int
	released bool
}

// slot is a slot that a transaction has reserved or is freeing.
type slot struct {
	ref
	page *page // nil if it is being freed in another's page
	used bool
}

func newAllocator(s *Store) *allocator {
	return &allocator{s: s, stocks: make([]stock, len(slotSizes)), owned: map[layout.Addr]*page{}, survey: newSurvey()}
}

// take reserves a slot, if one is at hand. It must be settled.
func (a *allocator) take(c class) (slot, bool) {
	st := &a.stocks[c]
	if st.free == 0 {
		return slot{}, false
	}
	p := st.pages[0]
	number := p.free[len(p.free)-1]
	if p.free = p.free[:len(p.free)-1]; len(p.free) == 0 {
		st.pages = slices.Delete(st.pages, 0, 1)
	}
	p.reserved++
	st.takenAt = a.restocks
	// Claiming ahead keeps refills off the transactions' path, but wastes room that a tight pool lacks.
	if st.free--; 2*st.free < st.batch*c.slots() && !st.low && !a.tight() {
		st.low = true
		a.work()
	}
	return slot{ref: newRef(p.addr+layout.Addr(int(number)*c.size()), c), page: p}, true
}

// settle ends a reservation.
func (s slot) settle(used bool) {
	p := s.page
	if p.reserved--; !used {
		p.put(s.ref)
	} else if p.reserved == 0 && len(p.free) == 0 {
		p.pool.spent = append(p.pool.spent, p)
	}
}

func (p *page) put(r ref) {
	st := &p.pool.stocks[p.class]
	if len(p.free) == 0 {
		st.pages = append(st.pages, p)
	}
	p.free = append(p.free, uint16(int(r.addr()-p.addr)/p.class.size()))
	st.free++
}

// vacate is called for a slot that is locked and about to be freed. A page that is claimed
// only later may be read after the free, and must not be given the slot a second time.
func (a *allocator) vacate(r ref) slot { return slot{ref: r, page: a.owned[r.addr().Page()]} }

// freed is called when the transaction that vacated a slot has committed.
func (a *allocator) freed(s slot) {
	a.fullUntil = 0
	if p := s.page; p != nil && p.pool == a && !p.released {
		p.put(s.ref)
	} else {
		a.hint(s.ref)
	}
}

// exhausted reports whether the pool was found full a moment ago.
func (a *allocator) exhausted() bool { return a.s.now < a.fullUntil }

// demand returns a job that is done when the slots are at hand, or cannot be. Others may take them first.
func (a *allocator) demand(slots []int) *job {
	d := &demand{slots: slots}
	a.demands.Push(d)
	a.work()
	return &d.job
}

// reserve waits for a slot.
func (k *Task) reserve(c class) (slot, error) {
	for {
		if s, ok := k.s.pool.take(c); ok {
			return s, nil
		}
		slots := make([]int, len(slotSizes))
		slots[c] = 1
		if err := k.await(k.s.pool.demand(slots)); err != nil {
			return slot{}, err
		}
	}
}

// work starts the one task that refills the stocks, unless it is running.
func (a *allocator) work() {
	if a.working != nil || a.retired {
		return
	}
	a.working = a.s.start(func(k *Task) error {
		for !a.retired {
			if a.demands.Len() > 0 {
				d := a.demands.Pop()
				d.finish(ignoreRetryable(a.meet(k, d.slots)))
				continue
			}
			// Nobody waits for the rest, and whoever does later meets its errors again.
			c := slices.IndexFunc(a.stocks, func(st stock) bool { return st.low })
			if c >= 0 {
				_ = a.restock(k, class(c), a.stocks[c].free+1, &search{})
				a.stocks[c].low = false
			} else if idle := a.idlePages(); len(idle) > 0 {
				_ = a.release(k, idle)
			} else {
				break
			}
		}
		a.working = nil
		return nil
	})
}

func (a *allocator) meet(k *Task, slots []int) error {
	started, s := a.s.now, search{thorough: !a.exhausted(), needed: slots}
	for c, n := range slots {
		if a.stocks[c].free >= n {
			continue
		}
		a.stocks[c].takenAt = a.restocks
		if err := a.restock(k, class(c), n, &s); errors.Is(err, ErrFull) {
			if s.thorough {
				a.fullUntil = a.s.now + 4*(a.s.now-started)
			}
			config := a.s.c.Config()
			if config.Health().Unavailable > 0 {
				return fmt.Errorf("%w: the memory nodes that are up have no room", fcp.ErrUnavailable)
			}
			return fmt.Errorf("%w: its %d MiB have no room for %d more objects of %d bytes",
				ErrFull, uint64(len(config.Partitions))*config.PartitionSize>>20, n, class(c).size())
		} else if err != nil {
			return err
		}
	}
	return nil
}

// restock claims pages, a batch at a time, until target slots are at hand.
func (a *allocator) restock(k *Task, c class, target int, s *search) (err error) {
	st := &a.stocks[c]
	if st.batch > 0 && a.s.now-st.refilled < busyInterval && !a.tight() {
		st.batch = min(2*st.batch, maxClaimBatch, max(a.totalPages()/256, 1))
	} else {
		st.batch = max(st.batch/2, 1)
	}
	a.restocks++
	for st.free < target && !a.retired && err == nil {
		pages := min(max(st.batch, (target-st.free+c.slots()-1)/c.slots()), 4*maxClaimBatch)
		if candidates := a.candidates(c, pages, s.worthwhile()); len(candidates) > 0 {
			err = a.claim(k, c, candidates)
		} else {
			err = a.discover(k, c, pages, s)
		}
	}
	st.refilled = a.s.now
	return err
}

// idlePages returns the pages that are used up, and those of classes that are no longer in use.
func (a *allocator) idlePages() []*page {
	pages := slices.DeleteFunc(a.spent, func(p *page) bool { return len(p.free) > 0 })
	a.spent = nil
	for c := range a.stocks {
		if st := &a.stocks[c]; a.restocks-st.takenAt > idleRestocks && (a.tight() || len(st.pages) > 2) {
			pages, st.takenAt = append(pages, st.pages...), a.restocks
		}
	}
	return pages
}

// Retire ends every task, and gives up the worker's pages so that others can use them once it has left.
// The worker must start no more transactions.
func (s *Store) Retire(done func(error)) {
	a := s.pool
	a.retired = true
	s.Go(func(k *Task) error {
		for a.working != nil { // A claim that was cut short could commit unnoticed.
			_ = k.await(a.working) // It reports its errors to those who demanded.
		}
		s.stopTasks(k)
		for s.committing+s.committingEarlier > 0 {
			var settled job
			s.Refresh(func() { settled.finish(nil) })
			_ = k.await(&settled)
		}
		return a.release(k, a.ownedExcept(nil))
	}, done)
}

// ownedExcept returns the claimed pages that are not of a needed class, in order.
func (a *allocator) ownedExcept(needed []int) []*page {
	var pages []*page
	for _, p := range a.owned {
		if needed == nil || needed[p.class] == 0 || len(p.free) == 0 {
			pages = append(pages, p)
		}
	}
	slices.SortFunc(pages, func(p, q *page) int { return int(p.addr) - int(q.addr) })
	return pages
}
