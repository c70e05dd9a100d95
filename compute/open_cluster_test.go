package compute_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/cluster/etcdtest"
	"github.com/hdtx/hdtx/internal/placement"
	"github.com/hdtx/hdtx/memnode"
)

// tcpCluster is a real etcd, and disk nodes on the tcp fabric.
type tcpCluster struct {
	*cluster.Cluster
	t     *testing.T
	etcd  *etcdtest.Server
	nodes []*memnode.Node
	dirs  []string
}

func newTCPCluster(t *testing.T, nodes, replicas int) *tcpCluster {
	c := &tcpCluster{t: t, etcd: etcdtest.Start(t)}
	var err error
	c.Cluster, err = cluster.Connect(cluster.Etcd{Endpoints: []string{c.etcd.URL}})
	noError(t, err)
	t.Cleanup(func() { _ = c.Close() })
	for range nodes {
		c.add()
	}
	expectRefusal(t, compute.Options{Etcd: []string{c.etcd.URL}}, "not formed")
	_, err = c.Init(t.Context(), replicas)
	noError(t, err)
	return c
}

func (c *tcpCluster) add() {
	c.nodes, c.dirs = append(c.nodes, nil), append(c.dirs, c.t.TempDir())
	n := len(c.nodes) - 1
	c.start(n)
	c.t.Cleanup(func() { _ = c.nodes[n].Close() })
}

// start starts a node on its directory, at a new address.
func (c *tcpCluster) start(n int) {
	node, err := memnode.Open(memnode.Options{Dir: c.dirs[n], Size: smallPool})
	noError(c.t, err)
	c.nodes[n] = node
	noError(c.t, node.Listen(memnode.ListenOptions{}))
	noError(c.t, c.Announce(c.t.Context(), cluster.Registration{Addr: node.Addr(), Info: node.Info()}))
}

func (c *tcpCluster) open() *compute.DB {
	return openDB(c.t, compute.Options{Etcd: []string{c.etcd.URL}, FailureTimeout: 500 * time.Millisecond})
}

func (c *tcpCluster) state() *cluster.State {
	view, err := c.View(c.t.Context())
	noError(c.t, err)
	return view.State
}

func waitUntil(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("never happened: %s", what)
		}
	}
}

// awaitWhole waits until every partition has all its replicas, on exactly the given nodes.
func (c *tcpCluster) awaitWhole(nodes ...int) {
	c.t.Helper()
	waitUntil(c.t, "a whole cluster", func() bool {
		state := c.state()
		copies, missing := state.Config.Copies(), len(state.Config.Partitions)*state.Config.Replicas
		for _, n := range nodes {
			index := state.Config.Index(c.nodes[n].Info().ID)
			if index < 0 || copies[index] == 0 {
				return false
			}
			missing -= copies[index]
		}
		return state.Active && state.Config.Health() == placement.Health{} && missing == 0
	})
}

const transferAccounts = 200

// transfers moves money between accounts, and counts its commits in the same transactions.
type transfers struct {
	t                     *testing.T
	acknowledged, unknown atomic.Int64
	stopped               atomic.Bool
	clients               sync.WaitGroup
}

func startTransfers(t *testing.T, dbs ...*compute.DB) *transfers {
	load := &transfers{t: t}
	t.Cleanup(load.stop)
	for client := range 4 {
		db := dbs[client%len(dbs)]
		table, err := db.CreateTableIfNotExists(t.Context(), "accounts")
		noError(t, err)
		load.clients.Go(func() { load.run(db, table, client) })
	}
	load.awaitProgress()
	return load
}

func (l *transfers) run(db *compute.DB, table *compute.Table, client int) {
	for random := rand.New(rand.NewPCG(1, uint64(client))); !l.stopped.Load() && l.t.Context().Err() == nil; {
		from, to := strconv.Itoa(random.IntN(transferAccounts)), strconv.Itoa(random.IntN(transferAccounts))
		err := db.Update(context.Background(), func(tx *compute.Tx) error {
			for i, key := range []string{from, to, "commits" + strconv.Itoa(client)} {
				if _, err := addTo(tx, table, key, []int64{-7, 7, 1}[i]); err != nil {
					return err
				}
			}
			return nil
		})
		switch {
		case err == nil:
			l.acknowledged.Add(1)
		case errors.Is(err, compute.ErrUnknownOutcome):
			l.unknown.Add(1)
		case errors.Is(err, compute.ErrUnavailable):
			time.Sleep(10 * time.Millisecond)
		default:
			l.t.Error(err)
			return
		}
	}
}

