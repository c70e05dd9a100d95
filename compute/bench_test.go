package compute_test

import (
	"encoding/binary"
	"flag"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hdtx/hdtx/compute"
)

var growTo = flag.Int("keys", 20_000_000, "how many keys BenchmarkGrowth inserts")

// BenchmarkGrowth grows a table from empty under two readers. It reports the rate of inserts
// over the last doubling before a tenth of the size and before the whole, and the longest wait.
func BenchmarkGrowth(b *testing.B) {
	for b.Loop() {
		db := throwAway(b, func(o *compute.Options) { o.Nodes, o.Replicas, o.Size = 2, 2, 0 })
		table, value := newTable(b, db, "t"), make([]byte, 40)
		var stored, longest atomic.Int64
		timed := func(work func() error) {
			start := time.Now()
			if err := work(); err != nil {
				b.Error(err)
			}
			for took, old := int64(time.Since(start)), longest.Load(); took > old && !longest.CompareAndSwap(old, took); {
				old = longest.Load()
			}
		}
		var readers sync.WaitGroup
		for range 2 {
			readers.Go(func() {
				for n := stored.Load(); n < int64(*growTo) && !b.Failed(); n = stored.Load() {
					timed(func() error {
						return db.View(background, func(tx *compute.Tx) (err error) {
							if n > 0 {
								_, err = tx.Get(table, number(rand.IntN(int(n))))
							}
							return err
						})
					})
				}
			})
		}
		const batch = 100
		var key [8]byte
		insert := &compute.Job{Run: func(tx *compute.Tx) (err error) {
			for i := 0; i < batch && err == nil; i++ {
				binary.LittleEndian.PutUint64(key[:], uint64(stored.Load())+uint64(i))
				err = tx.Put(table, key[:], value)
			}
			return err
		}}
		rateUpTo := func(keys int) float64 {
			start, from := time.Now(), stored.Load()
			for ; stored.Load() < int64(keys) && !b.Failed(); stored.Add(batch) {
				timed(func() error { return runJob(db, insert) })
			}
			return float64(stored.Load()-from) / time.Since(start).Seconds()
		}
		rateUpTo(*growTo / 20)
		b.ReportMetric(rateUpTo(*growTo/10), "inserts/s-at-a-tenth")
		rateUpTo(*growTo / 2)
		b.ReportMetric(rateUpTo(*growTo), "inserts/s-at-the-end")
		readers.Wait()
		b.ReportMetric(time.Duration(longest.Load()).Seconds()*1000, "longest-ms")
	}
}

func BenchmarkOneClientUpdate(b *testing.B) {
	db := throwAway(b, func(o *compute.Options) { o.Nodes, o.RTT = 2, 3*time.Microsecond })
	table, key := newTable(b, db, "t"), number(0)
	fill(b, table, 1000, number(0))
	update := func(tx *compute.Tx) error {
		value, err := tx.GetForUpdate(table, key)
		if err != nil {
			return err
		}
		return tx.Put(table, key, value)
	}
	b.ReportAllocs()
	for i := 0; b.Loop(); i++ {
		binary.LittleEndian.PutUint64(key, uint64(i%1000))
		check(b, db.Update(background, update))
	}
}

func BenchmarkLoadAndIterate(b *testing.B) {
	for _, keys := range []int{100_000, 1_000_000} {
		b.Run(fmt.Sprint(keys), func(b *testing.B) {
			var loading, iterating time.Duration
			for b.Loop() {
				db := throwAway(b, func(o *compute.Options) { o.Nodes, o.Size = 2, 0 })
				table, start := newTable(b, db, "t"), time.Now()
				fill(b, table, keys, make([]byte, 100))
				loading, start = loading+time.Since(start), time.Now()
				for _, err := range table.All(background) {
					if err != nil {
						b.Fatal(err)
					}
				}
				iterating += time.Since(start)
				check(b, db.Close())
			}
			b.ReportMetric(float64(b.N*keys)/loading.Seconds(), "loaded/s")
			b.ReportMetric(float64(b.N*keys)/iterating.Seconds(), "iterated/s")
		})
	}
}

func BenchmarkLargeTransactions(b *testing.B) {
	for _, c := range []struct{ records, size int }{{1, 800 << 10}, {1, 8 << 20}, {10_000, 100}, {100_000, 100}} {
		b.Run(fmt.Sprintf("%dx%d", c.records, c.size), func(b *testing.B) {
			db := throwAway(b, func(o *compute.Options) { o.Nodes, o.Size = 2, 0 })
			table, keys := newTable(b, db, "t"), make([]compute.Key, c.records)
			fill(b, table, c.records, make([]byte, c.size))
			for i := range keys {
				keys[i] = compute.Key{Table: table, Key: number(i), Write: true}
			}
			b.SetBytes(int64(c.records * c.size))
			for b.Loop() {
				check(b, runJob(db, &compute.Job{Keys: keys, Run: func(tx *compute.Tx) (err error) {
					for i := 0; i < len(keys) && err == nil; i++ {
						var value []byte
						if value, err = tx.Get(table, keys[i].Key); err == nil {
							err = tx.Put(table, keys[i].Key, value)
						}
					}
					return err
				}}))
			}
		})
	}
}

func BenchmarkOpen(b *testing.B) {
	for _, keys := range []int{0, 1_000_000} {
		b.Run(fmt.Sprint(keys), func(b *testing.B) {
			options := compute.Options{Dir: b.TempDir()}
			db, err := compute.Open(background, options)
			check(b, err)
			fill(b, newTable(b, db, "t"), keys, make([]byte, 100))
			check(b, db.Close())
			for b.Loop() {
				db, err := compute.Open(background, options)
				check(b, err)
				check(b, db.Close())
			}
		})
	}
}
