package recovery

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/internal/placement"
)

// survey is one member's opinion of the memory nodes, weighed against those of the others.
//
// Members that disagree must not drop and add a node in turn. So a node is dropped only if half of the live
// members cannot reach it, or more than half if that makes a partition unavailable. It is taken back only if
// all can reach it, or half if it has a last copy. A member that is outvoted stands aside.
// One that has never been attached has a vote only if all are like it: its own network is more likely at fault.
type survey struct {
	nodes       map[string]control.Node // those that this member can use
	unreachable []string                // its vote
	up          []placement.Node        // the nodes for the next epoch

	undecided bool  // the first attempt to reach a node of this epoch is still under way
	damaged   bool  // this epoch cannot go on, or not with this member
	dropping  bool  // up lacks a node of this epoch
	cutOff    bool  // this member cannot reach a node that stays
	obstacle  error // what is wrong with one of them
	refusal   error // a node's, if it does not share this member's secret
}

// candidate is a member of the cluster, or a node that has registered to be one.
type candidate struct {
	placement.Node
	peerStatus
	inEpoch, hasCopies bool
	votes              int
}

func (m *Member) survey(view *cluster.View) *survey {
	others := slices.DeleteFunc(slices.Clone(view.Members), func(other cluster.Member) bool { return !other.Alive || other.ID == m.id })
	s := m.weigh(view, others)
	if s.cutOff && !s.undecided {
		if present := m.present(others, s); len(present) < len(others) {
			return m.weigh(view, present)
		}
	}
	return s
}

// present leaves out the members that have neither a complaint nor a connection to a node that this one
// reaches. They are dead or paused, and would otherwise vouch for every node until their leases end.
func (m *Member) present(others []cluster.Member, s *survey) []cluster.Member {
	ctx, cancel := context.WithTimeout(m.ctx, m.timeout/2)
	defer cancel()
	nodes := slices.Collect(maps.Values(s.nodes))
	lists := make([][]string, len(nodes))
	err := inParallel(len(nodes), func(i int) error {
		info, err := nodes[i].Info(ctx)
		lists[i] = info.Connected
		return err
	})
	// An earlier release names no connection, or does not introduce itself.
	connected := slices.Concat(lists...)
	if err != nil || !slices.Contains(connected, m.id) || slices.Contains(connected, "") {
		return others
	}
	return slices.DeleteFunc(slices.Clone(others), func(other cluster.Member) bool {
		return len(other.Unreachable) == 0 && !slices.Contains(connected, other.ID)
	})
}

func (m *Member) weigh(view *cluster.View, others []cluster.Member) *survey {
	config := view.State.Config
	s := &survey{nodes: map[string]control.Node{}, obstacle: errors.New("no memory node can be reached")}
	candidates, voters := m.candidates(view), 0
	established := m.joinedYet || slices.ContainsFunc(others, func(other cluster.Member) bool { return !other.Newcomer })
	ownVote := 0
	if m.joinedYet || !established {
		voters, ownVote = 1, 1
	}
	for _, other := range others {
		if !other.Newcomer || !established {
			voters++
			for i, c := range candidates {
				if slices.Contains(other.Unreachable, c.ID) {
					candidates[i].votes++
				}
			}
		}
	}
	for i, c := range candidates {
		switch {
		case c.node != nil:
			s.nodes[c.ID] = c.node
			s.damaged = s.damaged || c.inEpoch && (c.info.Dirty && c.info.Epoch == config.Epoch || c.info.Epoch > config.Epoch)
		case c.err != nil:
			if errors.Is(c.err, control.ErrSecret) {
				s.refusal = fmt.Errorf("memory node %s: %w", c.Addr, c.err)
			}
			s.unreachable = append(s.unreachable, c.ID)
			candidates[i].votes += ownVote
			if c.inEpoch {
				s.obstacle = fmt.Errorf("memory node %s: %w", c.Addr, c.err)
			}
		default:
			s.undecided = s.undecided || c.inEpoch || c.hasCopies && !m.joinedYet
			if slices.Contains(m.record.Unreachable, c.ID) {
				s.unreachable = append(s.unreachable, c.ID)
			}
		}
	}
	s.choose(candidates, voters, (voters+1)/2)
	if s.dropping && plan(view.State, placement.Change{Up: s.up}).Health().Unavailable > config.Health().Unavailable {
		s.choose(candidates, voters, voters/2+1)
	}
	s.damaged = s.damaged || s.dropping || s.cutOff
	return s
}

