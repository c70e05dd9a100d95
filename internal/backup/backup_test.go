package backup

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hdtx/hdtx/bench"
	"github.com/hdtx/hdtx/bench/tpcc"
	"github.com/hdtx/hdtx/compute"
)

func quiet(string, float64) {}

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func open(t *testing.T, nodes, replicas int, size int64) *compute.DB {
	db := must(compute.Open(t.Context(), compute.Options{
		Durability: compute.Memory, Nodes: nodes, Replicas: replicas, Size: size, Workers: 2, FailureTimeout: time.Minute,
	}))
	t.Cleanup(func() { check(db.Close()) })
	return db
}

func verify(file []byte) (*Verified, error) {
	return Verify(context.Background(), bytes.NewReader(file), int64(len(file)), quiet)
}

func save(t *testing.T, db *compute.DB) *Verified {
	path := filepath.Join(t.TempDir(), "backup")
	summary := must(Save(t.Context(), db, path, quiet))
	v := must(verify(must(os.ReadFile(path))))
	if mode := must(os.Stat(path)).Mode(); mode != 0o600 || v.Records != summary.Records || v.Bytes != summary.Bytes {
		t.Fatalf("mode %v; saved %+v, verified %+v", mode, summary, v.Summary)
	}
	if _, err := Save(t.Context(), db, path, quiet); !errors.Is(err, fs.ErrExist) {
		t.Fatalf("saving over a file: %v", err)
	}
	return v
}

func fill(t *testing.T, db *compute.DB, name string, records map[string]string) *compute.Table {
	table := must(db.CreateTable(t.Context(), name))
	loader := table.NewLoader(t.Context())
	for key, value := range records {
		check(loader.Put([]byte(key), []byte(value)))
	}
	check(loader.Close())
	return table
}

func contents(t *testing.T, db *compute.DB, name string) map[string]string {
	records := map[string]string{}
	for r, err := range must(db.Table(t.Context(), name)).All(t.Context()) {
		check(err)
		records[string(r.Key)] = string(r.Value)
	}
	return records
}

func put(ctx context.Context, db *compute.DB, table *compute.Table) error {
	return db.Update(ctx, func(tx *compute.Tx) error { return tx.Put(table, []byte("k"), []byte("new")) })
}

func TestRestoreToAnotherShape(t *testing.T) {
	tables := map[string]map[string]string{
		"empty":  {},
		"many":   {},
		"sealed": {"k": "v"},
		"sizes": {
			"": "", strings.Repeat("k", compute.MaxKeySize): strings.Repeat("1234567", compute.MaxValueSize/7),
			"large": strings.Repeat("abc", 20_000),
		},
	}
	for i := range 10_000 {
		tables["many"][fmt.Sprint(i)] = fmt.Sprint(-i)
	}
	from, to := open(t, 1, 1, 64<<20), open(t, 3, 2, 64<<20)
	for name, records := range tables {
		if table := fill(t, from, name, records); name == "sealed" {
			check(table.Seal(t.Context()))
		}
	}
	fill(t, from, "dropped", map[string]string{"k": "v"})
	check(from.DropTable(t.Context(), "dropped"))
	v := save(t, from)

	fill(t, to, "sizes", map[string]string{"old": "v"})
	fill(t, to, "other", nil)
	if err := v.Restore(t.Context(), to, false, quiet); !errors.Is(err, compute.ErrTableExists) || len(must(to.Tables(t.Context()))) != 2 {
		t.Fatalf("restoring over a table: %v", err)
	}
	check(v.Restore(t.Context(), to, true, quiet))
	if got := must(to.Tables(t.Context())); !slices.Equal(got, []string{"empty", "many", "other", "sealed", "sizes"}) {
		t.Fatal(got)
	}
	for name, records := range tables {
		if !maps.Equal(contents(t, to, name), records) {
			t.Errorf("table %s differs", name)
		}
		if err := put(t.Context(), to, must(to.Table(t.Context(), name))); errors.Is(err, compute.ErrSealed) != (name == "sealed") {
			t.Errorf("writing to %s: %v", name, err)
		}
	}

	small := open(t, 1, 1, 4<<20)
	if err := v.Restore(t.Context(), small, false, quiet); err == nil || len(must(small.Tables(t.Context()))) != 0 {
		t.Errorf("a restore that does not fit gave %v, and left %v", err, must(small.Tables(t.Context())))
	}
}

