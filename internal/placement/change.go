package placement

import (
	"errors"
	"fmt"
	"slices"

	"github.com/hdtx/hdtx/internal/layout"
)

// Change is what the next epoch has to take account of.
type Change struct {
	// Up lists the nodes that take part, by ID, Addr and Region. Those that are not members yet
	// are added. A member's address may have changed, and its pool may have grown.
	Up []Node
	// Draining lists the IDs of nodes that are to give up their copies and leave.
	Draining []string
	// Filled lists the partitions whose building copy was filled during the epoch that ends.
	Filled []int
	// Rearrange allows building copies and new partitions. Their frames have to be
	// zeroed, which a change that follows a failure should not wait for.
	Rearrange bool
}

// Next returns the configuration of the next epoch. Building copies that were not filled are dropped.
// Held, Pinned and OverflowHeld are left for the caller to set.
func (c *Config) Next(change Change) *Config {
	next := &Config{Epoch: c.Epoch + 1, Seed: c.Seed, Replicas: c.Replicas, PartitionSize: c.PartitionSize, Nodes: slices.Clone(c.Nodes)}
	for n, node := range c.Nodes {
		at := slices.IndexFunc(change.Up, func(up Node) bool { return up.ID == node.ID })
		next.Nodes[n].Down = at < 0 && node.ID != ""
		if at >= 0 {
			next.Nodes[n].Addr, next.Nodes[n].Region = change.Up[at].Addr, change.Up[at].Region
		}
	}
	anchored := c.anchored()
	for index, p := range c.Partitions {
		next.Partitions = append(next.Partitions, next.survivors(p, slices.Contains(change.Filled, index) && !anchored[index]))
	}
	// A node leaves, or starts afresh, only if an earlier epoch took its last copy.
	held := c.Copies()
	for n, node := range c.Nodes {
		switch {
		case node.ID == "" || held[n] > 0:
		case slices.Contains(change.Draining, node.ID), next.superseded(n):
			next.Nodes[n] = Node{}
		case node.Down && !next.Nodes[n].Down:
			next.Nodes[n].Joined = next.Epoch
		}
	}
	for _, node := range change.Up {
		if c.Index(node.ID) < 0 && !slices.Contains(change.Draining, node.ID) {
			next.add(Node{ID: node.ID, Addr: node.Addr, Region: node.Region, Joined: next.Epoch}, held)
		}
	}
	if change.Rearrange {
		newPlanner(next, next.mask(change.Draining), anchored).rearrange()
	}
	next.spreadPrimaries()
	return next
}

// superseded reports whether a node is down, and one that joined later is up at its address.
func (c *Config) superseded(n int) bool {
	old := c.Nodes[n]
	return old.Down && slices.ContainsFunc(c.Nodes, func(node Node) bool {
		return !node.Down && node.Addr == old.Addr && node.Joined > old.Joined
	})
}

// anchored returns the partitions with held or pinned objects. They get no new copy,
// since its node would lack the log entry that those objects wait for.
func (c *Config) anchored() map[int]bool {
	anchored := map[int]bool{}
	for _, a := range slices.Concat(c.Held, c.Pinned) {
		index, _ := c.PartitionOf(a)
		anchored[index] = true
	}
	return anchored
}

// survivors returns the copies of p that are current in c.
func (c *Config) survivors(p Partition, filled bool) Partition {
	var current, up []Copy
	for _, of := range p.Copies {
		if of.Building && !filled {
			continue
		}
		of.Building = false
		current = append(current, of)
		if !c.Nodes[of.Node].Down {
			up = append(up, of)
		}
	}
	if len(up) > 0 {
		current = up
	}
	if len(current) > c.Replicas {
		current = slices.DeleteFunc(current, func(of Copy) bool { return of.Leaving })
	}
	for i := range current {
		current[i].Leaving = false
	}
	return Partition{Copies: current}
}

// add gives a new node the index of the node that it replaces, or an unused one. With none left it does nothing.
func (c *Config) add(node Node, held []int) {
	vacant := -1
	for n, old := range c.Nodes {
		empty := old.Down && held[n] == 0
		if empty && old.Addr == node.Addr {
			vacant = n
			break
		}
		if vacant < 0 && (old.ID == "" || empty && len(c.Nodes) == MaxNodes) {
			vacant = n
		}
	}
	if vacant >= 0 {
		c.Nodes[vacant] = node
	} else if len(c.Nodes) < MaxNodes {
		c.Nodes = append(c.Nodes, node)
	}
}

