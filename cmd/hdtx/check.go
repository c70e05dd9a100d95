package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/hdtx/hdtx/compute"
)

func init() { register(newCheckCommand) }

func newCheckCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "check",
		Short: "Verify a store, and repair it from good replicas",
		Long: `Verify every checksum, every index, the allocator and the agreement of replicas. What is wrong
on one replica is rewritten from another. Transactions can go on meanwhile.

The exit code is 3 if a problem remains, 4 if partitions are unavailable, and 0 if all is well
or has been repaired.`,
		Example: `  hdtx check --dir data
  hdtx check --etcd http://127.0.0.1:2379 --secret-file secret --json`,
		Args: cobra.NoArgs,
	}
	store := addStoreFlags(cmd.Flags())
	asJSON := cmd.Flags().Bool("json", false, "report as one JSON object")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return store.use(cmd.Context(), a.quietLog(cmd), false, func(db *compute.DB) error {
			report, err := db.Check(cmd.Context())
			if err != nil {
				return err
			}
			if *asJSON {
				report.Repaired, report.Problems = append([]string{}, report.Repaired...), append([]string{}, report.Problems...)
				err = json.NewEncoder(cmd.OutOrStdout()).Encode(report)
			} else {
				err = writeCheck(cmd.OutOrStdout(), report)
			}
			if len(report.Problems) > 0 {
				return errors.Join(checkFailure(cmd.Context(), store.etcd), err)
			}
			return err
		})
	}
	return cmd
}

// checkFailure tells data that is only out of reach from data that is damaged.
func checkFailure(ctx context.Context, etcd *etcdFlags) error {
	if etcd.given() {
		state, err := etcd.state(ctx)
		if err != nil {
			return err
		}
		if down := state.Config.Health().Unavailable; down > 0 {
			return withExitCode(exitUnavailable, fmt.Errorf("%d partitions are unavailable: restart their memory nodes, and check again", down))
		}
	}
	return withExitCode(exitCheckFailed, errors.New("the check found problems that it cannot repair"))
}

func writeCheck(to io.Writer, report compute.CheckReport) error {
	var text strings.Builder
	for _, finding := range report.Repaired {
		fmt.Fprintln(&text, "repaired:", finding)
	}
	for _, finding := range report.Problems {
		fmt.Fprintln(&text, "problem: ", finding)
	}
	fmt.Fprintf(&text, "Checked: tables %d, records %d, %s of %s in use; repairs %d, problems %d\n", report.Tables, report.Records,
		humanize.IBytes(report.UsedBytes), humanize.IBytes(report.PoolBytes), len(report.Repaired), len(report.Problems))
	_, err := io.WriteString(to, text.String())
	return err
}
