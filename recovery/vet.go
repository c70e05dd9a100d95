package recovery

import (
	"context"
	"errors"
	"slices"

	"go.uber.org/zap"

	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/internal/placement"
)

// A node that has restarted may have done so on an old copy of its directory. Its epoch or its tally can prove
// that, and then it is refused. Short of proof, it is left out if the other nodes can do without it.

// withTally returns a state that knows of a tally which every node of an epoch has stored.
func withTally(state *cluster.State, epoch, tally uint64) *cluster.State {
	if record := recordOf(state, epoch); record == nil || record.Tally >= tally {
		return state
	}
	next := *state
	next.History = slices.Clone(state.History)
	recordOf(&next, epoch).Tally = tally
	return &next
}

// testimony is what a node that is chosen for the next epoch says of itself.
type testimony struct {
	control.Info
	logs []control.Log
}

// lacks reports whether the node with index n is without an entry that another has finished, and that it
// therefore acknowledged. That is no proof: a worker may have died between giving back two rings.
func (t *testimony) lacks(n int, other testimony) bool {
	for _, theirs := range other.logs {
		at := slices.IndexFunc(t.logs, func(l control.Log) bool { return l.Epoch == theirs.Epoch && l.Session == theirs.Session })
		if theirs.Epoch == t.Epoch && slices.ContainsFunc(theirs.Finished, func(c control.Commit) bool {
			return has(c.Participants, n) && (at < 0 || int32(c.Sequence-t.logs[at].Last) > 0)
		}) {
			return true
		}
	}
	return false
}

// doubted returns the IDs of the restarted nodes to leave out of a change: those that lack an entry, and then all the
// others, as far as no partition is lost by it. They are left out whole, since what their rings lack would abort commits.
func doubted(state *cluster.State, change placement.Change, nodes []testimony) (ids []string) {
	unavailable := plan(state, change).Health().Unavailable
	leaveOut := func(more ...string) {
		fewer := without(change, more)
		if len(fewer.Up) > 0 && plan(state, fewer).Health().Unavailable <= unavailable {
			change, ids = fewer, append(ids, more...)
		}
	}
	var restarted []string
	held := state.Config.Copies()
	for _, node := range nodes {
		n := state.Config.Index(node.ID)
		switch {
		case !node.Restarted || n < 0 || held[n] == 0:
		case slices.ContainsFunc(nodes, func(other testimony) bool { return node.lacks(n, other) }):
			leaveOut(node.ID)
		default:
			restarted = append(restarted, node.ID)
		}
	}
	leaveOut(restarted...)
	return ids
}

func without(change placement.Change, ids []string) placement.Change {
	change.Up = slices.DeleteFunc(slices.Clone(change.Up), func(node placement.Node) bool { return slices.Contains(ids, node.ID) })
	return change
}

// vet returns a change without the nodes whose data is in doubt. They come back empty, and are filled.
func (m *Member) vet(state *cluster.State, s *survey, change placement.Change, infos []control.Info) (placement.Change, error) {
	if !slices.ContainsFunc(infos, func(info control.Info) bool { return info.Restarted }) {
		return change, nil
	}
	ctx, cancel := context.WithTimeout(m.ctx, leaseTimeouts*m.timeout)
	defer cancel()
	nodes := make([]testimony, len(infos))
	err := inParallel(len(nodes), func(i int) (err error) {
		nodes[i].Info = infos[i]
		nodes[i].logs, err = s.nodes[infos[i].ID].Logs(ctx)
		if err == nil || errors.Is(err, control.ErrUnknownRequest) {
			return nil
		}
		return m.giveUp(s, s.up[i], err)
	})
	if err != nil {
		return change, err
	}
	ids := doubted(state, change, nodes)
	for _, id := range ids {
		m.log.Info("a memory node has restarted, perhaps on an old copy of its directory, and will be filled again", zap.String("addr", m.peers[id].addr))
	}
	return without(change, ids), nil
}
