package recovery

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/zap/zaptest"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/cluster/etcdtest"
	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/fabric/tcp"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/persist"
	"github.com/hdtx/hdtx/internal/placement"
	"github.com/hdtx/hdtx/memnode"
)

const testTimeout = 300 * time.Millisecond

// idleWorkers run no transactions, and record what they are told.
type idleWorkers struct {
	config    atomic.Pointer[placement.Config] // nil while suspended
	lease     atomic.Pointer[time.Time]
	refreshes atomic.Int64
}

func (*idleWorkers) Count() int { return 2 }
func (w *idleWorkers) Resume(attachments []fcp.Attachment, _ fcp.Verdicts, _ func(int, error)) {
	w.config.Store(attachments[0].Config)
}
func (w *idleWorkers) Suspend()                                   { w.config.Store(nil) }
func (w *idleWorkers) SetLease(until time.Time)                   { w.lease.Store(&until) }
func (w *idleWorkers) Refresh(context.Context) error              { w.refreshes.Add(1); return nil }
func (*idleWorkers) Fill(context.Context, uint64, int, int) error { return nil }

// testCluster is a real etcd and memory nodes on tcp.
type testCluster struct {
	*cluster.Cluster
	t     *testing.T
	etcd  *etcdtest.Server
	nodes []*memnode.Node
}

func newTestCluster(t *testing.T, nodes, replicas int) *testCluster {
	t.Parallel()
	c := &testCluster{t: t, etcd: etcdtest.Start(t)}
	c.Cluster = must(cluster.Connect(cluster.Etcd{Endpoints: []string{c.etcd.URL}}))
	t.Cleanup(func() { check(c.Close()) })
	for range nodes {
		c.addNode()
	}
	must(c.Init(t.Context(), replicas))
	return c
}

func (c *testCluster) addNode() {
	node := must(memnode.Open(memnode.Options{Size: 2 * layout.MinData, Durability: persist.Memory}))
	c.t.Cleanup(node.Kill)
	check(node.Listen(memnode.ListenOptions{}))
	check(c.Announce(c.t.Context(), cluster.Registration{Addr: node.Addr(), Info: node.Info()}))
	c.nodes = append(c.nodes, node)
}

func (c *testCluster) view() *cluster.View { return must(c.View(c.t.Context())) }

func (c *testCluster) eventually(what string, done func() bool) {
	c.t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			c.t.Fatalf("never happened: %s", what)
		}
	}
}

// testMember is a member whose control connections can be cut.
type testMember struct {
	*Member
	idleWorkers
	leave func(clean bool)

	links   sync.Mutex
	blocked []string
	conns   map[string]control.Node
}

func (c *testCluster) config(m *testMember) Config {
	return Config{
		Cluster: c.Cluster, Workers: &m.idleWorkers, Dial: m.dial, FailureTimeout: testTimeout, Logger: zaptest.NewLogger(c.t),
		NewEndpoint: func(string) (fabric.Endpoint, error) {
			return tcp.NewEndpoint(tcp.Options{Dial: control.DataDialer("")}), nil
		},
	}
}

func (c *testCluster) join() *testMember {
	m := &testMember{conns: map[string]control.Node{}}
	m.Member = must(Join(c.t.Context(), c.config(m)))
	var once sync.Once
	m.leave = func(clean bool) { once.Do(func() { check(m.Leave(clean)) }) }
	c.t.Cleanup(func() { m.leave(true) })
	return m
}

func (m *testMember) dial(ctx context.Context, addr string) (control.Node, error) {
	m.links.Lock()
	defer m.links.Unlock()
	if slices.Contains(m.blocked, addr) {
		return nil, errors.New("cut off")
	}
	node, err := control.Dial(ctx, addr, control.Options{})
	if err == nil {
		m.conns[addr] = node
	}
	return node, err
}

// cut breaks the member's connections to the given nodes, and mends the others.
func (m *testMember) cut(nodes ...*memnode.Node) {
	m.links.Lock()
	defer m.links.Unlock()
	m.blocked = nil
	for _, node := range nodes {
		m.blocked = append(m.blocked, node.Addr())
		_ = m.conns[node.Addr()].Close()
	}
}

