// Package placement says which memory nodes hold each partition during an epoch.
package placement

import "github.com/hdtx/hdtx/internal/layout"

// Limits of a cluster.
const (
	MaxNodes    = 64
	MaxReplicas = 3
	// MaxCopies allows for a building copy beside a full set of replicas, while a partition moves.
	MaxCopies = MaxReplicas + 1
)

// Config is the shape of the cluster during one epoch. It is never changed once in use.
type Config struct {
	Epoch    uint64      `json:"epoch"`
	Seed     layout.Seed `json:"seed"`
	Replicas int         `json:"replicas"`
	// PartitionSize is a power of two, from 1 MiB to 1 GiB. Partition p is the
	// addresses from p*PartitionSize up. A new partition is all zeros.
	PartitionSize uint64      `json:"partition_size"`
	Nodes         []Node      `json:"nodes"`
	Partitions    []Partition `json:"partitions"`

	// Held objects are written by an entry that has no verdict yet: they cannot be read or written.
	Held []layout.Addr `json:"held,omitempty"`
	// Pinned objects were read by such an entry: they cannot be written.
	Pinned []layout.Addr `json:"pinned,omitempty"`
	// OverflowHeld is set while such an entry occupies the overflow log.
	OverflowHeld bool `json:"overflow_held,omitempty"`
}

// Node is one memory node. Its index in Config.Nodes names it in partitions and log entries.
type Node struct {
	// ID names the node's region; a node that lost its region is a new node. It is empty in an unused entry.
	ID     string        `json:"id"`
	Addr   string        `json:"addr"`
	Region layout.Region `json:"region"`
	// Joined is the first epoch in which this index meant this node.
	Joined uint64 `json:"joined"`
	// Down nodes take no part in this epoch.
	Down bool `json:"down,omitempty"`
}

// Partition lists the copies of one partition. The first is the primary. Either
// every copy's node is up, or every one is down and the partition is unavailable.
type Partition struct {
	Copies []Copy `json:"copies"`
}

// Copy is one node's copy of a partition.
type Copy struct {
	Node int `json:"node"`
	// Frame counts partitions from the start of the node's pool.
	Frame int `json:"frame"`
	// Building copies take every write, but are not current until they have been filled.
	Building bool `json:"building,omitempty"`
	// Leaving copies are current, and are dropped once the partition's building copy has been filled.
	Leaving bool `json:"leaving,omitempty"`
}

// Offset returns where a copy starts in its node's region.
func (c *Config) Offset(of Copy) uint64 {
	return c.Nodes[of.Node].Region.Pool() + uint64(of.Frame)*c.PartitionSize
}

// PartitionOf returns the partition that holds a, and a's offset in it.
func (c *Config) PartitionOf(a layout.Addr) (index int, offset uint64) {
	return int(uint64(a) / c.PartitionSize), uint64(a) % c.PartitionSize
}

// Available reports whether a partition has a copy that is up.
func (c *Config) Available(partition int) bool {
	return !c.Nodes[c.Partitions[partition].Copies[0].Node].Down
}
