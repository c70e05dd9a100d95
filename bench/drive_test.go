package bench

import (
	"errors"
	"fmt"
	"math"
	"testing"
	"time"

	"github.com/hdtx/hdtx/compute"
)

// transfer is a client whose every transaction adds 5 to one sum and takes 3 from another.
type transfer struct{ Client }

func (transfer) Next(*compute.Job) int { return 0 }
func (transfer) Tally(sums *Sums)      { sums[0] += 5; sums[1] -= 3 }

func TestOutcomesAreCountedApart(t *testing.T) {
	d := &driver{origin: time.Now(), spec: Spec{Types: []string{"Transfer"}}, recorder: recorder{types: 1}}
	l := &loop{driver: d, client: transfer{}}
	d.running.Add(1)
	l.job.Rounds, l.job.Retries = 3, 1
	l.finish(nil) // In the warm-up: the ledger has it, and the report does not.
	d.phase.Store(measuring)
	for range 20 {
		l.finish(nil)
		l.finish(ErrRollback)
	}
	l.finish(fmt.Errorf("node lost: %w", compute.ErrUnknownOutcome))
	d.phase.Store(stopping)
	if l.finish(nil) {
		t.Fatal("the loop went on after the stop")
	}

	m := &measurement{sheet: d.recorder.total(), elapsed: 2 * time.Second, after: compute.Stats{Requests: 300}}
	r := newReport(&d.spec, &Config{API: JobAPI}, m)
	if r.CommittedPerSec != 10 || r.RollbacksPerSec != 10 || r.UnknownOutcomes != 1 ||
		r.RetriesPerCommit != 41.0/20 || r.PerCommit.Rounds != 3 || r.PerCommit.Requests != 15 {
		t.Errorf("report %+v", r)
	}
	for _, tc := range []struct {
		sum   int
		found int64
		ok    bool
	}{{0, 109, false}, {0, 110, true}, {0, 115, true}, {0, 116, false}, {1, -70, false}, {1, -69, true}, {1, -66, true}, {1, -65, false}} {
		if err := l.ledger.Expect(tc.sum, tc.found, "sum"); errors.Is(err, ErrInconsistent) == tc.ok {
			t.Errorf("%+v: %v", tc, err)
		}
	}
}

func TestPercentilesComeFromAllSamples(t *testing.T) {
	r := recorder{types: 2}
	for i := range 1000 {
		r.record([]sample{{latency: time.Duration(i+1) * time.Microsecond, kind: uint8(i / 500), priority: i < 100}})
	}
	report := newReport(&Spec{Types: []string{"Quick", "Slow"}}, &Config{}, &measurement{sheet: r.total()})
	for i, pair := range [][2]float64{
		{report.Latency.Mean, 500.5}, {report.Latency.P50, 500}, {report.Latency.P99, 990}, {report.Latency.P999, 999},
		{report.Types[1].Latency.P50, 750}, {report.PriorityLatency.P99, 99},
	} {
		if math.Abs(pair[0]/pair[1]-1) > 0.01 {
			t.Errorf("figure %d is %v, not %v", i, pair[0], pair[1])
		}
	}
}
