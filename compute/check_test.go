package compute_test

import (
	"bytes"
	"strings"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/memnode"
)

// exposed is a store on two replicas whose pools the test can damage.
type exposed struct {
	*compute.DB
	table *compute.Table
	pools [2][]byte
	log   *observer.ObservedLogs
}

const needle = "a value that is easy to find"

func newExposed(t *testing.T, value []byte) *exposed {
	core, log := observer.New(zap.WarnLevel)
	e, options := &exposed{log: log}, compute.Options{Replicas: 2, Workers: 1, Logger: zap.New(core)}
	for i := range e.pools {
		node, err := memnode.Open(memnode.Options{Size: 8 << 20, Durability: compute.Memory})
		check(t, err)
		t.Cleanup(func() { check(t, node.Close()) })
		check(t, node.Listen(memnode.ListenOptions{Addr: "127.0.0.1:0", Fabric: "tcp"}))
		e.pools[i], options.Addrs = node.Host().Region()[node.Info().Region.Pool():], append(options.Addrs, node.Addr())
	}
	var err error
	e.DB, err = compute.Open(background, options)
	check(t, err)
	t.Cleanup(func() { check(t, e.Close()) })
	e.table = newTable(t, e.DB, "t")
	put(t, e.DB, e.table, []byte("k"), value)
	sound(t, e.DB) // It also waits until every replica has the writes.
	return e
}

// object returns a replica's bytes from the header of the object that holds the needle after the given prefix.
func (e *exposed) object(replica, prefix int) []byte {
	return e.pools[replica][bytes.Index(e.pools[replica], []byte(needle))-prefix-layout.HeaderSize:]
}

func (e *exposed) wantProblem(t *testing.T, text string) {
	t.Helper()
	report, err := e.Check(background)
	check(t, err)
	if !strings.Contains(strings.Join(report.Problems, "\n"), text) {
		t.Fatalf("check found %q, want %q", report.Problems, text)
	}
}

const recordPrefix, extentPrefix = 3, 12

func TestDamageToOneReplicaIsRepairedAndNeverReturned(t *testing.T) {
	small, large := []byte(needle), append([]byte(needle), make([]byte, 40_000)...)
	for name, c := range map[string]struct {
		value      []byte
		prefix, at int
	}{
		"value":  {small, recordPrefix, layout.HeaderSize + 10},
		"stamp":  {small, recordPrefix, 4},
		"length": {small, recordPrefix, 17},
		"mark":   {small, recordPrefix, 21},
		"extent": {large, extentPrefix, 5000},
	} {
		t.Run(name, func(t *testing.T) {
			e := newExposed(t, c.value)
			for replica := range e.pools {
				e.object(replica, c.prefix)[c.at] ^= 0x10
				report, err := e.Check(background)
				check(t, err)
				if len(report.Repaired) == 0 || len(report.Problems) > 0 {
					t.Fatalf("replica %d: check found %q and repaired %q", replica, report.Problems, report.Repaired)
				}
				sound(t, e.DB)
			}
			repairs := e.Stats().Repairs
			e.log.TakeAll()
			for replica := range e.pools {
				damaged := &e.object(replica, c.prefix)[c.at]
				good := *damaged
				*damaged ^= 0x10
				if !bytes.Equal(get(t, e.DB, e.table, []byte("k")), c.value) {
					t.Fatalf("replica %d: a damaged value was returned", replica)
				}
				*damaged = good
				sound(t, e.DB)
			}
			if e.Stats().Repairs != repairs+1 || e.log.FilterMessageSnippet("corrupt").Len() != 1 {
				t.Fatal("reading did not repair the primary and say so")
			}
		})
	}
}

func TestDamageToEveryReplicaIsAnError(t *testing.T) {
	e := newExposed(t, []byte(needle))
	put(t, e.DB, e.table, []byte("other"), nil)
	sound(t, e.DB)
	for replica := range e.pools {
		e.object(replica, recordPrefix)[8]++
	}
	wantError(t, e.View(background, func(tx *compute.Tx) error {
		_, err := tx.Get(e.table, []byte("k"))
		return err
	}), compute.ErrCorrupt)
	e.wantProblem(t, "no replica has an intact object")
	if get(t, e.DB, e.table, []byte("other")) == nil {
		t.Fatal("another key is lost")
	}
	check(t, e.DropTable(background, "t"))
	sound(t, e.DB)
}

func TestCheckOverwritesNeitherOfTwoIntactReplicas(t *testing.T) {
	for stale := range 2 {
		e := newExposed(t, []byte(needle+"1"))
		old := bytes.Clone(e.object(stale, recordPrefix)[:layout.Granule])
		put(t, e.DB, e.table, []byte("k"), []byte(needle+"2"))
		sound(t, e.DB)
		copy(e.object(stale, recordPrefix), old)
		e.wantProblem(t, "disagree")
		if !bytes.Contains(e.object(1-stale, recordPrefix)[:layout.Granule], []byte(needle+"2")) {
			t.Fatal("the current replica was overwritten")
		}
	}
}

func TestCheckFindsALeak(t *testing.T) {
	e := newExposed(t, []byte(needle))
	header := bytes.Clone(e.object(0, recordPrefix)[:layout.HeaderSize])
	check(t, e.Update(background, func(tx *compute.Tx) error { return tx.Delete(e.table, []byte("k")) }))
	sound(t, e.DB)
	for replica := range e.pools {
		copy(e.object(replica, recordPrefix), header)
	}
	e.wantProblem(t, "no index leads to it")
}
