package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"runtime/pprof"
	"time"

	"github.com/spf13/cobra"
	"go.uber.org/zap"

	"github.com/hdtx/hdtx/bench"
	"github.com/hdtx/hdtx/bench/baseline"
	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/layout"
)

func init() { register(newBenchCommand) }

const (
	maxClients    = 100_000
	benchReplicas = 2
)

// benchFlags are the flags that all workloads share.
type benchFlags struct {
	store      *storeFlags
	config     bench.Config
	fabric     string
	protocol   string
	nodeCPUs   cpuList
	json       bool
	cpuProfile string
}

func newBenchCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "bench WORKLOAD",
		Short: "Load, run and check a workload",
		Long: `Load a workload, run it in a closed loop, check the data and report.

Without --etcd, bench starts memory nodes of its own and throws them away afterwards. With
--etcd it runs on that cluster, where several bench processes can run one workload together.`,
		Example: `  hdtx bench smallbank
  hdtx bench tpcc --small --fabric verbs --duration 10s --json
  hdtx bench tatp --etcd http://127.0.0.1:2379 --secret-file secret`,
		Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			return usageErrorf("name a workload: smallbank, tatp, tpcc or micro")
		},
	}
	flags := cmd.PersistentFlags()
	f := &benchFlags{store: addStoreFlags(flags)}
	flags.Lookup("replicas").Usage = fmt.Sprintf("copies of each record, without --etcd (default %d)", benchReplicas)
	flags.Lookup("durability").Usage = "what a commit survives (default: memory, or the store's own with --dir or --etcd)"
	choiceFlag(flags, &f.fabric, "fabric", "", "how memory nodes are reached (default: local, or the cluster's)", "local", "tcp", "verbs")
	choiceFlag(flags, &f.protocol, "protocol", baseline.Product, "hdtx's own, or a baseline to compare it with", baseline.Names...)
	durationFlag(flags, &f.store.set.RTT, "rtt", 0, "modelled round trip of the local fabric")
	flags.Var(&f.nodeCPUs, "node-cpus", "CPUs for the memory nodes that bench starts for tcp and verbs, such as 0 or 2-3,6")
	rangeFlag(flags, &f.config.Clients, "clients", 0, 1, maxClients, "concurrent transactions in all (default: 64 a worker, or 8 for tpcc)")
	choiceFlag(flags, &f.config.API, "api", bench.JobAPI, "submit jobs, or call Update and View on a goroutine for each client",
		string(bench.JobAPI), string(bench.UpdateAPI))
	durationFlag(flags, &f.config.Duration, "duration", 3*time.Second, "how long to measure; 0 only loads and checks")
	durationFlag(flags, &f.config.Warmup, "warmup", time.Second, "how long to run before that")
	flags.Uint64Var(&f.config.Seed, "seed", 1, "seed of the data and of the clients' input")
	flags.BoolVar(&f.config.Reload, "reload", false, "replace the data that an earlier run left in the store")
	flags.BoolVar(&f.json, "json", false, "report as one JSON object")
	flags.StringVar(&f.cpuProfile, "cpu-profile", "", "write a pprof profile of the measured period to this `file`")

	for _, define := range workloads {
		sub, newWorkload := define()
		sub.Args = cobra.NoArgs
		sub.RunE = func(cmd *cobra.Command, _ []string) error {
			workload, err := newWorkload()
			if err != nil {
				return usageErrorf("--%w", err)
			}
			return f.runAndReport(cmd, a.quietLog(cmd), workload)
		}
		cmd.AddCommand(sub)
	}
	cmd.AddCommand(newPaperCommand())
	return cmd
}

func (f *benchFlags) runAndReport(cmd *cobra.Command, log *zap.Logger, workload bench.Workload) error {
	bar := newProgress(cmd.ErrOrStderr())
	f.config.Progress = bar.show
	report, err := f.run(cmd, log, workload)
	bar.clear()
	switch {
	case errors.Is(err, bench.ErrInconsistent):
		err = withExitCode(exitCheckFailed, err)
	case errors.Is(err, bench.ErrOtherDataset):
		err = usageErrorf("%w; --reload replaces it", err)
	case errors.Is(err, compute.ErrFull) && !f.store.etcd.given():
		err = fmt.Errorf("%w; raise --size", err)
	}
	switch {
	case report == nil:
		return err
	case f.json:
		return errors.Join(err, json.NewEncoder(cmd.OutOrStdout()).Encode(report))
	}
	return errors.Join(err, report.WriteText(cmd.OutOrStdout()))
}

