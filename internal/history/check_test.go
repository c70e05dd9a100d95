package history

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// parse reads transactions between semicolons: "invoke return outcome", then x? (absent), x?1 (saw 1),
// x=1 (put), x- (delete) or scan:x1,y2.
func parse(t *testing.T, text string) (txns []Txn) {
	for line := range strings.SplitSeq(text, ";") {
		txn := Txn{ID: "T" + strconv.Itoa(len(txns))}
		if _, err := fmt.Sscan(line, &txn.Invoke, &txn.Return, &txn.Outcome); err != nil {
			t.Fatal(err)
		}
		for _, op := range strings.Fields(line)[3:] {
			switch op[1] {
			case '?':
				txn.Get("t", op[:1], op[2:], len(op) > 2)
			case '=':
				txn.Put("t", op[:1], op[2:])
			case '-':
				txn.Delete("t", op[:1])
			default:
				var pairs []Pair
				for pair := range strings.FieldsFuncSeq(op[len("scan:"):], func(r rune) bool { return r == ',' }) {
					pairs = append(pairs, Pair{Text(pair[:1]), Text(pair[1:])})
				}
				txn.Scan("t", pairs)
			}
		}
		txns = append(txns, txn)
	}
	return txns
}

const loaded = "0 1 committed x? y? x=0 y=0;"

func TestVerdicts(t *testing.T) {
	for _, test := range []struct {
		name, history string
		short, long   error
	}{
		{"serial", "2 3 committed x?0 x=1 x?1; 4 5 committed scan:y0,x1", nil, nil},
		{"concurrent old read", "2 4 committed x?0 x=1; 4 5 committed x?0", nil, nil},
		{"unknown, never applied", "2 3 unknown x?0 x=1; 4 5 committed x?0 x=2", nil, nil},
		{"unknown, applied late", "2 3 unknown x?0 x=1; 4 5 committed x?0; 6 7 committed x?1", nil, nil},
		{"chain of unknowns", "2 3 unknown x?0 x=1; 2 3 unknown x?1 x=2; 6 7 committed x?2", nil, nil},
		{"retry with the same value", "2 3 aborted x?9 x=1; 4 5 committed x?0 x=1; 6 7 committed x?1", nil, nil},
		{"write skew", "2 5 committed x?0 y?0 x=1; 2 5 committed x?0 y?0 y=1", ErrViolation, ErrViolation},
		{"lost update", "2 5 committed x?0 x=1; 2 5 committed x?0 x=2", ErrViolation, ErrViolation},
		{"stale read", "2 3 committed x?0 x=1; 4 5 committed x?0; 6 7 committed x?1", ErrViolation, ErrViolation},
		{"aborted read", "2 5 aborted x?0 x=1; 2 5 committed x?1", ErrViolation, ErrViolation},
		{"intermediate read", "2 5 committed x?0 x=1 x=2; 2 5 committed x?1", ErrViolation, ErrViolation},
		{"phantom", "2 5 committed scan:x0,y0 a=1; 2 5 committed scan:x0,y0 b=1", ErrViolation, ErrViolation},
		{"lost acknowledged commit", "2 3 committed z? z=1; 8 9 committed scan:x0,y0", ErrViolation, ErrViolation},
		{"half of an unknown", "2 3 unknown x?0 y?0 x=1 y=1; 4 5 committed x?1 y?0", ErrViolation, ErrViolation},
		{"read from the future", "2 3 committed x?1; 4 5 unknown x?0 x=1", ErrViolation, ErrViolation},
		{"own write missed", "2 3 committed x?0 x=1 x?0", ErrViolation, ErrViolation},
		{"own write foreseen", "2 3 committed x?1 x=1", ErrViolation, ErrViolation},
		{"scan repeats a key", "2 3 committed scan:x0,x0,y0", ErrViolation, ErrViolation},
		{"delete", "2 3 committed x-; 4 5 committed scan:y0", nil, ErrUndecided},
		{"deleted key returns", "2 3 committed x-; 4 5 committed x?0", ErrViolation, ErrUndecided},
		{"blind write", "2 3 committed x=1", nil, ErrUndecided},
		{"repeated value", "2 3 committed x?0 x=0", nil, ErrUndecided},
		{"bad outcome", "2 3 done x?0", ErrUndecided, ErrUndecided},
	} {
		t.Run(test.name, func(t *testing.T) {
			txns := parse(t, loaded+test.history)
			short, long := Check(txns), CheckLong(txns)
			if !errors.Is(short, test.short) || !errors.Is(long, test.long) {
				t.Fatalf("Check: %v\nCheckLong: %v", short, long)
			}
		})
	}
}

