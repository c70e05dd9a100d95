package clustersim

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"slices"
	"testing"
)

var (
	firstSeed = flag.Uint64("seed", 0, "replay this seed with a trace; with -seeds, start from it")
	seedCount = flag.Uint64("seeds", 0, "run so many seeds")
)

// maxReports is how many failing seeds a suite reports before it gives up.
const maxReports = 5

// runSuite runs the seeds that the flags name. With none, it runs the usual number and demands the given events.
func runSuite(t *testing.T, failures bool, usual uint64, events ...string) {
	options, count := Options{Seed: max(*firstSeed, 1), Failures: failures}, *seedCount
	switch {
	case count > 0:
	case *firstSeed > 0:
		options.Trace, count = os.Stdout, 1
	default:
		count = usual
	}
	var simulator Simulator
	total, reports := map[string]int{}, 0
	for range count {
		result, err := simulator.Run(options)
		if err != nil {
			t.Errorf("seed %d: %v", options.Seed, err)
			if reports++; reports == maxReports {
				t.FailNow()
			}
		}
		for event, n := range result.Events {
			total[event] += n
		}
		options.Seed++
	}
	summary := fmt.Sprintf("%d seeds", count)
	for _, event := range slices.Sorted(maps.Keys(total)) {
		summary += fmt.Sprintf("\n%8d %s", total[event], event)
	}
	t.Log(summary)
	for _, event := range events {
		if total[event] == 0 && count >= 300 {
			t.Errorf("no seed had the event %q", event)
		}
	}
}

func TestHealthy(t *testing.T) { runSuite(t, false, 1000) }

func TestFailures(t *testing.T) { runSuite(t, true, 300) }
