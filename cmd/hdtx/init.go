package main

import (
	"errors"
	"fmt"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/hdtx/hdtx/internal/placement"
)

func init() { register(newInitCommand) }

func newInitCommand(*app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "init",
		Short: "Form a cluster from the memory nodes that have registered",
		Long: `Form a cluster from the memory nodes that have registered in etcd. Run it once:
it refuses to touch a cluster that is already formed.`,
		Example: "  hdtx init --etcd http://127.0.0.1:2379 --replicas 2",
		Args:    cobra.NoArgs,
	}
	etcd := addEtcdFlags(cmd.Flags())
	var replicas int
	rangeFlag(cmd.Flags(), &replicas, "replicas", 2, 1, placement.MaxReplicas, "copies of each record")
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		c, err := etcd.connect()
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, c.Close()) }()
		state, err := c.Init(cmd.Context(), replicas)
		if err != nil {
			return err
		}
		text := fmt.Sprintf("Formed a cluster: fabric %s, durability %s, replicas %d\n", state.Fabric, state.Durability, replicas)
		for _, node := range state.Config.Nodes {
			text += fmt.Sprintf("  %s  %s  %s\n", node.ID, node.Addr, humanize.IBytes(node.Region.Data))
		}
		_, err = fmt.Fprint(cmd.OutOrStdout(), text)
		return err
	}
	return cmd
}
