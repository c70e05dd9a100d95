package main

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/pflag"
	"go.uber.org/zap"

	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/placement"
)

var durabilities = []string{string(compute.Disk), string(compute.Pmem), string(compute.Memory)}

// storeFlags are the flags of every command that is a compute node.
type storeFlags struct {
	// set holds the options that flags set directly.
	set        compute.Options
	etcd       *etcdFlags
	secretFile string
	scheduler  bool
}

func addStoreFlags(flags *pflag.FlagSet) *storeFlags {
	f := &storeFlags{etcd: addEtcdFlags(flags)}
	o := &f.set
	flags.StringVar(&o.Dir, "dir", "", "`directory` of an embedded store")
	addSecretFlag(flags, &f.secretFile)
	flags.VisitAll(func(flag *pflag.Flag) {
		if flag.Name == "secret-file" || strings.HasPrefix(flag.Name, "etcd") {
			flag.Annotations = map[string][]string{beatenByAnnotation: {"dir"}}
		}
	})
	choiceFlag(flags, &o.Durability, "durability", "", "what a commit survives (default: the store's own, or disk for a new --dir)", durabilities...)
	sizeFlag(flags, &o.Size, "size", 0, "pool of each memory node, without --etcd (default: automatic)")
	rangeFlag(flags, &o.Replicas, "replicas", 0, 1, placement.MaxReplicas, "copies of each record, without --etcd (default 1)")
	rangeFlag(flags, &o.Nodes, "nodes", 0, 1, placement.MaxNodes, "memory nodes, without --etcd (default: as many as replicas)")
	rangeFlag(flags, &o.Workers, "workers", 0, 1, layout.MaxWorkers, "goroutines that talk to memory nodes (default: by the number of CPUs)")
	sizeFlag(flags, &o.CacheSize, "cache", 0, "memory for cached addresses and sealed records (default: automatic)")
	durationFlag(flags, &o.FailureTimeout, "failure-timeout", 0, "silence after which a node counts as failed (default 1s)")
	choiceFlag(flags, &o.Release, "release", compute.ReleaseAuto, "who copies committed values from the log to their records",
		string(compute.ReleaseAuto), string(compute.ReleaseNIC), string(compute.ReleaseEmulated), string(compute.ReleaseRemote))
	flags.BoolVar(&f.scheduler, "scheduler", true, "order transactions on the same keys, and commit them together")
	return f
}

// options returns the options for compute.Open. It needs --dir, --etcd or --durability memory.
func (f *storeFlags) options(log *zap.Logger) (compute.Options, error) {
	o := f.set
	switch {
	case o.Dir != "" && f.etcd.given():
		return o, usageErrorf("--dir and --etcd exclude each other")
	case o.Dir == "" && !f.etcd.given() && o.Durability != compute.Memory:
		return o, usageErrorf("give --dir or --etcd, or --durability memory for a store that is thrown away")
	case f.etcd.given() && (o.Size != 0 || o.Replicas != 0 || o.Nodes != 0):
		return o, usageErrorf("--size, --replicas and --nodes do not apply with --etcd: hdtx memnode and hdtx init set them")
	case !f.etcd.given() && f.secretFile != "":
		return o, usageErrorf("--secret-file needs --etcd")
	case o.Nodes != 0 && o.Nodes < o.Replicas:
		return o, usageErrorf("--nodes %d is too few for --replicas %d", o.Nodes, o.Replicas)
	}
	if err := checkPoolSize(o.Size); err != nil {
		return o, err
	}
	etcd, err := f.etcd.config()
	if err != nil {
		return o, err
	}
	o.Etcd, o.EtcdPrefix, o.EtcdTLS, o.EtcdUser, o.EtcdPassword = etcd.Endpoints, etcd.Prefix, etcd.TLS, etcd.User, etcd.Password
	o.DisableScheduler, o.Logger = !f.scheduler, log
	o.Secret, err = readClusterSecret(f.secretFile)
	return o, err
}

// use opens the store for a command that runs once, and closes it after work. Only if create is set may it be a new one.
func (f *storeFlags) use(ctx context.Context, log *zap.Logger, create bool, work func(*compute.DB) error) error {
	if f.set.Dir == "" && !f.etcd.given() {
		return usageErrorf("give --dir or --etcd")
	}
	options, err := f.options(log)
	if err != nil {
		return err
	}
	if f.etcd.given() {
		_, err = f.etcd.state(ctx)
	} else if _, statErr := os.Stat(filepath.Join(options.Dir, cluster.StateFile)); statErr != nil && !create {
		err = usageErrorf("--dir %s holds no store: %w", options.Dir, statErr)
	}
	if err != nil {
		return err
	}
	options.Workers = cmp.Or(options.Workers, 1)
	db, err := compute.Open(ctx, options)
	if err != nil {
		return err
	}
	return errors.Join(work(db), db.Close())
}