// CheckDrain says why the nodes with the given IDs cannot all give up their copies, if they cannot.
func (c *Config) CheckDrain(ids []string) error {
	draining, copies := c.mask(ids), 0
	for n, held := range c.Copies() {
		if draining>>n&1 == 0 {
			continue
		}
		if c.Nodes[n].Down && held > 0 {
			return fmt.Errorf("memory node %s is down and has the last copy of %d partitions", c.Nodes[n].Addr, held)
		}
		copies += held
	}
	if copies == 0 {
		return nil
	}
	frames := slices.DeleteFunc(c.frames(draining), func(f int) bool { return f == 0 })
	if len(frames) < c.Replicas {
		return fmt.Errorf("%d memory nodes would be left for %d replicas", len(frames), c.Replicas)
	}
	if room := capacity(frames, c.Replicas); room < len(c.Partitions) {
		return fmt.Errorf("the other memory nodes have room for %d of the %d partitions", room, len(c.Partitions))
	}
	return nil
}

// Up returns a bit for each node that takes part in the epoch.
func (c *Config) Up() (mask uint64) {
	for n, node := range c.Nodes {
		if node.ID != "" && !node.Down {
			mask |= 1 << n
		}
	}
	return mask
}

// Index returns the index of the node with the given ID, or -1.
func (c *Config) Index(id string) int {
	return slices.IndexFunc(c.Nodes, func(node Node) bool { return id != "" && node.ID == id })
}

func (c *Config) mask(ids []string) (mask uint64) {
	for _, id := range ids {
		if n := c.Index(id); n >= 0 {
			mask |= 1 << n
		}
	}
	return mask
}

// Copies returns how many copies each node holds, building ones included.
func (c *Config) Copies() []int {
	held := make([]int, len(c.Nodes))
	for _, p := range c.Partitions {
		for _, of := range p.Copies {
			held[of.Node]++
		}
	}
	return held
}

// Health counts the partitions that are short of something.
type Health struct {
	// Unavailable partitions have no current copy that is up.
	Unavailable int
	// Degraded partitions are available, with fewer current copies than replicas.
	Degraded int
	// Building partitions have a copy that is being filled.
	Building int
}

// Health sums up the partitions.
func (c *Config) Health() (h Health) {
	for index, p := range c.Partitions {
		current := len(p.Copies)
		if _, building := p.Building(); building {
			current--
			h.Building++
		}
		if !c.Available(index) {
			h.Unavailable++
		} else if current < c.Replicas {
			h.Degraded++
		}
	}
	return h
}

// Building returns the partition's building copy. It has at most one.
func (p Partition) Building() (Copy, bool) {
	if at := slices.IndexFunc(p.Copies, func(of Copy) bool { return of.Building }); at >= 0 {
		return p.Copies[at], true
	}
	return Copy{}, false
}

// On returns the partition's copy on a node.
func (p Partition) On(node int) (Copy, bool) {
	if at := slices.IndexFunc(p.Copies, func(of Copy) bool { return of.Node == node }); at >= 0 {
		return p.Copies[at], true
	}
	return Copy{}, false
}

// Validate checks what every user of a configuration relies on.
func (c *Config) Validate() error {
	size := c.PartitionSize
	switch {
	case size < minPartitionSize || size > maxPartitionSize || size&(size-1) != 0:
		return fmt.Errorf("partition size %d is not a power of two from 1 MiB to 1 GiB", size)
	case c.Replicas < 1 || c.Replicas > MaxReplicas || len(c.Nodes) > MaxNodes:
		return fmt.Errorf("%d replicas on %d nodes are out of range", c.Replicas, len(c.Nodes))
	case len(c.Partitions) == 0 || uint64(len(c.Partitions)) > uint64(layout.MaxAddr)/size:
		return fmt.Errorf("%d partitions are out of range", len(c.Partitions))
	}
	taken := map[[2]int]bool{}
	for index, p := range c.Partitions {
		if err := c.validatePartition(p, taken); err != nil {
			return fmt.Errorf("partition %d: %w", index, err)
		}
	}
	return nil
}

func (c *Config) validatePartition(p Partition, taken map[[2]int]bool) error {
	if len(p.Copies) == 0 || len(p.Copies) > c.Replicas+1 || p.Copies[0].Building {
		return errors.New("it has no primary, or too many copies")
	}
	var nodes uint64
	for _, of := range p.Copies {
		switch {
		case of.Node < 0 || of.Node >= len(c.Nodes) || c.Nodes[of.Node].ID == "":
			return fmt.Errorf("node %d is not a member", of.Node)
		case nodes>>of.Node&1 == 1:
			return fmt.Errorf("node %d has two copies", of.Node)
		case of.Frame < 0 || of.Frame >= c.Frames(of.Node) || taken[[2]int{of.Node, of.Frame}]:
			return fmt.Errorf("frame %d of node %d is taken or does not exist", of.Frame, of.Node)
		case c.Nodes[of.Node].Down != c.Nodes[p.Copies[0].Node].Down:
			return errors.New("some copies are up and some are down")
		}
		nodes |= 1 << of.Node
		taken[[2]int{of.Node, of.Frame}] = true
	}
	return nil
}
