package chaos

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/cluster/etcdtest"
	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/memnode"
)

const (
	replicas = 2
	// patience bounds each wait for something that must happen.
	patience = 2 * time.Minute
)

// bed says what cluster to build.
type bed struct {
	fabric, host string
	durability   compute.Durability
	timeout      time.Duration
	pace         time.Duration // see spec
	memories     int
	size         uint64
	logSize      int64 // a small one makes checkpoints frequent
	// direct leaves out the network that can be cut.
	direct bool
}

func tcpBed() bed {
	return bed{
		fabric: "tcp", host: "127.0.0.1", durability: compute.Disk,
		timeout: 400 * time.Millisecond, pace: 10 * time.Millisecond, memories: 3, size: 32 << 20, logSize: 4 << 20,
	}
}

// rig is a cluster, or just a directory and processes if it has no etcd.
type rig struct {
	bed
	t       testing.TB
	dir     string
	etcd    *etcdtest.Server
	cluster *cluster.Cluster
	network *network
	store   compute.Options

	memory, compute, serve []*process
	// stopClients ends the clients that run in the test's own process.
	stopClients func()
}

func newBareRig(t testing.TB, b bed) *rig {
	r := &rig{bed: b, t: t, dir: must(os.MkdirTemp("", "hdtx-chaos-")), network: newNetwork(t), stopClients: func() {}}
	t.Cleanup(func() {
		r.stopClients()
		kill(r.all()...)
		for _, p := range r.memory {
			for _, id := range p.regions {
				check(os.RemoveAll("/dev/shm/hdtx-" + id))
			}
		}
		if t.Failed() {
			t.Log("logs and histories are in", r.dir)
		} else {
			check(os.RemoveAll(r.dir))
		}
	})
	return r
}

// newRig forms a cluster that has no compute node yet.
func newRig(t testing.TB, b bed) *rig {
	etcd := etcdtest.Start(t)
	r := newBareRig(t, b)
	r.etcd, r.cluster = etcd, must(cluster.Connect(cluster.Etcd{Endpoints: []string{etcd.URL}}))
	t.Cleanup(func() { _ = r.cluster.Close() })
	etcdAddr := strings.TrimPrefix(etcd.URL, "http://")
	r.store = compute.Options{Etcd: []string{etcd.URL}, FailureTimeout: b.timeout, Workers: 2}
	if !b.direct {
		r.store.Etcd = []string{"http://" + r.network.front(nil, func() *string { return &etcdAddr })}
	}
	if b.fabric == "verbs" {
		r.store.Secret = "the secret of this test's cluster"
	}
	for range b.memories {
		p := r.newProcess(memoryRole, &r.memory)
		p.spec.Node = memnode.Options{Dir: filepath.Join(r.dir, p.name), Size: b.size, LogSize: b.logSize, Durability: b.durability}
		p.spec.Listen = memnode.ListenOptions{
			Addr: net.JoinHostPort(b.host, "0"), Fabric: b.fabric, Secret: r.store.Secret, Heartbeat: control.Heartbeat{Timeout: b.timeout},
		}
		if !b.direct {
			p.spec.Advertise = r.network.front(p, p.addr.Load)
		}
		p.start()
	}
	r.await("the memory nodes register", func() bool { return len(r.view().Nodes) == b.memories })
	must(r.cluster.Init(t.Context(), replicas))
	return r
}

func (r *rig) newProcess(role role, list *[]*process) *process {
	p := &process{t: r.t, name: fmt.Sprint(role, len(*list)), dir: r.dir, spec: spec{Role: role, Store: r.store, Pace: r.pace}}
	if *release != "" {
		p.spec.Store.Release = compute.Release(*release)
	} else if len(*list)%2 == 1 {
		p.spec.Store.Release = compute.ReleaseEmulated
	}
	*list = append(*list, p)
	return p
}

// addCompute starts a compute node with clients of its own.
func (r *rig) addCompute() *process {
	p := r.newProcess(computeRole, &r.compute)
	p.start()
	return p
}

// addServe starts a serve node, and Redis clients of it.
func (r *rig) addServe() *process {
	p := r.newProcess(serveRole, &r.serve)
	p.start()
	ctx, cancel := context.WithCancel(context.Background())
	recorder, conns := createRecorder(r.dir, p.name), dialRedis(p, 10*r.timeout)
	var clients sync.WaitGroup
	for i := range clientsPerNode {
		c := redisClient{newActor(recorder, fmt.Sprint(p.name, ".", i)), conns}
		clients.Go(func() { c.run(ctx, r.pace, c.transact, func() { p.commits.Add(1) }) })
	}
	stopOthers := r.stopClients
	r.stopClients = sync.OnceFunc(func() {
		cancel()
		stopOthers()
		clients.Wait()
		check(conns.Close())
		check(recorder.Close())
	})
	return p
}

// open makes the test's own process a compute node.
func (r *rig) open(options compute.Options) (*compute.DB, *compute.Table) {
	r.t.Helper()
	db, err := compute.Open(r.t.Context(), options)
	if err != nil {
		r.t.Fatal(err)
	}
	r.t.Cleanup(func() { _ = db.Close() })
	table, err := db.CreateTableIfNotExists(r.t.Context(), tableName)
	if err != nil {
		r.t.Fatal(err)
	}
	return db, table
}

func (r *rig) members() []*process { return slices.Concat(r.compute, r.serve) }
func (r *rig) all() []*process     { return slices.Concat(r.memory, r.members()) }

func (r *rig) view() *cluster.View {
	r.t.Helper()
	view, err := r.cluster.View(r.t.Context())
	if err != nil {
		r.t.Fatal(err)
	}
	return view
}

func (r *rig) await(what string, holds func() bool) {
	r.t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(cmp.Or(r.pace, time.Millisecond)) {
		for _, p := range r.all() {
			if p.crashed() {
				r.t.Fatalf("%s ended by itself", p.spec.Run)
			}
		}
		if time.Now().After(deadline) {
			r.t.Fatal("timed out waiting until", what)
		}
	}
}

// awaitCommits returns once each node has committed more than it can have had in flight.
func (r *rig) awaitCommits(nodes ...*process) {
	r.t.Helper()
	goals := make([]int64, len(nodes))
	for i, p := range nodes {
		goals[i] = p.commits.Load() + 2*clientsPerNode
	}
	for i, p := range nodes {
		r.await(p.name+" commits", func() bool { return p.commits.Load() >= goals[i] })
	}
}

// awaitWhole returns once the given number of memory nodes are up, and every partition has all its replicas.
func (r *rig) awaitWhole(nodes int) {
	r.t.Helper()
	r.await("every replica is current", func() bool {
		state := r.view().State
		up, health := 0, state.Config.Health()
		for _, node := range state.Config.Nodes {
			if node.ID != "" && !node.Down {
				up++
			}
		}
		return state.Active && up == nodes && health.Unavailable+health.Degraded+health.Building+len(state.Unsettled) == 0
	})
}
