package recovery

import (
	"cmp"
	"fmt"
	"math/bits"
	"slices"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/placement"
	"github.com/hdtx/hdtx/internal/redo"
)

// logs is what one recovery finds in the rings.
type logs struct {
	state   *cluster.State // as the epoch began
	config  *placement.Config
	rings   []*ring
	entries []*entry // by epoch, session and sequence
}

// ring is one session's log on one node.
type ring struct {
	node, slot int
	offset     uint64
	redo.Header
	entries []redo.Entry
}

// finished reports whether an entry of the ring needs nothing more on its node.
func (r *ring) finished(e *redo.Entry) bool {
	return e.Status != redo.Pending || r.Mark.Covers(e.Sequence)
}

// entry is one log entry, as the nodes that are up have it. Masks have a bit for each node.
type entry struct {
	cluster.EntryID
	// redo has no body if it is an overflow entry that recovery has no more to do with.
	redo              redo.Entry
	finished, pending uint64
	void              bool
	// late is set if an earlier recovery left the entry unsettled.
	late    *cluster.Unsettled
	verdict fcp.Verdict
}

func (r *ring) id(e *redo.Entry) cluster.EntryID {
	return cluster.EntryID{Epoch: r.Epoch, Session: r.Session, Sequence: e.Sequence}
}

func compareIDs(a, b cluster.EntryID) int {
	return cmp.Or(cmp.Compare(a.Epoch, b.Epoch), cmp.Compare(a.Session, b.Session), int(int32(a.Sequence-b.Sequence)))
}

// readLogs reads the rings in use. It leaves out those of epochs that are no longer
// on record, and those that a node wrote before it last became a member.
func readLogs(w *wire, state *cluster.State, inUse [][]int) (*logs, error) {
	l := &logs{state: state, config: state.Config}
	var rings []*ring
	var contents [][]byte
	for n, slots := range inUse {
		for _, slot := range slots {
			rings = append(rings, &ring{node: n, slot: slot, offset: l.config.Nodes[n].Region.Ring(slot)})
			contents = append(contents, make([]byte, layout.RingSize))
			w.read(n, rings[len(rings)-1].offset, contents[len(contents)-1])
		}
	}
	if err := w.flush(); err != nil {
		return nil, err
	}
	for i, r := range rings {
		r.Header, r.entries = redo.Scan(contents[i])
		if r.Session != 0 && recordOf(state, r.Epoch) != nil && has(witnesses(l.config, r.Epoch), r.node) {
			l.rings = append(l.rings, r)
		}
	}
	l.merge()
	for _, e := range l.entries {
		if err := l.readBody(w, e); err != nil {
			return nil, err
		}
	}
	return l, nil
}

// merge makes one entry of each that the rings share.
func (l *logs) merge() {
	byID := map[cluster.EntryID]*entry{}
	for _, r := range l.rings {
		for i := range r.entries {
			found := &r.entries[i]
			e := byID[r.id(found)]
			if e == nil {
				e = &entry{EntryID: r.id(found), redo: *found}
				byID[e.EntryID] = e
				l.entries = append(l.entries, e)
			}
			e.void = e.void || found.Status == redo.Void
			if r.finished(found) {
				e.finished |= 1 << r.node
			} else {
				e.pending |= 1 << r.node
			}
		}
	}
	for i, u := range l.state.Unsettled {
		if e := byID[u.EntryID]; e != nil {
			e.late = &l.state.Unsettled[i]
		}
	}
	slices.SortFunc(l.entries, func(a, b *entry) int { return compareIDs(a.EntryID, b.EntryID) })
}

func (l *logs) find(id cluster.EntryID) *entry {
	at, ok := slices.BinarySearchFunc(l.entries, id, func(e *entry, id cluster.EntryID) int { return compareIDs(e.EntryID, id) })
	if !ok {
		return nil
	}
	return l.entries[at]
}

// readBody fetches and checks the body of an entry that is still open. An overflow log
// cannot have been reused on a node where the entry is pending.
func (l *logs) readBody(w *wire, e *entry) (err error) {
	if e.pending == 0 {
		return nil
	}
	if e.redo.Overflow {
		if e.redo.Body, err = l.readOverflow(w, bits.TrailingZeros64(e.pending), e.redo.BodySize); err != nil {
			return err
		}
	}
	inPool := true
	for a := range e.redo.Reads() {
		_, _, ok := locate(l.config, a, layout.HeaderSize)
		inPool = inPool && ok
	}
	for a, image := range e.redo.Writes() {
		_, _, ok := locate(l.config, a, len(image))
		inPool = inPool && ok
	}
	if !inPool {
		return fmt.Errorf("log entry %+v is corrupt: it names an object outside the pool", e.EntryID)
	}
	return nil
}