// choose picks the nodes for the next epoch, given the votes that it takes to drop one.
func (s *survey) choose(candidates []candidate, voters, toDrop int) {
	s.up, s.dropping, s.cutOff = nil, false, false
	for _, c := range candidates {
		switch {
		case c.inEpoch && c.votes >= toDrop:
			s.dropping = true
		case c.node == nil:
			s.cutOff = s.cutOff || c.inEpoch
		case c.inEpoch, c.votes == 0, c.hasCopies && 2*c.votes <= voters:
			s.up = append(s.up, c.Node)
		}
	}
}

// candidates lists the nodes that could be in the next epoch, and keeps a peer for each.
func (m *Member) candidates(view *cluster.View) (candidates []candidate) {
	config := view.State.Config
	for n, held := range config.Copies() {
		if node := config.Nodes[n]; node.ID != "" {
			candidates = append(candidates, candidate{Node: node, inEpoch: !node.Down, hasCopies: held > 0})
		}
	}
	for _, r := range view.Nodes {
		if at := slices.IndexFunc(candidates, func(c candidate) bool { return c.ID == r.Info.ID }); at >= 0 {
			candidates[at].Addr = m.whereabouts(config.Epoch, candidates[at].Node, r.Addr)
		} else if !slices.Contains(view.Draining, r.Info.ID) {
			candidates = append(candidates, candidate{Node: r.Node()})
		}
	}
	for id, p := range m.peers {
		if !slices.ContainsFunc(candidates, func(c candidate) bool { return c.ID == id && c.Addr == p.addr }) {
			p.stop()
			delete(m.peers, id)
		}
	}
	for i, c := range candidates {
		status, shunned := m.peer(c.Node, config.Epoch).status()
		if shunned > 0 {
			m.passed(time.Now().Add(shunned))
		}
		if status.node != nil && config.Index(c.ID) < 0 {
			if err := view.State.CheckNew(cluster.Registration{Addr: c.Addr, Info: status.info}); err != nil {
				m.refuse(c.ID, err)
				status = peerStatus{}
			}
		}
		if candidates[i].peerStatus = status; status.node != nil {
			candidates[i].Region = status.info.Region
		}
	}
	return candidates
}

// whereabouts returns a member's address. It counts as having moved to where it is registered only
// once it has failed to answer where it was: until then the registration may be that of a clone.
func (m *Member) whereabouts(epoch uint64, node placement.Node, registered string) string {
	p := m.peers[node.ID]
	if p == nil || p.addr != node.Addr && !node.Down && p.epoch < epoch { // Another member has found it since.
		return node.Addr
	}
	if status, _ := p.status(); status.err == nil {
		return p.addr
	}
	return registered
}

// refuse logs, once, why a registered node is not added.
func (m *Member) refuse(id string, why error) {
	if p := m.peers[id]; !p.refused {
		p.refused = true
		m.log.Warn("not adding a memory node: " + why.Error())
	}
}

func (m *Member) peer(node placement.Node, epoch uint64) *peer {
	p := m.peers[node.ID]
	if p == nil {
		ctx, stop := context.WithCancel(m.peerCtx)
		p = &peer{id: node.ID, addr: node.Addr, member: m.id, epoch: epoch, timeout: m.timeout, stop: stop}
		m.peers[node.ID] = p
		m.peerTasks.Go(func() { p.run(ctx, m.config.Dial, m.poke) })
	}
	return p
}

func (s *survey) access(config *placement.Config) Access {
	access := Access{Nodes: make([]control.Node, len(config.Nodes)), Each: inParallel}
	for n := range nodesOf(config.Up()) {
		access.Nodes[n] = s.nodes[config.Nodes[n].ID]
	}
	return access
}

