package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"github.com/hdtx/hdtx/bench"
	"github.com/hdtx/hdtx/bench/paper"
	"github.com/hdtx/hdtx/bench/point"
	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/layout"
)

const (
	paperRTT     = 500 * time.Microsecond
	paperThreads = 16
)

// passedOn are the flags of bench that every run of the experiments is given. They set the others themselves.
var passedOn = []string{"seed", "node-cpus", "failure-timeout"}

func newPaperCommand() *cobra.Command {
	var c paper.Config
	cmd := &cobra.Command{
		Use:   "paper",
		Short: "Repeat the experiments of the HDTX paper, and write a report",
		Long: `Repeat the experiments of the HDTX paper, and write report.html, results.json and results.csv.

Each point is an "hdtx bench" of its own, on memory nodes that are thrown away. The files are
rewritten after every point, so a failure or an interrupt loses none that has finished.

Experiments:
  ` + strings.Join(paper.Names(), "\n  "),
		Example: `  hdtx bench paper
  hdtx bench paper --only tpcc,priority --rtt 1ms --duration 5s --out results`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := completePaperConfig(cmd, &c); err != nil {
				return err
			}
			return runPaper(cmd, c)
		},
	}
	flags := cmd.Flags()
	flags.StringSliceVar(&c.Only, "only", nil, "run only these `experiments`")
	flags.Lookup("only").Annotations = map[string][]string{choicesAnnotation: paper.Names()}
	flags.StringVar(&c.Dir, "out", "", "`directory` for the three files, which are replaced (default: paper-DATE-TIME)")
	choiceFlag(flags, &c.Fabric, "fabric", "local", "how memory nodes are reached", "local", "tcp", "verbs")
	durationFlag(flags, &c.RTT, "rtt", paperRTT, "modelled round trip of the local fabric")
	durationFlag(flags, &c.Duration, "duration", time.Second, "how long to measure each point")
	durationFlag(flags, &c.Warmup, "warmup", 300*time.Millisecond, "how long to run before that")
	rangeFlag(flags, &c.Workers, "workers", 0, 1, layout.MaxWorkers, "goroutines that talk to memory nodes (default: one a CPU on local, else half; at most 16)")
	choiceFlag(flags, &c.Chains, "release", string(compute.ReleaseEmulated), "who runs the chains of the offload experiment",
		string(compute.ReleaseEmulated), string(compute.ReleaseNIC))
	cmd.SetHelpFunc(func(cmd *cobra.Command, args []string) {
		visitUnusedFlags(cmd, func(flag *pflag.Flag) { flag.Hidden = true })
		cmd.Parent().HelpFunc()(cmd, args)
	})
	return cmd
}

// visitUnusedFlags visits the flags that paper inherits from bench and has no use for.
func visitUnusedFlags(cmd *cobra.Command, visit func(*pflag.Flag)) {
	cmd.Parent().PersistentFlags().VisitAll(func(flag *pflag.Flag) {
		if cmd.InheritedFlags().Lookup(flag.Name) == flag && !slices.Contains(passedOn, flag.Name) {
			visit(flag)
		}
	})
}

func completePaperConfig(cmd *cobra.Command, c *paper.Config) (err error) {
	visitUnusedFlags(cmd, func(flag *pflag.Flag) {
		if flag.Changed {
			err = usageErrorf("--%s does not apply to bench paper, whose experiments set up their own stores and clients", flag.Name)
		}
	})
	for _, name := range c.Only {
		if !slices.Contains(paper.Names(), name) {
			err = usageErrorf("--only: no experiment is named %q; want some of %s", name, strings.Join(paper.Names(), ", "))
		}
	}
	flags, local := cmd.Flags(), c.Fabric == "local"
	switch {
	case err != nil:
		return err
	case c.Duration == 0:
		return usageErrorf("--duration must be more than 0")
	case !local && flags.Changed("rtt"):
		return usageErrorf("--rtt is only for the local fabric")
	case local && flags.Changed("node-cpus"):
		return usageErrorf("--node-cpus needs --fabric tcp or verbs")
	}
	for _, name := range passedOn {
		if flag := flags.Lookup(name); flag.Changed {
			c.Flags = append(c.Flags, "--"+name, flag.Value.String())
		}
	}
	c.Version, c.Started, c.Cores = version(), time.Now(), runtime.GOMAXPROCS(0)
	var system unix.Sysinfo_t
	if err := unix.Sysinfo(&system); err != nil {
		return err
	}
	c.Load = float64(system.Loads[0]) / (1 << unix.SI_LOAD_SHIFT)
	c.Dir = cmp.Or(c.Dir, c.Started.Format("paper-20060102-150405"))
	forWorkers := c.Cores
	if !local { // The memory nodes need cores too.
		c.RTT, forWorkers = 0, max(c.Cores/2, 1)
	}
	c.Workers = cmp.Or(c.Workers, min(forWorkers, paperThreads))
	return nil
}

func runPaper(cmd *cobra.Command, c paper.Config) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	bar, shown := newProgress(cmd.ErrOrStderr()), ""
	if c.Busy() {
		cmd.PrintErrf("The machine is busy, with a load average of %.1f on %d cores. Timings and their verdicts cannot be trusted.\n", c.Load, c.Cores)
	}
	c.Measure = point.Program{self}.Measure
	c.Progress = func(experiment string, done float64) {
		if bar.show(experiment, done); experiment != shown && !isTerminal(cmd.ErrOrStderr()) {
			cmd.PrintErrf("%3.0f%% %s\n", 100*done, experiment)
		}
		shown = experiment
	}
	comparisons, err := paper.Reproduce(cmd.Context(), c)
	bar.clear()
	if shown == "" { // Only the first save comes before the first point.
		return usageErrorf("--out: %w", err)
	}
	if errors.Is(err, bench.ErrInconsistent) {
		err = withExitCode(exitCheckFailed, err)
	}
	return errors.Join(err, writeComparisons(cmd.OutOrStdout(), comparisons, filepath.Join(c.Dir, paper.HTMLFile)))
}

func writeComparisons(to io.Writer, comparisons []paper.Comparison, report string) error {
	table := tabwriter.NewWriter(to, 0, 0, 2, ' ', 0)
	for i, c := range comparisons {
		if i == 0 {
			fmt.Fprintln(table, "experiment\tfigure\tpaper\there\twith scheduler\tverdict")
		}
		if caveat := c.Caveat(); caveat != "" {
			c.Verdict += ", " + caveat
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\n", c.Experiment, c.Figure, c.Paper, c.Here, c.WithScheduler, c.Verdict)
	}
	fmt.Fprintln(table, "The report is", report)
	return table.Flush()
}
