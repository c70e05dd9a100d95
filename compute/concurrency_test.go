package compute_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/hdtx/hdtx/compute"
)

func withRoundTrip(o *compute.Options) { o.RTT = 5 * time.Microsecond }

func total(db *compute.DB, table *compute.Table) (sum int, err error) {
	err = db.View(background, func(tx *compute.Tx) error {
		sum = 0
		for _, value := range tx.All(table) {
			sum += asNumber(value)
		}
		return nil
	})
	return sum, err
}

// Transfers lock in any order, and empty accounts are deleted, so a reader of the whole table meets phantoms too.
func TestALongReaderFinishesAndAddsUpUnderConstantTransfers(t *testing.T) {
	for _, accounts := range []int{4, 4000} {
		t.Run(fmt.Sprint(accounts), func(t *testing.T) {
			db := throwAway(t, twoWorkers, withRoundTrip)
			table := newTable(t, db, "t")
			fill(t, table, accounts, number(2))
			stop, transfers := inBackground(t, 6, func(n int) error {
				from, to := number(rand.IntN(accounts)), number(rand.IntN(accounts))
				transfer := func(tx *compute.Tx) error {
					value, err := tx.Get(table, from)
					if errors.Is(err, compute.ErrNotFound) {
						return nil
					} else if err != nil {
						return err
					} else if asNumber(value) == 1 {
						return errors.Join(tx.Delete(table, from), add(tx, table, to, 1))
					}
					return errors.Join(add(tx, table, from, -1), add(tx, table, to, 1))
				}
				if n%2 == 0 {
					return db.Update(background, transfer, compute.TxOption(n/2%2))
				}
				return runJob(db, &compute.Job{Keys: []compute.Key{{Table: table, Key: from, Write: true}, {Table: table, Key: to, Write: true}}, Run: transfer})
			})
			defer stop()
			for i := 0; i < 5 || transfers.Load() < 1000 && !t.Failed(); i++ {
				if sum, err := total(db, table); err != nil || sum != 2*accounts {
					t.Fatalf("the total is %d, want %d (%v)", sum, 2*accounts, err)
				}
			}
			sound(t, db)
		})
	}
}

func TestOnlyOneOfTwoInsertsWins(t *testing.T) {
	db := throwAway(t, twoWorkers, withRoundTrip)
	table, errTaken := newTable(t, db, "t"), errors.New("taken")
	const keys = 300
	var group sync.WaitGroup
	wins := make([]int, 4)
	for g := range wins {
		group.Go(func() {
			for key := range keys {
				err := runJob(db, &compute.Job{Run: func(tx *compute.Tx) error {
					if _, err := tx.Get(table, number(key)); !errors.Is(err, compute.ErrNotFound) {
						return errors.Join(err, errTaken)
					}
					return tx.Put(table, number(key), number(g))
				}})
				if err == nil {
					wins[g]++
				} else if !errors.Is(err, errTaken) {
					t.Error(err)
				}
			}
		})
	}
	if group.Wait(); wins[0]+wins[1]+wins[2]+wins[3] != keys {
		t.Fatalf("%v inserts won for %d keys", wins, keys)
	}
}

func TestJobsOnAHotKeyCommitTogetherAndFailAlone(t *testing.T) {
	db := throwAway(t, withRoundTrip)
	table, errOdd := newTable(t, db, "t"), errors.New("this one fails")
	fill(t, table, 1, number(0))
	for _, oversized := range []bool{false, true} {
		const jobs = 100
		settle(db)
		before, start := db.Stats(), asNumber(get(t, db, table, number(0)))
		outcomes, want := make([]error, jobs), make([]error, jobs)
		var group sync.WaitGroup
		group.Add(jobs)
		// They are submitted from the worker, so that they arrive together.
		db.Submit(background, &compute.Job{Run: func(*compute.Tx) error { return nil }, Done: func(error) {
			for i := range jobs {
				if i%10 == 5 {
					want[i] = errOdd
				} else if i == 50 && oversized {
					want[i] = compute.ErrTooLarge
				}
				db.Submit(background, &compute.Job{
					Keys: []compute.Key{{Table: table, Key: number(0), Write: true}},
					Run: func(tx *compute.Tx) error {
						err := add(tx, table, number(0), 1)
						if errors.Is(want[i], compute.ErrTooLarge) {
							return tx.Put(table, make([]byte, compute.MaxKeySize+1), nil)
						}
						return errors.Join(err, want[i])
					},
					Done: func(err error) { outcomes[i] = err; group.Done() },
				})
			}
		}})
		group.Wait()
		succeeded := 0
		for i, err := range outcomes {
			if wantError(t, err, want[i]); err == nil {
				succeeded++
			}
		}
		if requests := db.Stats().Requests - before.Requests; !oversized && requests > 2*jobs {
			t.Errorf("%d jobs took %d requests", jobs, requests)
		}
		wantCount(t, db, table, 0, start+succeeded)
	}
}
