package compute_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/hdtx/hdtx/compute"
)

func TestTablesAreCreatedListedAndDropped(t *testing.T) {
	db := throwAway(t, twoWorkers)
	old := newTable(t, db, "b")
	newTable(t, db, "a")
	_, err := db.CreateTable(background, "a")
	wantError(t, err, compute.ErrTableExists)
	_, err = db.CreateTable(background, strings.Repeat("n", compute.MaxNameSize+1))
	wantError(t, err, compute.ErrTooLarge)
	if names, err := db.Tables(background); err != nil || !slices.Equal(names, []string{"a", "b"}) {
		t.Fatal(names, err)
	}
	empty := sound(t, db).UsedBytes

	fill(t, old, 12_000, make([]byte, 50))
	put(t, db, old, []byte("large"), make([]byte, 100_000))
	check(t, old.Seal(background))
	get(t, db, old, number(1))
	check(t, db.DropTable(background, "b"))
	wantError(t, db.DropTable(background, "b"), compute.ErrTableNotFound)
	again, err := db.CreateTableIfNotExists(background, "b")
	check(t, err)
	for range 2 { // once on each worker
		wantError(t, runJob(db, &compute.Job{Run: func(tx *compute.Tx) error {
			_, err := tx.Get(old, number(1))
			return err
		}}), compute.ErrTableNotFound)
	}
	if get(t, db, again, number(1)) != nil {
		t.Fatal("the new table has the old one's key")
	}
	if used := sound(t, db).UsedBytes; used != empty {
		t.Fatalf("%d bytes are in use after the drop, and %d were before the load", used, empty)
	}
}

func TestManyTables(t *testing.T) {
	db := throwAway(t)
	const n = 200 // past the ids that take one byte
	for i := range n {
		put(t, db, newTable(t, db, fmt.Sprint(i)), nil, number(i))
	}
	for i := range n {
		table, err := db.Table(background, fmt.Sprint(i))
		check(t, err)
		if got := asNumber(get(t, db, table, nil)); got != i {
			t.Fatalf("table %d has the value of table %d", i, got)
		}
	}
}

func TestNoWriteLandsAfterSeal(t *testing.T) {
	db := throwAway(t, twoWorkers)
	table := newTable(t, db, "t")
	var writers sync.WaitGroup
	counts := make([]int, 4)
	started := make(chan struct{}, len(counts))
	for i := range counts {
		writers.Go(func() {
			job := &compute.Job{Run: func(tx *compute.Tx) error { return add(tx, table, number(i), 1) }}
			for runJob(db, job) == nil {
				if counts[i]++; counts[i] == 10 {
					started <- struct{}{}
				}
			}
		})
	}
	for range counts {
		<-started
	}
	check(t, table.Seal(background))
	var sealed []int
	for i := range counts {
		sealed = append(sealed, asNumber(get(t, db, table, number(i))))
	}
	if writers.Wait(); !slices.Equal(sealed, counts) {
		t.Fatalf("the sealed table has %v, but %v were acknowledged", sealed, counts)
	}
}

func TestAFullPoolStillReadsAndDeletes(t *testing.T) {
	db := throwAway(t, onePool(8<<20))
	table, value := newTable(t, db, "t"), make([]byte, 3000)
	insert := func(i int) error {
		return db.Update(background, func(tx *compute.Tx) error { return tx.Put(table, number(i), value) })
	}
	stored := 0
	for ; insert(stored) == nil; stored++ {
	}
	wantError(t, insert(stored), compute.ErrFull)
	if stored*len(value) < 6<<20 {
		t.Fatalf("the pool was full after %d bytes", stored*len(value))
	}
	put(t, db, table, number(0), []byte("a smaller value"))
	for i := 1; i < stored; i++ {
		if len(get(t, db, table, number(i))) != len(value) {
			t.Fatalf("record %d is lost", i)
		}
		if i%4 != 0 {
			check(t, db.Update(background, func(tx *compute.Tx) error { return tx.Delete(table, number(i)) }))
		}
	}
	put(t, db, table, []byte("of another class"), make([]byte, 3<<20))
	sound(t, db)
}

func TestACursorReturnsEachLastingKeyOnceWhileTheIndexGrows(t *testing.T) {
	db := throwAway(t, twoWorkers)
	table := newTable(t, db, "t")
	const lasting = 2000
	fill(t, table, lasting, nil)
	seen, next := map[int]int{}, lasting
	for at, first := compute.Cursor(0), true; first || at != 0; first = false {
		records, after, err := table.Scan(background, at, 50)
		check(t, err)
		for _, r := range records {
			seen[asNumber(r.Key)]++
		}
		at = after
		check(t, runJob(db, &compute.Job{Run: func(tx *compute.Tx) (err error) {
			for i := range 300 {
				err = errors.Join(err, tx.Put(table, number(next+i), nil))
			}
			return err
		}}))
		next += 300
	}
	if next < 4*lasting {
		t.Fatalf("only %d keys were added, too few to split the index", next-lasting)
	}
	for key := range next {
		if seen[key] > 1 || key < lasting && seen[key] == 0 {
			t.Fatalf("key %d was returned %d times", key, seen[key])
		}
	}
}
