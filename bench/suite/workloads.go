package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/hdtx/hdtx/bench"
	"github.com/hdtx/hdtx/bench/point"
)

// bed is where a workload runs.
type bed int

const (
	memnic         bed = iota // verbs with a 3 µs round trip, and the compute process on one core
	distantMemnic             // the same at 20 µs
	memnicAllCores            // 3 µs, on every core
	localOneCore
	localDisk
	tcp
)

type workloadCase struct {
	name string
	bed  bed
	args string
	// base names an earlier case, to whose rate this one's is also given as a ratio.
	base string
}

// cacheBytesPerAddress is how much of --cache it takes to hold one more address.
const cacheBytesPerAddress = 16

func workloadCases() (cases []workloadCase) {
	for _, w := range []struct {
		name, command           string
		scale, records, clients int
	}{
		{"SmallBank", "smallbank", 100_000, 200_000, 64},
		{"TATP", "tatp", 100_000, 775_000, 64},
		{"TPCC", "tpcc --small", 8, 326_000, 8},
	} {
		base := w.name + "/memnic"
		args := func(scale, clients int, more string) string {
			return fmt.Sprintf("%s --workers 1 --scale %d --clients %d %s", w.command, scale, clients, more)
		}
		cliff := func(name string, on bed, args string) workloadCase {
			return workloadCase{base + "/" + name, on, args, base}
		}
		cases = append(cases,
			workloadCase{base, memnic, args(w.scale, w.clients, ""), ""},
			cliff("update-api", memnic, args(w.scale, w.clients, "--api update")),
			workloadCase{base + "/one-client", memnic, args(w.scale, 1, ""), ""},
			cliff("cliff/ten-times-scale", memnic, args(10*w.scale, w.clients, "")),
			cliff("cliff/tenth-cached", memnic, args(w.scale, w.clients, "--cache "+strconv.Itoa(w.records/10*cacheBytesPerAddress))),
			cliff("cliff/20us", distantMemnic, args(w.scale, 4*w.clients, "")),
			cliff("cliff/3-replicas", memnic, args(w.scale, w.clients, "--replicas 3")),
			cliff("cliff/8-nodes", memnic, args(w.scale, w.clients, "--nodes 8")),
			cliff("cliff/1000-clients", memnic, args(w.scale, 1000, "")),
		)
		if w.name == "TPCC" {
			cases = append(cases, cliff("cliff/1-warehouse", memnic, args(1, w.clients, "")))
		}
		cases = append(cases,
			workloadCase{w.name + "/tcp", tcp, args(w.scale, 64, ""), ""},
			workloadCase{w.name + "/local-disk", localDisk, args(w.scale, 64, ""), ""},
		)
	}

	const uniform = "micro --scale 200000 --zipf 0 "
	cases = append(cases,
		workloadCase{"Update/memnic/one-client", memnic, uniform + "--workers 1 --clients 1 --records 1 --writes 100", ""},
		workloadCase{"Workers/memnic/one", memnicAllCores, uniform + "--workers 1 --clients 64", ""},
		workloadCase{"Workers/memnic/two", memnicAllCores, uniform + "--workers 2 --clients 128", "Workers/memnic/one"},
	)
	for _, keys := range [][2]string{{"one-key", "--scale 1 --records 1"}, {"zipf", "--scale 200000"}, {"uniform", "--scale 200000 --zipf 0"}} {
		name, args := "Scheduler/local/"+keys[0], "micro --workers 1 --writes 100 --rtt 3us --clients 64 "+keys[1]
		cases = append(cases,
			workloadCase{name + "/off", localOneCore, args + " --scheduler=false", ""},
			workloadCase{name + "/on", localOneCore, args, name + "/off"},
		)
	}
	const skewedUpdates = "micro --workers 2 --writes 100 --scale 200000 --api update --clients "
	return append(cases,
		workloadCase{"Gates/memnic/few", memnicAllCores, skewedUpdates + "64", ""},
		workloadCase{"Gates/memnic/many", memnicAllCores, skewedUpdates + "1000", "Gates/memnic/few"},
	)
}

// workloadBenchmarks returns the cases that were asked for, and their bases.
func (s *suite) workloadBenchmarks() (benchmarks []benchmark) {
	cases := workloadCases()
	for _, c := range cases {
		if slices.ContainsFunc(cases, func(o workloadCase) bool { return s.only.MatchString(o.name) && (o == c || o.base == c.name) }) {
			benchmarks = append(benchmarks, benchmark{c.name, func(ctx context.Context, b *build) (string, error) { return s.runCase(ctx, b, c) }})
		}
	}
	return benchmarks
}

func (s *suite) runCase(ctx context.Context, b *build, c workloadCase) (string, error) {
	var program point.Program
	args := strings.Fields(c.args)
	oneCore := []string{"taskset", "-c", strconv.Itoa(s.cpus[len(s.cpus)-1])}
	switch c.bed {
	case memnic, distantMemnic, memnicAllCores:
		program, args = point.Program{s.memnic, "--rtt", "3000"}, append(args, "--fabric", "verbs")
		if c.bed == distantMemnic {
			program[2] = "20000"
		}
		if c.bed != memnicAllCores {
			program, args = append(program, oneCore...), append(args, "--node-cpus", strconv.Itoa(s.cpus[0]))
		}
	case localOneCore:
		program = oneCore
	case localDisk:
		dir, err := os.MkdirTemp(s.scratch, "store-")
		if err != nil {
			return "", err
		}
		defer os.RemoveAll(dir)
		args = append(args, "--dir", dir)
	case tcp:
		args = append(args, "--fabric", "tcp")
	}
	report, err := s.measure(append(program, filepath.Join(b.dir, "hdtx")), ctx, point.Point{Args: args, Warmup: s.duration / 2, Duration: s.duration})
	if err != nil {
		return "", err
	}
	b.rates[c.name] = report.CommittedPerSec
	return resultLines(c.name, report, b.rates[c.base]), nil
}

func resultLines(name string, r *bench.Report, baseRate float64) string {
	text := fmt.Sprintf("pkg: hdtx bench\nBenchmark%s %d %.0f commits/s", name, r.Committed, r.CommittedPerSec)
	if baseRate > 0 {
		text += fmt.Sprintf(" %.1f %%-of-base", 100*r.CommittedPerSec/baseRate)
	}
	each := r.PerCommit
	return text + fmt.Sprintf(" %.0f p50-ns %.0f p99-ns %.3f rounds/op %.2f requests/op %.2f atomics/op %.0f wire-B/op %.4f allocs/op\n",
		1e3*r.Latency.P50, 1e3*r.Latency.P99, each.Rounds, each.Requests, each.Atomics, each.Bytes, each.Allocs)
}
