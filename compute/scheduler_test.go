package compute_test

import (
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hdtx/hdtx/compute"
)

// repeat has each client submit its job the given number of times, and waits for them all.
func repeat(t *testing.T, db *compute.DB, clients, times int, newJob func(client int) *compute.Job) {
	t.Helper()
	var running sync.WaitGroup
	running.Add(clients)
	for client := range clients {
		job, left := newJob(client), times
		job.Done = func(err error) {
			if err != nil {
				t.Error(err)
			}
			if left--; left > 0 && err == nil {
				db.Submit(background, job)
			} else {
				running.Done()
			}
		}
		db.Submit(background, job)
	}
	awaitAll(t, &running)
}

func declaredIncrement(table *compute.Table, key int) *compute.Job {
	return &compute.Job{Keys: []compute.Key{{Table: table, Key: number(key), Write: true}}, Run: increment(table, key)}
}

// Clients on one worker take turns in two runs, of six on average. Three workers that each kept their own could not reach that.
func TestJobsOnAHotKeyShareRunsAcrossWorkers(t *testing.T) {
	const clients, times, leastPerRun = 12, 20, 4.5
	for name, declares := range map[string]bool{"declared": true, "undeclared": false} {
		t.Run(name, func(t *testing.T) {
			forEachWorkerCount(t, func(t *testing.T, workers int, _ uint64) {
				db := throwAway(t, func(o *compute.Options) { o.Workers, o.RTT = workers, 100*time.Microsecond })
				table, jobs := newTable(t, db, "t"), 0
				fill(t, table, 1, number(0))
				requestsPerJob := func(clients int) float64 {
					before := db.Stats().Requests
					repeat(t, db, clients, times, func(int) *compute.Job {
						if declares {
							return declaredIncrement(table, 0)
						}
						return &compute.Job{Run: increment(table, 0)}
					})
					jobs += clients * times
					return float64(db.Stats().Requests-before) / float64(clients*times)
				}
				alone := min(requestsPerJob(1), requestsPerJob(1))
				for tries := 1; alone/requestsPerJob(clients) < leastPerRun; tries++ {
					if tries == 50 {
						t.Fatalf("a job takes %.1f requests, and alone %.1f", requestsPerJob(clients), alone)
					}
				}
				wantCount(t, db, table, 0, jobs)
			})
		})
	}
}

func TestAFullPoolFailsOnlyTheJobsThatNeedRoom(t *testing.T) {
	db := throwAway(t, onePool(8<<20), twoWorkers)
	table, value := newTable(t, db, "t"), make([]byte, 100<<10)
	fill(t, table, 8, number(0))
	insert := func(key int) *compute.Job {
		return &compute.Job{
			Keys: []compute.Key{{Table: table, Key: number(key), Write: true}},
			Run:  func(tx *compute.Tx) error { return tx.Put(table, number(key), value) },
		}
	}
	for key, refusals := 100, 0; refusals < 4; key++ {
		if runJob(db, insert(key)) != nil {
			refusals++
		}
	}
	var refused sync.WaitGroup
	repeat(t, db, 8, 200, func(client int) *compute.Job {
		job, calls := declaredIncrement(table, client), 0
		job.Run = func(tx *compute.Tx) error {
			if calls++; calls%40 == 0 { // It arrives together with the next increments.
				large := insert(-1 - client)
				large.Done = func(err error) {
					defer refused.Done()
					if !errors.Is(err, compute.ErrFull) {
						t.Errorf("an insert ended with %v", err)
					}
				}
				refused.Add(1)
				db.Submit(background, large)
			}
			return add(tx, table, number(client), 1)
		}
		return job
	})
	awaitAll(t, &refused)
	for key := range 8 {
		wantCount(t, db, table, key, 200)
	}
}

func TestAThousandClientsAllFinish(t *testing.T) {
	const clients, times, keys = 1000, 5, 10
	forEachWorkerCount(t, func(t *testing.T, workers int, _ uint64) {
		db := throwAway(t, func(o *compute.Options) { o.Workers = workers })
		table := newTable(t, db, "t")
		repeat(t, db, clients, times, func(client int) *compute.Job {
			job := declaredIncrement(table, client%keys)
			job.Run = func(tx *compute.Tx) error { // Its second key is a surprise, and closes a cycle.
				if err := add(tx, table, number(client%keys), 1); err != nil {
					return err
				}
				return add(tx, table, number((client+1)%keys), 1)
			}
			return job
		})
		for key := range keys {
			wantCount(t, db, table, key, 2*clients*times/keys)
		}
	})
}

// Each node always has a run ready for the lock, so only the bound on handovers gives the other a turn.
func TestTwoComputeNodesTakeTurnsAtAHotKey(t *testing.T) {
	const clients, total, leastPercent = 64, 10_000, 30
	c := newTCPCluster(t, 1, 1)
	var tables [2]*compute.Table
	var dbs [2]*compute.DB
	for node := range dbs {
		dbs[node] = openDB(t, compute.Options{Etcd: []string{c.etcd.URL}, Workers: 1})
		var err error
		tables[node], err = dbs[node].CreateTableIfNotExists(background, "t")
		check(t, err)
	}
	put(t, dbs[0], tables[0], number(0), number(0))
	var commits [2]atomic.Int64
	var running sync.WaitGroup
	running.Add(2 * clients)
	for client := range 2 * clients {
		node := client % 2
		job := declaredIncrement(tables[node], 0)
		job.Done = func(err error) {
			if err != nil {
				t.Error(err)
			}
			if err == nil && commits[node].Add(1)+commits[1-node].Load() < total {
				dbs[node].Submit(background, job)
			} else {
				running.Done()
			}
		}
		dbs[node].Submit(background, job)
	}
	awaitAll(t, &running)
	first, second := int(commits[0].Load()), int(commits[1].Load())
	if 100*min(first, second) < leastPercent*(first+second) {
		t.Errorf("the nodes made %d and %d commits, and each should make %d%%", first, second, leastPercent)
	}
	wantCount(t, dbs[0], tables[0], 0, first+second)
}
