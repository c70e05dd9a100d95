package history

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"testing"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// increment records a transaction that replaces old, which is empty for absence.
func increment(r *Recorder, old, value string) *Txn {
	txn := r.Begin()
	txn.Get("t", "\xff\"key\n", old, old != "")
	txn.Put("t", "\xff\"key\n", value)
	r.Prepare(txn)
	return txn
}

func TestRecorderKeepsTheLastWord(t *testing.T) {
	var now int64
	r := NewRecorder(func() int64 { now++; return now })
	first := increment(r, "", "1")
	r.End(first, Committed)
	second := increment(r, "1", "2")
	r.Begin()
	if got := r.History(); !reflect.DeepEqual(got, []Txn{*first, *second}) || got[0].Return >= got[1].Invoke || got[1].Outcome != Unknown {
		t.Fatal(got)
	}
}

// A killed writer leaves some prefix of its file.
func TestFilesMergeWhereverAWriterStops(t *testing.T) {
	dir := t.TempDir()
	paths := []string{filepath.Join(dir, "a"), filepath.Join(dir, "b")}
	for i, values := range [][2]string{{"", "\x00\xfe"}, {"\x00\xfe", "2"}} {
		r, err := Create(paths[i])
		must(t, err)
		r.End(increment(r, values[0], values[1]), Committed)
		must(t, r.Close())
	}
	if _, err := Create(paths[0]); !errors.Is(err, os.ErrExist) {
		t.Fatalf("Create over a history: %v", err)
	}
	whole, err := os.ReadFile(paths[0])
	must(t, err)
	for size := bytes.IndexByte(whole, '\n') + 1; size <= len(whole); size++ {
		must(t, os.WriteFile(paths[0], whole[:size], 0o600))
		txns, err := Load(paths...)
		must(t, err)
		must(t, CheckLong(txns))
		if len(txns) != 2 || txns[0].ID != "a:T1" || txns[0].Ops[1].Value != "\x00\xfe" || (txns[0].Outcome == Committed) != (size == len(whole)) {
			t.Fatalf("cut at %d: %v", size, txns)
		}
	}
	must(t, os.WriteFile(paths[0], whole[1:], 0o600))
	if _, err := Load(paths...); err == nil {
		t.Fatal("loaded a damaged line")
	}
}

func FuzzDecode(f *testing.F) {
	f.Add([]byte(`{"id":"T1","outcome":"committed","ops":[{"kind":"get","key":"\\xff"},{"kind":"put","key":"\\xff"}]}` + "\n"))
	f.Fuzz(func(t *testing.T, file []byte) {
		txns, err := decode(bytes.NewReader(file), "")
		if err != nil || len(txns) > 10 {
			return
		}
		if short, long := Check(txns), CheckLong(txns); !errors.Is(long, ErrUndecided) && (short == nil) != (long == nil) {
			t.Fatalf("Check: %v\nCheckLong: %v", short, long)
		}
	})
}
