package store

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/placement"
)

// ErrSnapshotLost means that an epoch change took a snapshot's locks away.
var ErrSnapshotLost = errors.New("an epoch change interrupted the snapshot")

// freezeBatch is how many lock words a snapshot asks for at once.
const freezeBatch = 2048

// Snapshot reads every table as of one instant. It holds every lock word of every primary, so each
// earlier commit is finished and no later one can begin; transactions that only read go on.
//
// Copying first and locking later would not shorten the pause: memory nodes do not track
// changes, so finding them means reading everything again under the locks.
//
// Take, Next and Release are tasks of one store. Release must follow, whatever happens.
type Snapshot struct {
	c        *fcp.Coordinator
	held     []*fcp.Txn
	wake     func()
	released bool

	tables        []description // the first is being read
	segments      []layout.Addr // of that table, still to be read
	records       []ref         // of its latest segment, still to be read
	read, touched uint64
}

// SnapshotPart is some of a table's records. Every table has at least one part, and its parts are consecutive.
type SnapshotPart struct {
	Table               string
	Sealed, BlindWrites bool
	Keys, Values        [][]byte
	// Done estimates the fraction of the snapshot that has been read.
	Done float64
}

// Take stops all writers and reads the catalog.
func (s *Snapshot) Take(k *Task) (err error) {
	if _, s.touched, err = k.Usage(); err != nil {
		return lostIfInterrupted(err)
	}
	s.c, s.wake = k.s.c, k.wake
	config := s.c.Config()
	if config.Health().Unavailable+len(config.Held)+len(config.Pinned) > 0 {
		return fmt.Errorf("%w: a snapshot needs a replica of every partition", fcp.ErrUnavailable)
	}
	for batch := range slices.Chunk(lockCover(config), freezeBatch) {
		if err := s.lock(k, batch); err != nil {
			return lostIfInterrupted(err)
		}
	}
	var tables []description
	s.tables, s.segments = []description{{Table: *catalog}}, []layout.Addr{firstDataPage(config, 0)}
	for len(s.tables) > 0 {
		part, err := s.Next(k)
		if err != nil {
			return err
		}
		for i, key := range part.Keys {
			if key[0] != 'i' {
				continue
			}
			d, err := parseDescription(binary.LittleEndian.Uint32(key[1:]), part.Values[i])
			if err != nil {
				return err
			}
			if d.status != dropped { // A seal or a drop that is under way has not happened yet.
				tables = append(tables, d)
			}
		}
	}
	slices.SortFunc(tables, func(a, b description) int { return cmp.Compare(a.Name, b.Name) })
	s.tables = tables
	return nil
}

// lockCover returns an address for each lock word that any object can have, in the order that
// rules out deadlock: by word, then by node.
func lockCover(config *placement.Config) (cover []layout.Addr) {
	const none, wordsPerPage = layout.MaxAddr, layout.PageSize / layout.Granule
	table, size := layout.Region{}.LockTable()
	starts := make([][]layout.Addr, len(config.Nodes)) // for each word, a page whose words start there
	for partition, p := range config.Partitions {
		node := p.Copies[fcp.Primary].Node
		if starts[node] == nil {
			starts[node] = slices.Repeat([]layout.Addr{none}, int(size/8))
		}
		for page := partitionStart(config, partition); page < partitionStart(config, partition+1); page += layout.PageSize {
			starts[node][(page.LockWord()-table)/8] = page
		}
	}
	starts = slices.DeleteFunc(starts, func(s []layout.Addr) bool { return s == nil })
	latest := make([]int, len(starts))
	for word := range int(size / 8) {
		for n, pages := range starts {
			if pages[word] != none {
				latest[n] = word
			}
			if page, granule := pages[latest[n]], word-latest[n]; page != none && granule < wordsPerPage {
				cover = append(cover, page+layout.Addr(granule)*layout.Granule)
			}
		}
	}
	return cover
}

// lock takes a batch in a transaction of its own, so that a wait gives up no more than that batch.
func (s *Snapshot) lock(k *Task, batch []layout.Addr) error {
	if s.released || k.s.c != s.c {
		return ErrSnapshotLost
	}
	x := k.begin()
	s.held = append(s.held, x)
	for _, a := range batch {
		x.Lock(a)
	}
	for !s.released && x.Waiting() {
		k.park()
	}
	if s.released {
		return ErrSnapshotLost
	}
	return cmp.Or(x.Err(), x.LockError())
}

// Release lets writers go on. It also ends a Take or Next that is under way.
func (s *Snapshot) Release(k *Task) error {
	if s.released = true; s.wake != nil {
		s.wake()
	}
	for _, x := range slices.Backward(s.held) {
		x.Close()
		if k.s.c == s.c {
			k.roundTrip() // All releases in one batch could miss the fabric's deadline.
		}
	}
	return nil
}

// roundTrip waits until the requests so far have landed, or the epoch has ended.
func (k *Task) roundTrip() {
	x := k.begin()
	defer x.Close()
	x.ReadRaw(0, layout.HeaderSize, fcp.Primary)
	_ = k.wait(x) // Either outcome ends the wait.
}

func lostIfInterrupted(err error) error {
	if errors.Is(err, fcp.ErrInterrupted) {
		return ErrSnapshotLost
	}
	return err
}

