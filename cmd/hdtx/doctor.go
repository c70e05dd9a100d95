package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/doctor"
)

func init() { register(newDoctorCommand) }

type doctorFlags struct {
	etcd                    *etcdFlags
	secretFile, fabric, dir string
	durability              compute.Durability
	json                    bool
}

func newDoctorCommand(*app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check this host and its way to a cluster, and say how to fix what is wrong",
		Long: `Check RDMA on this host, a memory node's directory, etcd, and the way to each memory node.
It changes nothing. The exit code is 3 if something that the settings or the cluster need has failed.`,
		Example: `  hdtx doctor --fabric verbs --dir /var/lib/hdtx
  hdtx doctor --etcd http://192.0.2.1:2379 --secret-file /etc/hdtx/secret`,
		Args: cobra.NoArgs,
	}
	flags := cmd.Flags()
	f := &doctorFlags{etcd: addEtcdFlags(flags)}
	addSecretFlag(flags, &f.secretFile)
	choiceFlag(flags, &f.fabric, "fabric", "", "the fabric to check for (default: the cluster's)", "tcp", "verbs")
	flags.StringVar(&f.dir, "dir", "", "`directory` for a memory node's files")
	choiceFlag(flags, &f.durability, "durability", compute.Disk, "the durability to check --dir for", durabilities...)
	flags.BoolVar(&f.json, "json", false, "report as a JSON array")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		findings, err := f.examine(cmd.Context())
		if err != nil {
			return err
		}
		if f.json {
			err = json.NewEncoder(cmd.OutOrStdout()).Encode(findings)
		} else {
			err = writeFindings(cmd.OutOrStdout(), findings)
		}
		if slices.ContainsFunc(findings, func(f doctor.Finding) bool { return f.Level == doctor.Failure }) {
			return withExitCode(exitCheckFailed, errors.Join(err, errors.New("some checks failed")))
		}
		return err
	}
	return cmd
}

func (f *doctorFlags) examine(ctx context.Context) ([]doctor.Finding, error) {
	if f.durability == compute.Pmem && f.dir == "" {
		return nil, usageErrorf("--durability pmem needs --dir")
	}
	secret, err := readClusterSecret(f.secretFile)
	if err != nil {
		return nil, err
	}
	if _, err := f.etcd.config(); err != nil {
		return nil, err
	}
	needsRDMA := f.fabric == "verbs"
	var findings []doctor.Finding
	if f.dir != "" {
		findings = doctor.Directory(f.dir, f.durability == compute.Pmem)
	}
	if f.etcd.given() {
		endpoints := strings.Join(f.etcd.endpoints, ",")
		if view, err := f.etcd.view(ctx); err != nil {
			findings = append(findings, doctor.Finding{Check: "etcd", Level: doctor.Failure, Detail: err.Error(),
				Fix: "on its servers: systemctl start etcd; then here: etcdctl --endpoints " + endpoints + " endpoint health"})
		} else {
			findings = append(findings, doctor.Finding{Check: "etcd", Level: doctor.OK, Detail: endpoints + " answers"})
			findings = append(findings, doctor.Cluster(ctx, view, secret)...)
			needsRDMA = needsRDMA || view.State != nil && view.State.Fabric == "verbs" ||
				slices.ContainsFunc(view.Nodes, func(r cluster.Registration) bool { return r.Info.Fabric == "verbs" })
		}
	}
	return append(doctor.RDMA(needsRDMA), findings...), ctx.Err()
}

func writeFindings(to io.Writer, findings []doctor.Finding) error {
	table := tabwriter.NewWriter(to, 0, 0, 2, ' ', 0)
	for _, f := range findings {
		fmt.Fprintf(table, "%s\t%s\t%s\n", f.Level, printable(f.Check), printable(f.Detail))
		if f.Fix != "" {
			fmt.Fprintf(table, "\t\tfix: %s\n", printable(f.Fix))
		}
	}
	return table.Flush()
}
