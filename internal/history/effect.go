package history

import (
	"fmt"
	"slices"
)

type key struct{ table, name Text }

func (k key) String() string { return fmt.Sprintf("%.60q", k.table+"/"+k.name) }

// version is a key with its value, or with none.
type version struct {
	key
	value   Text
	present bool
}

func (v version) String() string {
	if !v.present {
		return v.key.String() + "=absent"
	}
	return fmt.Sprintf("%v=%.40q", v.key, v.value)
}

func (op *Op) version() version {
	if op.Kind == Put || op.Kind == Get && op.Found {
		return version{key{op.Table, op.Key}, op.Value, true}
	}
	return version{key: key{op.Table, op.Key}}
}

// effect is a transaction as others see it: what the store must hold before it, and what it leaves.
// A scan is a read of every key that the table ever has.
type effect struct {
	*Txn
	reads, writes []version
	flaw          error // it contradicts itself, so it cannot have committed
}

// effects validates txns and returns the effect of each.
func effects(txns []Txn) ([]effect, error) {
	tables, known := map[Text][]key{}, map[key]bool{}
	for i := range txns {
		if err := txns[i].validate(); err != nil {
			return nil, err
		}
		for _, op := range txns[i].Ops {
			if k := (key{op.Table, op.Key}); op.Kind == Put && !known[k] {
				known[k], tables[op.Table] = true, append(tables[op.Table], k)
			}
		}
	}
	all := make([]effect, len(txns))
	for i := range txns {
		all[i] = replay(&txns[i], tables)
		if all[i].flaw != nil && txns[i].Outcome == Committed {
			return nil, all[i].flaw
		}
	}
	return all, nil
}

func replay(t *Txn, tables map[Text][]key) effect {
	e := effect{Txn: t}
	view, written := map[key]version{}, map[key]bool{}
	read := func(v version) {
		if own, ok := view[v.key]; !ok {
			view[v.key], e.reads = v, append(e.reads, v)
		} else if own != v {
			e.flaw = violation(fmt.Sprintf("%s saw %v after it read or wrote %v", t.ID, v, own), t)
		}
	}
	for _, op := range t.Ops {
		switch v := op.version(); op.Kind {
		case Get:
			read(v)
		case Put, Delete:
			if view[v.key] = v; !written[v.key] {
				written[v.key], e.writes = true, append(e.writes, v)
			}
		case Scan:
			seen := make(map[Text]bool, len(op.Pairs))
			for _, pair := range op.Pairs {
				k := key{op.Table, pair.Key}
				if seen[pair.Key] {
					e.flaw = violation(fmt.Sprintf("a scan of %s saw %v twice", t.ID, k), t)
				}
				seen[pair.Key] = true
				read(version{k, pair.Value, true})
			}
			for _, k := range tables[op.Table] {
				if !seen[k.name] {
					read(version{key: k})
				}
			}
		}
	}
	for i, first := range e.writes {
		e.writes[i] = view[first.key]
	}
	return e
}

// violation returns an error with an explanation, and a line for each transaction in it.
func violation(explanation string, involved ...*Txn) error {
	for i, t := range involved {
		if !slices.Contains(involved[:i], t) {
			explanation += "\n  " + t.String()
		}
	}
	return fmt.Errorf("%w: %s", ErrViolation, explanation)
}
