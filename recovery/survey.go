package recovery

import (
	"context"
	"errors"
	"fmt"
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
	config := view.State.Config
	s := &survey{nodes: map[string]control.Node{}, obstacle: errors.New("no memory node can be reached")}
	candidates, voters := m.candidates(view), 1
	for _, other := range view.Members {
		if other.Alive && other.ID != m.id {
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
			candidates[i].votes++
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
			candidates[at].Addr = r.Addr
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
		status, shunned := m.peer(c.Node).status()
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

// refuse logs, once, why a registered node is not added.
func (m *Member) refuse(id string, why error) {
	if p := m.peers[id]; !p.refused {
		p.refused = true
		m.log.Warn("not adding a memory node: " + why.Error())
	}
}

func (m *Member) peer(node placement.Node) *peer {
	p := m.peers[node.ID]
	if p == nil {
		ctx, stop := context.WithCancel(m.peerCtx)
		p = &peer{id: node.ID, addr: node.Addr, timeout: m.timeout, stop: stop}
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

// verify asks each chosen node for its description just before an epoch begins. That
// catches one that has only now failed, and one whose data does not match the state.
func (m *Member) verify(state *cluster.State, s *survey) error {
	ctx, cancel := context.WithTimeout(m.ctx, m.timeout/2)
	defer cancel()
	return inParallel(len(s.up), func(i int) error {
		node := s.up[i]
		p, conn := m.peers[node.ID], s.nodes[node.ID]
		info, err := conn.Info(ctx)
		switch {
		case m.ctx.Err() != nil:
			return m.ctx.Err()
		case errors.Is(err, control.ErrClosed):
			p.drop(conn, nil)
		case err != nil:
			p.drop(conn, err)
		case info.Epoch > state.Config.Epoch:
			return m.ahead(state, node, info.Epoch)
		default:
			if err = fits(state, cluster.Registration{Addr: node.Addr, Info: info}); err != nil {
				p.shun(err)
			}
		}
		if err != nil {
			return fmt.Errorf("memory node %s: %w", node.Addr, err)
		}
		return nil
	})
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
		if has(record.Waiting, n) && member.Joined <= record.Epoch && node.Info.Epoch < record.Epoch {
			return fmt.Errorf("its data is an old copy: it is at epoch %d, but took part in epoch %d", node.Info.Epoch, record.Epoch)
		}
	}
	return state.Check(node)
}
