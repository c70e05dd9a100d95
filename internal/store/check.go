package store

import (
	"bytes"
	"errors"
	"fmt"
	"slices"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/layout"
)

// maxFindings bounds each list in a report.
const maxFindings = 1000

// Report is what Check found.
type Report struct {
	Tables, Records int
	// PoolBytes is the size of one replica of the pool, and UsedBytes that of its pages that hold anything.
	PoolBytes, UsedBytes uint64
	// Repaired lists what was wrong and has been put right from another replica. Problems lists what is still wrong.
	Repaired, Problems []string
}

// checker works under locks, a part or a page at a time, so transactions may go on meanwhile.
type checker struct {
	*Task
	report  Report
	reached map[layout.Addr]*pageBits
	skipped map[uint32]bool // tables whose memory is still being freed
	// strays are live objects that the first walk did not reach, with their stamps.
	strays []stray
}

type stray struct {
	addr  layout.Addr
	stamp uint64
}

// pageBits has a bit for each granule of a page, and the class that the index has for it.
type pageBits struct {
	class class
	bits  [layout.PageSize / layout.Granule / 64]uint64
}

// Check verifies every checksum, the indexes, the allocator and the agreement of replicas, and repairs what it can.
func (k *Task) Check() (Report, error) {
	for {
		c := checker{Task: k}
		if err := c.run(); !errors.Is(err, fcp.ErrInterrupted) {
			return c.report, err
		}
	}
}

func (c *checker) run() error {
	coordinator := c.s.c
	config := coordinator.Config()
	c.report.PoolBytes = uint64(len(config.Partitions)) * config.PartitionSize
	if err := c.walk(); err != nil {
		return err
	}
	for partition := range config.Partitions {
		if !config.Available(partition) {
			c.problem("every replica of partition %d is down", partition)
		} else if err := c.partition(partition); err != nil {
			return err
		}
	}
	if len(c.strays) > 0 {
		// A stray may be new. One that is the same after a second walk has missed it too is a leak.
		if err := c.walk(); err != nil {
			return err
		}
		if err := c.reportLeaks(); err != nil {
			return err
		}
	}
	if c.s.c != coordinator {
		return fcp.ErrInterrupted
	}
	return nil
}

func note(list *[]string, format string, args ...any) {
	if finding := fmt.Sprintf(format, args...); len(*list) < maxFindings && !slices.Contains(*list, finding) {
		*list = append(*list, finding)
	}
}

func (c *checker) problem(format string, args ...any) { note(&c.report.Problems, format, args...) }

// damaged reports whether err is about the data, so that the check goes on.
func damaged(err error) bool {
	return errors.Is(err, fcp.ErrCorrupt) || errors.Is(err, fcp.ErrUnavailable)
}

// walk visits all that the catalog leads to.
func (c *checker) walk() error {
	c.reached, c.skipped, c.report.Tables, c.report.Records = map[layout.Addr]*pageBits{}, map[uint32]bool{}, 0, 0
	if err := c.segment(description{*catalog, open, firstDataPage(c.s.c.Config(), 0), plainTable}, firstDataPage(c.s.c.Config(), 0)); err != nil {
		return err
	}
	c.report.Records = 0
	tables, err := c.descriptions()
	if damaged(err) {
		c.problem("the catalog: %v", err)
		return nil
	}
	for i := 0; i < len(tables) && err == nil; i++ {
		if d := tables[i]; d.status == dropped {
			c.skipped[d.ID] = true
		} else {
			c.report.Tables++
			err = c.segment(d, d.root)
		}
	}
	return err
}

func (c *checker) reach(at ref) {
	page, granule := at.addr().Page(), at.addr()%layout.PageSize/layout.Granule
	if c.reached[page] == nil {
		c.reached[page] = &pageBits{class: at.class()}
	}
	c.reached[page].bits[granule/64] |= 1 << (granule % 64)
}

func (c *checker) wasReached(a layout.Addr) bool {
	p, granule := c.reached[a.Page()], a%layout.PageSize/layout.Granule
	return p != nil && (p.class == segmentClass || p.bits[granule/64]>>(granule%64)&1 == 1)
}

