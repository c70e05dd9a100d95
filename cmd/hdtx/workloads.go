package main

import (
	"math"

	"github.com/spf13/cobra"

	"github.com/hdtx/hdtx/bench"
	"github.com/hdtx/hdtx/bench/micro"
	"github.com/hdtx/hdtx/bench/smallbank"
	"github.com/hdtx/hdtx/bench/tatp"
	"github.com/hdtx/hdtx/bench/tpcc"
)

// newWorkload makes a workload once its flags are parsed. Its errors start with the name of a flag.
type newWorkload func() (bench.Workload, error)

var workloads = []func() (*cobra.Command, newWorkload){smallbankCommand, tatpCommand, tpccCommand, microCommand}

func smallbankCommand() (*cobra.Command, newWorkload) {
	cmd := &cobra.Command{
		Use:     "smallbank",
		Short:   "Short transactions on bank accounts, most of them writes",
		Example: "  hdtx bench smallbank --scale 1000000 --clients 64",
	}
	accounts := cmd.Flags().Int("scale", 100_000, "accounts")
	return cmd, func() (bench.Workload, error) { return smallbank.New(*accounts) }
}

func tatpCommand() (*cobra.Command, newWorkload) {
	cmd := &cobra.Command{
		Use:     "tatp",
		Short:   "A telephone operator's subscriber register, mostly read",
		Example: "  hdtx bench tatp --fabric tcp",
	}
	subscribers := cmd.Flags().Int("scale", 100_000, "subscribers")
	return cmd, func() (bench.Workload, error) { return tatp.New(*subscribers) }
}

func tpccCommand() (*cobra.Command, newWorkload) {
	cmd := &cobra.Command{
		Use:     "tpcc",
		Short:   "TPC-C order entry, without think times",
		Example: "  hdtx bench tpcc --small --scale 20 --clients 112 --rtt 100us",
	}
	warehouses := cmd.Flags().Int("scale", 8, "warehouses")
	small := cmd.Flags().Bool("small", false, "300 customers a district and 10,000 items, a tenth of the specification's")
	return cmd, func() (bench.Workload, error) {
		if *small {
			return tpcc.New(tpcc.Small(*warehouses))
		}
		return tpcc.New(tpcc.Full(*warehouses))
	}
}

func microCommand() (*cobra.Command, newWorkload) {
	cmd := &cobra.Command{
		Use:     "micro",
		Short:   "Counters, with a chosen skew, size and share of writes",
		Example: "  hdtx bench micro --records 4 --writes 100 --zipf 0 --value-size 1KiB",
	}
	var options micro.Options
	var valueSize int64
	flags := cmd.Flags()
	flags.IntVar(&options.Keys, "scale", 1_000_000, "keys")
	flags.IntVar(&options.Records, "records", 2, "records in a transaction")
	flags.IntVar(&options.Writes, "writes", 50, "`percent` of those records that are written")
	flags.IntVar(&options.Priority, "priority", 0, "`percent` of transactions that have priority")
	flags.Float64Var(&options.Zipf, "zipf", 0.99, "skew of the keys; 0 is uniform")
	sizeFlag(flags, &valueSize, "value-size", 40, "size of each value")
	return cmd, func() (bench.Workload, error) {
		options.ValueSize = int(min(valueSize, math.MaxInt32))
		return micro.New(options)
	}
}
