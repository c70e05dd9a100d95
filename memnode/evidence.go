package memnode

import (
	"context"
	"fmt"
	"slices"

	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/persist"
	"github.com/hdtx/hdtx/internal/redo"
)

// written reports whether the directory may have changed since the tally was last raised. The caller holds mu.
// With memory durability it holds data only after a clean stop, so the epoch alone tells an old copy.
func (n *Node) written() bool {
	durability := n.storage.durability
	return durability == persist.Pmem || durability == persist.Disk && n.messages.Load() != n.talliedMessages
}

func (c *connection) RaiseTally(ctx context.Context, epoch uint64, to control.Tally) error {
	return c.change(ctx, epoch, func() error {
		n := c.node
		if n.restarted { // It changes only under both locks, as the tally does.
			return fmt.Errorf("%w: it has restarted", control.ErrDirty)
		}
		messages := n.messages.Load()
		to = control.Tally{Own: max(to.Own, n.tally.Own), All: max(to.All, n.tally.All)}
		if to == n.tally {
			return nil
		}
		if err := n.store(func() error { return n.storage.setEpoch(epoch, to) }); err != nil {
			return err
		}
		n.mu.Lock()
		defer n.mu.Unlock()
		if to.Own > n.tally.Own {
			n.talliedMessages = messages
		}
		n.tally = to
		return nil
	})
}

func (c *connection) Logs(ctx context.Context) (logs []control.Log, err error) {
	n := c.node
	n.changing.Lock()
	defer n.changing.Unlock()
	if _, err := c.check(ctx); err != nil {
		return nil, err
	}
	contents := make([]byte, layout.RingSize)
	for _, slot := range n.Info().Rings {
		if _, err := n.storage.file.ReadAt(contents, int64(n.storage.geometry.Ring(slot))); err != nil {
			return nil, err
		}
		if header, entries := redo.Scan(contents); header.Session != 0 {
			logs = append(logs, summarize(header, entries))
		}
	}
	return logs, nil
}

func summarize(header redo.Header, entries []redo.Entry) control.Log {
	log := control.Log{Epoch: header.Epoch, Session: header.Session, Last: header.Mark.Finished}
	var named uint64
	for i, e := range slices.Backward(entries) {
		switch finished := header.Mark.Covers(e.Sequence); {
		case !finished && i == len(entries)-1:
			log.Last = e.Sequence
		case finished && e.Status == redo.Pending && e.Participants&^named != 0:
			named |= e.Participants
			log.Finished = append(log.Finished, control.Commit{Sequence: e.Sequence, Participants: e.Participants})
		}
	}
	return log
}

// liveSpans returns the parts of a ring that a scan finds something in.
func liveSpans(ring []byte) []control.Span {
	spans := []control.Span{{End: redo.RingHeaderSize}}
	_, entries := redo.Scan(ring)
	for _, e := range entries {
		if start := uint32(e.Position.Offset()); start != spans[len(spans)-1].End {
			spans = append(spans, control.Span{Start: start, End: start})
		}
		spans[len(spans)-1].End += uint32(e.Size())
	}
	return spans
}

func (c *connection) Introduce(ctx context.Context, member string) (control.Info, error) {
	if len(member) > control.MaxMemberID {
		return control.Info{}, fmt.Errorf("a member's ID may have at most %d bytes", control.MaxMemberID)
	}
	c.node.mu.Lock()
	c.member = member
	c.node.mu.Unlock()
	return c.Info(ctx)
}

// enrol notes that a connection has been given its first rings of the epoch. The caller holds mu.
func (n *Node) enrol(c *connection) {
	if n.roster.Epoch != n.epoch {
		n.roster.Epoch, n.roster.Members = n.epoch, nil
	}
	c.enrolledAs = c.member
	n.roster.Members = append(n.roster.Members, c.member)
}

// strikeOff undoes enrol, in the same epoch. The caller holds mu.
func (n *Node) strikeOff(c *connection) {
	at := slices.Index(n.roster.Members, c.enrolledAs)
	n.roster.Members = slices.Delete(n.roster.Members, at, at+1)
}
