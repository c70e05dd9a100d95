package store

import (
	"slices"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/layout"
)

// Room is looked for in this order: pages in which this worker has freed much, a slow sweep
// over all used pages, and unused pages. The sweep is paid for by the unused pages that are
// taken, so that what others free is found before the store has grown far. Once no page is
// unused, the sweep runs freely and sparse pages are emptied.
const (
	examineBatch = 16
	// sweepCost is how many unused pages are taken for each page that is swept in vain.
	sweepCost = 8
	// maxNoted bounds each list of pages.
	maxNoted  = 1 << 13
	maxLosses = 3
)

// survey is what a worker has heard of pages that it does not own. All of it is hints.
type survey struct {
	rooms   map[layout.Addr]*room
	partial [][]*room // by class
	empty   []layout.Addr

	unused     []layout.Addr
	unusedFrom int // the first partition that they were read from
	frontier   int // the next partition in which to look for unused pages
	losses     int // claims in a row that found a page taken

	toSweep []layout.Addr
	swept   int // the next partition to sweep
	credit  int
}

// room is a page with some free slots. A room with none has been taken off the lists.
type room struct {
	page  layout.Addr
	class class
	free  int
}

// search is the state of the work for one demand.
type search struct {
	thorough   bool // it goes on when no page is unused
	needed     []int
	steps      int // of the sweep, since no page is unused
	partitions int // that those steps have entered
	lapDone    bool
	gaveUpOwn  bool
}

// worthwhile returns how many bytes of a page must be free for it to be claimed. It falls as the search goes on.
func (s *search) worthwhile() int {
	if s.lapDone {
		return 0
	}
	return layout.PageSize / 4 / (1 + s.steps/2)
}

func newSurvey() survey {
	return survey{rooms: map[layout.Addr]*room{}, partial: make([][]*room, len(slotSizes))}
}

func (a *allocator) totalPages() int {
	return len(a.s.c.Config().Partitions) * pagesPerPartition(a.s.c.Config())
}

// hint notes a slot that this worker has freed in a page that is not its own.
func (a *allocator) hint(r ref) {
	d, free := descriptor{page: r.addr().Page(), class: r.class()}, 1
	if known := a.rooms[d.page]; known != nil && known.class == d.class {
		free += known.free
	}
	a.note(d, free)
}

// note records how many slots of a page are free.
func (a *allocator) note(d descriptor, free int) {
	isEmpty := d.class == 0 || free >= d.class.slots()
	known := a.rooms[d.page]
	if known != nil && (isEmpty || free == 0 || known.class != d.class) {
		a.unlist(known)
		known = nil
	}
	switch {
	case isEmpty:
		if len(a.empty) < maxNoted {
			a.empty = append(a.empty, d.page)
		}
	case known != nil:
		known.free = free
	case free > 0:
		if len(a.rooms) >= maxNoted { // The sweep will find again those that matter.
			clear(a.rooms)
			clear(a.partial)
		}
		r := &room{d.page, d.class, free}
		a.rooms[d.page], a.partial[d.class] = r, append(a.partial[d.class], r)
	}
}

func (a *allocator) unlist(r *room) {
	delete(a.rooms, r.page)
	r.free = 0
}

// roomiest returns the page of a class that has the most free slots, or nil, and the free slots of all its pages.
func (a *allocator) roomiest(c class) (best *room, free int) {
	a.partial[c] = slices.DeleteFunc(a.partial[c], func(r *room) bool { return r.free == 0 })
	for _, r := range a.partial[c] {
		if free += r.free; best == nil || r.free > best.free {
			best = r
		}
	}
	return best, free
}

// candidates removes and returns up to n distinct pages that may have the given bytes free for the class.
func (a *allocator) candidates(c class, n, bytes int) []layout.Addr {
	var pages []layout.Addr
	for len(pages) < n {
		r, _ := a.roomiest(c)
		if r == nil || r.free*c.size() < bytes {
			break
		}
		a.unlist(r)
		pages = append(pages, r.page)
	}
	for ; len(pages) < n && len(a.empty) > 0; a.empty = a.empty[1:] {
		if !slices.Contains(pages, a.empty[0]) {
			pages = append(pages, a.empty[0])
		}
	}
	return pages
}

// giveWay skips some unused pages after losing one, since another worker is going through the same list.
// After several losses in a row it takes the list to be out of date, and has it read again.
func (a *allocator) giveWay() {
	switch a.losses++; {
	case len(a.unused) == 0:
	case a.losses > maxLosses:
		a.unused, a.frontier, a.losses = nil, a.unusedFrom, 0
	default:
		n := a.s.random.IntN(min(len(a.unused), 8*maxClaimBatch<<a.losses))
		a.unused = slices.Concat(a.unused[n:], a.unused[:n])
	}
}

// discover takes one step towards finding room for the class. It returns ErrFull when no step is left.
func (a *allocator) discover(k *Task, c class, pages int, s *search) error {
	if a.s.pool != a {
		return fcp.ErrInterrupted
	}
	partitions := len(a.s.c.Config().Partitions)
	switch {
	case a.credit >= sweepCost && !a.tight():
		return a.sweep(k, c, a.credit/sweepCost, s)
	case len(a.unused) > 0:
		a.credit += min(pages, len(a.unused))
		a.empty = append(a.empty, cut(&a.unused, pages)...)
		return nil
	case a.frontier < partitions:
		return a.findUnused(k)
	case !s.thorough:
		return ErrFull
	}
	if freed, err := a.compact(k, c, s); freed || err != nil {
		return err
	}
	switch {
	case !s.lapDone:
		s.lapDone = s.partitions > partitions
		return a.sweep(k, c, examineBatch, s)
	case !s.gaveUpOwn:
		s.gaveUpOwn = true
		return a.release(k, a.ownedExcept(s.needed))
	}
	return ErrFull
}