func (l *transfers) awaitProgress() {
	l.t.Helper()
	target := l.acknowledged.Load() + 50
	waitUntil(l.t, "more commits", func() bool { return l.acknowledged.Load() >= target || l.t.Failed() })
}

func (l *transfers) stop() {
	l.stopped.Store(true)
	l.clients.Wait()
}

// audit checks that no money was made or lost, and that exactly the acknowledged commits took effect.
func (l *transfers) audit(db *compute.DB) {
	l.t.Helper()
	l.stop()
	table, err := db.Table(l.t.Context(), "accounts")
	noError(l.t, err)
	var money, commits int64
	noError(l.t, db.Update(l.t.Context(), func(tx *compute.Tx) error {
		money, commits = 0, 0
		for i := range transferAccounts {
			balance, err := addTo(tx, table, strconv.Itoa(i), 0)
			if err != nil {
				return err
			}
			count, err := addTo(tx, table, "commits"+strconv.Itoa(i), 0)
			if err != nil {
				return err
			}
			money, commits = money+balance, commits+count
		}
		return nil
	}))
	if least := l.acknowledged.Load(); money != 0 || commits < least || commits > least+l.unknown.Load() {
		l.t.Errorf("money %d; %d commits stored, %d acknowledged, %d unknown", money, commits, least, l.unknown.Load())
	}
}

func TestNodesComeAndGoUnderLoad(t *testing.T) {
	c := newTCPCluster(t, 3, 2)
	db := c.open()
	load := startTransfers(t, db, c.open())
	c.nodes[0].Kill()
	c.awaitWhole(1, 2)
	load.awaitProgress()
	c.add()
	c.awaitWhole(1, 2, 3)
	_, err := c.Drain(t.Context(), c.nodes[1].Addr())
	noError(t, err)
	c.awaitWhole(2, 3)
	c.nodes[2].Kill() // Only copies that were built under load are left.
	load.awaitProgress()
	load.audit(db)
	if unknown := load.unknown.Load(); unknown > 0 {
		t.Errorf("%d outcomes unknown, although every partition kept a replica", unknown)
	}
}

func TestAStaleReplicaIsNeverServed(t *testing.T) {
	c := newTCPCluster(t, 2, 2)
	db := c.open()
	load := startTransfers(t, db)
	c.nodes[0].Kill()
	load.awaitProgress()
	c.nodes[1].Kill()
	c.start(0)
	waitUntil(t, "an epoch without a current replica", func() bool {
		state := c.state()
		return state.Active && state.Config.Health().Unavailable > 0
	})
	if _, err := countUp(t.Context(), db); !errors.Is(err, compute.ErrUnavailable) {
		t.Errorf("with only a stale replica: %v", err)
	}
	c.start(1)
	load.awaitProgress()
	c.awaitWhole(0, 1)
	load.audit(db)
}

// snapshot copies a running node's directory, as a volume snapshot would.
func snapshot(t *testing.T, dir string) string {
	copied := filepath.Join(t.TempDir(), "snapshot")
	if output, err := exec.CommandContext(t.Context(), "cp", "-a", "--sparse=always", dir, copied).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	return copied
}

// countTo raises some counters, and fails unless each then has the given value.
func countTo(t *testing.T, db *compute.DB, want int64) {
	t.Helper()
	table, err := db.CreateTableIfNotExists(t.Context(), "counters")
	noError(t, err)
	for key := range 20 {
		noError(t, db.Update(t.Context(), func(tx *compute.Tx) error {
			got, err := addTo(tx, table, strconv.Itoa(key), 1)
			if err == nil && got != want {
				err = fmt.Errorf("counter %d is at %d, want %d", key, got, want)
			}
			return err
		}))
	}
}

func replace(t *testing.T, dir, with string) {
	noError(t, errors.Join(os.RemoveAll(dir), os.Rename(with, dir)))
}

