// Command suite runs the speed suite on one or more builds in turn, and writes each build's results in
// Go's benchmark format. "make bench" prepares the builds, runs it and compares the results.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hdtx/hdtx/bench"
	"github.com/hdtx/hdtx/bench/point"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	if err := run(ctx); err != nil {
		fmt.Fprintln(os.Stderr, "suite:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context) (err error) {
	s := &suite{only: regexp.MustCompile(""), log: os.Stderr, measure: point.Program.Measure, output: point.Program.Output}
	flag.Func("only", "run only the benchmarks whose name matches this `regexp`", func(text string) (err error) {
		s.only, err = regexp.Compile(text)
		return err
	})
	count := flag.Int("count", 1, "runs of each benchmark")
	flag.DurationVar(&s.duration, "duration", 2*time.Second, "how long to measure, after a warm-up half as long")
	flag.StringVar(&s.memnic, "memnic", "scripts/memnic/memnic", "the memnic `script`")
	flag.StringVar(&s.scratch, "scratch", os.TempDir(), "`directory` for disk stores")
	flag.Usage = func() {
		fmt.Fprintln(os.Stderr, "usage: suite [FLAG...] BUILD...\nA BUILD is a directory with hdtx and PACKAGE.test files. Its results go to BUILD.txt.")
		flag.PrintDefaults()
	}
	if flag.Parse(); flag.NArg() == 0 || *count < 1 || s.duration <= 0 {
		return errors.New("want at least one build, and a count and a duration above 0")
	}
	if s.cpus, err = usableCPUs(); err != nil {
		return err
	}
	for _, dir := range flag.Args() {
		results, err := os.Create(filepath.Clean(dir) + ".txt")
		if err != nil {
			return err
		}
		defer results.Close()
		s.builds = append(s.builds, &build{dir: dir, results: results})
	}
	return s.run(ctx, *count)
}

func usableCPUs() (cpus []int, err error) {
	var set unix.CPUSet
	if err := unix.SchedGetaffinity(0, &set); err != nil {
		return nil, err
	}
	for cpu := 0; len(cpus) < set.Count(); cpu++ {
		if set.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus, nil
}

type suite struct {
	only            *regexp.Regexp
	duration        time.Duration
	memnic, scratch string
	cpus            []int
	builds          []*build
	log             io.Writer
	measure         func(point.Program, context.Context, point.Point) (*bench.Report, error)
	output          func(point.Program, context.Context, ...string) ([]byte, error)
}

type build struct {
	dir     string
	results io.Writer
	// rates holds this round's commits a second, by benchmark.
	rates map[string]float64
}

// benchmark returns its results on a build as lines in Go's benchmark format.
type benchmark struct {
	name string
	run  func(context.Context, *build) (string, error)
}

// run goes on after a benchmark that fails, and returns the errors of all such.
func (s *suite) run(ctx context.Context, rounds int) error {
	inPackages, err := s.packageBenchmarks(ctx)
	if err != nil {
		return err
	}
	benchmarks := append(s.workloadBenchmarks(), inPackages...)
	if len(benchmarks) == 0 {
		return fmt.Errorf("no benchmark's name matches %q", s.only)
	}
	var failures []error
	order := slices.Clone(s.builds)
	for round := range rounds {
		for _, b := range s.builds {
			b.rates = map[string]float64{}
		}
		for i, bm := range benchmarks {
			for _, b := range order {
				fmt.Fprintf(s.log, "round %d of %d, %d of %d: %s (%s)\n", round+1, rounds, i+1, len(benchmarks), bm.name, filepath.Base(b.dir))
				lines, err := bm.run(ctx, b)
				if ctx.Err() != nil {
					return errors.Join(append(failures, errors.New("interrupted"))...)
				}
				if err != nil {
					failures = append(failures, fmt.Errorf("%s (%s): %w", bm.name, filepath.Base(b.dir), err))
				} else if _, err := io.WriteString(b.results, lines); err != nil {
					return err
				}
			}
		}
		slices.Reverse(order) // so that no build always follows the other
	}
	return errors.Join(failures...)
}