// cut removes and returns up to n pages from the front of a list.
func cut(list *[]layout.Addr, n int) []layout.Addr {
	n = min(n, len(*list))
	front := (*list)[:n:n]
	*list = (*list)[n:]
	return front
}

// tight reports whether no unused page is left.
func (a *allocator) tight() bool {
	return len(a.unused) == 0 && a.frontier >= len(a.s.c.Config().Partitions)
}

// findUnused lists the unused pages of the next few partitions, interleaved so that load spreads over their nodes.
func (a *allocator) findUnused(k *Task) error {
	config := a.s.c.Config()
	count := min(len(config.Nodes), len(config.Partitions)-a.frontier)
	descriptors, err := a.readDescriptors(k, a.frontier, count)
	if err != nil {
		return err
	}
	a.unusedFrom, a.frontier = a.frontier, a.frontier+count
	slices.SortStableFunc(descriptors, func(d, e descriptor) int {
		return int(uint64(d.page)%config.PartitionSize) - int(uint64(e.page)%config.PartitionSize)
	})
	for _, d := range descriptors {
		if d.class == 0 {
			a.unused = append(a.unused, d.page)
		}
	}
	return nil
}

// readDescriptors returns the pages of some partitions that may be allocated in, as a hint.
func (a *allocator) readDescriptors(k *Task, first, count int) ([]descriptor, error) {
	config := a.s.c.Config()
	barred := map[layout.Addr]bool{firstDataPage(config, 0): true}
	for _, held := range slices.Concat(config.Held, config.Pinned) {
		barred[held.Page()] = true
	}
	var descriptors []descriptor
	for partition := first; partition < first+count; partition++ {
		if config.Available(partition) {
			some, err := k.descriptors(partition)
			if err != nil {
				return nil, err
			}
			descriptors = append(descriptors, some...)
		}
		if a.s.pool != a {
			return nil, fcp.ErrInterrupted
		}
	}
	return slices.DeleteFunc(descriptors, func(d descriptor) bool { return barred[d.page] }), nil
}

// descriptors reads, without locks, the descriptor of each data page of a partition.
func (k *Task) descriptors(partition int) ([]descriptor, error) {
	config := k.s.c.Config()
	x := k.begin()
	defer x.Close()
	start, size := partitionStart(config, partition), pagesPerPartition(config)*descriptorSize
	var handles []fcp.Handle
	for at := 0; at < size; at += layout.PageSize {
		handles = append(handles, x.ReadRaw(start+layout.Addr(at), min(size-at, layout.PageSize), fcp.Primary))
	}
	if err := k.wait(x, handles...); err != nil {
		return nil, err
	}
	var descriptors []descriptor
	for page := firstDataPage(config, partition); page < partitionStart(config, partition+1); page += layout.PageSize {
		at := descriptorOf(config, page) - start
		descriptors = append(descriptors, parseDescriptor(config, page, x.Object(handles[at/layout.PageSize]).Image[at%layout.PageSize:]))
	}
	return descriptors, nil
}

// sweep examines up to n more pages, or lists those of the next partition.
func (a *allocator) sweep(k *Task, c class, n int, s *search) error {
	exhausted := a.tight()
	if len(a.toSweep) > 0 {
		pages := cut(&a.toSweep, min(n, examineBatch))
		useful, err := a.examine(k, c, pages, s.worthwhile())
		a.credit = min(max(a.credit+sweepCost*(2*useful-len(pages)), 0), sweepCost*examineBatch)
		if exhausted {
			s.steps++
		}
		return err
	}
	if a.swept >= a.frontier {
		a.swept = 0
	}
	descriptors, err := a.readDescriptors(k, a.swept, 1)
	for _, d := range descriptors {
		if d.epoch != a.s.c.Config().Epoch && (d.class != 0 || exhausted) {
			a.toSweep = append(a.toSweep, d.page)
		}
	}
	a.swept, a.credit = a.swept+1, max(a.credit-sweepCost, 0)
	if exhausted {
		s.partitions++
	}
	return err
}

// examine reads pages and notes their room. It returns how many have the given bytes free for the class.
func (a *allocator) examine(k *Task, c class, pages []layout.Addr, bytes int) (useful int, err error) {
	x, err := a.begin(k)
	if err != nil {
		return 0, err
	}
	defer x.Close()
	config := a.s.c.Config()
	handles := make([]fcp.Handle, len(pages))
	for i, page := range pages {
		handles[i] = x.ReadRaw(descriptorOf(config, page), descriptorSize, fcp.Primary)
	}
	if err := k.wait(x, handles...); err != nil {
		return 0, err
	}
	descriptors := make([]descriptor, len(pages))
	for i, page := range pages {
		if descriptors[i] = parseDescriptor(config, page, x.Object(handles[i]).Image); descriptors[i].class != 0 && descriptors[i].epoch != config.Epoch {
			handles[i] = readPage(x, descriptors[i])
		}
	}
	if err := k.wait(x); err != nil {
		return 0, err
	}
	for i, d := range descriptors {
		if d.class == 0 {
			a.note(d, 1)
		} else if d.epoch != config.Epoch {
			free := len(freeSlots(config.Seed, d, x.Object(handles[i]).Image))
			if a.note(d, free); free == d.class.slots() || d.class == c && free*c.size() >= bytes {
				useful++
			}
		}
	}
	return useful, nil
}
