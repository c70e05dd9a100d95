package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"go.uber.org/zap"

	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/internal/journal"
	"github.com/hdtx/hdtx/internal/metrics"
	"github.com/hdtx/hdtx/internal/persist"
	"github.com/hdtx/hdtx/memnode"
)

func init() { register(newMemnodeCommand) }

// listeningPrefix starts the one line that a memory node prints, which ends with its address.
const listeningPrefix = "listening on "

// etcdPatience is how long a memory node waits for its registration before it reports ready.
const etcdPatience = 10 * time.Second

type memnodeFlags struct {
	etcd       *etcdFlags
	monitor    *monitor
	node       memnode.Options
	listen     memnode.ListenOptions
	size       int64
	secretFile string
}

func newMemnodeCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "memnode",
		Short: "Run a memory node",
		Long: `Run a memory node until it is interrupted. It registers in etcd, where hdtx init or a running
cluster finds it, and then prints its address. Any address but loopback needs --secret-file.`,
		Example: `  hdtx memnode --etcd http://127.0.0.1:2379 --dir /var/lib/hdtx --size 8GiB
  hdtx memnode --etcd http://192.0.2.1:2379 --dir /var/lib/hdtx --size 64GiB \
      --fabric verbs --listen 192.0.2.2:7400 --secret-file /etc/hdtx/secret`,
		Args: cobra.NoArgs,
	}
	flags := cmd.Flags()
	f := &memnodeFlags{etcd: addEtcdFlags(flags), monitor: addMetricsFlags(flags)}
	flags.StringVar(&f.node.Dir, "dir", "", "`directory` of the node's files; optional with --durability memory")
	sizeFlag(flags, &f.size, "size", 0, "size of the pool (default: what --dir has, or 1GiB)")
	choiceFlag(flags, &f.node.Durability, "durability", "", "what a commit survives (default: what --dir has, or disk)", durabilities...)
	flags.StringVar(&f.listen.Addr, "listen", "127.0.0.1:7400", "`address` at which compute nodes reach this one")
	choiceFlag(flags, &f.listen.Fabric, "fabric", "tcp", "how compute nodes reach its memory", "tcp", "verbs")
	addSecretFlag(flags, &f.secretFile)
	durationFlag(flags, &f.listen.Heartbeat.Timeout, "failure-timeout", time.Second, "silence after which a node counts as failed")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error { return f.run(cmd.Context(), cmd.OutOrStdout(), a.log) }
	return cmd
}

func (f *memnodeFlags) validate() (err error) {
	host, _, err := net.SplitHostPort(f.listen.Addr)
	switch {
	case err != nil:
		return usageErrorf("--listen: %w", err)
	case host == "" || net.ParseIP(host).IsUnspecified():
		return usageErrorf("--listen %s must name the address at which compute nodes reach this one", f.listen.Addr)
	case f.node.Dir == "" && f.node.Durability != persist.Memory:
		return usageErrorf("--durability %s needs --dir", cmp.Or(f.node.Durability, persist.Disk))
	case f.secretFile == "" && net.ParseIP(host) != nil && !net.ParseIP(host).IsLoopback():
		return usageErrorf("--listen %s is not loopback, so it needs --secret-file", f.listen.Addr)
	}
	if err := checkPoolSize(f.size); err != nil {
		return err
	}
	if _, err := f.etcd.config(); err != nil {
		return err
	}
	f.listen.Secret, err = readClusterSecret(f.secretFile)
	return err
}

// adoptDurability keeps a directory at the durability that it has. A cluster's never
// changes, so a node that was converted could not join its cluster again.
func (f *memnodeFlags) adoptDurability() error {
	if f.node.Dir == "" {
		return nil
	}
	dir, err := journal.OpenDir(journal.OS{}, f.node.Dir)
	if err != nil {
		return err
	}
	stored := dir.Manifest()
	if err := dir.Close(); err != nil {
		return err
	}
	if stored.State == journal.Empty {
		f.node.Durability = cmp.Or(f.node.Durability, persist.Disk)
		return nil
	}
	if f.node.Durability = cmp.Or(f.node.Durability, stored.Durability); f.node.Durability != stored.Durability {
		return usageErrorf("--durability is %s, but %s has %s, which cannot change", f.node.Durability, f.node.Dir, stored.Durability)
	}
	return nil
}