func TestBackupDuringTPCCIsConsistent(t *testing.T) {
	workload := func() bench.Workload { return must(tpcc.New(tpcc.Size{Warehouses: 2, Customers: 30, Items: 1000})) }
	from := open(t, 2, 1, 128<<20)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	running, ended := make(chan struct{}), make(chan error, 1)
	go func() {
		_, err := bench.Run(ctx, from, workload(), bench.Config{Clients: 4, Duration: time.Hour, Patience: time.Hour, Measure: func(period func()) {
			close(running)
			period()
		}})
		ended <- err
	}()
	awaitCommits := func() {
		for goal := from.Stats().Commits + 100; from.Stats().Commits < goal; time.Sleep(time.Millisecond) {
			if len(ended) > 0 {
				t.Fatal(<-ended)
			}
		}
	}
	select {
	case <-running:
	case err := <-ended:
		t.Fatal(err)
	}
	awaitCommits()
	v := save(t, from)
	awaitCommits()
	stop()
	if err := <-ended; !errors.Is(err, context.Canceled) {
		t.Fatal(err)
	}

	to, restored := open(t, 1, 1, 128<<20), workload()
	check(v.Restore(t.Context(), to, false, quiet))
	for _, table := range restored.Spec().Tables {
		at := slices.IndexFunc(v.Tables, func(t Table) bool { return strings.HasSuffix(t.Name, "."+table.Name) })
		*table.Handle = must(to.Table(t.Context(), v.Tables[at].Name))
	}
	if err := restored.Check(t.Context(), &bench.Ledger{Incomplete: true}); err != nil {
		t.Error(err)
	}
}

func TestSnapshotHoldsWritersButNotReaders(t *testing.T) {
	db := open(t, 1, 1, 4<<20)
	table := fill(t, db, "t", map[string]string{"k": "old"})
	wrote, enough := make(chan error, 1), errors.New("enough")
	err := db.Snapshot(t.Context(), func(compute.SnapshotPart) error {
		go func() { wrote <- put(t.Context(), db, table) }()
		time.Sleep(100 * time.Millisecond)
		if got := contents(t, db, "t")["k"]; got != "old" {
			t.Errorf("read %q during the snapshot", got)
		}
		return enough
	})
	if err != enough || <-wrote != nil {
		t.Fatal(err)
	}
}

func TestCancelledBackupLeavesNoFileAndNoLock(t *testing.T) {
	db, dir := open(t, 1, 1, 4<<20), t.TempDir()
	table := fill(t, db, "t", nil)
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		for before := db.Stats().Atomics; ctx.Err() == nil && db.Stats().Atomics < before+1000; {
			time.Sleep(100 * time.Microsecond)
		}
		cancel()
	}()
	_, err := Save(ctx, db, filepath.Join(dir, "backup"), func(stage string, _ float64) {
		if stage == "copying" {
			<-ctx.Done()
		}
	})
	if left := must(os.ReadDir(dir)); !errors.Is(err, context.Canceled) || len(left) > 0 {
		t.Errorf("got %v, and the files %v", err, left)
	}
	check(put(t.Context(), db, table))
}

func sample() []byte {
	var file bytes.Buffer
	e := newEncoder(&file)
	for _, name := range []string{"a", "b"} {
		e.table(Table{Name: name})
		e.record([]byte("key"), []byte("value"))
	}
	check(e.end())
	return file.Bytes()
}

func TestEveryDamageIsRefused(t *testing.T) {
	good := sample()
	if v := must(verify(good)); v.Records != 2 || len(v.Tables) != 2 {
		t.Fatal(v.Summary)
	}
	const tableSize, recordsSize = 15, 23
	damaged := [][]byte{append(slices.Clone(good), 0), slices.Delete(slices.Clone(good), 12+tableSize, 12+tableSize+recordsSize)}
	for at := range good {
		flipped := slices.Clone(good)
		flipped[at] ^= 1 << (at % 8)
		damaged = append(damaged, flipped, good[:at])
	}
	for _, file := range damaged {
		if _, err := verify(file); !errors.Is(err, ErrDamaged) {
			t.Errorf("%q: %v", file, err)
		}
	}
}

// FuzzFrames gives the parser frames whose checksums are right.
func FuzzFrames(f *testing.F) {
	f.Add([]byte("\x00t"), byte(recordsFrame), []byte("\x01\x01kv"))
	f.Add([]byte("\x01t"), byte(recordsFrame), []byte("\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01"))
	f.Fuzz(func(t *testing.T, table []byte, kind byte, payload []byte) {
		var file bytes.Buffer
		e := newEncoder(&file)
		e.begin(tableFrame)
		e.frame = append(e.frame, table...)
		e.begin(kind)
		e.frame = append(e.frame, payload...)
		check(e.end())
		if _, err := verify(file.Bytes()); err != nil && !errors.Is(err, ErrDamaged) {
			t.Fatal(err)
		}
	})
}

func TestATableForBlindWritesIsRestoredAsOne(t *testing.T) {
	from, to := open(t, 1, 1, 16<<20), open(t, 1, 1, 16<<20)
	must(from.CreateTable(t.Context(), "blind", compute.BlindWrites))
	must(from.CreateTable(t.Context(), "plain"))
	check(save(t, from).Restore(t.Context(), to, false, quiet))
	if got := save(t, to).Tables; !slices.Equal(got, []Table{{Name: "blind", BlindWrites: true}, {Name: "plain"}}) {
		t.Fatalf("restored %+v", got)
	}
}
