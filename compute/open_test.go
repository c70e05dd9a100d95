package compute_test

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/hdtx/hdtx/compute"
)

const smallPool = 16 << 20

func openDB(t *testing.T, options compute.Options) *compute.DB {
	t.Helper()
	db, err := compute.Open(t.Context(), options)
	noError(t, err)
	t.Cleanup(func() { _ = db.Close() })
	return db
}

func noError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func expectRefusal(t *testing.T, options compute.Options, want string) {
	t.Helper()
	db, err := compute.Open(t.Context(), options)
	if err == nil {
		err = db.Close()
	}
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want %q", err, want)
	}
}

// addTo adds to a number that starts at zero, and returns the sum.
func addTo(tx *compute.Tx, table *compute.Table, key string, amount int64) (int64, error) {
	value, err := tx.GetForUpdate(table, []byte(key))
	if err == nil {
		amount += int64(binary.LittleEndian.Uint64(value))
	} else if !errors.Is(err, compute.ErrNotFound) {
		return 0, err
	}
	return amount, tx.Put(table, []byte(key), binary.LittleEndian.AppendUint64(nil, uint64(amount)))
}

func countUp(ctx context.Context, db *compute.DB) (count int64, err error) {
	table, err := db.CreateTableIfNotExists(ctx, "counters")
	if err != nil {
		return 0, err
	}
	err = db.Update(ctx, func(tx *compute.Tx) (err error) {
		count, err = addTo(tx, table, "count", 1)
		return err
	})
	return count, err
}

func TestOpenRefusesOptionsByName(t *testing.T) {
	etcd, dir := []string{"127.0.0.1:1"}, t.TempDir()
	for want, options := range map[string]compute.Options{
		"set Dir or Etcd":               {},
		"Dir and Etcd":                  {Dir: dir, Etcd: etcd},
		"Etcd and Addrs":                {Etcd: etcd, Addrs: etcd},
		"Replicas and Etcd":             {Etcd: etcd, Replicas: 2},
		"RTT is only":                   {Etcd: etcd, RTT: time.Millisecond},
		"Secret must have":              {Etcd: etcd, Secret: "short"},
		"Secret needs":                  {Dir: dir, Secret: "0123456789abcdef0123456789abcdef"},
		"Replicas 3 is more than Nodes": {Dir: dir, Replicas: 3, Nodes: 2},
		`Durability "tape"`:             {Dir: dir, Durability: "tape"},
		"pmem needs a cluster":          {Dir: dir, Durability: compute.Pmem},
		"Size 1000 is below":            {Dir: dir, Size: 1000},
		"EtcdPassword needs EtcdUser":   {Etcd: etcd, EtcdPassword: "x"},
		"Workers -1 is not from":        {Dir: dir, Workers: -1},
	} {
		expectRefusal(t, options, want)
	}
}

func TestOpenRefusesADirectoryThatItWouldHarm(t *testing.T) {
	dir := t.TempDir()
	db := openDB(t, compute.Options{Dir: dir, Size: smallPool})
	expectRefusal(t, compute.Options{Dir: dir}, dir)
	noError(t, db.Close())
	expectRefusal(t, compute.Options{Dir: dir, Replicas: 2}, "was created with 1")
	expectRefusal(t, compute.Options{Dir: dir, Durability: compute.Memory}, "could lose data")
	for name, want := range map[string]string{"cluster": "is missing", "node0": "has lost the data"} {
		path, aside := filepath.Join(dir, name), filepath.Join(dir, "aside")
		noError(t, os.Rename(path, aside))
		expectRefusal(t, compute.Options{Dir: dir, Size: smallPool}, want)
		noError(t, errors.Join(os.RemoveAll(path), os.Rename(aside, path)))
	}
	openDB(t, compute.Options{Dir: dir})
}

func TestReopen(t *testing.T) {
	for _, options := range []compute.Options{{}, {Size: smallPool, Replicas: 2, Nodes: 3}, {Size: smallPool, Durability: compute.Memory}} {
		options.Dir = t.TempDir()
		for want := int64(1); want <= 3; want++ {
			db := openDB(t, options)
			if count, err := countUp(t.Context(), db); count != want || err != nil {
				t.Errorf("%+v: count %d, want %d: %v", options, count, want, err)
			}
			noError(t, db.Close())
			options = compute.Options{Dir: options.Dir}
		}
	}
}

const childDirVariable = "HDTX_TEST_COUNT_IN"

func TestEmbeddedNodeIsReplacedWithoutAddingOne(t *testing.T) {
	dir := t.TempDir()
	options := compute.Options{Dir: dir, Size: smallPool, Replicas: 2}
	for want := int64(1); want <= 4; want++ {
		db := openDB(t, options)
		if got, err := countUp(t.Context(), db); got != want {
			t.Fatalf("counted %d, %v; want %d", got, err, want)
		}
		noError(t, db.Close())
		if options = (compute.Options{Dir: dir, Nodes: 2}); want == 1 {
			noError(t, os.RemoveAll(filepath.Join(dir, "node0")))
		}
	}
}

func TestReopenAfterKill(t *testing.T) {
	if dir := os.Getenv(childDirVariable); dir != "" {
		for db := openDB(t, compute.Options{Dir: dir, Size: smallPool, Replicas: 2}); ; {
			count, err := countUp(t.Context(), db)
			noError(t, err)
			fmt.Println(count)
		}
	}
	dir := t.TempDir()
	var acknowledged int64
	for range 3 {
		child := exec.Command(os.Args[0], "-test.run=^TestReopenAfterKill$")
		child.Env = append(os.Environ(), childDirVariable+"="+dir)
		output, err := child.StdoutPipe()
		noError(t, err)
		noError(t, child.Start())
		for lines, seen := bufio.NewScanner(output), 0; lines.Scan(); seen++ {
			count, err := strconv.ParseInt(lines.Text(), 10, 64)
			if err != nil || count <= acknowledged {
				t.Errorf("after %d was acknowledged, the child said %q", acknowledged, lines.Text())
			}
			if acknowledged = max(acknowledged, count); seen == 20 || t.Failed() {
				_ = child.Process.Kill()
			}
		}
		_ = child.Wait() // It reports the kill.
	}
	count, err := countUp(t.Context(), openDB(t, compute.Options{Dir: dir}))
	if err != nil || count <= acknowledged || count > acknowledged+2 {
		t.Errorf("count %d after %d: %v", count, acknowledged, err)
	}
}

func TestAMemoryStoreInADirectoryOpensAtItsDefaultSize(t *testing.T) {
	db, err := compute.Open(t.Context(), compute.Options{Dir: t.TempDir(), Durability: compute.Memory, Replicas: 2})
	if err != nil {
		t.Fatal(err)
	}
	if err := db.Close(); err != nil {
		t.Fatal(err)
	}
}
