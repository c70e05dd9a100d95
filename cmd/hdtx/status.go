package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/doctor"
)

func init() { register(newStatusCommand) }

const clearScreen = "\x1b[H\x1b[2J"

type statusFlags struct {
	etcd        *etcdFlags
	secretFile  string
	json, watch bool
	interval    time.Duration
}

func newStatusCommand(*app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show a cluster's members, replicas, memory and locks",
		Long: `Show a cluster's members, replicas, memory, pending releases and most contended locks. It only
reads, and does not join the cluster. The exit code is 4 if a partition is unavailable, no memory
node can be read from here, or etcd was rolled back.`,
		Example: `  hdtx status --etcd http://127.0.0.1:2379 --secret-file secret
  hdtx status --config /etc/hdtx/hdtx.yaml --watch`,
		Args: cobra.NoArgs,
	}
	flags := cmd.Flags()
	f := &statusFlags{etcd: addEtcdFlags(flags)}
	addSecretFlag(flags, &f.secretFile)
	flags.BoolVar(&f.json, "json", false, "report as one JSON object, with every partition's placement")
	flags.BoolVar(&f.watch, "watch", false, "report again and again, until interrupted")
	durationFlag(flags, &f.interval, "interval", 2*time.Second, "pause between the reports of --watch")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error { return f.run(cmd) }
	return cmd
}

func (f *statusFlags) run(cmd *cobra.Command) (err error) {
	if f.interval == 0 {
		return usageErrorf("--interval must be above zero")
	}
	secret, err := readClusterSecret(f.secretFile)
	if err != nil {
		return err
	}
	c, err := f.etcd.connect()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, c.Close()) }()
	for ctx := cmd.Context(); ; {
		err := f.report(cmd, c, secret)
		switch {
		case !f.watch:
			return err
		case ctx.Err() != nil:
			return nil
		case err != nil && exitCode(ctx, err) != exitUnavailable:
			return err
		case err != nil: // An outage is what one watches for.
			cmd.PrintErrln("hdtx:", err)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(f.interval):
		}
	}
}

func (f *statusFlags) report(cmd *cobra.Command, c *cluster.Cluster, secret string) error {
	ctx, out := cmd.Context(), cmd.OutOrStdout()
	status, err := observe(ctx, c, secret)
	if err != nil {
		return err
	}
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case f.json:
		err = json.NewEncoder(out).Encode(status)
	case f.watch && isTerminal(out):
		_, err = io.WriteString(out, clearScreen+statusText(status))
	default:
		_, err = io.WriteString(out, statusText(status))
	}
	if err == nil && status.Behind() {
		return withExitCode(exitUnavailable, errors.New("etcd is at an earlier epoch than the memory nodes, so no compute node can join"))
	}
	if err == nil && status.Unavailable > 0 {
		return withExitCode(exitUnavailable, fmt.Errorf("%d partitions are unavailable", status.Unavailable))
	}
	if err == nil && status.OutOfReach() {
		return withExitCode(exitUnavailable, errors.New("no memory node can be read from here: run hdtx doctor"))
	}
	return err
}

// observe looks again if the epoch changed meanwhile, which would pass for a rollback of etcd.
func observe(ctx context.Context, c *cluster.Cluster, secret string) (status *doctor.Status, _ error) {
	for {
		view, err := formedView(ctx, c)
		if err != nil || status != nil && status.Epoch == view.State.Config.Epoch {
			return status, err
		}
		if status = doctor.Observe(ctx, view, secret); !status.Behind() {
			return status, nil
		}
	}
}

func statusText(s *doctor.Status) string {
	var text strings.Builder
	t := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	phase := "active"
	if !s.Active {
		phase = "not active yet"
	}
	fmt.Fprintf(t, "Epoch\t%d, %s; fabric %s, durability %s, replicas %d\n", s.Epoch, phase, s.Fabric, s.Durability, s.Replicas)
	fmt.Fprintf(t, "Partitions\t%d of %s: %d unavailable, %d degraded, %d building\n",
		len(s.Placement), humanize.IBytes(s.PartitionBytes), s.Unavailable, s.Degraded, s.Building)
	touched := humanize.IBytes(s.TouchedBytes)
	if s.OutOfReach() {
		touched = "an unknown part"
	}
	fmt.Fprintf(t, "Memory\t%s of %s touched\n", touched, humanize.IBytes(s.PoolBytes))
	if s.Undecided > 0 {
		fmt.Fprintf(t, "Undecided\t%d commits await a memory node\n", s.Undecided)
	}
	fmt.Fprintln(t, "\nMEMORY NODE\tID\tSTATE\tSIZE\tCOPIES\tPRIMARY\tWORKERS\tPENDING RELEASES\tHELD LOCKS")
	for _, n := range s.MemoryNodes {
		fmt.Fprintf(t, "%s\t%s\t%s\t%s\t%d\t%d\t%d\t%d\t%d\n", printable(n.Addr), printable(n.ID), n.State,
			humanize.IBytes(n.Bytes), n.Copies, n.Primaries, n.Workers, n.PendingReleases, n.HeldLocks)
	}
	for _, n := range s.MemoryNodes {
		if n.Error != "" {
			fmt.Fprintln(t, printable(n.Addr+": "+n.Error))
		}
	}
	if len(s.ComputeNodes) == 0 {
		fmt.Fprintln(t, "\nNo compute node is running, so failures are not noticed or repaired.")
	} else {
		fmt.Fprintln(t, "\nCOMPUTE NODE\tPID\tID\tALIVE\tWORKERS\tCANNOT REACH")
	}
	for _, n := range s.ComputeNodes {
		fmt.Fprintf(t, "%s\t%d\t%s\t%t\t%d\t%s\n", printable(n.Host), n.PID, printable(n.ID), n.Alive, n.Workers, printable(strings.Join(n.Unreachable, " ")))
	}
	if len(s.Locks) > 0 {
		fmt.Fprintln(t, "\nCONTENDED LOCK\tWORD\tNORMAL QUEUE\tPRIORITY QUEUE\tPINS")
	}
	for _, l := range s.Locks {
		fmt.Fprintf(t, "%s\t%d\t%d\t%d\t%d\n", printable(l.Node), l.Word, l.Normal, l.Priority, l.Pins)
	}
	_ = t.Flush() // A strings.Builder does not fail.
	return text.String()
}

// printable keeps text that came from elsewhere from steering a terminal or breaking a table.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, text)
}
