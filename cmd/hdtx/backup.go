package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/backup"
)

func init() {
	register(newBackupCommand)
	register(newRestoreCommand)
}

func newBackupCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "backup FILE",
		Short: "Write all tables, as of one instant, to a new file",
		Long: `Write all tables, as of one instant, to a new file.

Transactions that write wait while the tables are read, on every compute node, and then go on.
The pause grows with the amount of data. Transactions that only read are not held up.`,
		Example: `  hdtx backup --etcd http://127.0.0.1:2379 --secret-file secret monday.hdtx
  hdtx backup --dir data monday.hdtx`,
		Args: oneArgument,
	}
	store := addStoreFlags(cmd.Flags())
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return store.use(cmd.Context(), a.quietLog(cmd), false, func(db *compute.DB) error {
			bar := newProgress(cmd.ErrOrStderr())
			summary, err := backup.Save(cmd.Context(), db, args[0], bar.show)
			if bar.clear(); err != nil {
				return err
			}
			return printSummary(cmd, "Wrote", args[0], summary)
		})
	}
	return cmd
}

func newRestoreCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "restore FILE",
		Short: "Load a backup into a cluster or an embedded store",
		Long: `Load a backup into a cluster or an embedded store of any shape. The whole file is verified
before the store is opened. Tables that are not in the backup are left alone.

A restore is not one transaction, so keep clients away until it has ended. --replace refuses a
cluster that has a compute node, such as hdtx serve.`,
		Example: `  hdtx restore --dir data monday.hdtx
  hdtx restore --etcd http://127.0.0.1:2379 --secret-file secret --replace monday.hdtx
  hdtx restore --verify-only monday.hdtx`,
		Args: oneArgument,
	}
	store := addStoreFlags(cmd.Flags())
	replace := cmd.Flags().Bool("replace", false, "first drop the tables that the backup also has")
	verifyOnly := cmd.Flags().Bool("verify-only", false, "verify the file, and open no store")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		file, err := os.Open(args[0])
		if err != nil {
			return err
		}
		defer file.Close()
		info, err := file.Stat()
		if err != nil {
			return err
		}
		if !info.Mode().IsRegular() {
			return usageErrorf("%s is not a regular file: a backup is read twice", args[0])
		}
		bar, done := newProgress(cmd.ErrOrStderr()), "Verified"
		verified, err := backup.Verify(cmd.Context(), file, info.Size(), bar.show)
		if err == nil && !*verifyOnly && *replace && store.etcd.given() {
			err = checkAlone(cmd.Context(), store.etcd)
		}
		if err == nil && !*verifyOnly {
			done, err = "Restored", store.use(cmd.Context(), a.quietLog(cmd), true, func(db *compute.DB) error {
				return verified.Restore(cmd.Context(), db, *replace, bar.show)
			})
		}
		switch bar.clear(); {
		case errors.Is(err, backup.ErrDamaged):
			return withExitCode(exitCheckFailed, fmt.Errorf("%s: %w", args[0], err))
		case errors.Is(err, compute.ErrTableExists) && !*replace:
			return fmt.Errorf("%w; --replace drops it first", err)
		case err != nil:
			return err
		}
		return printSummary(cmd, done, args[0], verified.Summary)
	}
	return cmd
}

// checkAlone refuses a cluster that is in use. A client such as hdtx serve makes a dropped
// table again, which would fail the restore after the old contents have gone.
func checkAlone(ctx context.Context, etcd *etcdFlags) error {
	view, err := etcd.view(ctx)
	if err != nil {
		return err
	}
	for _, m := range view.Members {
		if m.Alive {
			return fmt.Errorf("--replace needs the cluster to itself, and process %d on %q is a compute node: stop it, and all that hdtx status shows as alive", m.PID, m.Host)
		}
	}
	return nil
}

func printSummary(cmd *cobra.Command, done, path string, s backup.Summary) error {
	_, err := fmt.Fprintf(cmd.OutOrStdout(), "%s %s: tables %d, records %d, %s\n", done, path, len(s.Tables), s.Records, humanize.IBytes(uint64(s.Bytes)))
	return err
}
