package compute_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hdtx/hdtx/compute"
)

// A mob keeps jobs and Updates in flight that add to a few counters, while some of them misbehave in every way.
// Each must end once and with its own outcome, and the counters must hold exactly the additions that were acknowledged.
type mob struct {
	t                     *testing.T
	db                    *compute.DB
	table, dropped, fixed *compute.Table
	excuses               []error // that any call may end with

	left    atomic.Int64
	ended   atomic.Int64
	clients sync.WaitGroup

	mu      sync.Mutex
	claimed [mobKeys]map[int]bool // the values that acknowledged additions made
	unknown [mobKeys]int
}

const mobKeys, mobHotKeys = 200, 3

var (
	errRefused = errors.New("refused")
	oversized  = make([]byte, compute.MaxValueSize+1)
)

func newMob(t *testing.T, db *compute.DB, options ...compute.TableOption) *mob {
	m := &mob{t: t, db: db, dropped: newTable(t, db, "dropped"), fixed: newTable(t, db, "sealed")}
	var err error
	m.table, err = db.CreateTable(background, "counters", options...)
	check(t, err)
	fill(t, m.table, mobKeys/2, number(0))
	check(t, db.DropTable(background, "dropped"))
	check(t, m.fixed.Seal(background))
	for key := range m.claimed {
		m.claimed[key] = map[int]bool{}
	}
	return m
}

// mischief is what a callback does after its additions, and a part of the error that it must then end with.
type mischief struct {
	do       func(*compute.Tx) error
	want     string
	declares *compute.Table
	jobOnly  bool
	cancels  bool
}

func (m *mob) mischief(random *rand.Rand, cancel func()) mischief {
	writeTo := func(table *compute.Table, value []byte) func(*compute.Tx) error {
		return func(tx *compute.Tx) error { return tx.Put(table, nil, value) }
	}
	switch roll := random.IntN(1000); {
	case roll < 40:
		return mischief{do: func(*compute.Tx) error { return errRefused }, want: errRefused.Error()}
	case roll < 50:
		return mischief{do: func(*compute.Tx) error { panic("on purpose") }, want: "on purpose", jobOnly: true}
	case roll < 51:
		return mischief{do: func(*compute.Tx) error { runtime.Goexit(); return nil }, want: "did not return", jobOnly: true}
	case roll < 53:
		return mischief{do: func(*compute.Tx) error { time.Sleep(9 * time.Millisecond); return nil }}
	case roll < 58:
		return mischief{do: writeTo(m.table, oversized), want: compute.ErrTooLarge.Error()}
	case roll < 63:
		return mischief{do: writeTo(m.dropped, nil), want: compute.ErrTableNotFound.Error(), declares: m.dropped}
	case roll < 68:
		return mischief{do: writeTo(m.fixed, nil), want: compute.ErrSealed.Error(), declares: m.fixed}
	case roll < 73:
		return mischief{do: func(tx *compute.Tx) error { _, err := tx.Version(m.fixed, nil); return err }}
	case roll < 93:
		return mischief{do: func(*compute.Tx) error { cancel(); return nil }, want: context.Canceled.Error(), cancels: true}
	case roll < 113:
		time.AfterFunc(time.Duration(random.IntN(3000))*time.Microsecond, cancel)
		return mischief{do: (*compute.Tx).Err, cancels: true}
	}
	return mischief{do: (*compute.Tx).Err}
}

// next starts one call, and the client's next when that ends. It uses the same Job throughout.
func (m *mob) next(random *rand.Rand, job *compute.Job) {
	if m.left.Add(-1) < 0 {
		m.clients.Done()
		return
	}
	ctx, cancel := context.WithCancel(background)
	bad, keys := m.mischief(random, cancel), random.Perm(mobKeys)[:1+random.IntN(2)]
	if hot := random.IntN(2 * mobHotKeys); hot < mobHotKeys && hot != keys[len(keys)-1] {
		keys[0] = hot
	}
	made := make([]int, len(keys))
	job.Keys, job.Priority = job.Keys[:0], random.IntN(50) == 0
	for _, key := range keys {
		if random.IntN(4) > 0 {
			job.Keys = append(job.Keys, compute.Key{Table: m.table, Key: number(key), Write: random.IntN(20) > 0})
		}
	}
	if bad.declares != nil && random.IntN(2) == 0 {
		job.Keys = append(job.Keys, compute.Key{Table: bad.declares, Write: true})
	}
	job.Run = func(tx *compute.Tx) error {
		for i, key := range keys {
			value, err := tx.GetForUpdate(m.table, number(key))
			if err != nil && !errors.Is(err, compute.ErrNotFound) {
				return err
			}
			made[i] = asNumber(value) + 1
			if err := tx.Put(m.table, number(key), number(made[i])); err != nil {
				return err
			}
		}
		return bad.do(tx)
	}
	var ends atomic.Int32
	job.Done = func(err error) {
		cancel()
		if m.ended.Add(1); ends.Add(1) > 1 {
			m.t.Error("a job ended twice")
			return
		}
		m.judge(bad, keys, made, err)
		m.next(random, job)
	}
	if !bad.jobOnly && random.IntN(10) == 0 {
		go func() { job.Done(m.db.Update(ctx, job.Run)) }()
	} else {
		m.db.Submit(ctx, job)
	}
}

