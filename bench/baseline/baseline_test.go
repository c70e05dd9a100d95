package baseline

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hdtx/hdtx/bench"
	"github.com/hdtx/hdtx/bench/internal/benchtest"
	"github.com/hdtx/hdtx/bench/micro"
	"github.com/hdtx/hdtx/bench/smallbank"
	"github.com/hdtx/hdtx/bench/tatp"
	"github.com/hdtx/hdtx/bench/tpcc"
	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/fcp"
)

func eachBaseline(t *testing.T, test func(*testing.T, fcp.Protocol)) {
	for _, name := range Names[1:] {
		t.Run(name, func(t *testing.T) { test(t, benchtest.Must(New(name))) })
	}
}

type testStore struct {
	*compute.DB
	t     *testing.T
	table *compute.Table
}

// open returns a store with one table, in which each of the keys has the number 1. It is checked when the test ends.
func open(t *testing.T, protocol fcp.Protocol, workers int, keys ...string) testStore {
	db := benchtest.Must(compute.Open(t.Context(), compute.Options{
		Durability: compute.Memory, Replicas: 2, Size: 256 << 20, Workers: workers, Protocol: protocol,
	}))
	t.Cleanup(func() {
		report, err := db.Check(context.Background())
		if err = errors.Join(err, db.Close()); err != nil || len(report.Problems)+len(report.Repaired) > 0 || db.Stats().Repairs > 0 {
			t.Errorf("check %+v, error %v", report, err)
		}
	})
	s := testStore{db, t, benchtest.Must(db.CreateTable(t.Context(), "test"))}
	for _, key := range keys {
		s.update(func(tx *compute.Tx) error { return s.put(tx, key, 1) })
	}
	return s
}

func (s testStore) update(fn func(*compute.Tx) error) {
	if err := s.Update(s.t.Context(), fn); err != nil {
		s.t.Error(err)
	}
}

// get returns zero for a key that is absent. After any other error the transaction cannot commit.
func (s testStore) get(tx *compute.Tx, key string) int64 {
	if value, err := tx.Get(s.table, []byte(key)); err == nil {
		return int64(binary.LittleEndian.Uint64(value))
	}
	return 0
}

func (s testStore) put(tx *compute.Tx, key string, n int64) error {
	return tx.Put(s.table, []byte(key), binary.LittleEndian.AppendUint64(nil, uint64(n)))
}

// keys declares a key for each letter. A capital one is written.
func (s testStore) keys(letters string) (keys []compute.Key) {
	for _, letter := range strings.Split(letters, "") {
		lower := strings.ToLower(letter)
		keys = append(keys, compute.Key{Table: s.table, Key: []byte(lower), Write: letter != lower})
	}
	return keys
}

// together submits jobs from the worker, so that their requests share each batch, and waits for them.
func (s testStore) together(jobs ...*compute.Job) {
	var all sync.WaitGroup
	all.Add(len(jobs))
	s.Submit(s.t.Context(), &compute.Job{Run: func(*compute.Tx) error { return nil }, Done: func(error) {
		for _, job := range jobs {
			job.Done = func(err error) {
				if err != nil {
					s.t.Error(err)
				}
				all.Done()
			}
			s.Submit(s.t.Context(), job)
		}
	}})
	all.Wait()
}

func TestEachWorkloadPassesItsCheck(t *testing.T) {
	must := benchtest.Must[bench.Workload]
	eachBaseline(t, func(t *testing.T, protocol fcp.Protocol) {
		s := open(t, protocol, 2)
		for _, w := range []bench.Workload{
			must(smallbank.New(100)), must(tatp.New(300)), must(tpcc.New(tpcc.Size{Warehouses: 2, Customers: 30, Items: 200})),
			must(micro.New(micro.Options{Keys: 100, Records: 3, Writes: 50, Priority: 20, Zipf: 0.99, ValueSize: 40})),
		} {
			for commits := uint64(0); commits < 300; {
				report, err := bench.Run(t.Context(), s.DB, w, bench.Config{Clients: 16, Duration: 50 * time.Millisecond})
				if err != nil || report.Check != bench.CheckOK {
					t.Fatalf("%s: report %+v, error %v", w.Spec().Name, report, err)
				}
				commits += report.Committed
			}
		}
	})
}

func TestRoundsAtCachedAddresses(t *testing.T) {
	shapes := []string{"a", "ab", "A", "AB", "Ab"}
	for name, want := range map[string][]int{
		"ford": {1, 2, 2, 2, 3},
		"farm": {1, 2, 4, 4, 5},
		"cas":  {1, 2, 2, 2, 2},
		"faa":  {1, 2, 2, 2, 2},
	} {
		s := open(t, benchtest.Must(New(name)), 1, "a", "b")
		for i, shape := range shapes {
			job := &compute.Job{Keys: s.keys(shape), ReadOnly: shape == strings.ToLower(shape)}
			job.Run = func(tx *compute.Tx) (err error) {
				for _, key := range job.Keys {
					if n := s.get(tx, string(key.Key)); key.Write {
						err = errors.Join(err, s.put(tx, string(key.Key), n+1))
					}
				}
				return err
			}
			// Two round trips see the last commit's locks go.
			for range 2 {
				s.together(&compute.Job{Keys: s.keys("z"), ReadOnly: true, Run: func(*compute.Tx) error { return nil }})
			}
			if s.together(job); job.Rounds != want[i] || job.Retries != 0 {
				t.Errorf("%s, keys %s: %d rounds and %d retries, want %d and none", name, shape, job.Rounds, job.Retries, want[i])
			}
		}
	}
}

