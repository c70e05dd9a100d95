package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"go.uber.org/zap"

	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/placement"
)

func init() { register(newDrainCommand) }

func newDrainCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "drain NODE",
		Short: "Move a memory node's data to the others, so that it can be removed",
		Long: `Move a memory node's data to the others, and wait until it has left the cluster. NODE is its
address or its ID. Compute nodes do the copying, so one must be running. The request stands
if this command is interrupted.`,
		Example: "  hdtx drain --etcd http://127.0.0.1:2379 127.0.0.1:7400",
		Args:    oneArgument,
	}
	etcd := addEtcdFlags(cmd.Flags())
	wait := cmd.Flags().Bool("wait", true, "wait until the node has left")
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		c, err := etcd.connect()
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, c.Close()) }()
		id, err := c.Drain(cmd.Context(), args[0])
		if err != nil {
			return err
		}
		outcome := "is draining"
		if *wait {
			if err := awaitDeparture(cmd.Context(), c, id, a.log); err != nil {
				return err
			}
			outcome = "has left the cluster, and can be stopped"
		}
		_, err = fmt.Fprintf(cmd.OutOrStdout(), "Memory node %s %s\n", id, outcome)
		return err
	}
	return cmd
}

func awaitDeparture(ctx context.Context, c *cluster.Cluster, id string, log *zap.Logger) error {
	var lastCopies int
	var warned bool
	for {
		view, err := formedView(ctx, c)
		if err != nil {
			return err
		}
		config := view.State.Config
		node := slices.IndexFunc(config.Nodes, func(n placement.Node) bool { return n.ID == id })
		if node < 0 {
			return nil
		}
		if copies := copiesOn(config, node); copies != lastCopies {
			log.Info("draining", zap.Int("partitions_left", copies))
			lastCopies = copies
		}
		if !warned && !slices.ContainsFunc(view.Members, func(m cluster.Member) bool { return m.Alive }) {
			log.Warn("no compute node is running, and nothing is copied until one is")
			warned = true
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(250 * time.Millisecond):
		}
	}
}

func copiesOn(config *placement.Config, node int) (count int) {
	for _, partition := range config.Partitions {
		if slices.ContainsFunc(partition.Copies, func(c placement.Copy) bool { return c.Node == node }) {
			count++
		}
	}
	return count
}