// verify asks each chosen node for its description just before an epoch begins. That catches one that has only
// now failed, and one whose data does not match the state. It adds to the state the tallies that it knows of.
func (m *Member) verify(state *cluster.State, s *survey) (*cluster.State, []control.Info, error) {
	ctx, cancel := context.WithTimeout(m.ctx, m.timeout/2)
	defer cancel()
	infos := make([]control.Info, len(s.up))
	err := inParallel(len(s.up), func(i int) (err error) {
		if infos[i], err = s.nodes[s.up[i].ID].Info(ctx); err != nil {
			return m.giveUp(s, s.up[i], err)
		}
		if infos[i].Epoch > state.Config.Epoch {
			return m.ahead(state, s.up[i], infos[i].Epoch)
		}
		return nil
	})
	if err != nil {
		return nil, nil, err
	}
	if last := cmp.Or(m.session, m.abandoned); last != nil {
		state = withTally(state, last.config.Epoch, last.tally.Load())
	}
	for _, info := range infos {
		if n := state.Config.Index(info.ID); n >= 0 && state.Config.Nodes[n].Joined <= info.Epoch {
			state = withTally(state, info.Epoch, info.Tally.All)
		}
	}
	unfit := 0
	for i, node := range s.up {
		if why := fits(state, cluster.Registration{Addr: node.Addr, Info: infos[i]}); why != nil {
			m.peers[node.ID].shun(why)
			err = fmt.Errorf("memory node %s: %w", node.Addr, why)
			unfit++
		}
	}
	if unfit > 0 && unfit == len(s.up) && len(s.unreachable) == 0 {
		err = permanent{err}
	}
	return state, infos, err
}

// giveUp drops the connection to a node whose request has failed, and returns the error.
func (m *Member) giveUp(s *survey, node placement.Node, err error) error {
	switch p, conn := m.peers[node.ID], s.nodes[node.ID]; {
	case m.ctx.Err() != nil:
		return m.ctx.Err()
	case errors.Is(err, control.ErrClosed):
		p.drop(conn, nil)
	default:
		p.drop(conn, err)
	}
	return fmt.Errorf("memory node %s: %w", node.Addr, err)
}

// ahead explains a node that has been fenced past the state: either the state has moved on, or etcd has lost it.
func (m *Member) ahead(state *cluster.State, node placement.Node, epoch uint64) error {
	view, err := m.config.Cluster.View(m.ctx)
	if err != nil {
		return err
	}
	if view.State == nil || view.State.Revision != state.Revision {
		return cluster.ErrConflict
	}
	return permanent{fmt.Errorf("memory node %s has seen epoch %d, but the cluster state is at epoch %d: the state is an old copy, or another cluster's",
		node.Addr, epoch, state.Config.Epoch)}
}

// fits says why a node cannot take its place in the cluster, if it cannot.
func fits(state *cluster.State, node cluster.Registration) error {
	n := state.Config.Index(node.Info.ID)
	if n < 0 {
		return state.CheckNew(node)
	}
	member := state.Config.Nodes[n]
	if now := node.Info.Region; now.Data < member.Region.Data || now.Pool() != member.Region.Pool() {
		return fmt.Errorf("its pool has %d bytes, and had %d", node.Info.Region.Data, member.Region.Data)
	}
	for _, record := range state.History {
		switch info := node.Info; {
		case !has(record.Waiting, n) || member.Joined > record.Epoch:
		case info.Epoch < record.Epoch:
			return fmt.Errorf("its data is an old copy: it is at epoch %d, but took part in epoch %d", info.Epoch, record.Epoch)
		case info.Epoch == record.Epoch && info.KeepsTally() && info.Tally.Own < record.Tally:
			return fmt.Errorf("its data is an old copy: its tally in epoch %d is %d, but had reached %d", info.Epoch, info.Tally.Own, record.Tally)
		}
	}
	return state.Check(node)
}