func (l *logs) readOverflow(w *wire, node, size int) ([]byte, error) {
	offset, capacity := l.config.Nodes[node].Region.Overflow()
	if uint64(size) > capacity {
		return nil, nodeError(l.config, node, fmt.Errorf("a log entry of %d bytes exceeds the overflow log", size))
	}
	body := make([]byte, size)
	w.read(node, offset, body)
	return body, w.flush()
}

// secure makes durable what the rings of disk nodes show. A worker can have stopped between its
// Writes and their Send, so even a finished entry's images may be only in memory. They go first.
func (l *logs) secure(w *wire) error {
	for _, r := range l.rings {
		if !w.lanes[r.node].Sync || len(r.entries) == 0 {
			continue
		}
		for _, e := range r.entries {
			if err := l.secureContents(w, r, e); err != nil {
				return err
			}
		}
		for rest := r.entries; len(rest) > 0; {
			start, end := rest[0].Position, rest[0].Position
			for ; len(rest) > 0 && rest[0].Position == end; rest = rest[1:] {
				end += redo.Position(rest[0].Size())
			}
			w.persist(r.node, r.offset+start.Offset(), uint64(end-start))
		}
		w.persist(r.node, r.offset, redo.RingHeaderSize)
	}
	return w.flush()
}

func (l *logs) secureContents(w *wire, r *ring, e redo.Entry) (err error) {
	if !r.finished(&e) {
		if e.Overflow {
			offset, _ := l.config.Nodes[r.node].Region.Overflow()
			w.persist(r.node, offset, uint64(e.BodySize))
		}
		return nil
	}
	if e.Status == redo.Void {
		return nil
	}
	if e.Overflow {
		// If the log has been reused, the entry is durable already, and saving other ranges does no harm.
		if e.Body, err = l.readOverflow(w, r.node, e.BodySize); err != nil {
			return err
		}
	}
	for a, image := range e.Writes() {
		if partition, offset, ok := locate(l.config, a, len(image)); ok {
			if of, ok := l.config.Partitions[partition].On(r.node); ok {
				w.persist(r.node, l.config.Offset(of)+offset, uint64(len(image)))
			}
		}
	}
	return nil
}

// apply carries out the verdicts, and then marks the entries so that they are never replayed.
// On a node where an entry is pending, nothing has been written over its objects.
func (l *logs) apply(w *wire) error {
	for _, e := range l.entries {
		if e.verdict != fcp.Committed || e.pending == 0 {
			continue
		}
		for a, image := range e.redo.Writes() {
			partition, offset, ok := locate(l.config, a, len(image))
			if !ok || !l.config.Available(partition) {
				continue
			}
			for _, of := range l.config.Partitions[partition].Copies {
				if !of.Building && has(e.pending, of.Node) {
					w.write(of.Node, l.config.Offset(of)+offset, image)
				}
			}
		}
	}
	if err := w.flush(); err != nil {
		return err
	}
	for _, r := range l.rings {
		for i := range r.entries {
			e := &r.entries[i]
			if r.finished(e) {
				continue
			}
			switch l.find(r.id(e)).verdict {
			case fcp.Committed:
				w.write(r.node, r.offset+e.Position.Offset(), []byte{byte(redo.Applied)})
			case fcp.Aborted:
				w.write(r.node, r.offset+e.Position.Offset(), []byte{byte(redo.Void)})
			case fcp.Unknown:
			}
		}
	}
	return w.flush()
}

// kept returns the rings of a node that hold an unsettled entry.
func (l *logs) kept(state *cluster.State, node int) (slots []int) {
	for _, r := range l.rings {
		if r.node == node && slices.ContainsFunc(state.Unsettled, func(u cluster.Unsettled) bool {
			return u.Epoch == r.Epoch && u.Session == r.Session && has(u.Participants, node)
		}) {
			slots = append(slots, r.slot)
		}
	}
	return slots
}
