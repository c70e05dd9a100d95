package chaos

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/internal/history"
)

// client is a recorded client in the test's own process.
func (r *rig) client(options compute.Options) goClient {
	r.t.Helper()
	name := fmt.Sprint("test", time.Now().UnixNano())
	recorder := createRecorder(r.dir, name)
	r.t.Cleanup(func() { check(recorder.Close()) })
	db, table := r.open(options)
	return goClient{newActor(recorder, name), db, table}
}

// replace writes all the hot registers, and so many of the others.
func (c goClient) replace(ctx context.Context, others int) error {
	keys := make([]string, hotRegisters+others)
	for i := range keys {
		keys[i] = fmt.Sprint("r", i)
	}
	return c.update(ctx, keys, len(keys))
}

func noError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// jamTally leaves a memory node with a tally that cannot be raised.
func (r *rig) jamTally(p *process) {
	node := must(control.Dial(r.t.Context(), *p.addr.Load(), control.Options{Heartbeat: control.Heartbeat{Timeout: r.timeout}}))
	check(node.RaiseTally(r.t.Context(), r.view().State.Config.Epoch, control.Tally{Own: math.MaxUint64}))
	check(node.Close())
}

// The judge must find an old copy of a directory that the cluster has been kept from seeing.
func TestRolledBackDirectoriesAreCaught(t *testing.T) {
	for want, nodes := range map[error]int{history.ErrViolation: replicas, errUnsound: 1} {
		t.Run(fmt.Sprint(nodes, " of ", replicas), func(t *testing.T) {
			t.Parallel()
			b := tcpBed()
			b.memories, b.timeout = replicas, 5*time.Second
			r := newRig(t, b)
			work := func() {
				c := r.client(r.store)
				noError(t, c.replace(t.Context(), 50))
				noError(t, c.db.Close())
			}
			work()
			for _, p := range r.memory {
				r.jamTally(p)
			}
			for _, p := range r.memory[:nodes] {
				check(exec.Command("cp", "-a", p.spec.Node.Dir, p.spec.Node.Dir+".old").Run()) // It keeps the files sparse.
			}
			work()
			kill(r.memory...)
			for _, p := range r.memory[:nodes] {
				check(os.RemoveAll(p.spec.Node.Dir))
				check(os.Rename(p.spec.Node.Dir+".old", p.spec.Node.Dir))
			}
			r.heal()
			if err := r.judge(); !errors.Is(err, want) {
				t.Fatalf("got %v, want: %v", err, want)
			}
		})
	}
}

func TestEmbeddedStoreKeepsItsCommitsAcrossKills(t *testing.T) {
	t.Parallel()
	r := newBareRig(t, tcpBed())
	r.store = compute.Options{Dir: filepath.Join(r.dir, "store"), Size: 32 << 20, Nodes: 3, Replicas: replicas, Workers: 2}
	r.pace = 0
	p := r.addCompute()
	for range 5 {
		r.awaitCommits(p)
		kill(p)
		p.start()
	}
	r.awaitCommits(p)
	kill(p)
	noError(t, r.judge())
}

// The requests wait in the paused node's sockets, so it has them before it can have heard that it was fenced.
func TestAPausedNodeServesNoStaleReadAndRejoins(t *testing.T) {
	t.Parallel()
	r := newRig(t, tcpBed())
	paused, writer := r.addServe(), r.client(r.store)
	r.awaitCommits(paused)
	conns := dialRedis(paused, patience)
	defer conns.Close()
	reader := redisClient{newActor(writer.recorder, "reader"), conns}
	keys := []string{"r0", "r1", "r2"}
	for _, loseMemory := range []bool{false, true} {
		r.awaitWhole(len(r.memory))
		noError(t, conns.MGet(t.Context(), keys...).Err())
		epoch := r.view().State.Config.Epoch
		paused.pause()
		if loseMemory { // It cannot be fenced, and keeps the old values for the paused node to read.
			r.memory[0].pause()
		}
		r.await("the paused node is fenced", func() bool {
			state := r.view().State
			return state.Active && state.Config.Epoch > epoch
		})
		noError(t, writer.replace(t.Context(), 0))
		txn := reader.recorder.Begin()
		time.AfterFunc(r.timeout/4, func() {
			_ = syscall.Kill(int(r.memory[0].pid.Load()), syscall.SIGCONT)
			_ = syscall.Kill(int(paused.pid.Load()), syscall.SIGCONT)
		})
		noError(t, noteValues(txn, keys, conns.MGet(t.Context(), keys...)))
		reader.recorder.End(txn, history.Committed)
		r.awaitCommits(paused)
	}
	noError(t, r.judge())
}

