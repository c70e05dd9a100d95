package compute_test

import (
	"bytes"
	"errors"
	"sync"
	"testing"

	"github.com/hdtx/hdtx/compute"
)

func newBlindTable(t *testing.T, db *compute.DB) *compute.Table {
	t.Helper()
	table, err := db.CreateTable(background, "blind", compute.BlindWrites)
	check(t, err)
	return table
}

// putAsJob returns the rounds that a lone Put took.
func putAsJob(t *testing.T, db *compute.DB, table *compute.Table, key, value []byte) int {
	t.Helper()
	job := &compute.Job{Run: func(tx *compute.Tx) error { return tx.Put(table, key, value) }}
	check(t, runJob(db, job))
	return job.Rounds
}

func TestABlindWriteTakesOneRound(t *testing.T) {
	for _, release := range []compute.Release{compute.ReleaseRemote, compute.ReleaseEmulated} {
		db := throwAway(t, func(o *compute.Options) { o.Release = release })
		blind, plain := newBlindTable(t, db), newTable(t, db, "plain")
		for table, want := range map[*compute.Table]int{blind: 1, plain: 2} {
			fill(t, table, 10, make([]byte, 200))
			for i := range 100 {
				key, value := number(i/10), bytes.Repeat([]byte{byte(i)}, 195+i%5)
				if release == compute.ReleaseEmulated || i == 0 { // A chain keeps the lock from the next writer a little longer.
					settle(db)
				}
				if rounds := putAsJob(t, db, table, key, value); rounds != want {
					t.Fatalf("%s, %s: write %d took %d rounds, want %d", release, table.Name(), i, rounds, want)
				}
				if i%10 == 9 && !bytes.Equal(get(t, db, table, key), value) {
					t.Fatalf("%s: write %d was not read back", table.Name(), i)
				}
			}
		}
		sound(t, db)
	}
}

// Each worker's cached addresses go stale as the other deletes keys, moves them and reuses their slots.
func TestABlindWriteAtAStaleAddressHarmsNoOtherKey(t *testing.T) {
	const keys, passes = 8, 150
	db := throwAway(t, twoWorkers)
	table := newBlindTable(t, db)
	valueOf := func(key, pass int) []byte { return append(number(key), make([]byte, pass/3%2*300)...) }
	var clients sync.WaitGroup
	for key := range keys {
		clients.Go(func() {
			for pass := range passes {
				err := runJob(db, &compute.Job{Run: func(tx *compute.Tx) error {
					if pass%7 == 5 {
						return tx.Delete(table, number(key))
					}
					return tx.Put(table, number(key), valueOf(key, pass))
				}})
				err = errors.Join(err, db.View(background, func(tx *compute.Tx) error {
					value, err := tx.Get(table, number(key))
					if pass%7 == 5 && errors.Is(err, compute.ErrNotFound) || pass%7 != 5 && bytes.Equal(value, valueOf(key, pass)) {
						return nil
					}
					return errors.Join(errors.New("the last write was not read back"), err)
				}))
				if err != nil {
					t.Errorf("key %d, pass %d: %v", key, pass, err)
					return
				}
			}
		})
	}
	clients.Wait()
	sound(t, db)
}

func TestABlindWriteCountsAsAChange(t *testing.T) {
	db := throwAway(t)
	table := newBlindTable(t, db)
	put(t, db, table, number(1), number(1))
	var before compute.Version
	check(t, db.View(background, func(tx *compute.Tx) (err error) { before, err = tx.Version(table, number(1)); return err }))
	put(t, db, table, number(1), number(1))
	check(t, db.View(background, func(tx *compute.Tx) error {
		changed, err := tx.Changed(table, number(1), before)
		if err == nil && !changed {
			t.Error("the write went unnoticed")
		}
		return err
	}))
}

// A blind write hides nothing, so a read with no lock could miss one that is acknowledged.
func TestEveryWayOfReadingABlindTableTakesTheLock(t *testing.T) {
	db := throwAway(t)
	table, key := newBlindTable(t, db), number(0)
	put(t, db, table, key, number(1))
	read := func(tx *compute.Tx) error { _, err := tx.Get(table, key); return err }
	ways := map[string]func() error{
		"View":   func() error { return db.View(background, read) },
		"Update": func() error { return db.Update(background, read) },
		"Job": func() error {
			return runJob(db, &compute.Job{Keys: []compute.Key{{Table: table, Key: key}}, ReadOnly: true, Run: read})
		},
		"Version": func() error {
			return db.View(background, func(tx *compute.Tx) error { _, err := tx.Version(table, key); return err })
		},
		"Tx.All": func() error {
			return db.View(background, func(tx *compute.Tx) error {
				for range tx.All(table) {
					break
				}
				return tx.Err()
			})
		},
		"Table.Scan": func() error { _, _, err := table.Scan(background, 0, 4096); return err },
	}
	for name, way := range ways {
		settle(db)
		before := db.Stats().Atomics
		check(t, way())
		if settle(db); db.Stats().Atomics == before {
			t.Errorf("%s took no lock", name)
		}
	}
}

func TestBlindWritesThatArriveTogetherTakeOneRoundEach(t *testing.T) {
	const keys = 64
	db := throwAway(t)
	table := newBlindTable(t, db)
	fill(t, table, keys, number(0))
	settle(db)
	var done sync.WaitGroup
	for key := range keys {
		job := &compute.Job{Run: func(tx *compute.Tx) error { return tx.Put(table, number(key), number(1)) }}
		job.Done = func(err error) {
			if err != nil || job.Rounds != 1 {
				t.Errorf("key %d took %d rounds, with error %v", key, job.Rounds, err)
			}
			done.Done()
		}
		done.Add(1)
		db.Submit(background, job)
	}
	done.Wait()
}

func TestASealedTableKeepsItsLastBlindWrite(t *testing.T) {
	db := throwAway(t, twoWorkers)
	table := newBlindTable(t, db)
	put(t, db, table, number(0), number(0))
	var sealer sync.WaitGroup
	last := 0
	for ; ; last++ {
		if last == 20 {
			sealer.Go(func() {
				if err := table.Seal(background); err != nil {
					t.Error(err)
				}
			})
		}
		if err := db.Update(background, func(tx *compute.Tx) error { return tx.Put(table, number(0), number(last+1)) }); err != nil {
			wantError(t, err, compute.ErrSealed)
			break
		}
	}
	sealer.Wait()
	if got := asNumber(get(t, db, table, number(0))); got != last {
		t.Fatalf("the sealed table holds write %d, and the last acknowledged was %d", got, last)
	}
	sound(t, db)
}
