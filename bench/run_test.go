package bench_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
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
)

var must = benchtest.Must[bench.Workload]

func counters() bench.Workload {
	return must(micro.New(micro.Options{Keys: 100, Records: 3, Writes: 50, Priority: 20, Zipf: 0.99, ValueSize: 40}))
}

var workloads = []struct {
	make func() bench.Workload
	// written lists the tables in which the check must notice a lost update.
	written []string
}{
	{func() bench.Workload { return must(smallbank.New(100)) }, []string{"savings", "checking"}},
	{func() bench.Workload { return must(tatp.New(300)) }, []string{"call_forwarding"}},
	{counters, []string{"counters"}},
	{
		func() bench.Workload { return must(tpcc.New(tpcc.Size{Warehouses: 2, Customers: 30, Items: 200})) },
		[]string{"warehouse_ytd", "district_ytd", "next_order", "next_delivery", "customer", "last_order", "history", "order", "new_order", "stock"},
	},
}

// paced is a workload whose measured period lasts until each type has committed, however slow the machine.
type paced struct {
	bench.Workload
	commits []atomic.Int64
}

type pacedClient struct {
	bench.Client
	commits []atomic.Int64
	kind    int
}

func (p *paced) NewClient(seat bench.Seat) bench.Client {
	return &pacedClient{Client: p.Workload.NewClient(seat), commits: p.commits}
}

func (c *pacedClient) Next(job *compute.Job) int {
	c.kind = c.Client.Next(job)
	return c.kind
}

func (c *pacedClient) Tally(sums *bench.Sums) {
	c.Client.Tally(sums)
	c.commits[c.kind].Add(1)
}

// runAll runs until every type has committed a few times, and then measures briefly.
func runAll(ctx context.Context, db *compute.DB, w bench.Workload, config bench.Config) (*bench.Report, error) {
	p := &paced{w, make([]atomic.Int64, len(w.Spec().Types))}
	await := func(commits int64) {
		for i := range p.commits {
			want := p.commits[i].Load() + commits
			for deadline := time.Now().Add(20 * time.Second); p.commits[i].Load() < want && time.Now().Before(deadline); {
				time.Sleep(time.Millisecond)
			}
		}
	}
	config.Clients, config.Duration = 4, 10*time.Millisecond
	config.Progress = func(stage string, _ float64) {
		if stage == "running" {
			await(5)
		}
	}
	return bench.Run(ctx, db, p, config)
}

func TestEachWorkloadPassesThroughBothAPIs(t *testing.T) {
	for _, tc := range workloads {
		t.Run(tc.make().Spec().Name, func(t *testing.T) {
			db := benchtest.Open(t)
			for _, api := range []bench.API{bench.JobAPI, bench.UpdateAPI} {
				report, err := runAll(t.Context(), db, tc.make(), bench.Config{API: api})
				if err != nil {
					t.Fatal(api, err)
				}
				var commits uint64
				for _, kind := range report.Types {
					if commits += kind.Committed; kind.Committed == 0 {
						t.Errorf("%s: no %s committed", api, kind.Name)
					}
				}
				if each := report.PerCommit; report.Check != bench.CheckOK || commits != report.Committed || each.Rounds == 0 || each.Requests == 0 {
					t.Errorf("%s: report %+v", api, report)
				}
			}
		})
	}
}

func snapshot(t *testing.T, table *compute.Table) map[string][]byte {
	t.Helper()
	records := map[string][]byte{}
	for record, err := range table.All(t.Context()) {
		if err != nil {
			t.Fatal(err)
		}
		records[string(record.Key)] = append([]byte{}, record.Value...)
	}
	return records
}

// restore gives one key the state that it has in a snapshot.
func restore(t *testing.T, db *compute.DB, table *compute.Table, key string, from map[string][]byte) {
	t.Helper()
	if err := db.Update(t.Context(), func(tx *compute.Tx) error {
		if value, ok := from[key]; ok {
			return tx.Put(table, []byte(key), value)
		}
		return tx.Delete(table, []byte(key))
	}); err != nil {
		t.Fatal(err)
	}
}

