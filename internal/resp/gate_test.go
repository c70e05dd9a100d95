package resp

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/hdtx/hdtx/compute"
)

func TestReadyJobsGoTogetherAndEndApart(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	const jobs = 200
	db := openDB(t, compute.Options{})
	var g gate
	var inFlight, company atomic.Int64
	var owners sync.WaitGroup
	for i := range jobs {
		owners.Go(func() {
			own := fmt.Errorf("job %d", i)
			var job gatedJob
			job.init(func(*compute.Tx) error {
				company.Add(inFlight.Load())
				return own
			})
			inFlight.Add(1)
			defer inFlight.Add(-1)
			if err := g.run(t.Context(), db, &job); !errors.Is(err, own) {
				t.Errorf("%v ended with %v", own, err)
			}
		})
	}
	owners.Wait()
	if mean := company.Load() / jobs; mean < 10 {
		t.Errorf("a job ran with %d in flight, on average", mean)
	}
}
