package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hdtx/hdtx/compute"
)

func noError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// expectRun runs a command line here, checks its exit code and that it printed want, and returns its standard output.
func expectRun(t *testing.T, code int, want string, args ...string) string {
	t.Helper()
	got, stdout, stderr := runHere(t, args...)
	if got != code || !strings.Contains(stdout+stderr, want) {
		t.Fatalf("%v: exit code %d, want %d and %q in\n%s%s", args, got, code, want, stdout, stderr)
	}
	return stdout
}

// releasedStore unpacks a store of format version 1, with two replicas. releasedBackup is a backup of it.
func releasedStore(t *testing.T) string {
	dir := t.TempDir()
	if out, err := exec.Command("tar", "-xzf", "testdata/store-v1.tar.gz", "--no-same-owner", "-C", dir).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return dir
}

const (
	releasedBackup = "testdata/backup-v1.hdtx"
	releasedValue  = "a value that is easy to find"
)

func expectReleasedData(t *testing.T, dir string) {
	t.Helper()
	db, err := compute.Open(t.Context(), compute.Options{Dir: dir, Workers: 1})
	noError(t, err)
	defer func() { noError(t, db.Close()) }()
	for _, r := range []struct{ table, key, value string }{
		{"open", "small", releasedValue}, {"open", "large", strings.Repeat("0123456789", 1700)}, {"open", "", ""}, {"sealed", "k", "v"},
	} {
		table, err := db.Table(t.Context(), r.table)
		noError(t, err)
		err = db.Update(t.Context(), func(tx *compute.Tx) error {
			value, err := tx.Get(table, []byte(r.key))
			if err != nil || string(value) != r.value {
				return errors.Join(err, errors.New("wrong value"))
			}
			return tx.Put(table, []byte("new"), nil)
		})
		if r.table == "sealed" && !errors.Is(err, compute.ErrSealed) || r.table != "sealed" && err != nil {
			t.Errorf("table %s, key %q: %v", r.table, r.key, err)
		}
	}
}

func TestReleasedFormatsOpen(t *testing.T) {
	dir, restored := releasedStore(t), filepath.Join(t.TempDir(), "new")
	expectRun(t, exitOK, "tables 2, records 4", "check", "--dir", dir)
	expectReleasedData(t, dir)
	expectRun(t, exitOK, "tables 2, records 4", "restore", "--dir", restored, "--size=8MiB", releasedBackup)
	expectReleasedData(t, restored)
	expectRun(t, exitFailure, "--replace", "restore", "--dir", restored, releasedBackup)
}

// corrupt changes one bit of a record in a node's pool, which follows the logs in its image.
func corrupt(t *testing.T, dir, node string) {
	file, err := os.OpenFile(filepath.Join(dir, node, "image"), os.O_RDWR, 0)
	noError(t, err)
	image, err := os.ReadFile(file.Name())
	noError(t, err)
	_, err = file.WriteAt([]byte{releasedValue[0] ^ 1}, int64(bytes.LastIndex(image, []byte(releasedValue))))
	noError(t, errors.Join(err, file.Close()))
}

func TestCheckRepairsEitherReplica(t *testing.T) {
	for _, node := range []string{"node0", "node1"} {
		dir := releasedStore(t)
		corrupt(t, dir, node)
		expectRun(t, exitOK, "records 4", "backup", "--dir", dir, filepath.Join(t.TempDir(), "backup"))
		expectRun(t, exitOK, "repaired:", "check", "--dir", dir)
		expectRun(t, exitOK, `"repaired":[],"problems":[]`, "check", "--dir", dir, "--json")
		expectReleasedData(t, dir)
	}
}

func TestCorruptionOfEveryReplicaIsReported(t *testing.T) {
	dir := releasedStore(t)
	corrupt(t, dir, "node0")
	corrupt(t, dir, "node1")
	var report compute.CheckReport
	noError(t, json.Unmarshal([]byte(expectRun(t, exitCheckFailed, "cannot repair", "check", "--dir", dir, "--json")), &report))
	if len(report.Problems) == 0 || !strings.Contains(report.Problems[0], `table "open"`) {
		t.Errorf("%+v", report)
	}
	expectRun(t, exitCheckFailed, "no replica has an intact", "backup", "--dir", dir, filepath.Join(t.TempDir(), "backup"))
}

func TestRefusedCommandsCreateNoStore(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "data")
	good, err := os.ReadFile(releasedBackup)
	noError(t, err)
	expectRun(t, exitUsage, "holds no store", "check", "--dir", dir)
	expectRun(t, exitUsage, "holds no store", "backup", "--dir", dir, filepath.Join(t.TempDir(), "backup"))
	expectRun(t, exitCheckFailed, "cut short", "restore", "--dir", dir, writeFile(t, "backup", string(good[:len(good)-1])))
	expectRun(t, exitOK, "Verified", "restore", "--dir", dir, "--verify-only", releasedBackup)
	if _, err := os.Stat(dir); err == nil {
		t.Error("a store was created")
	}
}
