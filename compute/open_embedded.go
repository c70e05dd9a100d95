package compute

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"sync/atomic"

	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/fabric/local"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/memnode"
)

const defaultEmbeddedSize = 64 << 30

// embeddedAddr names an embedded memory node, and its directory.
func embeddedAddr(index int) string { return "node" + strconv.Itoa(index) }

// openEmbedded starts memory nodes in this process, and forms a cluster of them unless Dir has one.
func (s *site) openEmbedded(ctx context.Context, o *Options) error {
	if o.Durability == Pmem {
		return errors.New("options: Durability pmem needs a cluster on the verbs fabric")
	}
	state, err := s.loadEmbedded(ctx, o.Dir)
	if err != nil {
		return err
	}
	if err := o.adopt(state); err != nil {
		return err
	}
	nodes := map[string]*memnode.Node{}
	var registrations []cluster.Registration
	for i := range o.Nodes {
		addr := embeddedAddr(i)
		options := memnode.Options{Size: uint64(o.Size), Durability: o.Durability, Logger: o.Logger}
		if o.Dir != "" {
			options.Dir = filepath.Join(o.Dir, addr)
		}
		node, err := memnode.Open(options)
		if err != nil {
			return err
		}
		node.UseHugePages()
		s.embedded, s.closers = append(s.embedded, node), append(s.closers, node.Close)
		nodes[addr] = node
		registrations = append(registrations, cluster.Registration{Addr: addr, Info: node.Info()})
	}
	s.config.Dial = func(_ context.Context, addr string) (control.Node, error) {
		if nodes[addr] == nil {
			return nil, errors.New("no such embedded node")
		}
		return nodes[addr].Connect(), nil
	}
	hosts := func(addr string) (fabric.Host, error) { return nodes[addr].Host(), nil }
	s.config.NewEndpoint = func(string) (fabric.Endpoint, error) {
		return local.NewEndpoint(local.Options{Hosts: hosts, RTT: o.RTT}), nil
	}

	// Only now do the nodes' locks keep other processes out, so the state is read again.
	if state, err = s.loadEmbedded(ctx, o.Dir); err != nil {
		return err
	}
	if state != nil {
		return s.resumeEmbedded(ctx, o, state, registrations)
	}
	if registrations[0].Info.Epoch != 0 {
		return fmt.Errorf("%s has data, but its file %q is missing", o.Dir, cluster.StateFile)
	}
	_, err = s.config.Cluster.Form(ctx, registrations, o.Replicas)
	return err
}

// closeAfterFailures closes db once limit of its nodes have stopped. Only a new Open can
// start them again, so calls must not wait for them.
func closeAfterFailures(db *DB, nodes []*memnode.Node, limit int) {
	var stopped atomic.Int64
	for _, node := range nodes {
		go func() {
			<-node.Done()
			if stopped.Add(1) == int64(limit) {
				if cause := node.Err(); cause != nil {
					db.pool.cause.Store(&cause)
				}
				_ = db.closeWithin(0) // The owner's Close returns the same error.
			}
		}()
	}
}

// explain adds to an error that comes of closing why the DB closed itself, if it did.
func (p *pool) explain(err error) error {
	if cause := p.cause.Load(); cause != nil && (errors.Is(err, ErrClosed) || errors.Is(err, ErrUnknownOutcome)) {
		return fmt.Errorf("%w: a memory node failed: %w", err, *cause)
	}
	return err
}

// loadEmbedded opens the cluster in dir, and returns its state if it has one.
func (s *site) loadEmbedded(ctx context.Context, dir string) (_ *cluster.State, err error) {
	if dir == "" {
		s.config.Cluster = cluster.InMemory()
		return nil, nil
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	if s.config.Cluster, err = cluster.OpenFile(filepath.Join(dir, cluster.StateFile)); err != nil {
		return nil, err
	}
	view, err := s.config.Cluster.View(ctx)
	if err != nil {
		return nil, err
	}
	return view.State, nil
}

func (o *Options) defaultSize() int64 {
	if room := memnode.SharedRoom(); o.Dir != "" && o.Durability == Memory && room > 0 {
		return min(max(room/2/int64(o.Nodes)&^(layout.MinData-1), layout.MinData), defaultEmbeddedSize)
	}
	return defaultEmbeddedSize
}

// adopt fills in the options that were left out, from the store if it exists.
func (o *Options) adopt(state *cluster.State) error {
	if state == nil {
		o.Replicas = cmp.Or(o.Replicas, 1)
		o.Nodes = cmp.Or(o.Nodes, o.Replicas)
		o.Size = cmp.Or(o.Size, o.defaultSize())
		return nil
	}
	// A node that was replaced leaves an unused entry, or for a while a second one with its address.
	config, addrs, size := state.Config, map[string]bool{}, uint64(0)
	for _, node := range config.Nodes {
		if node.ID != "" {
			addrs[node.Addr], size = true, max(size, node.Region.Data)
		}
	}
	switch {
	case o.Replicas != 0 && o.Replicas != config.Replicas:
		return fmt.Errorf("options: Replicas is %d, but %s was created with %d", o.Replicas, o.Dir, config.Replicas)
	case o.Nodes != 0 && o.Nodes != len(addrs):
		return fmt.Errorf("options: Nodes is %d, but %s was created with %d", o.Nodes, o.Dir, len(addrs))
	}
	o.Nodes, o.Durability = len(addrs), cmp.Or(o.Durability, state.Durability)
	o.Replicas, o.Size = config.Replicas, cmp.Or(o.Size, int64(size))
	return nil
}

// resumeEmbedded checks that the nodes still have the data, and records a change of durability that they accepted.
func (s *site) resumeEmbedded(ctx context.Context, o *Options, state *cluster.State, nodes []cluster.Registration) error {
	var present uint64
	for _, node := range nodes {
		if n := state.Config.Index(node.Info.ID); n >= 0 {
			present |= 1 << n
			continue
		}
		if err := s.config.Cluster.Announce(ctx, node); err != nil { // It takes the place of a lost one.
			return err
		}
	}
	for _, p := range state.Config.Partitions {
		var current uint64
		for _, of := range p.Copies {
			if !of.Building {
				current |= 1 << of.Node
			}
		}
		if current&present == 0 {
			return fmt.Errorf("%s has lost the data of %s (durability %s): restore it, or remove the directory to start afresh",
				o.Dir, state.Config.Nodes[p.Copies[0].Node].Addr, state.Durability)
		}
	}
	if state.Durability == o.Durability {
		return nil
	}
	changed := *state
	changed.Durability = o.Durability
	return s.config.Cluster.Swap(ctx, &changed)
}
