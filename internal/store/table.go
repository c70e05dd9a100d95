package store

import (
	"fmt"

	"github.com/hdtx/hdtx/internal/layout"
)

// Table names a table for as long as it exists. It never changes, and any worker may use it.
type Table struct {
	ID   uint32
	Name string
}

// status is a table's state. Those from open on are stored in the catalog.
type status uint8

const (
	unknown status = iota
	open
	sealing // nobody uses the table until every compute node has let go of it
	sealed
	closing // as sealing
	dropped // its memory is still to be freed
)

// tableState is what a worker knows of a table.
type tableState struct {
	id      uint32
	status  status
	blind   bool // its records may be replaced with no hide mark, so reading one takes its lock
	loading *job
	directory
}

func (s *Store) state(id uint32) *tableState {
	recent := &s.recent[id%uint32(len(s.recent))]
	if ts := *recent; ts != nil && ts.id == id {
		return ts
	}
	ts := s.tables[id]
	if ts == nil {
		ts = &tableState{id: id}
		s.tables[id] = ts
	}
	if id == catalog.ID {
		ts.know(open, firstDataPage(s.c.Config(), 0))
	}
	*recent = ts
	return ts
}

// isPlain reports whether a table is open and not for blind writes. It is a quick look, which may say no of one that has not been used lately.
func (s *Store) isPlain(id uint32) bool {
	ts := s.recent[id%uint32(len(s.recent))]
	return ts != nil && ts.id == id && ts.status == open && !ts.blind
}

func (ts *tableState) know(st status, root layout.Addr) {
	if ts.status = st; ts.segments == nil {
		ts.segments = []segment{{page: uint32(root / layout.PageSize)}}
	}
}

// loadJob returns the job that reads the table's status. Its waiters must look again when it is done.
func (s *Store) loadJob(ts *tableState) *job {
	if ts.loading == nil {
		ts.loading = s.start(func(k *Task) error {
			defer func() { ts.loading = nil }()
			generation := s.generation
			d, err := k.describe(ts.id)
			if err == nil && (d.status == sealing || d.status == closing) {
				return ignoreRetryable(k.settle(ts.id)) // Whoever began it may have died.
			}
			if err == nil && generation == s.generation {
				ts.blind = d.kind == blindTable
				ts.know(d.status, d.root)
			}
			return err
		})
	}
	return ts.loading
}

func (t *Table) errorf(cause error) error { return fmt.Errorf("%w: %q", cause, t.Name) }