// await waits until the members are attached to one epoch that passes the test, and returns it.
func (c *testCluster) await(what string, test func(*placement.Config) bool, members ...*testMember) (epoch uint64) {
	c.t.Helper()
	c.eventually(what, func() bool {
		for i, m := range members {
			config := m.idleWorkers.config.Load()
			if config == nil || !test(config) || i > 0 && config.Epoch != epoch {
				return false
			}
			epoch = config.Epoch
		}
		return true
	})
	return epoch
}

// whole tests for every partition having its replicas, on so many nodes.
func whole(nodes int) func(*placement.Config) bool {
	return func(config *placement.Config) bool {
		return config.Health() == placement.Health{} && len(slices.DeleteFunc(config.Copies(), func(n int) bool { return n == 0 })) == nodes
	}
}

func after(epoch uint64) func(*placement.Config) bool {
	return func(config *placement.Config) bool { return config.Epoch > epoch }
}

// expectCalm fails if epochs keep changing.
func (c *testCluster) expectCalm() {
	c.t.Helper()
	before := c.view().State.Config.Epoch
	time.Sleep(6 * testTimeout)
	if now := c.view().State.Config.Epoch; now > before+2 {
		c.t.Errorf("the epoch went from %d to %d", before, now)
	}
}

func TestOnlyAnUncleanLeaveChangesTheEpoch(t *testing.T) {
	c := newTestCluster(t, 2, 2)
	first := c.join()
	epoch := c.await("a start", whole(2), first)
	c.join().leave(true)
	third := c.join()
	if now := c.await("a join", whole(2), first, third); now != epoch || len(c.view().Members) != 2 || len(c.nodes[0].Info().Rings) != 4 {
		t.Errorf("epoch %d became %d, with members %+v", epoch, now, c.view().Members)
	}
	third.leave(false)
	c.await("a recovery", after(epoch), first)
}

func TestNodesAreLostAddedAndDrained(t *testing.T) {
	c := newTestCluster(t, 3, 2)
	members := []*testMember{c.join(), c.join(), c.join()}
	c.nodes[0].Kill()
	c.await("a rebuild", whole(2), members...)
	c.addNode()
	c.await("a share for the new node", whole(3), members...)
	id := must(c.Drain(t.Context(), c.nodes[1].Addr()))
	c.await("a drain", func(config *placement.Config) bool { return whole(2)(config) && config.Index(id) < 0 }, members...)
	c.expectCalm()
}

func TestOutvotedMemberStandsAside(t *testing.T) {
	c := newTestCluster(t, 2, 2)
	first, second, odd := c.join(), c.join(), c.join()
	epoch := c.await("a start", whole(2), first, second, odd)
	odd.cut(c.nodes[1])
	c.await("the others going on", after(epoch), first, second)
	c.expectCalm()
	if odd.idleWorkers.config.Load() != nil || c.view().State.Config.Up() != 0b11 {
		t.Error("one member of three got its way")
	}
	odd.cut()
	c.await("a rejoin", whole(2), first, second, odd)
}

func TestTieDropsANodeOnceButNoLastCopy(t *testing.T) {
	c := newTestCluster(t, 2, 2)
	first, second := c.join(), c.join()
	second.cut(c.nodes[1])
	epoch := c.await("a drop", func(config *placement.Config) bool { return config.Health().Degraded > 0 }, first, second)
	c.expectCalm()
	second.cut(c.nodes...)
	c.await("the other going on", func(config *placement.Config) bool {
		return config.Epoch > epoch && config.Health().Unavailable == 0
	}, first)
	second.cut()
	c.await("a rebuild", whole(2), first, second)
}

func TestStalledRecovererIsTakenOverOncePastItsLease(t *testing.T) {
	c := newTestCluster(t, 2, 2)
	m := c.join()
	lease := must(c.Enroll(t.Context(), "paused", time.Hour))
	check(c.Publish(t.Context(), cluster.Member{ID: "paused"}))
	state := c.view().State
	begun := must(Begin(t.Context(), c, state, "paused", placement.Change{Up: state.Config.Nodes}))
	epoch := c.await("a takeover", after(begun.Config.Epoch), m)

	// With a node that cannot be fenced, the paused member could still read from it.
	for _, node := range c.nodes {
		conn := node.Connect()
		must(conn.Introduce(t.Context(), "paused"))
		must(conn.Attach(t.Context(), epoch, 1))
	}
	c.nodes[1].Kill()
	c.eventually("a new epoch", func() bool { return c.view().State.Config.Epoch > epoch })
	time.Sleep(3 * testTimeout)
	if c.view().State.Active {
		t.Fatal("the epoch became active while a member had neither confirmed nor lost its lease")
	}
	check(lease.Revoke(t.Context()))
	c.await("a recovery", after(epoch), m)
}

