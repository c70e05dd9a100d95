package main

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hdtx/hdtx/bench"
	"github.com/hdtx/hdtx/bench/point"
)

// fakeSuite has two builds that commit 1,000 a second, or 250 with three replicas, and fail with eight nodes.
func fakeSuite(t *testing.T, only string) (s *suite, commands *[]string) {
	s, commands = &suite{only: regexp.MustCompile(only), duration: time.Second, memnic: "memnic", scratch: t.TempDir(), cpus: []int{2, 5}, log: io.Discard}, new([]string)
	for _, name := range []string{"base", "new"} {
		dir := filepath.Join(s.scratch, name)
		if err := errors.Join(os.Mkdir(dir, 0o700), os.WriteFile(filepath.Join(dir, "compute.test"), nil, 0o600)); err != nil {
			t.Fatal(err)
		}
		s.builds = append(s.builds, &build{dir: dir, results: &strings.Builder{}})
	}
	s.measure = func(program point.Program, _ context.Context, p point.Point) (*bench.Report, error) {
		command := strings.ReplaceAll(strings.Join(slices.Concat(program, p.Args), " "), s.scratch+"/", "")
		*commands = append(*commands, command)
		switch {
		case strings.Contains(command, "--nodes 8"):
			return nil, errors.New("planted")
		case strings.Contains(command, "--replicas 3"):
			return &bench.Report{Rates: bench.Rates{Committed: 250, CommittedPerSec: 250}}, nil
		}
		return &bench.Report{Rates: bench.Rates{Committed: 1000, CommittedPerSec: 1000}}, nil
	}
	s.output = func(_ point.Program, _ context.Context, args ...string) ([]byte, error) {
		if args[0] == "-test.list" {
			return []byte("BenchmarkOpen\nBenchmarkGrowth\n"), nil
		}
		return []byte(strings.Trim(args[3], "^$") + " 1 5 ns/op\n"), nil
	}
	return s, commands
}

func TestBuildsAlternateAndACliffBringsItsBase(t *testing.T) {
	s, commands := fakeSuite(t, "TATP.*3-replicas")
	if err := s.run(t.Context(), 2); err != nil {
		t.Fatal(err)
	}
	var order []string
	for _, command := range *commands {
		order = append(order, regexp.MustCompile(`(\w+)/hdtx`).FindStringSubmatch(command)[1])
	}
	if got := strings.Join(order, " "); got != "base new base new new base new base" {
		t.Errorf("the order was %s", got)
	}
	if first := (*commands)[0]; !strings.HasPrefix(first, "memnic --rtt 3000 taskset -c 5 base/hdtx tatp") || !strings.HasSuffix(first, "--node-cpus 2") {
		t.Errorf("ran %s", first)
	}
	if results := s.builds[1].results.(*strings.Builder).String(); strings.Count(results, "3-replicas 250 250 commits/s 25.0 %-of-base") != 2 {
		t.Errorf("results:\n%s", results)
	}
}

func TestAFailureIsReportedAndTheRestRuns(t *testing.T) {
	s, _ := fakeSuite(t, "SmallBank|compute/Open")
	if err := s.run(t.Context(), 1); err == nil || !strings.Contains(err.Error(), "SmallBank/memnic/cliff/8-nodes (new): planted") {
		t.Errorf("got %v", err)
	}
	results := s.builds[0].results.(*strings.Builder).String()
	for name, want := range map[string]bool{"8-nodes": false, "1000-clients": true, "BenchmarkOpen": true, "BenchmarkGrowth": false} {
		if strings.Contains(results, name) != want {
			t.Errorf("%s is in the results: %v\n%s", name, !want, results)
		}
	}
}

func TestAPatternThatMatchesNothingIsAnError(t *testing.T) {
	if s, _ := fakeSuite(t, "nothing"); s.run(t.Context(), 1) == nil {
		t.Error("no error")
	}
}
