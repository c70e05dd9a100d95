package compute_test

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"testing"

	"github.com/hdtx/hdtx/compute"
)

func randomBytes(r *rand.Rand, n int) []byte {
	b := make([]byte, n)
	for i := 0; i < n; i += 61 {
		b[i] = byte(r.Uint32())
	}
	return b
}

// randomSize is mostly small, and sometimes spans several extents or sits on a boundary.
func randomSize(r *rand.Rand) int {
	switch n := r.IntN(400); {
	case n == 0:
		return r.IntN(200 << 10)
	case n < 3:
		return 16<<10 - r.IntN(80)
	case n < 20:
		return r.IntN(4000)
	}
	return r.IntN(120)
}

func sameContents(got, want map[string][]byte) error {
	if !maps.EqualFunc(got, want, bytes.Equal) {
		return fmt.Errorf("the table has %d keys, the map has %d, and they differ", len(got), len(want))
	}
	return nil
}

func TestStoreAgreesWithAMap(t *testing.T) {
	errRollBack := errors.New("roll back")
	for seed := range uint64(3) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			db := throwAway(t, func(o *compute.Options) {
				o.Workers, o.Replicas, o.CacheSize = 1+int(seed%2), 1+int(seed), 1<<20
			})
			table, model, r := newTable(t, db, "t"), map[string][]byte{}, rand.New(rand.NewPCG(seed, 1))
			const steps = 900
			for step := range steps {
				txSeed, growing := r.Uint64(), step < steps/2 || step > steps*3/4
				var changes map[string][]byte
				err := db.Update(background, func(tx *compute.Tx) error {
					r := rand.New(rand.NewPCG(txSeed, 2))
					changes = map[string][]byte{}
					for range 1 + r.IntN(80) {
						key := fmt.Appendf(nil, "%0*d", 1+step%3*r.IntN(2), r.IntN(12_000))
						want, changed := changes[string(key)]
						if !changed {
							want = model[string(key)]
						}
						var err error
						switch op := r.IntN(10); {
						case op < 2:
							var got []byte
							if got, err = tx.Get(table, key); errors.Is(err, compute.ErrNotFound) && want == nil {
								err = nil
							} else if err == nil && (want == nil || !bytes.Equal(got, want)) {
								err = fmt.Errorf("key %s has %d bytes, want %d", key, len(got), len(want))
							}
						case op < 3 || !growing && op < 9:
							changes[string(key)], err = nil, tx.Delete(table, key)
						default:
							value := randomBytes(r, randomSize(r))
							changes[string(key)], err = value, tx.Put(table, key, value)
						}
						if err != nil {
							return err
						}
					}
					if r.IntN(10) == 0 {
						return errRollBack
					}
					return nil
				})
				if errors.Is(err, errRollBack) {
					continue
				}
				check(t, err)
				for key, value := range changes {
					if model[key] = value; value == nil {
						delete(model, key)
					}
				}
			}
			scanned := map[string][]byte{}
			for record, err := range table.All(background) {
				check(t, err)
				if scanned[string(record.Key)] != nil {
					t.Fatalf("key %s came twice", record.Key)
				}
				scanned[string(record.Key)] = append([]byte{}, record.Value...)
			}
			check(t, sameContents(scanned, model))
			check(t, db.View(background, func(tx *compute.Tx) error {
				seen := map[string][]byte{}
				for key, value := range tx.All(table) {
					seen[string(key)] = value
				}
				return sameContents(seen, model)
			}))
			if report := sound(t, db); report.Records != len(model) {
				t.Fatalf("check counts %d records, want %d", report.Records, len(model))
			}
		})
	}
}