func TestAMemberThatEveryNodeHasFencedIsNotWaitedFor(t *testing.T) {
	c := newTestCluster(t, 2, 2)
	m := c.join()
	epoch := c.await("a start", whole(2), m)
	for _, id := range []string{"killed", "killed earlier"} { // Together they would outvote the survivor.
		must(c.Enroll(t.Context(), id, time.Hour))
		check(c.Publish(t.Context(), cluster.Member{ID: id}))
	}
	var conns []control.Node
	for _, node := range c.nodes {
		conn := node.Connect()
		must(conn.Introduce(t.Context(), "killed"))
		must(conn.Attach(t.Context(), epoch, 1))
		conns = append(conns, conn)
	}
	check(errors.Join(conns[0].Close(), conns[1].Close()))
	c.await("a recovery", after(epoch), m)
	c.nodes[1].Kill()
	c.await("a drop", func(config *placement.Config) bool { return config.Up() != 0b11 }, m)
}

func TestANewcomerCannotVoteANodeOut(t *testing.T) {
	c := newTestCluster(t, 2, 2)
	m := c.join()
	epoch := c.await("a start", whole(2), m)
	c.eventually("a vote for the first member", func() bool { return !c.view().Members[0].Newcomer })
	newcomer := &testMember{conns: map[string]control.Node{}, blocked: []string{c.nodes[1].Addr()}}
	ctx, cancel := context.WithTimeout(t.Context(), 2*startTimeouts*testTimeout)
	defer cancel()
	joined, err := Join(ctx, c.config(newcomer))
	if err == nil {
		check(joined.Leave(true))
	}
	if now := c.view().State.Config.Epoch; err == nil || !strings.Contains(err.Error(), "cut off") || now != epoch {
		t.Errorf("epoch %d became %d; joining: %v", epoch, now, err)
	}
}

func TestBarrier(t *testing.T) {
	c := newTestCluster(t, 1, 1)
	first, second := c.join(), c.join()
	epoch := c.await("a start", whole(1), first, second)
	check(first.Barrier(t.Context()))
	if first.refreshes.Load() != 1 || second.refreshes.Load() != 1 || c.view().State.Config.Epoch != epoch {
		t.Errorf("%d and %d refreshes, epoch %d", first.refreshes.Load(), second.refreshes.Load(), c.view().State.Config.Epoch)
	}
	check(c.Publish(t.Context(), cluster.Member{ID: "lapsed"}))
	check(second.Barrier(t.Context()))
	if view := c.view(); view.State.Config.Epoch == epoch || len(view.Members) != 2 {
		t.Errorf("a member past its lease was not fenced: %+v", view.Members)
	}
}

func TestLeaseEndsWithoutEtcdAndIsTakenAgain(t *testing.T) {
	c := newTestCluster(t, 1, 1)
	m := c.join()
	leased := func() bool { return m.idleWorkers.lease.Load().After(time.Now()) }
	c.etcd.Stop()
	c.eventually("the end of the lease", func() bool { return !leased() })
	c.etcd.Restart()
	c.eventually("a renewal", leased)

	epoch := c.await("a resumption", whole(1), m)
	m.mu.Lock()
	lease := m.Member.lease
	m.mu.Unlock()
	check(lease.Revoke(t.Context()))
	c.await("a rejoin", after(epoch), m)
	c.eventually("a new lease", leased)
}

func TestNodeAheadOfTheStateIsRefused(t *testing.T) {
	r := newRig(t, persist.Memory)
	conn := r.nodes[0].Connect()
	must(conn.Fence(t.Context(), 50))
	_, err := r.join(new(idleWorkers))
	if !errors.As(err, new(permanent)) || r.state().Config.Epoch != 1 {
		t.Errorf("joined a state that is older than a node: %v", err)
	}
}
