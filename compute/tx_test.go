package compute_test

import (
	"bytes"
	"errors"
	"strings"
	"testing"

	"github.com/hdtx/hdtx/compute"
)

func TestRoundsAtCachedAddresses(t *testing.T) {
	db := throwAway(t)
	table, constants := newTable(t, db, "t"), newTable(t, db, "constants")
	fill(t, constants, 1, number(1))
	check(t, constants.Seal(background))
	fill(t, table, 10, number(1))
	get(t, db, constants, number(0))
	get(t, db, table, number(0))
	key := func(n int, write bool) compute.Key { return compute.Key{Table: table, Key: number(n), Write: write} }
	for _, c := range []struct {
		name   string
		keys   []compute.Key
		rounds uint64
	}{
		{"one read", []compute.Key{key(1, false)}, 1},
		{"one absent read", []compute.Key{key(99, false)}, 1},
		{"a sealed read", []compute.Key{{Table: constants, Key: number(0)}}, 0},
		{"two reads", []compute.Key{key(1, false), key(2, false)}, 2},
		{"one update", []compute.Key{key(1, true)}, 2},
		{"three updates", []compute.Key{key(1, true), key(2, true), key(3, true)}, 2},
		{"an update and two reads", []compute.Key{key(1, true), key(4, false), key(5, false)}, 2},
	} {
		t.Run(c.name, func(t *testing.T) {
			const repeats = 20
			transaction := func(tx *compute.Tx) error {
				err := tx.Fetch(c.keys...)
				for _, k := range c.keys {
					if k.Write {
						err = errors.Join(err, add(tx, k.Table, k.Key, 1))
					} else if _, e := tx.Get(k.Table, k.Key); !errors.Is(e, compute.ErrNotFound) {
						err = errors.Join(err, e)
					}
				}
				return err
			}
			// A callback that a busy machine holds up for 25 ms loses its locks, so a series may be repeated.
			var rounds uint64
			for range 3 {
				settle(db)
				before := db.Stats().Rounds
				for range repeats {
					check(t, db.Update(background, transaction))
				}
				if rounds = db.Stats().Rounds - before; rounds == c.rounds*repeats {
					return
				}
			}
			t.Fatalf("%d transactions took %d rounds, want %d each", repeats, rounds, c.rounds)
		})
	}
}

func TestASmallRecordIsOneRead(t *testing.T) {
	db := throwAway(t)
	table := newTable(t, db, "t")
	put(t, db, table, number(1), make([]byte, 4000))
	settle(db)
	before := db.Stats().Requests
	get(t, db, table, number(1))
	if requests := db.Stats().Requests - before; requests != 1 {
		t.Fatalf("reading took %d requests", requests)
	}
}

func TestEmptyAndLongestKeysAndValues(t *testing.T) {
	db := throwAway(t)
	table := newTable(t, db, "t")
	for _, key := range [][]byte{nil, bytes.Repeat([]byte("k"), compute.MaxKeySize)} {
		for _, size := range []int{0, 1, 100_000, 12_300, compute.MaxValueSize, 16_348, 3, 0} {
			value := bytes.Repeat([]byte{byte(size)}, size)
			put(t, db, table, key, value)
			if got := get(t, db, table, key); got == nil || !bytes.Equal(got, value) {
				t.Fatalf("a value of %d bytes came back with %d", size, len(got))
			}
		}
	}
	sound(t, db)
}

func TestRefusedWritesFailTheWholeTransaction(t *testing.T) {
	db, other := throwAway(t), throwAway(t)
	table, sealed, dropped := newTable(t, db, "t"), newTable(t, db, "sealed"), newTable(t, db, "dropped")
	foreign := newTable(t, other, "t")
	check(t, sealed.Seal(background))
	check(t, db.DropTable(background, "dropped"))
	for _, c := range []struct {
		table      *compute.Table
		key, value int
		message    string
	}{
		{table, compute.MaxKeySize + 1, 0, "the key has 4097 bytes, and the limit is 4096"},
		{table, 1, compute.MaxValueSize + 1, "the limit is 8388608"},
		{sealed, 1, 1, `table is sealed: "sealed"`},
		{dropped, 1, 1, `table not found: "dropped"`},
		{foreign, 1, 1, "another DB"},
		{nil, 1, 1, "nil"},
	} {
		err := db.Update(background, func(tx *compute.Tx) error {
			_ = tx.Put(table, number(1), number(1))
			_ = tx.Put(c.table, make([]byte, c.key), make([]byte, c.value))
			return nil
		})
		if err == nil || !strings.Contains(err.Error(), c.message) {
			t.Errorf("got %v, want %q", err, c.message)
		}
		if get(t, db, table, number(1)) != nil {
			t.Fatalf("a part of the transaction was written despite %q", c.message)
		}
	}
	wantError(t, db.View(background, func(tx *compute.Tx) error { return tx.Put(table, nil, nil) }), compute.ErrReadOnly)
	var kept *compute.Tx
	check(t, db.View(background, func(tx *compute.Tx) error { kept = tx; return nil }))
	wantError(t, db.Update(background, func(*compute.Tx) error { return kept.Put(table, nil, nil) }), compute.ErrTxDone)
}

