//go:build !race

// These tests move gigabytes, which takes the race detector minutes.

package compute_test

import (
	"errors"
	"math/rand/v2"
	"runtime"
	"testing"
	"time"

	"github.com/hdtx/hdtx/compute"
)

// The sizes drift, and records survive at random, so pages must be emptied to change their class.
func TestChurnNeverFillsAPoolThatIsHalfLive(t *testing.T) {
	const pool = 32 << 20
	db := throwAway(t, onePool(pool), twoWorkers)
	table, r := newTable(t, db, "t"), rand.New(rand.NewPCG(1, 1))
	type stored struct{ key, size int }
	var live []stored
	liveBytes, nextKey, filler := 0, 0, make([]byte, 128<<10)
	sizes := []int{3000, 300, 40_000, 1000, 12_000, 600, 90_000, 6000}
	for written := 0; written < 20*pool; {
		typical := sizes[written/pool%len(sizes)]
		var deletes, puts []stored
		for batch := 0; batch < 100<<10; {
			next := stored{nextKey, typical/2 + r.IntN(typical/2)}
			nextKey++
			for first := true; liveBytes+next.size+8 > pool/2; first = false {
				i := r.IntN(len(live))
				old := live[i]
				live[i], live, liveBytes = live[len(live)-1], live[:len(live)-1], liveBytes-old.size-8
				if first && r.IntN(2) == 0 {
					next.key = old.key
				} else {
					deletes = append(deletes, old)
				}
			}
			puts, liveBytes, batch = append(puts, next), liveBytes+next.size+8, batch+next.size
			written += next.size
		}
		err := runJob(db, &compute.Job{Run: func(tx *compute.Tx) (err error) {
			for _, s := range deletes {
				err = errors.Join(err, tx.Delete(table, number(s.key)))
			}
			for _, s := range puts {
				copy(filler, number(s.key))
				err = errors.Join(err, tx.Put(table, number(s.key), filler[:s.size]))
			}
			return err
		}})
		if err != nil {
			t.Fatalf("after %d pools: %v", written/pool, err)
		}
		live = append(live, puts...)
	}
	for _, s := range live {
		if value := get(t, db, table, number(s.key)); len(value) != s.size || asNumber(value) != s.key {
			t.Fatalf("key %d has %d bytes, want %d", s.key, len(value), s.size)
		}
	}
	sound(t, db)
}

// Where a segment splits depends on its load, so the sizes cover one whole doubling of the index.
func TestOverheadOfSmallRecords(t *testing.T) {
	db := throwAway(t, onePool(512<<20))
	table, value := newTable(t, db, "t"), make([]byte, 100)
	for n := 0; n < 600_000; {
		loader := table.NewLoader(background)
		for end := max(n+n/8, 280_000); n < end; n++ {
			check(t, loader.Put(number(n), value))
		}
		check(t, loader.Close())
		overhead := int(sound(t, db).UsedBytes)/n - 108
		t.Logf("%d records: %d bytes each beyond key and value", n, overhead)
		if overhead > 80 {
			t.Errorf("%d records have %d bytes of overhead each", n, overhead)
		}
	}
}

func heap() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestCachesStayWithinTheirSize(t *testing.T) {
	const cache, keys = 4 << 20, 600_000
	db := throwAway(t, onePool(512<<20), func(o *compute.Options) { o.CacheSize = cache })
	plain, sealed := newTable(t, db, "plain"), newTable(t, db, "sealed")
	before := heap()
	fill(t, plain, keys, make([]byte, 20))
	fill(t, sealed, keys, make([]byte, 20))
	check(t, sealed.Seal(background))
	for i := 0; i < keys; i += 100 {
		check(t, db.View(background, func(tx *compute.Tx) error {
			var wanted []compute.Key
			for j := range 100 {
				wanted = append(wanted, compute.Key{Table: plain, Key: number(i + j)}, compute.Key{Table: sealed, Key: number(i + j)})
			}
			return tx.Fetch(wanted...)
		}))
	}
	const workingMemory = 4 << 20 // of the transactions themselves
	if grown := heap() - before; grown > cache+workingMemory {
		t.Fatalf("the heap grew by %d bytes with a cache of %d", grown, cache)
	}
}

