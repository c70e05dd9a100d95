package doctor

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/placement"
	"github.com/hdtx/hdtx/internal/redo"
	"github.com/hdtx/hdtx/internal/store"
	"github.com/hdtx/hdtx/lock"
)

// maxLocks is how many locks a status lists.
const maxLocks = 10

// Ahead is the state of a memory node that has seen a later epoch than the view. Unless the
// epoch changed after the view was taken, etcd has lost its latest state.
const Ahead = "ahead"

var errAhead = errors.New("etcd's state is an old copy, or another cluster's")

// Status is a cluster as an observer sees it. What is read from memory nodes is a sample: each is read at its own moment.
type Status struct {
	Epoch      uint64 `json:"epoch"`
	Active     bool   `json:"active"`
	Fabric     string `json:"fabric"`
	Durability string `json:"durability"`
	Replicas   int    `json:"replicas"`

	PartitionBytes uint64 `json:"partition_bytes"`
	// Placement has each partition's copies. The first is the primary, and Node is a memory node's Index.
	Placement   []placement.Partition `json:"placement"`
	Unavailable int                   `json:"unavailable_partitions"`
	Degraded    int                   `json:"degraded_partitions"`
	Building    int                   `json:"building_partitions"`
	// Undecided counts the commits whose verdict awaits the return of a memory node.
	Undecided int `json:"undecided_commits"`

	// PoolBytes is the size of one replica. TouchedBytes sums the nodes that could be read.
	PoolBytes    uint64 `json:"pool_bytes"`
	TouchedBytes uint64 `json:"touched_bytes"`

	MemoryNodes  []MemoryNode  `json:"memory_nodes"`
	ComputeNodes []ComputeNode `json:"compute_nodes"`
	// Locks are the words with the longest queues. A word with only a holder is not listed.
	Locks []Lock `json:"contended_locks"`
}

// OutOfReach reports whether no member of the epoch answered.
func (s *Status) OutOfReach() bool {
	return !slices.ContainsFunc(s.MemoryNodes, func(n MemoryNode) bool {
		return n.Index >= 0 && n.State != "down" && n.State != "unreachable"
	})
}

// MemoryNode is one memory node of a status.
type MemoryNode struct {
	// Index is -1 for a node that has registered and is not a member.
	Index int    `json:"index"`
	ID    string `json:"id"`
	Addr  string `json:"addr"`
	// State is up, draining, down (left out of the epoch), spare (not a member), unreachable
	// (from here), waiting (for a compute node to begin an epoch), or ahead (of the epoch in etcd).
	State string `json:"state"`
	Error string `json:"error,omitempty"`

	Bytes     uint64 `json:"bytes"`
	Copies    int    `json:"copies"`
	Primaries int    `json:"primaries"`
	// TouchedBytes is what has ever been taken into use in the partitions that it is the primary of.
	TouchedBytes uint64 `json:"touched_bytes"`
	Workers      int    `json:"workers"`
	// PendingReleases counts the commits that are logged here and not yet finished here. They hold their locks.
	PendingReleases int `json:"pending_releases"`
	HeldLocks       int `json:"held_locks"`

	locks []Lock
}

// ComputeNode is one compute node of a status.
type ComputeNode struct {
	cluster.Member
	Alive bool `json:"alive"`
}

// Lock is a lock word, and the tickets that are out in its queues, the holder's included. Each is a worker's.
type Lock struct {
	Node     string `json:"node"`
	Word     int    `json:"word"`
	Normal   int    `json:"normal"`
	Priority int    `json:"priority"`
	Pins     int    `json:"pins"`
}

// Observe describes a cluster that has been formed. It joins nothing and writes nothing.
func Observe(ctx context.Context, view *cluster.View, secret string) *Status {
	state, config := view.State, view.State.Config
	health := config.Health()
	s := &Status{
		Epoch: config.Epoch, Active: state.Active, Fabric: state.Fabric, Durability: string(state.Durability), Replicas: config.Replicas,
		PartitionBytes: config.PartitionSize, Placement: config.Partitions, PoolBytes: uint64(len(config.Partitions)) * config.PartitionSize,
		Unavailable: health.Unavailable, Degraded: health.Degraded, Building: health.Building, Undecided: len(state.Unsettled),
		MemoryNodes: memoryNodes(view), ComputeNodes: []ComputeNode{}, Locks: []Lock{},
	}
	for _, m := range view.Members {
		s.ComputeNodes = append(s.ComputeNodes, ComputeNode{m, m.Alive})
	}
	var probes sync.WaitGroup
	for i := range s.MemoryNodes {
		if n := &s.MemoryNodes[i]; n.Index >= 0 && !config.Nodes[n.Index].Down {
			probes.Go(func() {
				if err := n.observe(ctx, config, secret); errors.Is(err, control.ErrDirty) || errors.Is(err, control.ErrStale) {
					n.State = "waiting"
				} else if errors.Is(err, errAhead) {
					n.State, n.Error = Ahead, err.Error()
				} else if err != nil {
					n.State, n.Error = "unreachable", err.Error()
				}
			})
		}
	}
	probes.Wait()
	for _, n := range s.MemoryNodes {
		s.TouchedBytes += n.TouchedBytes
		s.Locks = append(s.Locks, n.locks...)
	}
	slices.SortStableFunc(s.Locks, func(a, b Lock) int { return cmp.Compare(b.Normal+b.Priority, a.Normal+a.Priority) })
	s.Locks = s.Locks[:min(len(s.Locks), maxLocks)]
	return s
}