func (m *mob) judge(bad mischief, keys, made []int, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for i, key := range keys {
		switch {
		case errors.Is(err, compute.ErrUnknownOutcome):
			m.unknown[key]++
		case err != nil:
		case m.claimed[key][made[i]]:
			m.t.Errorf("two calls took key %d to %d", key, made[i])
		default:
			m.claimed[key][made[i]] = true
		}
	}
	excused := bad.cancels && errors.Is(err, context.Canceled)
	for _, excuse := range m.excuses {
		excused = excused || errors.Is(err, excuse)
	}
	if !excused && ((err == nil) != (bad.want == "") || err != nil && !strings.Contains(err.Error(), bad.want)) {
		m.t.Errorf("a call ended with %v, want %q", err, bad.want)
	}
}

func (m *mob) start(seed uint64, clients, calls int) {
	m.left.Store(int64(calls))
	m.clients.Add(clients)
	for client := range clients {
		m.next(rand.New(rand.NewPCG(seed, uint64(client))), new(compute.Job))
	}
}

func (m *mob) awaitMore(calls int64) {
	m.t.Helper()
	target := m.ended.Load() + calls
	waitUntil(m.t, "more calls end", func() bool { return m.ended.Load() >= target })
}

func awaitAll(t *testing.T, clients *sync.WaitGroup) {
	t.Helper()
	var done atomic.Bool
	go func() { clients.Wait(); done.Store(true) }()
	waitUntil(t, "every call ends", done.Load)
}

func (m *mob) audit(db *compute.DB) {
	m.t.Helper()
	awaitAll(m.t, &m.clients)
	table, err := db.Table(background, m.table.Name())
	check(m.t, err)
	for key, claimed := range m.claimed {
		if got := asNumber(get(m.t, db, table, number(key))); got < len(claimed) || got > len(claimed)+m.unknown[key] {
			m.t.Errorf("key %d is %d after %d acknowledged additions and %d unknown", key, got, len(claimed), m.unknown[key])
		}
	}
	sound(m.t, db)
}

// mobSeed differs in each repetition, so that -count explores.
var mobSeed atomic.Uint64

func forEachWorkerCount(t *testing.T, test func(t *testing.T, workers int, seed uint64)) {
	for workers := 1; workers <= 4; workers++ {
		seed := mobSeed.Add(1)
		t.Run(fmt.Sprintf("workers=%d,seed=%d", workers, seed), func(t *testing.T) { test(t, workers, seed) })
	}
}

func TestNoJobSuffersForAnothersMischief(t *testing.T) {
	forEachWorkerCount(t, func(t *testing.T, workers int, seed uint64) {
		random := rand.New(rand.NewPCG(seed, 0))
		db := throwAway(t, func(o *compute.Options) {
			o.Workers, o.RTT = workers, time.Duration(random.IntN(2))*50*time.Microsecond
		})
		m := newMob(t, db, []compute.TableOption{compute.BlindWrites}[:random.IntN(4)/3]...)
		m.start(seed, 8<<random.IntN(6), 2000)
		m.audit(db)
	})
}

func TestCloseEndsEveryJobOnceAndTruthfully(t *testing.T) {
	forEachWorkerCount(t, func(t *testing.T, workers int, seed uint64) {
		options := compute.Options{Dir: t.TempDir(), Size: smallPool, Workers: workers}
		db := openDB(t, options)
		m := newMob(t, db)
		m.excuses = []error{compute.ErrClosed}
		m.start(seed, 200, 1<<30)
		m.awaitMore(int64(seed * 97 % 500))
		check(t, db.Close())
		m.left.Store(0)
		m.audit(openDB(t, options))
	})
}

func TestJobsOutliveEpochChanges(t *testing.T) {
	c, seed := newTCPCluster(t, 3, 2), mobSeed.Add(1)
	db := openDB(t, compute.Options{Etcd: []string{c.etcd.URL}, Workers: 2 + int(seed%2)})
	m := newMob(t, db)
	m.excuses = []error{compute.ErrUnknownOutcome} // for a call that is cancelled while its verdict is open
	m.start(seed, 64, 1<<30)
	m.awaitMore(200)
	c.nodes[0].Kill()
	c.awaitWhole(1, 2)
	m.awaitMore(200)
	m.left.Store(0)
	m.audit(db)
}

func TestCloseDoesNotWaitForCallersWhoKeepTrying(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	db := throwAway(t)
	var callers sync.WaitGroup
	var closed atomic.Bool
	for range 200 {
		callers.Go(func() {
			for !closed.Load() {
				_ = db.View(background, (*compute.Tx).Err)
				runtime.Gosched()
			}
		})
	}
	defer callers.Wait()
	defer closed.Store(true)
	go func() {
		_ = db.Close()
		closed.Store(true)
	}()
	waitUntil(t, "Close returns", closed.Load)
}