func (c *checker) segment(d description, page layout.Addr) error {
	c.reach(newRef(page, segmentClass))
	var children header
	for from := 1; from <= bucketsPerSegment; {
		repairs := c.s.c.Repairs()
		p, err := c.part(d, page, from)
		if c.s.c.Repairs() > repairs {
			note(&c.report.Repaired, "table %q: %d corrupt objects under the segment at %#x", d.Name, c.s.c.Repairs()-repairs, page)
		}
		switch {
		case errors.Is(err, fcp.ErrConflict):
		case damaged(err):
			c.problem("table %q: %v", d.Name, err)
			return nil
		case err != nil:
			return err
		case p == nil:
			now, err := c.describe(d.ID)
			if c.skipped[d.ID] = true; err == nil && now.status != dropped {
				c.problem("table %q: the segment at %#x is missing", d.Name, page)
			}
			return err
		default:
			children, from = p.header, p.end
		}
	}
	for depth := range children.depth() {
		if child := children.child(depth); child.page != 0 {
			if err := c.segment(d, child.addr()); err != nil {
				return err
			}
		}
	}
	return nil
}

func (c *checker) part(d description, page layout.Addr, from int) (*part, error) {
	x := c.begin()
	defer x.Close()
	p, err := c.lockPart(x, d.ID, page, from)
	if p == nil {
		return nil, err
	}
	for _, r := range p.records {
		c.reach(r.at)
		for i := 0; i < r.extents.count() && r.err == nil; i++ {
			c.reach(r.extents.at(i))
		}
		if r.err == nil && r.extents.count() > 0 {
			r.err = c.extents(r, x.Object(r.handle).Stamp())
		}
		if damaged(r.err) {
			c.problem("table %q: %v", d.Name, r.err)
		} else if r.err != nil {
			return nil, r.err
		}
	}
	if err := x.Err(); err != nil {
		return nil, err
	}
	c.report.Records += len(p.records)
	return p, nil
}

// extents checks the extents of a locked record. It takes their locks only if they look wrong.
func (c *checker) extents(r indexed, stamp uint64) error {
	x := c.begin()
	defer x.Close()
	handles := make([]fcp.Handle, r.extents.count())
	for i := range handles {
		handles[i] = x.Read(r.extents.at(i).addr(), layout.MaxObject, false)
	}
	for first := true; first || x.Waiting(); first = false {
		if err := c.wait(x, handles...); err != nil {
			return err
		}
		for i, h := range handles {
			if _, ok := extentOf(x.Object(h), stamp, hashKey(c.s.seed, r.table, r.key), i); !ok {
				doubt(x, h)
			}
		}
	}
	return firstError(x, handles...)
}

func (c *checker) partition(partition int) error {
	config := c.s.c.Config()
	descriptors, err := c.descriptors(partition)
	if err != nil {
		return err
	}
	inUse := func(d descriptor) bool { return d.class != 0 || c.reached[d.page] != nil }
	if !slices.ContainsFunc(descriptors, inUse) {
		return nil
	}
	for page := partitionStart(config, partition); page < firstDataPage(config, partition) && err == nil; page += layout.PageSize {
		err = c.page(page, true)
	}
	for i := 0; i < len(descriptors) && err == nil; i++ {
		if inUse(descriptors[i]) {
			err = c.page(descriptors[i].page, false)
		}
	}
	return err
}