func TestEachCheckCatchesALostUpdate(t *testing.T) {
	for _, tc := range workloads {
		w := tc.make()
		t.Run(w.Spec().Name, func(t *testing.T) {
			db := benchtest.Open(t)
			benchtest.Load(t, db, w)
			tables, loaded := map[string]*compute.Table{}, map[string]map[string][]byte{}
			for _, table := range w.Spec().Tables {
				tables[table.Name], loaded[table.Name] = *table.Handle, snapshot(t, *table.Handle)
			}
			if _, err := runAll(t.Context(), db, w, bench.Config{}); err != nil {
				t.Fatal(err)
			}
			for _, name := range tc.written {
				before, after := loaded[name], snapshot(t, tables[name])
				keys := slices.AppendSeq(slices.Sorted(maps.Keys(after)), maps.Keys(before))
				changed := slices.IndexFunc(keys, func(key string) bool {
					if name == "call_forwarding" { // Its check counts rows.
						return (before[key] == nil) != (after[key] == nil)
					}
					return (before[key] == nil) != (after[key] == nil) || !bytes.Equal(before[key], after[key])
				})
				if changed < 0 {
					t.Fatalf("the run did not change %s", name)
				}
				restore(t, db, tables[name], keys[changed], before)
				report, err := bench.Run(t.Context(), db, w, bench.Config{})
				if !errors.Is(err, bench.ErrInconsistent) || report.Check != bench.CheckFailed {
					t.Fatalf("with an update lost in %s: %v", name, err)
				}
				t.Log(name, err)
				restore(t, db, tables[name], keys[changed], after)
			}
			benchtest.Load(t, db, w)
		})
	}
}

func TestConcurrentRunsShareOneLoadAndOneLedger(t *testing.T) {
	for _, tc := range workloads {
		t.Run(tc.make().Spec().Name, func(t *testing.T) {
			db := benchtest.Open(t)
			var runs sync.WaitGroup
			for range 3 {
				runs.Go(func() {
					if report, err := runAll(t.Context(), db, tc.make(), bench.Config{}); err != nil || report.Check != bench.CheckOK {
						t.Errorf("report %+v, error %v", report, err)
					}
				})
			}
			runs.Wait()
		})
	}
}

func TestAnotherDatasetNeedsReload(t *testing.T) {
	db := benchtest.Open(t)
	benchtest.Load(t, db, must(smallbank.New(50)))
	if _, err := bench.Run(t.Context(), db, must(smallbank.New(20)), bench.Config{}); !errors.Is(err, bench.ErrOtherDataset) {
		t.Fatalf("got %v", err)
	}
	if _, err := runAll(t.Context(), db, must(smallbank.New(20)), bench.Config{Reload: true}); err != nil {
		t.Fatal(err)
	}
}

func TestAnInterruptedRunRecordsItsTotals(t *testing.T) {
	db := benchtest.Open(t)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	config := bench.Config{Duration: time.Hour, Progress: func(stage string, done float64) {
		if stage == "running" && done > float64(100*time.Millisecond)/float64(time.Hour) {
			cancel()
		}
	}}
	if _, err := bench.Run(ctx, db, counters(), config); !errors.Is(err, context.Canceled) {
		t.Fatalf("got %v", err)
	}
	if report, err := bench.Run(t.Context(), db, counters(), bench.Config{}); err != nil || report.Check != bench.CheckOK {
		t.Fatalf("report %+v, error %v", report, err)
	}
}

func TestADeadProcessMakesTheCheckPartial(t *testing.T) {
	db := benchtest.Open(t)
	w := counters()
	benchtest.Load(t, db, w)
	runs := benchtest.Must(db.Table(t.Context(), "bench.runs"))
	roster := fmt.Sprintf(`{"Dataset": %q, "Runs": 2, "Members": {"dead": {"Stage": "running", "Run": 2}}}`, w.Spec().Dataset)
	restore(t, db, runs, "micro", map[string][]byte{"micro": []byte(roster)})
	report, err := bench.Run(t.Context(), db, w, bench.Config{Patience: time.Second})
	if err != nil || report.Check != bench.CheckPartial {
		t.Fatalf("report %+v, error %v", report, err)
	}
	var text strings.Builder
	if err := report.WriteText(&text); err != nil || !strings.Contains(text.String(), "a process died") {
		t.Fatalf("text %q, error %v", text.String(), err)
	}
}

func TestDrawingAllocatesNothing(t *testing.T) {
	for _, tc := range workloads {
		client := tc.make().NewClient(bench.Seat{Run: 1, Clients: 1, Rand: bench.NewRand(1, 1)})
		var job compute.Job
		var sums bench.Sums
		if allocs := testing.AllocsPerRun(10, func() {
			for range 100 {
				client.Next(&job)
				client.Tally(&sums)
			}
		}); allocs != 0 {
			t.Errorf("%s: %v allocations", tc.make().Spec().Name, allocs)
		}
	}
}