// Behind reports whether a memory node is [Ahead].
func (s *Status) Behind() bool {
	return slices.ContainsFunc(s.MemoryNodes, func(n MemoryNode) bool { return n.State == Ahead })
}

// memoryNodes lists the members, at the addresses where they last registered, and then the other registered nodes.
func memoryNodes(view *cluster.View) (nodes []MemoryNode) {
	if view.State != nil {
		config := view.State.Config
		for index, copies := range config.Copies() {
			member := config.Nodes[index]
			n := MemoryNode{Index: index, ID: member.ID, Addr: member.Addr, State: "up", Bytes: member.Region.Data, Copies: copies}
			switch {
			case member.ID == "":
				continue
			case member.Down:
				n.State = "down"
			case slices.Contains(view.Draining, member.ID):
				n.State = "draining"
			}
			for _, p := range config.Partitions {
				if p.Copies[0].Node == index {
					n.Primaries++
				}
			}
			nodes = append(nodes, n)
		}
	}
	for _, r := range view.Nodes {
		if at := slices.IndexFunc(nodes, func(n MemoryNode) bool { return n.ID == r.Info.ID }); at >= 0 {
			nodes[at].Addr = r.Addr
		} else {
			nodes = append(nodes, MemoryNode{Index: -1, ID: r.Info.ID, Addr: r.Addr, State: "spare", Bytes: r.Info.Region.Data})
		}
	}
	return nodes
}

func (n *MemoryNode) observe(ctx context.Context, config *placement.Config, secret string) error {
	p, err := dial(ctx, n.Addr, secret)
	if err != nil {
		return err
	}
	defer p.close()
	if p.info.ID != n.ID {
		return fmt.Errorf("another node, %s, has its address", p.info.ID)
	}
	if p.info.Epoch > config.Epoch {
		return fmt.Errorf("it has seen epoch %d, but etcd is at epoch %d: %w", p.info.Epoch, config.Epoch, errAhead)
	}
	if err := p.attach(ctx); err != nil {
		return err
	}
	offset, size := p.info.Region.LockTable()
	table, err := p.read(ctx, offset, int(size))
	if err != nil {
		return err
	}
	n.countLocks(table)
	n.Workers = len(p.info.Rings)
	for _, slot := range p.info.Rings {
		ring, err := p.read(ctx, p.info.Region.Ring(slot), layout.RingSize)
		if err != nil {
			return err
		}
		n.countPending(ring)
	}
	for index, partition := range config.Partitions {
		if primary := partition.Copies[0]; primary.Node == n.Index && !primary.Building {
			descriptors, err := p.read(ctx, config.Offset(primary), store.DescriptorBytes(config))
			if err != nil {
				return err
			}
			n.TouchedBytes += store.TouchedBytes(config, index, descriptors)
		}
	}
	return nil
}

func (n *MemoryNode) countLocks(table []byte) {
	for at := 0; at < len(table); at += 8 {
		w := lock.Word(binary.LittleEndian.Uint64(table[at:]))
		if w.Tickets() > 0 {
			n.HeldLocks++
		}
		if w.Tickets() > 1 || w.Tickets() == 1 && w.Pins() > 0 {
			n.locks = append(n.locks, Lock{n.Addr, at / 8, w.Out(lock.Normal), w.Out(lock.Priority), w.Pins()})
		}
	}
}

func (n *MemoryNode) countPending(ring []byte) {
	header, entries := redo.Scan(ring)
	for _, e := range entries {
		if e.Status == redo.Pending && !header.Mark.Covers(e.Sequence) {
			n.PendingReleases++
		}
	}
}
