// Package history records what transactions did and checks that it was strictly serializable.
//
// [Check] searches all orders, and suits a few hundred transactions of any kind. [CheckLong]
// takes near-linear time, and needs every write to be a read-modify-write with a unique value.
// Both assume that the store starts empty, so a history includes its loading.
package history

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
)

var (
	// ErrViolation means that the history is not strictly serializable.
	ErrViolation = errors.New("history is not strictly serializable")
	// ErrUndecided means that the checker cannot judge the history.
	ErrUndecided = errors.New("history cannot be checked")
)

// Outcome is what the caller of a transaction was told.
type Outcome string

// The outcomes. What an aborted transaction read is not checked. An unknown one may take
// effect at any time after it was invoked, or never.
const (
	Committed Outcome = "committed"
	Aborted   Outcome = "aborted"
	Unknown   Outcome = "unknown"
)

// Kind is the kind of an operation.
type Kind string

// The operations.
const (
	Get    Kind = "get"
	Put    Kind = "put"
	Delete Kind = "delete"
	Scan   Kind = "scan"
)

// Text holds any bytes, and keeps them through JSON.
type Text string

// MarshalText escapes what is not printable, as Go source would.
func (t Text) MarshalText() ([]byte, error) {
	quoted := strconv.AppendQuote(nil, string(t))
	return quoted[1 : len(quoted)-1], nil
}

// UnmarshalText undoes MarshalText.
func (t *Text) UnmarshalText(escaped []byte) error {
	text, err := strconv.Unquote(`"` + string(escaped) + `"`)
	*t = Text(text)
	return err
}

// Pair is a record that a scan saw.
type Pair struct {
	Key   Text `json:"key"`
	Value Text `json:"value"`
}

// Op is one operation and its result.
type Op struct {
	Kind  Kind   `json:"kind"`
	Table Text   `json:"table"`
	Key   Text   `json:"key,omitempty"`
	Value Text   `json:"value,omitempty"`
	Found bool   `json:"found,omitempty"` // by a Get
	Pairs []Pair `json:"pairs,omitempty"` // all that a Scan saw, in any order
}

// Txn is one attempt at a transaction. It precedes another only if its Return is less than the other's Invoke.
type Txn struct {
	ID      string  `json:"id"`
	Invoke  int64   `json:"invoke"`
	Return  int64   `json:"return"`
	Outcome Outcome `json:"outcome"`
	Ops     []Op    `json:"ops"`
}

// Get notes that a read saw value, or found nothing.
func (t *Txn) Get(table, key, value string, found bool) {
	t.Ops = append(t.Ops, Op{Kind: Get, Table: Text(table), Key: Text(key), Value: Text(value), Found: found})
}

// Put notes a write.
func (t *Txn) Put(table, key, value string) {
	t.Ops = append(t.Ops, Op{Kind: Put, Table: Text(table), Key: Text(key), Value: Text(value)})
}

// Delete notes a delete, whether or not the key existed.
func (t *Txn) Delete(table, key string) {
	t.Ops = append(t.Ops, Op{Kind: Delete, Table: Text(table), Key: Text(key)})
}

// Scan notes that a whole table held exactly these pairs. It keeps the slice.
func (t *Txn) Scan(table string, pairs []Pair) {
	t.Ops = append(t.Ops, Op{Kind: Scan, Table: Text(table), Pairs: pairs})
}

// String describes the transaction on one line, leaving out the end of a long one.
func (t Txn) String() string {
	const shown = 8
	var ops []string
	for _, op := range t.Ops[:min(len(t.Ops), shown)] {
		switch op.Kind {
		case Scan:
			ops = append(ops, fmt.Sprintf("scan %.40q (%d pairs)", op.Table, len(op.Pairs)))
		case Delete:
			ops = append(ops, fmt.Sprint("delete ", key{op.Table, op.Key}))
		default:
			ops = append(ops, fmt.Sprint(op.Kind, " ", op.version()))
		}
	}
	if len(t.Ops) > shown {
		ops = append(ops, fmt.Sprintf("%d more", len(t.Ops)-shown))
	}
	return fmt.Sprintf("%s [%d, %d] %s: %s", t.ID, t.Invoke, t.Return, t.Outcome, strings.Join(ops, ", "))
}

func (t *Txn) validate() error {
	if t.Outcome != Committed && t.Outcome != Aborted && t.Outcome != Unknown {
		return fmt.Errorf("%w: no such outcome in %v", ErrUndecided, t)
	}
	if t.Outcome == Committed && t.Return < t.Invoke {
		return fmt.Errorf("%w: time runs backwards in %v", ErrUndecided, t)
	}
	for _, op := range t.Ops {
		if op.Kind != Get && op.Kind != Put && op.Kind != Delete && op.Kind != Scan {
			return fmt.Errorf("%w: no such operation in %v", ErrUndecided, t)
		}
	}
	return nil
}