// page compares the replicas of each object in a page, and notes those that no index reached.
func (c *checker) page(page layout.Addr, ofDescriptors bool) error {
	x := c.begin()
	defer x.Close()
	if err := c.lockPage(x, page); damaged(err) {
		c.problem("the page at %#x: %v", page, err)
		return nil
	} else if err != nil {
		return err
	}
	config := c.s.c.Config()
	partition, _ := config.PartitionOf(page)
	var replicas []int
	handles := []fcp.Handle{x.ReadRaw(descriptorOf(config, page), descriptorSize, fcp.Primary)}
	for replica, of := range config.Partitions[partition].Copies {
		if !of.Building {
			replicas, handles = append(replicas, replica), append(handles, x.ReadRaw(page, layout.PageSize, replica))
		}
	}
	if err := c.wait(x, handles...); err != nil {
		return err
	}
	size := descriptorSize
	switch cut := parseDescriptor(config, page, x.Object(handles[0]).Image).class; {
	case page == firstDataPage(config, 0):
		size = bucketSize
	case ofDescriptors:
	case cut == 0:
		c.problem("the page at %#x is in use, but the allocator has it as unused", page)
		return nil
	default:
		size = cut.objectSize()
	}
	used := false
	images := make([]layout.Object, len(replicas))
	for at := 0; at+size <= layout.PageSize; at += size {
		a := page + layout.Addr(at)
		for i := range images {
			images[i] = x.Object(handles[1+i]).Image[at : at+size]
		}
		if good := c.object(x, a, images, replicas, ofDescriptors); good != nil {
			if used = true; !ofDescriptors && !c.wasReached(a) && len(c.strays) < maxStrays {
				c.strays = append(c.strays, stray{a, good.Version().Stamp()})
			}
		}
	}
	if used {
		c.report.UsedBytes += layout.PageSize
	}
	x.Sync()
	return c.wait(x)
}

const maxStrays = 1 << 20

// object makes the replicas of one object agree, and returns its image if it is live.
func (c *checker) object(x *fcp.Txn, a layout.Addr, images []layout.Object, replicas []int, neverFreed bool) layout.Object {
	seed := c.s.seed
	sound := func(o layout.Object) bool { return seed.Live(a, o) && seed.Intact(a, o) }
	// The walk has restored every primary that an index points to, so one that is not live is free.
	var good layout.Object
	if best := slices.IndexFunc(images, sound); best >= 0 && (neverFreed || seed.Live(a, images[0])) {
		good = images[best][:images[best].Size()]
	} else if seed.Live(a, images[0]) {
		c.problem("%v: no replica has an intact object at %#x", fcp.ErrCorrupt, a)
		return images[0]
	}
	// A replica that is intact and yet differs was rolled back, and nothing here says which one that is.
	for i, image := range images {
		if sound(image) && (good == nil || !bytes.Equal(image[8:image.Size()], good[8:])) {
			c.problem("replicas %d and %d disagree on the object at %#x: one has lost writes", replicas[0], replicas[i], a)
			return good
		}
	}
	for i, image := range images {
		if good != nil && !sound(image) {
			x.WriteRaw(a, good, replicas[i])
			note(&c.report.Repaired, "the object at %#x was wrong on replica %d", a, replicas[i])
		} else if seed.Live(a, image) && good == nil {
			c.problem("replica %d has a damaged object at %#x, where the primary has none", replicas[i], a)
		}
	}
	return good
}

func (c *checker) reportLeaks() error {
	for _, s := range c.strays {
		if c.wasReached(s.addr) || len(c.report.Problems) == maxFindings {
			continue
		}
		x := c.begin()
		h := x.Read(s.addr, layout.Granule, true)
		err := c.wait(x, h)
		if o := x.Object(h); err == nil && o.Live && o.Stamp() == s.stamp && !c.skipped[tableOf(o.Image)] {
			c.problem("the object at %#x is in use, but no index leads to it", s.addr)
		}
		if x.Close(); err != nil && !damaged(err) {
			return err
		}
	}
	return nil
}

// Usage returns the size of one replica of the pool, and how much of it has ever been taken into use.
func (k *Task) Usage() (pool, touched uint64, err error) {
	config := k.s.c.Config()
	for partition := 0; partition < len(config.Partitions) && err == nil; partition++ {
		var descriptors []descriptor
		if config.Available(partition) {
			descriptors, err = k.descriptors(partition)
		}
		for _, d := range descriptors {
			if d.class != 0 {
				touched += layout.PageSize
			}
		}
	}
	return uint64(len(config.Partitions)) * config.PartitionSize, touched, err
}
