package recovery

import (
	"context"
	"errors"
	"math"
	"slices"

	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/control"
)

// raiseTally gives every node of the session a tally that is later than the writes so far, and returns
// it. If another member has raised it past seen, it leaves the work to that one.
func (s *session) raiseTally(ctx context.Context, seen uint64) (uint64, error) {
	infos := make([]control.Info, len(s.config.Nodes))
	err := s.access.eachUp(s.config, func(n int) (err error) {
		infos[n], err = s.access.Nodes[n].Info(ctx)
		if err == nil && infos[n].Epoch != s.config.Epoch {
			err = control.ErrStale
		}
		return err
	})
	if err != nil {
		return 0, err
	}
	lowest, highest := uint64(math.MaxUint64), uint64(0)
	for n := range nodesOf(s.config.Up()) {
		lowest, highest = min(lowest, infos[n].Tally.Own), max(highest, infos[n].Tally.Own)
	}
	if lowest > seen || lowest == highest && !slices.ContainsFunc(infos, func(info control.Info) bool { return info.Written }) {
		return lowest, nil
	}
	next := highest + 1
	for _, tally := range []control.Tally{{Own: next}, {Own: next, All: next}} {
		if err := s.access.eachUp(s.config, func(n int) error { return s.access.Nodes[n].RaiseTally(ctx, s.config.Epoch, tally) }); err != nil {
			return 0, err
		}
	}
	return next, nil
}

// keepTally raises the tally once a timeout while there are writes, until the session ends.
func (m *Member) keepTally(s *session) {
	for sleep(s.ctx, m.timeout); s.ctx.Err() == nil; sleep(s.ctx, m.timeout) {
		tally, err := s.raiseTally(s.ctx, s.tally.Load())
		if err != nil {
			return // The epoch is over, or a node is of a release that keeps no tally.
		}
		s.tally.Store(tally)
	}
}

// storeTally raises the tally past the member's last write, and puts it in the state.
// The rings that it is about to give back are the only other evidence of its writes.
func (m *Member) storeTally(s *session) error {
	ctx, cancel := m.parting()
	defer cancel()
	tally, err := s.raiseTally(ctx, math.MaxUint64)
	if err != nil || tally == 0 {
		return err
	}
	for {
		view, err := m.config.Cluster.View(ctx)
		if err != nil || view.State == nil || view.State.Config.Epoch != s.config.Epoch {
			return err
		}
		next := withTally(view.State, s.config.Epoch, tally)
		if next == view.State {
			return nil
		}
		if err := m.config.Cluster.Swap(ctx, next); !errors.Is(err, cluster.ErrConflict) {
			return err
		}
	}
}