// Next returns the next part, or nil after the last.
func (s *Snapshot) Next(k *Task) (*SnapshotPart, error) {
	if len(s.tables) == 0 {
		return nil, nil
	}
	d := s.tables[0]
	if len(s.segments)+len(s.records) == 0 {
		s.segments = append(s.segments, d.root)
	}
	part := &SnapshotPart{Table: d.Name, Sealed: d.status == sealed, BlindWrites: d.kind == blindTable}
	var err error
	if len(s.records) == 0 {
		err = s.readSegment(k, d.ID, cut(&s.segments, 1)[0])
	}
	if err == nil {
		err = s.readRecords(k, d.ID, part)
	}
	if err != nil {
		return nil, lostIfInterrupted(fmt.Errorf("table %q: %w", d.Name, err))
	}
	if len(s.segments)+len(s.records) == 0 {
		s.tables = s.tables[1:]
	}
	part.Done = min(float64(s.read)/float64(s.touched+1), 1)
	return part, nil
}

func (s *Snapshot) readSegment(k *Task, table uint32, page layout.Addr) error {
	s.read += layout.PageSize
	addrs := make([]layout.Addr, 1+bucketsPerSegment)
	for i := range addrs {
		addrs[i] = page + layout.Addr(i)*bucketSize
	}
	return s.fetch(k, addrs, func(int) int { return bucketSize }, func(i int, o *fcp.Object) bool {
		if i == 0 {
			h, ok := parseHeader(o, table)
			for depth := 0; ok && depth < h.depth(); depth++ {
				if child := h.child(depth); child.page != 0 {
					s.segments = append(s.segments, child.addr())
				}
			}
			return ok
		}
		b, _, ok := parseBucket(o, table)
		if ok {
			for _, at := range b.live() {
				s.records = append(s.records, at)
			}
		}
		return ok
	})
}

// readRecords moves about partBytes of the pending records into part.
func (s *Snapshot) readRecords(k *Task, table uint32, part *SnapshotPart) error {
	var addrs []layout.Addr
	for bytes := 0; len(addrs) < len(s.records) && bytes < partBytes; {
		at := s.records[len(addrs)]
		addrs, bytes = append(addrs, at.addr()), bytes+at.class().size()
	}
	records, stamps := make([]record, len(addrs)), make([]uint64, len(addrs))
	err := s.fetch(k, addrs, func(i int) int { return s.records[i].class().size() }, func(i int, o *fcp.Object) bool {
		stamps[i] = o.Stamp()
		return records[i].parse(o) && records[i].table == table
	})
	for i, bytes := 0, 0; i < len(records) && bytes < partBytes && err == nil; i++ {
		value := records[i].tail
		if records[i].extents.count() > 0 {
			value, err = s.readLarge(k, &records[i], stamps[i])
		}
		part.Keys, part.Values = append(part.Keys, records[i].key), append(part.Values, value)
		s.read += uint64(s.records[0].class().size())
		s.records, bytes = s.records[1:], bytes+len(value)
	}
	return err
}

func (s *Snapshot) readLarge(k *Task, r *record, stamp uint64) ([]byte, error) {
	addrs, pieces := make([]layout.Addr, r.extents.count()), make([][]byte, r.extents.count())
	for i := range addrs {
		addrs[i] = r.extents.at(i).addr()
	}
	hash := hashKey(k.s.seed, r.table, r.key)
	err := s.fetch(k, addrs, func(int) int { return layout.MaxObject }, func(i int, o *fcp.Object) (ok bool) {
		pieces[i], ok = extentOf(o, stamp, hash, i)
		return ok
	})
	s.read += uint64(len(addrs)) * layout.MaxObject
	return slices.Concat(append(pieces, r.tail)...), err
}

// fetch offers each object to accept, from one replica after another until it is taken. It reads
// raw bytes, because an ordinary read of a damaged object would queue for a lock that the snapshot holds.
func (s *Snapshot) fetch(k *Task, addrs []layout.Addr, size func(i int) int, accept func(i int, o *fcp.Object) bool) error {
	wanted := make([]int, len(addrs))
	for i := range wanted {
		wanted[i] = i
	}
	if s.released || k.s.c != s.c {
		return ErrSnapshotLost
	}
	config := s.c.Config()
	x := k.begin()
	defer x.Close()
	for replica := 0; len(wanted) > 0; replica++ {
		handles := make([]fcp.Handle, len(wanted))
		for at, i := range wanted {
			partition, _ := config.PartitionOf(addrs[i])
			copies := config.Partitions[partition].Copies
			if replica == len(copies) {
				return fmt.Errorf("%w: no replica has an intact object at %#x", fcp.ErrCorrupt, addrs[i])
			}
			from := replica
			if copies[from].Building {
				from = fcp.Primary
			}
			handles[at] = x.ReadRaw(addrs[i], size(i), from)
		}
		if err := k.wait(x, handles...); err != nil {
			return err
		}
		refused := wanted[:0]
		for at, i := range wanted {
			o := fcp.Object{Addr: addrs[i], Image: x.Object(handles[at]).Image}
			o.Live = config.Seed.Live(o.Addr, o.Image)
			if o.Live && !config.Seed.Intact(o.Addr, o.Image) || !accept(i, &o) {
				refused = append(refused, i)
			}
		}
		wanted = refused
	}
	return nil
}
