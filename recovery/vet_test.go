package recovery

import (
	"cmp"
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"go.uber.org/zap/zaptest"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/persist"
	"github.com/hdtx/hdtx/internal/placement"
)

// snapshot copies a running node's directory. restore puts it back, and restarts the node.
func (r *rig) snapshot(n int) (restore func()) {
	copied := filepath.Join(r.t.TempDir(), "snapshot")
	check(exec.CommandContext(r.t.Context(), "cp", "-a", "--sparse=always", r.options[n].Dir, copied).Run())
	return func() {
		r.nodes[n].Kill()
		check(os.RemoveAll(r.options[n].Dir))
		check(os.Rename(copied, r.options[n].Dir))
		r.restart(n)
	}
}

func (r *rig) join(workers Workers) (*Member, error) {
	return Join(r.t.Context(), Config{
		Cluster: r.store, Workers: workers, FailureTimeout: testTimeout / 3, Logger: zaptest.NewLogger(r.t),
		Dial: func(_ context.Context, addr string) (control.Node, error) {
			return r.nodes[must(strconv.Atoi(addr))].Connect(), nil
		},
		NewEndpoint: func(string) (fabric.Endpoint, error) { return r.endpoint(), nil },
	})
}

// expectFirstEpoch starts a member, and checks which nodes are in the epoch that it recovers.
func (r *rig) expectFirstEpoch(up uint64) *placement.Config {
	r.t.Helper()
	var workers firstResume
	check(must(r.join(&workers)).Leave(true))
	if got := workers.first.Up(); got != up {
		r.t.Errorf("the epoch has nodes %04b, want %04b", got, up)
	}
	return workers.first
}

func TestARestartedNodeIsLeftOutBesideReplicasThatRanOn(t *testing.T) {
	r := newRig(t, persist.Disk)
	restore := r.snapshot(1)
	e := r.worker().log(nil, stamps{a: 1}) // It is acknowledged, and no ring can prove that.
	restore()
	r.expectFirstEpoch(0b1101)
	e.has(fcp.Committed)
}

func TestAColdStartKeepsEveryNodeThatLacksNothing(t *testing.T) {
	for restored, up := range map[bool]uint64{false: 0b1111, true: 0b1101} {
		r := newRig(t, persist.Disk)
		w := r.worker()
		w.log(nil, stamps{b: 1}).finish()
		restore := r.snapshot(1)
		w.log(nil, stamps{a: 1}).finish(0)
		w.log(nil, stamps{c: 1}).finish(3)
		w.log(nil, stamps{b: 2}, 1)
		for n := range r.nodes {
			r.restart(n)
		}
		if restored {
			restore()
		}
		r.expectFirstEpoch(up)
	}
}

func TestTheTallyRefusesAnOldLastCopy(t *testing.T) {
	r := newRig(t, persist.Disk)
	restore := r.snapshot(0)
	w := r.worker()
	w.put(0, w.Config.Nodes[0].Region.Pool(), []byte("a write that no ring shows"))
	s := &session{config: w.Config}
	s.ctx, s.stop = context.WithCancel(t.Context())
	for _, node := range r.nodes {
		s.access.Nodes = append(s.access.Nodes, node.Connect())
	}
	go (&Member{timeout: time.Millisecond}).keepTally(s)
	(&testCluster{t: t}).eventually("a tally", func() bool { return s.tally.Load() > 0 })
	syncs := r.nodes[0].Stats().Syncs
	if time.Sleep(20 * time.Millisecond); r.nodes[0].Stats().Syncs != syncs {
		t.Error("an idle node keeps syncing")
	}
	s.stop()
	restore()
	r.restart(2)
	r.restart(3)
	r.nodes[1].Kill()
	if config := r.expectFirstEpoch(0b1100); config.Available(0) {
		t.Error("a partition is served from an old copy")
	}
	// The fence has reset the other nodes' tallies, so now it is the state that remembers.
	r.restart(2)
	r.restart(3)
	r.expectFirstEpoch(0b1100)
}

func TestANodeOfTheFirstReleaseNeedsNoTally(t *testing.T) {
	r := newRig(t, persist.Disk)
	state := withTally(r.state(), r.state().Config.Epoch, 5)
	node := cluster.Registration{Addr: "0", Info: must(r.nodes[0].Connect().Info(t.Context()))}
	if fits(state, node) == nil {
		t.Error("a node whose tally is behind fits")
	}
	node.Info.Connected = nil
	if err := fits(state, node); err != nil {
		t.Error(err)
	}
}

// firstResume remembers the first epoch.
type firstResume struct {
	idleWorkers
	first *placement.Config
}

func (w *firstResume) Resume(attachments []fcp.Attachment, _ fcp.Verdicts, _ func(int, error)) {
	w.first = cmp.Or(w.first, attachments[0].Config)
}