func TestLosingEveryReplicaDuringACommitGivesUnknownOutcome(t *testing.T) {
	t.Parallel()
	r := newRig(t, tcpBed())
	db, table := r.open(r.store)
	keys := make([]compute.Key, 200) // Some are in every part of the pool.
	for i := range keys {
		keys[i] = compute.Key{Table: table, Key: fmt.Append(nil, i), Write: true}
	}
	// advance requires the keys to be equal, and gives them all the next value.
	advance := func(beforeCommit func(*compute.Tx)) error {
		return db.Update(t.Context(), func(tx *compute.Tx) error {
			err, values := tx.Fetch(keys...), map[int]bool{}
			for i := 0; i < len(keys) && err == nil; i++ {
				value := make([]byte, 1+i*4) // The entry fits a ring, so that the commit needs no further lock.
				old, err := tx.Get(table, keys[i].Key)
				if err != nil && !errors.Is(err, compute.ErrNotFound) { // It is absent at first.
					return err
				}
				copy(value, old)
				value[0]++
				values[int(value[0])] = true
				if err := tx.Put(table, keys[i].Key, value); err != nil {
					return err
				}
			}
			if err == nil && len(values) > 1 {
				return fmt.Errorf("a commit was applied in part: %v", values)
			}
			beforeCommit(tx)
			return err
		})
	}
	noError(t, advance(func(*compute.Tx) {}))
	// The commit may have to take its locks again, and then fails before it is under way.
	for tries, unknown := 0, false; !unknown; tries++ {
		r.awaitWhole(len(r.memory))
		err := advance(func(tx *compute.Tx) {
			// Each wait doubles the time for which the callback keeps its locks, and each read takes them back.
			for wait := 40 * time.Millisecond; wait < 500*time.Millisecond; wait *= 2 {
				time.Sleep(wait)
				_, _ = tx.Get(table, []byte(wait.String()))
			}
			r.memory[0].pause()
			r.memory[1].pause()
		})
		kill(r.memory[:replicas]...)
		if unknown = errors.Is(err, compute.ErrUnknownOutcome); !unknown && (tries == 20 || err != nil && !errors.Is(err, compute.ErrUnavailable)) {
			t.Fatalf("got %v, want an unknown outcome", err)
		}
		r.heal()
		r.await("the keys can be written again", func() bool {
			err = advance(func(*compute.Tx) {})
			return !errors.Is(err, compute.ErrUnavailable)
		})
		noError(t, err)
	}
}

// Its workers stop when its lease ends, most likely holding locks.
func TestANodeThatLosesEtcdHoldsNobodyUp(t *testing.T) {
	t.Parallel()
	r := newRig(t, tcpBed())
	cutOff, other := r.addCompute(), r.addCompute()
	r.awaitCommits(cutOff, other)
	epoch := r.view().State.Config.Epoch
	r.network.cut(link{from: cutOff})
	r.await("the one lease ends", func() bool {
		var alive []int
		for _, member := range r.view().Members {
			if member.Alive {
				alive = append(alive, member.PID)
			}
		}
		return slices.Equal(alive, []int{other.cmd.Process.Pid})
	})
	r.await("it is fenced", func() bool { return r.view().State.Config.Epoch > epoch })
	r.awaitCommits(other)
	r.heal()
	r.awaitCommits(cutOff)
	noError(t, r.judge())
}
