package clustersim

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
)

var (
	firstSeed = flag.Uint64("seed", 0, "replay this seed with a trace; with -seeds, start from it")
	seedCount = flag.Uint64("seeds", 0, "run so many seeds")
)

// coveringSeeds are enough for every event to happen in some seed.
const coveringSeeds = 300

// maxReports is how many failing seeds a suite reports before it gives up.
const maxReports = 5

// runSuite runs the seeds that the flags name. With none, it runs the usual number.
func runSuite(t *testing.T, failures bool, usual uint64, events ...string) {
	t.Parallel()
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
			if reports++; reports == maxReports || flag.Lookup("test.failfast").Value.String() == "true" {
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
		if total[event] == 0 && count >= coveringSeeds {
			t.Errorf("no seed had the event %q", event)
		}
	}
}

var loadEvents = []string{"call shared a run", "call moved to another shard", "overflow log used", "ring wrapped", "chains posted", "table sealed", "table dropped", "index split", "store checked", "pool full", "blind write in one round"}

func TestHealthy(t *testing.T) { runSuite(t, false, healthySeeds, loadEvents...) }

func TestFailures(t *testing.T) {
	runSuite(t, true, failureSeeds,
		"a compute node crashes", "a compute node pauses", "a compute node has left cleanly", "a compute node is cut off from etcd",
		"a memory node is lost", "a memory node loses power", "a memory node is drained", "both kinds of node crash", "wrong suspicion",
		"fault during recovery", "fault during index growth", "power lost during a start",
		"partition unavailable", "entry left unsettled", "copy rebuilt", "chain stopped halfway", "lease lost", "transaction unknown", "store checked",
		"a blind write meets an unfinished entry")
}

func TestSeedReplaysExactly(t *testing.T) {
	var reused Simulator
	hashes := map[uint64]bool{}
	for seed := range uint64(replaySeeds) {
		var first, second strings.Builder
		a, errA := reused.Run(Options{Seed: seed, Failures: seed%4 != 0, Trace: &first})
		b, errB := new(Simulator).Run(Options{Seed: seed, Failures: seed%4 != 0, Trace: &second})
		untraced, err := reused.Run(Options{Seed: seed, Failures: seed%4 != 0})
		if err := errors.Join(errA, errB, err); err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
		if a.Hash != b.Hash || a.Hash != untraced.Hash || first.String() != second.String() {
			t.Errorf("seed %d ran in different ways: %x, %x and %x", seed, a.Hash, b.Hash, untraced.Hash)
		}
		hashes[a.Hash] = true
	}
	if len(hashes) != replaySeeds {
		t.Errorf("%d seeds gave only %d different runs", replaySeeds, len(hashes))
	}
}
