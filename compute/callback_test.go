package compute_test

import (
	"context"
	"errors"
	"runtime"
	"runtime/debug"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hdtx/hdtx/compute"
)

// ways runs a test through Update, and through a job that declares key 0 of the table.
func ways(t *testing.T, test func(t *testing.T, db *compute.DB, table *compute.Table, run func(context.Context, func(*compute.Tx) error) error)) {
	for _, name := range []string{"update", "job"} {
		t.Run(name, func(t *testing.T) {
			db := throwAway(t)
			table := newTable(t, db, "t")
			fill(t, table, 4, number(0))
			test(t, db, table, func(ctx context.Context, fn func(*compute.Tx) error) error {
				if name == "update" {
					return db.Update(ctx, fn)
				}
				done := make(chan error, 1)
				db.Submit(ctx, &compute.Job{
					Keys: []compute.Key{{Table: table, Key: number(0), Write: true}}, Run: fn, Done: func(err error) { done <- err },
				})
				return <-done
			})
		})
	}
}

type runner = func(context.Context, func(*compute.Tx) error) error

func increment(table *compute.Table, key int) func(*compute.Tx) error {
	return func(tx *compute.Tx) error { return add(tx, table, number(key), 1) }
}

func wantCount(t *testing.T, db *compute.DB, table *compute.Table, key, want int) {
	t.Helper()
	if got := asNumber(get(t, db, table, number(key))); got != want {
		t.Fatalf("key %d is %d, want %d", key, got, want)
	}
}

func TestAPanicOrExitRollsBackAndLeaksNoLock(t *testing.T) {
	ways(t, func(t *testing.T, db *compute.DB, table *compute.Table, run runner) {
		for _, leave := range []func(){func() { panic("boom") }, runtime.Goexit} {
			outcome := make(chan any, 1)
			go func() {
				var err error
				defer func() {
					if r := recover(); r != nil {
						outcome <- r
					} else {
						outcome <- err
					}
				}()
				err = run(background, func(tx *compute.Tx) error {
					_ = add(tx, table, number(0), 100)
					leave()
					return nil
				})
			}()
			if err, ok := (<-outcome).(error); ok && !strings.Contains(err.Error(), "boom") && !strings.Contains(err.Error(), "did not return") {
				t.Fatal(err)
			}
			check(t, run(background, increment(table, 0)))
		}
		wantCount(t, db, table, 0, 2)
	})
}

func TestABlockedCallbackStallsNobody(t *testing.T) {
	ways(t, func(t *testing.T, db *compute.DB, table *compute.Table, run runner) {
		blocked, release, done := make(chan struct{}), make(chan struct{}), make(chan error)
		var once sync.Once
		go func() {
			done <- run(background, func(tx *compute.Tx) error {
				err := add(tx, table, number(0), 10)
				once.Do(func() { close(blocked) })
				<-release
				return errors.Join(err, add(tx, table, number(2), 1))
			})
		}()
		<-blocked
		check(t, db.Update(background, increment(table, 1)))
		check(t, run(background, increment(table, 0)))
		close(release)
		check(t, <-done)
		wantCount(t, db, table, 0, 11)
		wantCount(t, db, table, 2, 1)
	})
}

func TestManyBlockedJobsAreNotTakenOverOneByOne(t *testing.T) {
	db := throwAway(t)
	const jobs = 500
	var started, finished sync.WaitGroup
	var onWorker atomic.Int64
	release := make(chan struct{})
	started.Add(jobs)
	finished.Add(jobs)
	var last *compute.Job
	for range jobs {
		last = &compute.Job{Done: func(error) { finished.Done() }, Run: func(*compute.Tx) error {
			if strings.Contains(string(debug.Stack()), ".drive(") {
				onWorker.Add(1)
			}
			started.Done()
			<-release
			return nil
		}}
		db.Submit(background, last)
	}
	started.Wait()
	defer func() {
		close(release)
		if finished.Wait(); recover() == nil {
			t.Error("a job in flight was submitted again")
		}
	}()
	if n := onWorker.Load(); n == 0 || n > jobs/2 {
		t.Errorf("%d of %d blocking jobs each held up the worker", n, jobs)
	}
	db.Submit(background, last)
}

