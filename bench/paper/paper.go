// Package paper repeats the experiments of the HDTX paper, and reports each result beside the paper's.
package paper

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/hdtx/hdtx/bench"
	"github.com/hdtx/hdtx/bench/point"
)

// Setup is what all the runs have in common.
type Setup struct {
	Version string    `json:"version"`
	Started time.Time `json:"started"`
	Fabric  string    `json:"fabric"`
	// RTT is the modelled round trip of the local fabric.
	RTT      time.Duration `json:"rtt_ns"`
	Cores    int           `json:"cores"`
	Workers  int           `json:"workers"`
	Warmup   time.Duration `json:"warmup_ns"`
	Duration time.Duration `json:"duration_ns"`
	// Load is the machine's load average at the start.
	Load float64 `json:"load"`
	// Chains is the --release of the runs that use chains.
	Chains string `json:"chains"`
	// Flags are added to each command.
	Flags []string `json:"flags,omitempty"`
}

// Busy reports whether other work kept the machine from giving true timings.
func (s Setup) Busy() bool { return s.Load > float64(s.Cores)/2 }

// Config describes a series of experiments.
type Config struct {
	Setup
	// Only names the experiments to run, among [Names]. Empty means all.
	Only []string
	// Dir is made if need be, and gets the three files. Each is replaced after every run.
	Dir     string
	Measure func(context.Context, point.Point) (*bench.Report, error)
	// Progress is told of each experiment, and the fraction of all runs that is done.
	Progress func(experiment string, done float64)
}

// Run is the outcome of one command: a report or an error.
type Run struct {
	Command string        `json:"command"`
	Report  *bench.Report `json:"report,omitempty"`
	Error   string        `json:"error,omitempty"`
	point   point.Point
}

// study holds the runs so far.
type study struct {
	Setup
	grids    []grid
	runs     []*Run
	failures []error
}

// grid is an experiment's view of the runs.
type grid struct {
	*experiment
	study *study
}

// Reproduce runs the experiments and writes the files. It goes on after a run that fails, and then
// returns the errors of all such. It returns the comparisons even then, and when ctx ends.
func Reproduce(ctx context.Context, c Config) ([]Comparison, error) {
	s := &study{Setup: c.Setup}
	for i, e := range experiments {
		if len(c.Only) == 0 || slices.Contains(c.Only, e.name) {
			s.grids = append(s.grids, grid{&experiments[i], s})
		}
	}
	if err := s.save(c.Dir); err != nil {
		return nil, err
	}
	err := s.measureAll(ctx, &c)
	return s.comparisons(), errors.Join(append(s.failures, err)...)
}

func (s *study) measureAll(ctx context.Context, c *Config) error {
	for _, g := range s.grids {
		// Which runs need a probe depends on their results.
		for _, plan := range []func() []point.Point{g.points, g.probes} {
			for _, p := range plan() {
				if s.find(p) != nil {
					continue
				}
				c.Progress(g.name, float64(len(s.runs))/float64(len(s.runs)+s.pending()))
				report, err := c.Measure(ctx, p)
				if err != nil && ctx.Err() != nil {
					return ctx.Err()
				}
				run := &Run{Command: p.String(), Report: report, point: p}
				if err != nil {
					run.Error = err.Error()
					s.failures = append(s.failures, fmt.Errorf("%s: %w", p, err))
				}
				s.runs = append(s.runs, run)
				if err := s.save(c.Dir); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// pending counts the runs that are known to be still to come.
func (s *study) pending() int {
	commands := map[string]bool{}
	for _, g := range s.grids {
		for _, p := range append(g.points(), g.probes()...) {
			if s.find(p) == nil {
				commands[p.String()] = true
			}
		}
	}
	return len(commands)
}

func (s *study) find(p point.Point) *Run {
	for _, run := range s.runs {
		if slices.Equal(run.point.Args, p.Args) {
			return run
		}
	}
	return nil
}

func (s *study) point(at step, of system, rtt time.Duration) point.Point {
	args := strings.Fields(at.args + " " + of.flags)
	if of.chains {
		args = append(args, "--release", s.Chains)
	}
	args = append(args, "--fabric", s.Fabric, "--workers", strconv.Itoa(cmp.Or(at.workers, s.Workers)))
	if rtt > 0 {
		args = append(args, "--rtt", strings.ReplaceAll(rtt.String(), "µ", "u"))
	}
	return point.Point{Args: append(args, s.Flags...), Warmup: s.Warmup, Duration: s.Duration}
}

func (g grid) points() (points []point.Point) {
	for _, at := range g.steps {
		for _, of := range g.systems {
			points = append(points, g.study.point(at, of, g.study.RTT))
		}
	}
	return points
}

// probes repeat the runs that claims rest on at twice the round trip. A polling worker always looks busy,
// so only a rate that does not fall with the round trip shows that the processor is the limit.
func (g grid) probes() (points []point.Point) {
	for _, c := range g.claims {
		if at, ok := g.stepOf(c); ok && g.study.RTT > 0 {
			points = append(points, g.study.point(at, c.of, 2*g.study.RTT), g.study.point(at, c.against, 2*g.study.RTT))
		}
	}
	return points
}

func (g grid) run(at step, of system) *Run { return g.study.find(g.study.point(at, of, g.study.RTT)) }

// ratio is NaN unless both runs have the figure.
func (g grid) ratio(m metric, at step, of, against system) float64 {
	return m.value(g.run(at, of)) / m.value(g.run(at, against))
}