func (f *memnodeFlags) run(ctx context.Context, stdout io.Writer, log *zap.Logger) (err error) {
	if err := f.validate(); err != nil {
		return err
	}
	if err := f.monitor.listen(f.etcd, log); err != nil {
		return err
	}
	defer f.monitor.close()
	if err := f.adoptDurability(); err != nil {
		return err
	}
	f.node.Size, f.node.Logger = uint64(f.size), log
	node, err := memnode.Open(f.node)
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, node.Close()) }()
	if err := node.Listen(f.listen); err != nil {
		return err
	}
	f.monitor.start(func(context.Context) error { return node.Err() }, metrics.MemoryNode(node))
	if f.etcd.given() {
		withdraw, err := announce(ctx, f.etcd, cluster.Registration{Addr: node.Addr(), Info: node.Info()}, f.listen.Secret, log)
		if err != nil {
			return err
		}
		defer withdraw()
	}
	if _, err := fmt.Fprintln(stdout, listeningPrefix+node.Addr()); err != nil {
		return err
	}
	// Info takes the node's lock, so a node that is stuck stops feeding the watchdog.
	defer notifyReady(log, func() { node.Info() })()
	select {
	case <-ctx.Done():
		log.Info("stopping")
	case <-node.Done():
	}
	return node.Err()
}

// checkUnique refuses a node whose ID still answers at another address.
func checkUnique(ctx context.Context, view *cluster.View, node cluster.Registration, secret string) error {
	known := slices.Clone(view.State.Config.Nodes)
	for _, r := range view.Nodes {
		known = append(known, r.Node())
	}
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	for _, other := range known {
		if other.ID != node.Info.ID || other.Addr == node.Addr {
			continue
		}
		conn, err := control.Dial(ctx, other.Addr, control.Options{Secret: secret})
		if err != nil {
			continue
		}
		info, err := conn.Info(ctx)
		if err := errors.Join(err, conn.Close()); err == nil && info.ID == node.Info.ID {
			return fmt.Errorf("memory node %s is running at %s, and --dir is a copy of its directory: use an empty one", info.ID, other.Addr)
		}
	}
	return nil
}

// announce keeps a node registered until withdraw is called. It returns once the registration
// shows, so that hdtx init can follow at once, or else when etcd has had its time: a node
// that starts before etcd registers later.
func announce(ctx context.Context, etcd *etcdFlags, node cluster.Registration, secret string, log *zap.Logger) (withdraw func(), err error) {
	c, err := etcd.connect()
	if err != nil {
		return nil, err
	}
	registering, stop := context.WithCancel(ctx)
	var registrar sync.WaitGroup
	withdraw = func() {
		stop()
		registrar.Wait()
		if err := c.Close(); err != nil {
			log.Debug("closing etcd", zap.Error(err))
		}
	}
	patience, cancel := context.WithTimeout(ctx, etcdPatience)
	defer cancel()
	view, err := c.View(patience)
	if err == nil && view.State != nil {
		err = cmp.Or(view.State.Check(node), checkUnique(patience, view, node, secret))
	} else if !errors.Is(err, cluster.ErrFormat) {
		err = nil
	}
	if err != nil {
		withdraw()
		return nil, err
	}
	registrar.Go(func() {
		if err := c.Register(registering, node, log); err != nil {
			log.Error("cannot register in etcd", zap.Error(err))
		}
	})
	isThis := func(r cluster.Registration) bool { return r.Info.ID == node.Info.ID && r.Addr == node.Addr }
	for patience.Err() == nil {
		if view, err := c.View(patience); err == nil && slices.ContainsFunc(view.Nodes, isThis) {
			break
		}
		time.Sleep(20 * time.Millisecond)
	}
	return withdraw, nil
}
