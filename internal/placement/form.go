package placement

import (
	"cmp"
	"fmt"
	"math/bits"
	"slices"

	"github.com/hdtx/hdtx/internal/layout"
)

const (
	// MaxPartitions keeps the configuration small enough for one etcd value.
	MaxPartitions = 4096

	minPartitionSize = 1 << 20
	maxPartitionSize = 1 << 30
	// A new cluster aims for framesPerNode on its smallest node, and leaves half of MaxPartitions for growth.
	framesPerNode = 64
)

// Form lays out a new cluster on the given nodes, as epoch 0. With more nodes than
// replicas, it leaves enough frames free to rebuild the copies of the largest node.
func Form(nodes []Node, replicas int, seed layout.Seed) (*Config, error) {
	switch {
	case replicas < 1 || replicas > MaxReplicas:
		return nil, fmt.Errorf("replicas must be from 1 to %d, not %d", MaxReplicas, replicas)
	case len(nodes) < replicas:
		return nil, fmt.Errorf("too few memory nodes: %d replicas need %d, and there are %d", replicas, replicas, len(nodes))
	case len(nodes) > MaxNodes:
		return nil, fmt.Errorf("too many memory nodes: there are %d, and the limit is %d", len(nodes), MaxNodes)
	}
	smallest := slices.MinFunc(nodes, func(a, b Node) int { return cmp.Compare(a.Region.Data, b.Region.Data) })
	if smallest.Region.Data < layout.MinData {
		return nil, fmt.Errorf("memory node %s has a pool of %d bytes, and the least is %d", smallest.Addr, smallest.Region.Data, layout.MinData)
	}
	c := &Config{Seed: seed, Replicas: replicas, Nodes: slices.Clone(nodes)}
	c.PartitionSize = min(max(uint64(1)<<bits.Len64(smallest.Region.Data/framesPerNode)>>1, minPartitionSize), maxPartitionSize)
	for c.PartitionSize < maxPartitionSize && 2*c.PartitionSize <= smallest.Region.Data && c.room(c.frames(0)) > MaxPartitions/2 {
		c.PartitionSize *= 2
	}
	newPlanner(c, 0, nil).grow()
	c.spreadPrimaries()
	return c, nil
}

// Frames returns how many partitions a node has room for.
func (c *Config) Frames(node int) int { return int(c.Nodes[node].Region.Data / c.PartitionSize) }

// frames returns the frames of each node that can take copies: it is up, and not in the mask.
func (c *Config) frames(except uint64) []int {
	frames := make([]int, len(c.Nodes))
	for n := range frames {
		if (c.Up()&^except)>>n&1 == 1 {
			frames[n] = c.Frames(n)
		}
	}
	return frames
}

// room returns how many partitions the pool should have on nodes with these frames.
// A single replica cannot be rebuilt, so it needs no spare room.
func (c *Config) room(frames []int) int {
	frames = slices.DeleteFunc(slices.Sorted(slices.Values(frames)), func(f int) bool { return f == 0 })
	if len(frames) > c.Replicas && c.Replicas > 1 {
		frames = frames[:len(frames)-1]
	}
	return capacity(frames, c.Replicas)
}

// capacity returns the most partitions whose replicas fit on distinct nodes, up to MaxPartitions.
func capacity(frames []int, replicas int) int {
	for partitions := MaxPartitions; ; {
		total := 0
		for _, f := range frames {
			total += min(f, partitions)
		}
		if total >= partitions*replicas {
			return partitions
		}
		partitions = total / replicas
	}
}

// shares divides the copies of so many partitions in proportion to frames, as far as they fit.
func shares(frames []int, partitions, replicas int) []int {
	share := make([]int, len(frames))
	for range partitions * replicas {
		best := -1
		for n, f := range frames {
			if share[n] < min(f, partitions) && (best < 0 || (share[n]+1)*frames[best] < (share[best]+1)*f) {
				best = n
			}
		}
		if best < 0 {
			break
		}
		share[best]++
	}
	return share
}

// spreadPrimaries puts first, in each partition, a current copy on a node that
// has few primaries and is not the last partition's. Building copies go last.
func (c *Config) spreadPrimaries() {
	primaries, last := make([]int, len(c.Nodes)), -1
	cost := func(of Copy) int {
		switch {
		case of.Building:
			return 2 * MaxPartitions
		case of.Node == last:
			return MaxPartitions
		}
		return primaries[of.Node]
	}
	for _, p := range c.Partitions {
		slices.SortFunc(p.Copies, func(a, b Copy) int { return cmp.Or(cost(a)-cost(b), a.Node-b.Node) })
		last = p.Copies[0].Node
		primaries[last]++
	}
}
