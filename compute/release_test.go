package compute_test

import (
	"bytes"
	"os"
	"strings"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/hdtx/hdtx/compute"
)

func TestReleaseModesAreChosenOrRefusedWithAReason(t *testing.T) {
	expectRefusal(t, compute.Options{Durability: compute.Memory, Release: "cpu"}, `Release "cpu" is not`)
	expectRefusal(t, compute.Options{Durability: compute.Memory, Release: compute.ReleaseNIC}, "nic was asked for, but only the verbs fabric has a NIC")
	core, logs := observer.New(zap.InfoLevel)
	openDB(t, compute.Options{Durability: compute.Memory, Logger: zap.New(core)})
	chosen := logs.FilterField(zap.String("release", "remote")).All()
	if len(chosen) != 1 || !strings.Contains(chosen[0].ContextMap()["reason"].(string), "only the verbs fabric") {
		t.Errorf("logged %v", logs.All())
	}
}

// chained returns a value that is large enough for a chain.
func chained(n int) []byte { return bytes.Repeat(number(n), 32) }

func putChained(t *testing.T, db *compute.DB, table *compute.Table, keys, round int) {
	t.Helper()
	check(t, db.Update(background, func(tx *compute.Tx) (err error) {
		for key := 0; key < keys && err == nil; key++ {
			err = tx.Put(table, number(key), chained(round+key))
		}
		return err
	}))
}

func wantChained(t *testing.T, db *compute.DB, table *compute.Table, keys, round int) {
	t.Helper()
	for key := range keys {
		if got := get(t, db, table, number(key)); !bytes.Equal(got, chained(round+key)) {
			t.Fatalf("key %d has %x after round %d", key, got, round)
		}
	}
	sound(t, db)
}

func TestChainsOutlastTheIndexesOfOneConnection(t *testing.T) {
	const keys, rounds = 100, 700
	db := throwAway(t, onePool(smallPool), func(o *compute.Options) { o.Release = compute.ReleaseEmulated })
	table := newTable(t, db, "values")
	before := db.Stats().Bytes
	for round := range rounds {
		putChained(t, db, table, keys, round)
	}
	// Each value is read and logged. Sending it again would make a third time.
	if each := (db.Stats().Bytes - before) / (keys * rounds); each >= 3*uint64(len(chained(0))+24) {
		t.Errorf("each write moved %d bytes, so chains did not copy them all", each)
	}
	wantChained(t, db, table, keys, rounds-1)
}

func TestChainsSaveAQuarterOfTheBytes(t *testing.T) {
	const records = 4
	value := make([]byte, 1024)
	moved := func(release compute.Release) uint64 {
		db := throwAway(t, func(o *compute.Options) { o.Release = release })
		table := newTable(t, db, "values")
		fill(t, table, records, value)
		settle(db)
		before := db.Stats().Bytes
		for range 100 {
			check(t, db.Update(background, func(tx *compute.Tx) (err error) {
				for key := 0; key < records && err == nil; key++ {
					if _, err = tx.GetForUpdate(table, number(key)); err == nil {
						err = tx.Put(table, number(key), value)
					}
				}
				return err
			}))
		}
		settle(db)
		return db.Stats().Bytes - before
	}
	if with, without := moved(compute.ReleaseEmulated), moved(compute.ReleaseRemote); 4*with > 3*without {
		t.Errorf("%d bytes with chains, and %d without", with, without)
	}
}

// A copy of the directory of an open store is what a loss of power would leave.
func TestChainedCopiesAreOnDisk(t *testing.T) {
	const few, many = 20, 2000 // too many for the ring, and for the credits
	dir, crashed := t.TempDir(), t.TempDir()+"/store"
	db := openDB(t, compute.Options{Dir: dir, Size: 4 << 20, Workers: 1, Release: compute.ReleaseEmulated})
	large, small := newTable(t, db, "large"), newTable(t, db, "small")
	for round := range 3 {
		putChained(t, db, large, many, round)
		putChained(t, db, small, few, round)
	}
	sound(t, db)
	settle(db)
	check(t, os.CopyFS(crashed, os.DirFS(dir)))
	check(t, db.Close())
	for _, dir := range []string{dir, crashed} {
		db := openDB(t, compute.Options{Dir: dir, Release: compute.ReleaseEmulated})
		for name, keys := range map[string]int{"large": many, "small": few} {
			table, err := db.Table(background, name)
			check(t, err)
			wantChained(t, db, table, keys, 2)
		}
	}
}