// skews reports whether two transactions that each clear one key, if the other's is set, can clear both.
func skews(t *testing.T, protocol fcp.Protocol) (skewed bool) {
	s := open(t, protocol, 1)
	clearIfOtherIsSet := func(keys, own, other string) *compute.Job {
		return &compute.Job{Keys: s.keys(keys), Run: func(tx *compute.Tx) error {
			return s.put(tx, own, s.get(tx, own)-s.get(tx, other))
		}}
	}
	for i := 0; i < 50 && !skewed; i++ {
		s.update(func(tx *compute.Tx) error { return errors.Join(s.put(tx, "a", 1), s.put(tx, "b", 1)) })
		s.update(func(tx *compute.Tx) error { s.get(tx, "a"); return nil }) // It follows the unlocking.
		s.together(clearIfOtherIsSet("Ab", "a", "b"), clearIfOtherIsSet("Ba", "b", "a"))
		s.update(func(tx *compute.Tx) error {
			skewed = s.get(tx, "a")+s.get(tx, "b") != 1
			return nil
		})
	}
	return skewed
}

// careless is an optimistic protocol with a fault in its validation.
type careless struct {
	*optimistic
	checksVersions bool
}

func (p careless) Commit(x *fcp.Txn) {
	for h := range fcp.Handle(x.Objects()) {
		if p.checksVersions && x.Object(h).NeedsValidation() {
			x.ReadVersion(h, tagVersion-int32(h))
		}
	}
	if of(x).step = (*txn).decide; x.Waiting() {
		x.Await()
	} else {
		of(x).decide()
	}
}

func TestNoWriteSkew(t *testing.T) {
	eachBaseline(t, func(t *testing.T, protocol fcp.Protocol) {
		if skews(t, protocol) {
			t.Error("write skew")
		}
		if p, ok := protocol.(*optimistic); ok {
			if !skews(t, careless{p, false}) {
				t.Error("no write skew found with validation removed")
			}
			if !skews(t, careless{p, true}) {
				t.Error("no write skew found with validation blind to locks")
			}
		}
	})
}

// Writers move units between keys, which come and go and change size, while a loader splits the index
// under them. Every scan of the whole table must end, and see the same total.
func TestScansAndSplitsUnderWrites(t *testing.T) {
	const total, writers, fillers = 12, 6, 4000
	eachBaseline(t, func(t *testing.T, protocol fcp.Protocol) {
		s := open(t, protocol, 2, strings.Split("abcdefghijkl"[:total], "")...)
		var stop atomic.Bool
		var all sync.WaitGroup
		defer all.Wait()
		defer stop.Store(true)
		for w := range writers {
			all.Go(func() {
				random := bench.NewRand(1, uint64(w))
				for !stop.Load() {
					from, to := string(rune('a'+random.Between(0, total-1))), string(rune('a'+random.Between(0, total-1)))
					value := make([]byte, []int{8, 200, 20_000}[random.Between(0, 2)])
					s.update(func(tx *compute.Tx) error {
						moved := s.get(tx, from)
						if moved == 0 || from == to {
							return nil
						}
						binary.LittleEndian.PutUint64(value, uint64(s.get(tx, to)+moved))
						return errors.Join(tx.Delete(s.table, []byte(from)), tx.Put(s.table, []byte(to), value))
					})
				}
			})
		}
		loader := s.table.NewLoader(t.Context())
		for i := range fillers {
			if err := loader.Put(fmt.Append(nil, "filler", i), make([]byte, 8)); err != nil {
				t.Fatal(err)
			}
		}
		if err := loader.Close(); err != nil {
			t.Fatal(err)
		}
		for range 3 {
			var sum uint64
			err := s.View(t.Context(), func(tx *compute.Tx) error {
				sum = 0
				for _, value := range tx.All(s.table) {
					sum += binary.LittleEndian.Uint64(value)
				}
				return tx.Err()
			})
			if err != nil || sum != total {
				t.Fatalf("a scan saw a total of %d, want %d; error %v", sum, total, err)
			}
		}
	})
}

func TestACommitAllocatesNothing(t *testing.T) {
	eachBaseline(t, func(t *testing.T, protocol fcp.Protocol) {
		s := open(t, protocol, 1, "a", "b")
		done, value := make(chan error, 1), make([]byte, 8)
		job := &compute.Job{Keys: s.keys("Ab"), Done: func(err error) { done <- err }}
		job.Run = func(tx *compute.Tx) error {
			_, err := tx.Get(s.table, job.Keys[1].Key)
			if err == nil {
				err = tx.Put(s.table, job.Keys[0].Key, value)
			}
			return err
		}
		if allocs := testing.AllocsPerRun(500, func() {
			s.Submit(t.Context(), job)
			if err := <-done; err != nil {
				t.Error(err)
			}
		}); allocs != 0 {
			t.Errorf("%v allocations", allocs)
		}
	})
}

func TestOnlyAThrowAwayStoreTakesABaseline(t *testing.T) {
	protocol := benchtest.Must(New("ford"))
	for _, options := range []compute.Options{{Dir: t.TempDir()}, {Etcd: []string{"127.0.0.1:0"}}} {
		options.Protocol = protocol
		if _, err := compute.Open(t.Context(), options); err == nil || !strings.Contains(err.Error(), "throw-away") {
			t.Errorf("%+v: error %v", options, err)
		}
	}
}