func TestASnapshotOfTheSameEpochIsNeverServed(t *testing.T) {
	for _, killed := range []bool{false, true} {
		for _, node := range []string{"node0", "node1"} {
			t.Run(fmt.Sprint(node, ", killed ", killed), func(t *testing.T) {
				// No tally is raised within this timeout, so after a kill the rings are the only evidence.
				options := compute.Options{Dir: t.TempDir(), Size: smallPool, Replicas: 2, FailureTimeout: time.Hour}
				db := openDB(t, options)
				countTo(t, db, 1)
				old := snapshot(t, filepath.Join(options.Dir, node))
				countTo(t, db, 2)
				if killed {
					options.Dir = snapshot(t, options.Dir)
				}
				noError(t, db.Close())
				replace(t, filepath.Join(options.Dir, node), old)
				options.FailureTimeout = 100 * time.Millisecond
				db = openDB(t, options)
				countTo(t, db, 3)
				waitUntil(t, "a rebuild", func() bool {
					state, err := cluster.OpenFile(filepath.Join(options.Dir, cluster.StateFile))
					noError(t, err)
					view, err := state.View(t.Context())
					noError(t, err)
					return view.State.Active && view.State.Config.Health() == placement.Health{}
				})
				noError(t, errors.Join(db.Close(), os.RemoveAll(filepath.Join(options.Dir, map[string]string{"node0": "node1", "node1": "node0"}[node]))))
				countTo(t, openDB(t, options), 4)
			})
		}
	}
}

func TestASnapshotOfTheOnlyReplicaIsRefused(t *testing.T) {
	options := compute.Options{Dir: t.TempDir(), Size: smallPool, FailureTimeout: 50 * time.Millisecond}
	db, node := openDB(t, options), filepath.Join(options.Dir, "node0")
	countTo(t, db, 1)
	old := snapshot(t, node)
	countTo(t, db, 2)
	noError(t, db.Close())
	replace(t, node, old)
	expectRefusal(t, options, "old copy")
}

func TestACloneDoesNotTakeThePlaceOfALiveNode(t *testing.T) {
	c := newTCPCluster(t, 1, 1)
	original := c.nodes[0]
	t.Cleanup(original.Kill)
	db := c.open()
	countTo(t, db, 1)
	c.dirs[0] = snapshot(t, c.dirs[0])
	countTo(t, db, 2)
	c.start(0)
	countTo(t, c.open(), 3)
	countTo(t, db, 4)
	if addr := c.state().Config.Nodes[0].Addr; addr != original.Addr() {
		t.Errorf("the node moved from %s to %s", original.Addr(), addr)
	}
}

func TestNothingIsLostWhileEtcdIsDown(t *testing.T) {
	c := newTCPCluster(t, 2, 2)
	db := c.open()
	load := startTransfers(t, db)
	c.etcd.Stop()
	waitUntil(t, "the end of the lease", func() bool {
		before := load.acknowledged.Load()
		time.Sleep(500 * time.Millisecond)
		return load.acknowledged.Load() == before
	})
	c.nodes[0].Kill()
	c.etcd.Restart()
	load.awaitProgress()
	load.audit(db)
}

func TestJoiningAndLeavingChangeNoEpoch(t *testing.T) {
	c := newTCPCluster(t, 2, 2)
	db := c.open()
	load := startTransfers(t, db)
	epoch := c.state().Config.Epoch
	for want := int64(1); want <= 3; want++ {
		guest := c.open()
		if count, err := countUp(t.Context(), guest); count != want || err != nil {
			t.Errorf("count %d, want %d: %v", count, want, err)
		}
		noError(t, guest.Close())
	}
	load.audit(db)
	if now := c.state().Config.Epoch; now != epoch {
		t.Errorf("epoch %d became %d", epoch, now)
	}
	expectRefusal(t, compute.Options{Etcd: []string{c.etcd.URL}, Durability: compute.Memory}, "the memory nodes have disk")
}

func TestOpenOverAddrs(t *testing.T) {
	options := compute.Options{Replicas: 2}
	for range 2 {
		node, err := memnode.Open(memnode.Options{Size: smallPool, Durability: compute.Memory})
		noError(t, err)
		t.Cleanup(node.Kill)
		noError(t, node.Listen(memnode.ListenOptions{}))
		options.Addrs = append(options.Addrs, node.Addr())
	}
	db := openDB(t, options)
	expectRefusal(t, options, "has been used by a cluster")
	startTransfers(t, db).audit(db)
}
