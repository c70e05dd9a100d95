package store

import (
	"fmt"
	"slices"
	"time"

	"github.com/hdtx/hdtx/internal/layout"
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
)

// allocator is one worker's free memory during one epoch.
type allocator struct {
	s      *Store
	stocks []stock // by class
	owned  map[layout.Addr]*page
	spent  []*page // owned pages that may have nothing left to give
	survey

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
	demanded int
	job      *job // that those who demanded wait for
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
	if st.free--; 2*st.free < st.batch*c.slots() && !st.low && !a.exhausted() {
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

// demand returns a job that is done when n more slots are at hand, or cannot be. Others may take them first.
func (a *allocator) demand(c class, n int) *job {
	st := &a.stocks[c]
	if st.demanded = max(st.demanded, n); st.job == nil {
		st.job = &job{}
	}
	a.work()
	return st.job
}

// reserve waits for a slot.
func (k *Task) reserve(c class) (slot, error) {
	for {
		if s, ok := k.s.pool.take(c); ok {
			return s, nil
		}
		if err := k.await(k.s.pool.demand(c, 1)); err != nil {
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
		for c := a.neediest(); c != 0; c = a.neediest() {
			st := &a.stocks[c]
			j, n := st.job, st.demanded
			st.job, st.demanded = nil, 0
			err := a.restock(k, c, n)
			if st.low = false; j != nil {
				j.finish(ignoreRetryable(err))
			}
		}
		a.working = nil
		return nil
	})
}

// neediest returns a class that somebody waits for, or else one that runs low, or else zero.
func (a *allocator) neediest() (low class) {
	for c := range a.stocks {
		if a.stocks[c].job != nil {
			return class(c)
		} else if a.stocks[c].low {
			low = class(c)
		}
	}
	return low
}

// restock claims a batch of pages, and more until the demanded slots are at hand.
func (a *allocator) restock(k *Task, c class, demanded int) error {
	st := &a.stocks[c]
	if demanded > 0 && st.free >= demanded {
		return nil
	}
	if st.batch > 0 && a.s.now-st.refilled < busyInterval {
		st.batch = min(2*st.batch, maxClaimBatch, max(a.totalPages()/256, 1))
	} else {
		st.batch = max(st.batch/2, 1)
	}
	started := a.s.now
	err := a.refill(k, c, max(demanded, st.free+1), demanded > 0)
	st.refilled = a.s.now
	if err == ErrFull {
		if demanded > 0 && !a.exhausted() {
			a.fullUntil = a.s.now + 4*(a.s.now-started)
		}
		config := a.s.c.Config()
		return fmt.Errorf("%w: no room for a %d-byte object in its %d MiB", ErrFull, c.size(), uint64(len(config.Partitions))*config.PartitionSize>>20)
	}
	if err != nil {
		return err
	}
	spent := a.spent
	a.spent = nil
	// If this fails, the pages stay claimed until the epoch ends, which harms nobody who waits now.
	_ = a.release(k, slices.DeleteFunc(spent, func(p *page) bool { return len(p.free) > 0 }))
	return nil
}

// refill claims pages until target slots are at hand. Only a thorough one searches a pool that has no unused page.
func (a *allocator) refill(k *Task, c class, target int, thorough bool) error {
	st := &a.stocks[c]
	search := search{thorough: thorough && !a.exhausted()}
	for st.free < target && !a.retired {
		pages := min(max(st.batch, (target-st.free+c.slots()-1)/c.slots()), 4*maxClaimBatch)
		var err error
		if candidates := a.candidates(c, pages); len(candidates) > 0 {
			err = a.claim(k, c, candidates)
		} else {
			err = a.discover(k, c, pages, &search)
		}
		if err != nil {
			return err
		}
	}
	return nil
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
		return a.release(k, a.ownedExcept(0))
	}, done)
}

// ownedExcept returns the claimed pages that are not of the given class, in order.
func (a *allocator) ownedExcept(c class) []*page {
	var pages []*page
	for _, p := range a.owned {
		if p.class != c {
			pages = append(pages, p)
		}
	}
	slices.SortFunc(pages, func(p, q *page) int { return int(p.addr) - int(q.addr) })
	return pages
}
