package tatp

import (
	"errors"
	"testing"

	"github.com/hdtx/hdtx/bench"
)

func TestWrongSuccessRatesFailTheCheck(t *testing.T) {
	w := &workload{size: 100_000, skew: 65535}
	for _, tc := range []struct {
		kind    int
		percent uint64
		ok      bool
	}{
		{getSubscriberData, 100, true}, {getSubscriberData, 99, false},
		{getAccessData, 62, true}, {getAccessData, 55, false}, {getAccessData, 70, false},
		{getNewDestination, 15, true}, {getNewDestination, 8, false},
		{insertCallForwarding, 31, true}, {insertCallForwarding, 62, false},
	} {
		var ledger bench.Ledger
		ledger.Commits[tc.kind], ledger.Rollbacks[tc.kind] = 1000*tc.percent, 1000*(100-tc.percent)
		if err := w.checkRates(&ledger); errors.Is(err, bench.ErrInconsistent) == tc.ok {
			t.Errorf("%d%% of %s: %v", tc.percent, typeNames[tc.kind], err)
		}
	}
}