func TestIterationSeesOwnWrites(t *testing.T) {
	db := throwAway(t)
	table := newTable(t, db, "t")
	fill(t, table, 10, number(1))
	sum := 0
	check(t, db.Update(background, func(tx *compute.Tx) error {
		err := errors.Join(tx.Delete(table, number(0)), tx.Put(table, number(1), number(100)), tx.Put(table, number(50), number(1000)))
		sum = 0
		for _, value := range tx.All(table) {
			sum += asNumber(value)
		}
		return err
	}))
	if sum != 1108 {
		t.Fatalf("the sum is %d", sum)
	}
}

func TestChangedSeesEveryKindOfChangeAndNoOther(t *testing.T) {
	db := throwAway(t, twoWorkers)
	table, key := newTable(t, db, "t"), []byte("watched")
	set := func(tx *compute.Tx) error { return tx.Put(table, key, number(1)) }
	remove := func(tx *compute.Tx) error { return tx.Delete(table, key) }
	others := func(tx *compute.Tx) (err error) {
		for i := range 500 {
			if _, absent := tx.Get(table, number(i)); absent != nil {
				err = errors.Join(err, tx.Put(table, number(i), nil))
			} else {
				err = errors.Join(err, tx.Delete(table, number(i)))
			}
		}
		return err
	}
	both := func(tx *compute.Tx) error { return errors.Join(set(tx), remove(tx)) }
	for i, c := range []struct {
		steps   []func(*compute.Tx) error
		changed bool
	}{
		{[]func(*compute.Tx) error{others, others, remove}, false},
		{[]func(*compute.Tx) error{set, remove}, true},
		{[]func(*compute.Tx) error{both}, true},
		{[]func(*compute.Tx) error{set}, true},
		{[]func(*compute.Tx) error{others, others}, false},
		{[]func(*compute.Tx) error{set}, true},
		{[]func(*compute.Tx) error{remove, set}, true},
		{[]func(*compute.Tx) error{remove}, true},
	} {
		var version compute.Version
		var changed bool
		check(t, db.View(background, func(tx *compute.Tx) (err error) { version, err = tx.Version(table, key); return err }))
		for _, step := range c.steps {
			check(t, db.Update(background, step))
		}
		check(t, db.View(background, func(tx *compute.Tx) (err error) { changed, err = tx.Changed(table, key, version); return err }))
		if changed != c.changed {
			t.Errorf("case %d: Changed is %v", i, changed)
		}
	}
}

func TestChangedSeesAWriteBeforeASeal(t *testing.T) {
	db := throwAway(t)
	table := newTable(t, db, "t")
	var version compute.Version
	check(t, db.Update(background, func(tx *compute.Tx) (err error) {
		version, err = tx.Version(table, nil)
		return errors.Join(err, tx.Put(table, nil, nil))
	}))
	check(t, table.Seal(background))
	check(t, db.View(background, func(tx *compute.Tx) error {
		changed, err := tx.Changed(table, nil, version)
		if err == nil && !changed {
			err = errors.New("the insert was missed")
		}
		return err
	}))
}

func TestARerunMayWriteAValueOfAnotherSize(t *testing.T) {
	db := throwAway(t)
	table := newTable(t, db, "t")
	fill(t, table, 100, number(0))
	for _, size := range []int{40, 2000, 50_000} {
		put(t, db, table, number(0), number(8))
		runs := 0
		check(t, db.Update(background, func(tx *compute.Tx) error {
			length, err := tx.Get(table, number(0))
			if runs++; runs == 1 {
				put(t, db, table, number(0), number(size))
			}
			value := bytes.Repeat([]byte{1}, asNumber(length))
			return errors.Join(err, tx.Put(table, number(0), value), tx.Put(table, number(1000+size), value))
		}))
		if got := len(get(t, db, table, number(1000+size))); got != size {
			t.Fatalf("the value has %d bytes, want %d", got, size)
		}
	}
	sound(t, db)
}

// The first run's blind write finds a key that the second run's older image of the bucket lacks.
func TestARerunsIterationSeesAKeyThatAnEarlierRunWroteBlindly(t *testing.T) {
	db := throwAway(t)
	table, switches := newTable(t, db, "t"), newTable(t, db, "switches")
	runs, seen := 0, 0
	check(t, db.Update(background, func(tx *compute.Tx) error {
		_, _ = tx.GetForUpdate(switches, nil)
		runs, seen = runs+1, 0
		for range tx.All(table) {
			seen++
		}
		if runs == 1 {
			put(t, db, table, number(1), nil)
			put(t, db, switches, nil, number(1))
		}
		return errors.Join(tx.Put(table, number(1), nil), tx.Put(switches, nil, number(2)))
	}))
	if seen != 1 {
		t.Fatalf("the committed run saw %d keys", seen)
	}
}