func (f *benchFlags) run(cmd *cobra.Command, log *zap.Logger, workload bench.Workload) (report *bench.Report, err error) {
	ctx, spec := cmd.Context(), workload.Spec()
	options, err := f.options(log, spec)
	if err != nil {
		return nil, err
	}
	store, err := f.describe(ctx, &options)
	if err != nil {
		return nil, err
	}
	f.config.Clients = cmp.Or(f.config.Clients, spec.Clients*options.Workers)
	if f.cpuProfile != "" {
		var file *os.File
		if file, err = os.OpenFile(f.cpuProfile, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600); err != nil {
			return nil, usageErrorf("--cpu-profile: %w", err)
		}
		var profileErr error
		f.config.Measure = func(period func()) {
			profileErr = pprof.StartCPUProfile(file)
			defer pprof.StopCPUProfile()
			period()
		}
		defer func() { err = errors.Join(err, profileErr, file.Close()) }()
	}
	if f.startsChildren() {
		var nodes *childNodes
		if nodes, err = startChildNodes(ctx, f.fabric, &options, f.nodeCPUs, cmd.ErrOrStderr()); err != nil {
			return nil, err
		}
		defer func() { err = errors.Join(err, nodes.stop()) }()
		f.config.NodeCPU = nodes.cpuTimes
	}
	db, err := compute.Open(ctx, options)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, db.Close()) }()
	if options.Dir != "" {
		if store, err = describeDir(ctx, &options); err != nil {
			return nil, err
		}
	}
	if report, err = bench.Run(ctx, db, workload, f.config); report != nil {
		report.Store, report.Protocol = store, f.protocol
	}
	return report, err
}

func (f *benchFlags) startsChildren() bool {
	return !f.store.etcd.given() && f.fabric != "" && f.fabric != "local"
}

// options adds the defaults of a benchmark to those of a store.
func (f *benchFlags) options(log *zap.Logger, spec bench.Spec) (compute.Options, error) {
	o, own := &f.store.set, !f.store.etcd.given()
	switch {
	case o.RTT != 0 && (!own || f.startsChildren()):
		return *o, usageErrorf("--rtt is only for the local fabric")
	case f.protocol != baseline.Product && (!own || o.Dir != ""):
		return *o, usageErrorf("--protocol %s has no recovery, so it cannot be used with --dir or --etcd", f.protocol)
	case len(f.nodeCPUs) > 0 && !f.startsChildren():
		return *o, usageErrorf("--node-cpus needs --fabric tcp or verbs, without --etcd")
	case o.Dir != "" && f.startsChildren():
		return *o, usageErrorf("--dir is an embedded store, which has only the local fabric")
	case own && o.Dir == "" && o.Durability == compute.Pmem:
		return *o, usageErrorf("--durability pmem needs a cluster: give --etcd")
	case own && o.Dir == "" && o.Durability == compute.Disk && !f.startsChildren():
		return *o, usageErrorf("--durability disk on the local fabric needs --dir")
	}
	// A worker keeps a core busy, and half of them are left to the memory nodes and the clients.
	o.Workers = cmp.Or(o.Workers, min(max(runtime.GOMAXPROCS(0)/2, 1), 16))
	durability := o.Durability
	if own && o.Dir == "" {
		durability, o.Durability = cmp.Or(durability, compute.Memory), compute.Memory
		o.Replicas = cmp.Or(o.Replicas, min(benchReplicas, cmp.Or(o.Nodes, benchReplicas)))
		o.Nodes = cmp.Or(o.Nodes, o.Replicas)
	}
	if f.startsChildren() && o.Size == 0 {
		size := spec.PoolSize((f.config.Warmup + f.config.Duration).Seconds() * float64(o.Workers))
		o.Size = max(size*int64(o.Replicas)/int64(o.Nodes), layout.MinData)
	}
	options, err := f.store.options(log)
	if err != nil {
		return options, err
	}
	options.Durability = durability
	options.Protocol, err = baseline.New(f.protocol)
	return options, err
}

// describe says what is about to be measured.
func (f *benchFlags) describe(ctx context.Context, o *compute.Options) (store bench.Store, err error) {
	if !f.store.etcd.given() {
		return bench.Store{
			Fabric: cmp.Or(f.fabric, "local"), Durability: string(o.Durability),
			Replicas: o.Replicas, Nodes: o.Nodes, Workers: o.Workers,
		}, nil
	}
	state, err := f.store.etcd.state(ctx)
	if err != nil {
		return store, err
	}
	if f.fabric != "" && f.fabric != state.Fabric {
		return store, usageErrorf("--fabric is %s, but the cluster's is %s", f.fabric, state.Fabric)
	}
	return describeState(state, o.Workers), nil
}

// describeDir is describe for an embedded store that is open, whose own settings count.
func describeDir(ctx context.Context, o *compute.Options) (bench.Store, error) {
	file, err := cluster.OpenFile(filepath.Join(o.Dir, cluster.StateFile))
	if err != nil {
		return bench.Store{}, err
	}
	view, err := file.View(ctx)
	if err = errors.Join(err, file.Close()); err != nil {
		return bench.Store{}, err
	}
	return describeState(view.State, o.Workers), nil
}

func describeState(state *cluster.State, workers int) bench.Store {
	store := bench.Store{Fabric: state.Fabric, Durability: string(state.Durability), Replicas: state.Config.Replicas, Workers: workers}
	for _, node := range state.Config.Nodes {
		if node.ID != "" {
			store.Nodes++
		}
	}
	return store
}
