package compute

import (
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/persist"
	"github.com/hdtx/hdtx/internal/placement"
	"github.com/hdtx/hdtx/offload"
)

// Durability says what an acknowledged commit survives.
type Durability = persist.Durability

const (
	// Disk commits are synced to a file on every replica.
	Disk = persist.Disk
	// Pmem commits are flushed to persistent memory on every replica.
	Pmem = persist.Pmem
	// Memory commits are in every replica's memory, and do not outlive its machine.
	Memory = persist.Memory
)

// Release says who copies a committed image from a memory node's log to its record.
type Release = offload.Mode

const (
	// ReleaseAuto is ReleaseNIC on each node whose card has passed its self-test, and ReleaseRemote on the others.
	ReleaseAuto = offload.Auto
	// ReleaseNIC has a ConnectX card copy it.
	ReleaseNIC = offload.NIC
	// ReleaseEmulated has the memory node's CPU do what the card would.
	ReleaseEmulated = offload.Emulated
	// ReleaseRemote has the compute node send it again.
	ReleaseRemote = offload.Remote
)

// Options says which store to open, and how. One of four kinds must be chosen:
//
//	Options{Dir: "data"}                  an embedded store, durable
//	Options{Etcd: []string{"host:2379"}}  a cluster that hdtx init has formed
//	Options{Durability: Memory}           an embedded store that Close throws away
//	Options{Addrs: []string{"host:7400"}} a throw-away cluster of running memory nodes
//
// Open refuses an option that does not apply to the chosen kind.
type Options struct {
	// Dir holds an embedded store. It is created if need be. One process at a time may use it.
	Dir string

	// Etcd lists the endpoints of the etcd that holds a cluster's state.
	Etcd []string
	// EtcdPrefix starts the cluster's keys. The default is "/hdtx".
	EtcdPrefix string
	// EtcdTLS secures the connections to etcd.
	EtcdTLS *tls.Config
	// EtcdUser and EtcdPassword are the credentials for etcd, if it wants any.
	EtcdUser, EtcdPassword string

	// Addrs lists memory nodes that no cluster has used. Their state is kept in this
	// process, so no other can join, and the data cannot be reached after Close.
	Addrs []string

	// Secret is the one that the memory nodes were started with.
	Secret string

	// Durability is Disk by default for a new store in Dir. If it is set and the store or cluster
	// has another, Open fails; only a Memory store that was closed cleanly can change, to Disk.
	Durability Durability
	// Size is the pool of each embedded memory node, in bytes. The default for a new store is
	// 64 GiB, of which only what is written takes space; with Dir and Memory, at most a share of half of
	// what /dev/shm has free. A pool of 2 GiB or more can be reopened larger.
	Size int64
	// Nodes is the number of embedded memory nodes. The default is Replicas.
	Nodes int
	// Replicas is the number of copies in an embedded store, or over Addrs. The default is 1.
	Replicas int
	// RTT delays every round trip to an embedded memory node, to model a network.
	RTT time.Duration

	// FailureTimeout is how long a node may be silent before it counts as failed. The default is 1s.
	FailureTimeout time.Duration
	// Workers is the number of goroutines that talk to the memory nodes. The default follows GOMAXPROCS.
	Workers int
	// CacheSize bounds the bytes that hold cached addresses and sealed records. Zero picks a default.
	CacheSize int64
	// DisableScheduler stops transactions on the same keys from being ordered and committed together.
	DisableScheduler bool
	// Release is ReleaseAuto by default. Open fails if a memory node cannot give the one asked for.
	Release Release
	// Protocol is for benchmarks: it puts one from bench/baseline in the place of hdtx's own, and turns
	// the scheduler off. Those have no recovery, so only a throw-away store may have one.
	Protocol fcp.Protocol
	// Logger gets epoch changes and failures. Nothing is logged if it is nil.
	Logger *zap.Logger
}

const minFailureTimeout = 10 * time.Millisecond

// validate refuses options that are out of range or contradict each other.
func (o *Options) validate() error {
	etcd, addrs := len(o.Etcd) > 0, len(o.Addrs) > 0
	remote := etcd || addrs
	for _, rule := range []struct {
		broken  bool
		problem string
	}{
		{o.Dir != "" && etcd, "Dir and Etcd exclude each other"},
		{o.Dir != "" && addrs, "Dir and Addrs exclude each other"},
		{etcd && addrs, "Etcd and Addrs exclude each other"},
		{o.Durability != "" && o.Durability != Disk && o.Durability != Pmem && o.Durability != Memory,
			fmt.Sprintf("Durability %q is not disk, pmem or memory", o.Durability)},
		{o.Dir == "" && !remote && o.Durability != Memory, "set Dir or Etcd, or Durability memory for a throw-away store"},
		{!etcd && o.EtcdPrefix != "", "EtcdPrefix needs Etcd"},
		{!etcd && o.EtcdTLS != nil, "EtcdTLS needs Etcd"},
		{!etcd && o.EtcdUser != "", "EtcdUser needs Etcd"},
		{o.EtcdUser == "" && o.EtcdPassword != "", "EtcdPassword needs EtcdUser"},
		{!remote && o.Secret != "", "Secret needs Etcd or Addrs"},
		{remote && o.Size != 0, "Size is only for an embedded store"},
		{remote && o.Nodes != 0, "Nodes is only for an embedded store"},
		{remote && o.RTT != 0, "RTT is only for an embedded store"},
		{etcd && o.Replicas != 0, "Replicas and Etcd exclude each other: hdtx init sets a cluster's replicas"},
		{o.Size != 0 && o.Size < layout.MinData, fmt.Sprintf("Size %d is below the least, %d", o.Size, layout.MinData)},
		{o.Replicas < 0 || o.Replicas > placement.MaxReplicas, fmt.Sprintf("Replicas %d is not from 1 to %d", o.Replicas, placement.MaxReplicas)},
		{o.Nodes < 0 || o.Nodes > placement.MaxNodes, fmt.Sprintf("Nodes %d is not from 1 to %d", o.Nodes, placement.MaxNodes)},
		{o.Nodes > 0 && o.Nodes < o.Replicas, fmt.Sprintf("Replicas %d is more than Nodes %d", o.Replicas, o.Nodes)},
		{o.Workers < 0 || o.Workers > layout.MaxWorkers, fmt.Sprintf("Workers %d is not from 1 to %d", o.Workers, layout.MaxWorkers)},
		{o.Release != "" && !slices.Contains(offload.Modes, o.Release), fmt.Sprintf("Release %q is not auto, nic, emulated or remote", o.Release)},
		{o.Protocol != nil && (o.Dir != "" || etcd), "Protocol is only for a throw-away store, with no Dir or Etcd"},
		{o.CacheSize < 0, "CacheSize is negative"},
		{o.RTT < 0, "RTT is negative"},
		{o.FailureTimeout != 0 && o.FailureTimeout < minFailureTimeout, fmt.Sprintf("FailureTimeout is below %v", minFailureTimeout)},
	} {
		if rule.broken {
			return errors.New("options: " + rule.problem)
		}
	}
	return nil
}