func TestLargestTransactions(t *testing.T) {
	db := throwAway(t, func(o *compute.Options) { o.Size, o.CacheSize = 512<<20, 1<<20 })
	table, before := newTable(t, db, "t"), heap()
	write := func(records, size int) error {
		value := make([]byte, size)
		return db.Update(background, func(tx *compute.Tx) error {
			for i := range records {
				copy(value, number(size))
				_ = tx.Put(table, number(i), value) // An ignored error still fails the transaction.
			}
			return nil
		})
	}
	wantError(t, write(compute.MaxTxRecords+1, 8), compute.ErrTooLarge)
	wantError(t, write(5, compute.MaxValueSize), compute.ErrTooLarge)
	if records := sound(t, db).Records; records != 0 {
		t.Fatalf("refused transactions left %d records", records)
	}
	size := compute.MaxTxBytes/compute.MaxTxRecords - 8
	check(t, write(compute.MaxTxRecords, size))
	check(t, db.Update(background, func(tx *compute.Tx) error {
		n := 0
		for key, value := range tx.All(table) {
			if n++; asNumber(value) != size || n%2 == 0 && tx.Delete(table, key) != nil {
				break
			}
		}
		if tx.Err() == nil && n != compute.MaxTxRecords {
			return errors.New("records are missing or wrong")
		}
		return tx.Err()
	}))
	check(t, write(4, compute.MaxValueSize-8))
	if value := get(t, db, table, number(3)); len(value) != compute.MaxValueSize-8 || asNumber(value) != len(value) {
		t.Fatalf("a large value came back with %d bytes", len(value))
	}
	sound(t, db)
	for tries := 0; heap()-before > 8<<20; tries++ {
		if time.Sleep(100 * time.Millisecond); tries == 300 {
			t.Fatalf("an idle store keeps %d bytes", heap()-before)
		}
	}
}

// Over so many pages, hundreds of records share a lock word with another.
func TestReadsAndWritesUnderOneLockWordNeedNoRetry(t *testing.T) {
	const records = 30_000
	db := throwAway(t, onePool(128<<20))
	table := newTable(t, db, "t")
	fill(t, table, records, make([]byte, 1000))
	keys := make([]compute.Key, records)
	for i := range keys {
		keys[i] = compute.Key{Table: table, Key: number(i), Write: i*i%7 < 2}
	}
	job := &compute.Job{Keys: keys, Run: func(tx *compute.Tx) (err error) {
		for i := 0; i < records && err == nil; i++ {
			if _, err = tx.Get(table, number(i)); err == nil && keys[i].Write {
				err = tx.Put(table, number(i), number(i))
			}
		}
		return err
	}}
	check(t, runJob(db, job))
	for tries := 0; job.Retries > 0; tries++ { // The allocator may have held one of the words.
		if check(t, runJob(db, job)); tries == 3 {
			t.Fatal("a transaction with no rival is always retried")
		}
	}
	check(t, db.View(background, func(tx *compute.Tx) error {
		for key, value := range tx.All(table) {
			if i := asNumber(key); keys[i].Write && asNumber(value) != i || !keys[i].Write && asNumber(value) != 0 {
				t.Errorf("key %d has %d", i, asNumber(value))
			}
		}
		return tx.Err()
	}))
}

func TestScanSplitsUpLargeValues(t *testing.T) {
	db := throwAway(t, onePool(512<<20))
	table := newTable(t, db, "t")
	fill(t, table, 24, make([]byte, compute.MaxValueSize))
	seen := 0
	for at := compute.Cursor(0); seen == 0 || at != 0; {
		records, next, err := table.Scan(background, at, 10_000)
		check(t, err)
		seen, at = seen+len(records), next
	}
	if seen != 24 {
		t.Fatalf("saw %d records of 24", seen)
	}
}
