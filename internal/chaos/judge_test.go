package chaos

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/history"
)

var errUnsound = errors.New("the store's own check has findings")

// judge ends the workload, reads everything from a new compute node, and checks the whole history and the store.
func (r *rig) judge() error {
	r.t.Helper()
	r.stopClients()
	end(syscall.SIGTERM, r.members()...)
	db, table := r.open(r.store)
	if r.cluster != nil {
		r.awaitWhole(len(r.memory))
	}
	// The check comes first, since reading may repair.
	report, err := db.Check(r.t.Context())
	if err != nil {
		return err
	}
	var unsound error
	if findings := slices.Concat(report.Problems, report.Repaired); len(findings) > 0 {
		unsound = fmt.Errorf("%w: %d, such as %q", errUnsound, len(findings), findings[:min(len(findings), 5)])
	}
	if err := r.recordEverything(table); err != nil {
		return errors.Join(err, unsound)
	}
	txns := must(history.Load(must(filepath.Glob(filepath.Join(r.dir, "*.history")))...))
	explainCounts(txns)
	outcomes := map[history.Outcome]int{}
	for _, txn := range txns {
		outcomes[txn.Outcome]++
	}
	r.t.Logf("judging %v, and %d records", outcomes, report.Records)
	return errors.Join(history.CheckLong(txns), unsound)
}

// recordEverything adds a last transaction to the history, which a lost commit or an applied abort contradicts.
func (r *rig) recordEverything(table *compute.Table) error {
	recorder := createRecorder(r.dir, "last")
	txn := recorder.Begin()
	var pairs []history.Pair
	for record, err := range table.All(r.t.Context()) {
		if err != nil {
			return errors.Join(err, recorder.Close())
		}
		value := brief(strings.TrimPrefix(string(record.Value), stringTag))
		pairs = append(pairs, history.Pair{Key: history.Text(record.Key), Value: history.Text(value)})
	}
	txn.Scan("", pairs)
	recorder.End(txn, history.Committed)
	return recorder.Close()
}

// explainCounts gives the counts that nobody was told of to the increments of unknown outcome.
// Those can take effect at any time after they began, so the earliest first is the best order.
func explainCounts(txns []history.Txn) {
	slices.SortFunc(txns, func(a, b history.Txn) int { return cmp.Compare(a.Invoke, b.Invoke) })
	for counter := range counters {
		key := fmt.Sprint("c", counter)
		told := map[history.Text]bool{}
		var unknown []*history.Txn
		for i, txn := range txns {
			for _, op := range txn.Ops {
				switch {
				case op.Kind != history.Put || string(op.Key) != key || txn.Outcome == history.Aborted:
				case op.Value == unseen:
					unknown = append(unknown, &txns[i])
				default:
					told[op.Value] = true
				}
			}
		}
		for count := int64(1); len(unknown) > 0; count++ {
			if !told[history.Text(strconv.FormatInt(count, 10))] {
				unknown[0].Ops = nil
				noteCount(unknown[0], key, count)
				unknown = unknown[1:]
			}
		}
	}
}
