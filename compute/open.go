package compute

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/fabric/tcp"
	"github.com/hdtx/hdtx/memnode"
	"github.com/hdtx/hdtx/recovery"
	"github.com/hdtx/hdtx/verbs"
)

// Open opens an embedded store or joins a cluster, as the options say. It first recovers
// whatever a crash left behind, so the DB has every commit that was ever acknowledged.
// ctx bounds only the opening. The caller must call [DB.Close].
//
//	db, err := compute.Open(ctx, compute.Options{Dir: "data"})
func Open(ctx context.Context, options Options) (*DB, error) {
	if err := options.validate(); err != nil {
		return nil, err
	}
	options.FailureTimeout = cmp.Or(options.FailureTimeout, recovery.DefaultFailureTimeout)
	site := &site{config: recovery.Config{FailureTimeout: options.FailureTimeout, Release: options.Release, Logger: options.Logger}}
	var err error
	if len(options.Etcd)+len(options.Addrs) > 0 {
		err = site.openRemote(ctx, &options)
	} else {
		err = site.openEmbedded(ctx, &options)
	}
	if err != nil {
		return nil, errors.Join(err, site.close())
	}
	workers := newPool(settings{
		workers: options.Workers, cacheBytes: options.CacheSize, log: options.Logger,
		noScheduler: options.DisableScheduler || options.Protocol != nil, protocol: options.Protocol,
	})
	site.config.Workers = workers
	if site.Member, err = recovery.Join(ctx, site.config); err != nil {
		workers.stop()
		return nil, errors.Join(err, site.close())
	}
	db := newDB(workers, site)
	closeAfterFailures(db, site.embedded, options.Replicas)
	return db, nil
}

// site is a DB's membership, and what Open opened for it.
type site struct {
	*recovery.Member
	config   recovery.Config
	embedded []*memnode.Node
	closers  []func() error
}

// Leave leaves the cluster and closes the rest.
func (s *site) Leave(clean bool) error { return errors.Join(s.Member.Leave(clean), s.close()) }

func (s *site) close() (err error) {
	for _, closer := range slices.Backward(s.closers) {
		err = errors.Join(err, closer())
	}
	return err
}

func (s *site) openRemote(ctx context.Context, o *Options) (err error) {
	if o.Secret != "" && len(o.Secret) < control.MinSecret {
		return fmt.Errorf("options: Secret must have at least %d bytes", control.MinSecret)
	}
	s.config.Dial = func(ctx context.Context, addr string) (control.Node, error) {
		return control.Dial(ctx, addr, control.Options{Secret: o.Secret, Heartbeat: control.Heartbeat{Timeout: o.FailureTimeout}})
	}
	// Heartbeats notice a silent node. The deadline is for a data path that fails alone.
	deadline := 2 * o.FailureTimeout
	s.config.NewEndpoint = func(name string) (fabric.Endpoint, error) {
		switch name {
		case "tcp":
			return tcp.NewEndpoint(tcp.Options{Dial: control.DataDialer(o.Secret), Deadline: deadline}), nil
		case "verbs":
			return verbs.NewEndpoint(verbs.Options{Deadline: deadline})
		}
		return nil, fmt.Errorf("the cluster has the fabric %q, which this build does not know", name)
	}
	if len(o.Addrs) > 0 {
		return s.formOver(ctx, o)
	}
	s.config.Cluster, err = cluster.Connect(cluster.Etcd{
		Endpoints: o.Etcd, Prefix: o.EtcdPrefix, TLS: o.EtcdTLS, User: o.EtcdUser, Password: o.EtcdPassword,
	})
	if err != nil {
		return err
	}
	s.closers = append(s.closers, s.config.Cluster.Close)
	view, err := s.config.Cluster.View(ctx)
	if err != nil {
		return err
	}
	if view.State == nil {
		return cluster.ErrNotFormed
	}
	return o.checkDurability(view.State)
}

// formOver forms a cluster, known only to this process, from the nodes at Addrs.
func (s *site) formOver(ctx context.Context, o *Options) error {
	var nodes []cluster.Registration
	for _, addr := range o.Addrs {
		info, err := s.describe(ctx, addr)
		if err != nil {
			return fmt.Errorf("memory node %s: %w", addr, err)
		}
		nodes = append(nodes, cluster.Registration{Addr: addr, Info: info})
	}
	s.config.Cluster = cluster.InMemory()
	state, err := s.config.Cluster.Form(ctx, nodes, cmp.Or(o.Replicas, 1))
	if err != nil {
		return err
	}
	return o.checkDurability(state)
}

func (s *site) describe(ctx context.Context, addr string) (control.Info, error) {
	ctx, cancel := context.WithTimeout(ctx, 5*s.config.FailureTimeout)
	defer cancel()
	node, err := s.config.Dial(ctx, addr)
	if err != nil {
		return control.Info{}, err
	}
	info, err := node.Info(ctx)
	return info, errors.Join(err, node.Close())
}

func (o *Options) checkDurability(state *cluster.State) error {
	if o.Durability != "" && o.Durability != state.Durability {
		return fmt.Errorf("options: Durability is %s, but the memory nodes have %s", o.Durability, state.Durability)
	}
	return nil
}