func TestExplanations(t *testing.T) {
	txns := parse(t, loaded+"2 3 committed x?0 x=1; 4 5 committed x?0")
	const listing = `
  T1 [2, 3] committed: get "t/x"="0", put "t/x"="1"
  T2 [4, 5] committed: get "t/x"="0"`
	for want, err := range map[string]error{
		`the longest legal order has 2 of 3 transactions and leaves "t/x"="1", but T2 read "t/x"="0"`: Check(txns),
		`each of 2 transactions must precede the next, in a cycle
  T1 returned before T2 began
  T2 read "t/x"="0", which T1 replaced`: CheckLong(txns),
	} {
		if want = ErrViolation.Error() + ": " + want + listing; err == nil || err.Error() != want {
			t.Errorf("got:\n%v\nwant:\n%s", err, want)
		}
	}
}

// generate runs transactions serially and blurs their times. Each read is one version
// behind with probability stale.
func generate(seed uint64, count, keys int, stale float64) []Txn {
	random := rand.New(rand.NewPCG(seed, 0))
	versions := slices.Repeat([][2]string{{}}, keys) // the current and the one before
	txns := make([]Txn, count)
	for i := range txns {
		t := &txns[i]
		*t = Txn{ID: "T" + strconv.Itoa(i), Invoke: int64(i - random.IntN(4)), Return: int64(i + random.IntN(4))}
		t.Outcome = []Outcome{Aborted, Unknown, Committed}[min(2, random.IntN(12))]
		applies := t.Outcome == Committed || t.Outcome == Unknown && random.IntN(2) == 0
		first := random.IntN(keys)
		for _, k := range []int{first, (first + 1 + random.IntN(keys-1)) % keys} {
			seen := versions[k][0]
			if random.Float64() < stale {
				seen = versions[k][1]
			}
			if t.Get("t", strconv.Itoa(k), seen, seen != ""); random.IntN(2) == 0 {
				if t.Put("t", strconv.Itoa(k), t.ID); applies {
					versions[k] = [2]string{t.ID, versions[k][0]}
				}
			}
		}
	}
	return txns
}

func TestCheckersAgree(t *testing.T) {
	const seeds = 500
	violations := 0
	for seed := range uint64(seeds) {
		txns := generate(seed, 25, 4, 0.03)
		short, long := Check(txns), CheckLong(txns)
		if errors.Is(short, ErrViolation) && errors.Is(long, ErrViolation) {
			violations++
		} else if short != nil || long != nil {
			t.Fatalf("seed %d:\nCheck: %v\nCheckLong: %v", seed, short, long)
		}
	}
	if violations < seeds/10 || violations > seeds*9/10 {
		t.Fatalf("%d violations in %d seeds test only one verdict", violations, seeds)
	}
	if err := Check(generate(0, 400, 6, 0)); err != nil {
		t.Fatal(err)
	}
}

func TestLongHistory(t *testing.T) {
	const count = 100_000
	txns := generate(1, count, 100, 0)
	if err := CheckLong(txns); err != nil {
		t.Fatal(err)
	}
	late := Txn{ID: "late", Invoke: 2 * count, Return: 2 * count, Outcome: Committed}
	late.Get("t", "7", "", false)
	err := CheckLong(append(txns, late))
	if !errors.Is(err, ErrViolation) || !strings.Contains(err.Error(), "each of 2 transactions") {
		t.Fatal(err)
	}
}