func TestACancelledCallbackWritesNothing(t *testing.T) {
	ways(t, func(t *testing.T, db *compute.DB, table *compute.Table, run runner) {
		ctx, cancel := context.WithCancel(background)
		wantError(t, run(ctx, func(tx *compute.Tx) error {
			defer cancel()
			return add(tx, table, number(0), 100)
		}), context.Canceled)
		wantError(t, run(ctx, increment(table, 0)), context.Canceled)
		check(t, run(background, increment(table, 0)))
		wantCount(t, db, table, 0, 1)
	})
}

func TestASlowCallbackFinishesUnderConstantWrites(t *testing.T) {
	ways(t, func(t *testing.T, db *compute.DB, table *compute.Table, run runner) {
		stop, writes := inBackground(t, 2, func(int) error { return db.Update(background, increment(table, 0)) })
		check(t, run(background, func(tx *compute.Tx) error {
			defer time.Sleep(60 * time.Millisecond)
			return add(tx, table, number(0), 1)
		}))
		stop()
		wantCount(t, db, table, 0, int(writes.Load())+1)
	})
}

// inBackground repeats work on several goroutines until stop is called, and counts the repeats.
func inBackground(t *testing.T, goroutines int, work func(n int) error) (stop func(), count *atomic.Int64) {
	var stopping atomic.Bool
	var group sync.WaitGroup
	count = new(atomic.Int64)
	for g := range goroutines {
		group.Go(func() {
			for n := g; !stopping.Load(); n += goroutines {
				if err := work(n); err != nil {
					t.Error(err)
					return
				}
				count.Add(1)
			}
		})
	}
	return func() { stopping.Store(true); group.Wait() }, count
}

func TestWhatComesOfInconsistentReadsIsRetried(t *testing.T) {
	for name, react := range map[string]func() error{
		"error": func() error { return errors.New("the records disagree") },
		"panic": func() error { panic("the records disagree") },
	} {
		t.Run(name, func(t *testing.T) {
			db := throwAway(t)
			table := newTable(t, db, "t")
			fill(t, table, 2, number(0))
			runs := 0
			check(t, db.View(background, func(tx *compute.Tx) error {
				first, err := tx.Get(table, number(0))
				if runs++; runs == 1 {
					check(t, db.Update(background, func(tx *compute.Tx) error {
						return errors.Join(add(tx, table, number(0), 1), add(tx, table, number(1), 1))
					}))
				}
				if second, _ := tx.Get(table, number(1)); err == nil && asNumber(first) != asNumber(second) {
					return react()
				}
				return err
			}))
			if runs != 2 {
				t.Fatalf("the callback ran %d times", runs)
			}
		})
	}
}

func TestCloseEndsWhatIsInProgress(t *testing.T) {
	ways(t, func(t *testing.T, db *compute.DB, table *compute.Table, run runner) {
		wantError(t, run(background, func(tx *compute.Tx) error {
			return errors.Join(add(tx, table, number(0), 1), db.Close(), add(tx, table, number(1), 1))
		}), compute.ErrClosed)
		wantError(t, run(background, increment(table, 0)), compute.ErrClosed)
		_, err := db.Tables(background)
		wantError(t, err, compute.ErrClosed)
	})
}

func TestCloseLeavesNoGoroutine(t *testing.T) {
	before := runtime.NumGoroutine()
	db := throwAway(t, twoWorkers)
	table := newTable(t, db, "t")
	for range 10 {
		check(t, runJob(db, &compute.Job{Run: increment(table, 0)}))
	}
	check(t, db.Close())
	for tries := 0; runtime.NumGoroutine() > before; tries++ {
		if time.Sleep(10 * time.Millisecond); tries == 1000 {
			stacks := make([]byte, 1<<20)
			t.Fatalf("goroutines are left:\n%s", stacks[:runtime.Stack(stacks, true)])
		}
	}
}
