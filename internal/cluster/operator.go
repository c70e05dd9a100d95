package cluster

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/placement"
)

const (
	registrationTTL      = 5 * time.Second
	registrationInterval = time.Second
)

// Register announces a memory node until ctx ends, and then withdraws it. It
// outlasts etcd outages, which it logs. The log may be nil.
func (c *Cluster) Register(ctx context.Context, node Registration, log *zap.Logger) error {
	data, err := json.Marshal(node)
	if err != nil {
		return err
	}
	log = cmp.Or(log, zap.NewNop())
	ticker := time.NewTicker(registrationInterval)
	defer ticker.Stop()
	var lease *Lease
	for failing := false; ctx.Err() == nil; {
		attempt, cancel := context.WithTimeout(ctx, registrationTTL)
		if lease != nil {
			if err = lease.Renew(attempt); err == nil {
				err = c.keepRegistered(attempt, nodesKey+node.Info.ID, data, lease)
			}
		}
		if lease == nil || errors.Is(err, ErrLeaseLost) {
			if lease, err = c.lease(attempt, nodesKey+node.Info.ID, data, registrationTTL); err == nil {
				log.Info("registered in etcd", zap.String("id", node.Info.ID), zap.String("addr", node.Addr))
			}
		}
		cancel()
		if err != nil && !failing && ctx.Err() == nil {
			log.Warn("cannot register in etcd, and will keep trying", zap.Error(err))
		}
		failing = err != nil
		select {
		case <-ticker.C:
		case <-ctx.Done():
		}
	}
	if lease != nil {
		last, cancel := context.WithTimeout(context.WithoutCancel(ctx), registrationInterval)
		defer cancel()
		_ = lease.Revoke(last) // Otherwise it expires.
	}
	return nil
}

// keepRegistered stores a registration again if another process took its key over, and has gone since.
func (c *Cluster) keepRegistered(ctx context.Context, key string, data []byte, lease *Lease) error {
	stored, err := c.backend.get(ctx, key)
	switch {
	case err != nil:
	case stored == nil:
		_, err = c.backend.put(ctx, key, data, lease.id)
	case !bytes.Equal(stored, data):
		err = errors.New("another memory node has registered with this one's ID: stop the one that runs on a copy of the directory")
	}
	return err
}

// Announce registers a memory node for as long as the store lasts. It suits a cluster that is kept in this process.
func (c *Cluster) Announce(ctx context.Context, node Registration) error {
	data, err := json.Marshal(node)
	if err != nil {
		return err
	}
	_, err = c.backend.put(ctx, nodesKey+node.Info.ID, data, 0)
	return err
}

// Init forms a cluster from the memory nodes that are registered. The first compute node to join starts epoch 1.
func (c *Cluster) Init(ctx context.Context, replicas int) (*State, error) {
	view, err := c.View(ctx)
	if err != nil {
		return nil, err
	}
	if view.State != nil {
		return nil, ErrFormed
	}
	return c.Form(ctx, view.Nodes, replicas)
}

// Form forms a cluster from the given memory nodes, which no cluster may have used.
func (c *Cluster) Form(ctx context.Context, nodes []Registration, replicas int) (*State, error) {
	var seed [8]byte
	if _, err := rand.Read(seed[:]); err != nil {
		return nil, err
	}
	s, err := NewState(nodes, replicas, layout.Seed(binary.LittleEndian.Uint64(seed[:])))
	if err != nil {
		return nil, err
	}
	if err := c.Swap(ctx, s); errors.Is(err, ErrConflict) {
		return nil, ErrFormed
	} else if err != nil {
		return nil, err
	}
	return s, nil
}

// NewState returns the state of a new cluster, not yet stored.
func NewState(nodes []Registration, replicas int, seed layout.Seed) (*State, error) {
	s := new(State)
	var members []placement.Node
	for i, node := range nodes {
		if i == 0 {
			s.Fabric, s.Durability = node.Info.Fabric, node.Info.Durability
		}
		if err := s.CheckNew(node); err != nil {
			return nil, err
		}
		for _, other := range members {
			if other.ID == node.Info.ID || other.Addr == node.Addr {
				return nil, fmt.Errorf("memory node %s is listed twice", node.Addr)
			}
		}
		members = append(members, node.Node())
	}
	var err error
	if s.Config, err = placement.Form(members, replicas, seed); err != nil {
		return nil, err
	}
	s.Usable = len(s.Config.Partitions)
	return s, nil
}

// Node describes r for package placement.
func (r Registration) Node() placement.Node {
	return placement.Node{ID: r.Info.ID, Addr: r.Addr, Region: r.Info.Region}
}

// Check says why a memory node's settings do not suit the cluster, if they do not.
func (s *State) Check(node Registration) error {
	switch {
	case node.Info.Fabric != s.Fabric:
		return fmt.Errorf("mixed fabrics: memory node %s has %s, and the cluster has %s", node.Addr, node.Info.Fabric, s.Fabric)
	case node.Info.Durability != s.Durability:
		return fmt.Errorf("mixed durabilities: memory node %s has %s, and the cluster has %s", node.Addr, node.Info.Durability, s.Durability)
	}
	return nil
}

// CheckNew says why a memory node cannot be added to the cluster, if it cannot.
func (s *State) CheckNew(node Registration) error {
	if node.Info.Epoch != 0 {
		return fmt.Errorf("memory node %s has been used by a cluster, up to epoch %d: only an empty node can be added", node.Addr, node.Info.Epoch)
	}
	if s.Config != nil && node.Info.Region.Data < s.Config.PartitionSize {
		return fmt.Errorf("memory node %s has a pool of %d bytes, and one partition takes %d", node.Addr, node.Info.Region.Data, s.Config.PartitionSize)
	}
	return s.Check(node)
}

// Drain asks that a memory node, named by its ID or address, give up its copies and leave, and returns its ID.
// Compute nodes do the work. It is done once the configuration no longer lists the ID.
func (c *Cluster) Drain(ctx context.Context, node string) (id string, err error) {
	view, err := c.View(ctx)
	if err != nil {
		return "", err
	}
	if view.State == nil {
		return "", ErrNotFormed
	}
	config := view.State.Config
	for _, member := range config.Nodes {
		if member.ID == "" || member.ID != node && member.Addr != node {
			continue
		}
		if id != "" {
			return "", fmt.Errorf("two memory nodes have had the address %q: name one by its ID", node)
		}
		id = member.ID
	}
	if id == "" {
		return "", fmt.Errorf("the cluster has no memory node %q", node)
	}
	if err := config.CheckDrain(append(slices.Clone(view.Draining), id)); err != nil {
		return "", fmt.Errorf("cannot drain %q: %w", node, err)
	}
	_, err = c.backend.put(ctx, drainingKey+id, []byte{}, 0)
	return id, err
}
