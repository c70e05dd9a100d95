package placement

import (
	"cmp"
	"slices"
)

// One epoch builds at most so much, which bounds both the zeroing that starts it and the work that a failure undoes.
const (
	maxBuildCopies = 64
	maxBuildBytes  = 4 << 30
)

// planner adds building copies and new partitions to a configuration that has no building copy.
type planner struct {
	*Config
	draining uint64
	anchored map[int]bool
	frames   []int    // zero for a node that takes no copy
	taken    [][]bool // by node and frame
	free     []int
	load     []int // copies that a node will have once the building ones are filled
	share    []int // copies that it should have in the end
	target   int   // partitions that the pool should have
	budget   int
}

func newPlanner(c *Config, draining uint64, anchored map[int]bool) *planner {
	p := &planner{Config: c, draining: draining, anchored: anchored, frames: c.frames(draining), load: c.Copies()}
	p.budget = min(maxBuildCopies, int(maxBuildBytes/c.PartitionSize))
	p.target = max(len(c.Partitions), c.room(p.frames))
	p.share = shares(p.frames, p.target, c.Replicas)
	for n, frames := range p.frames {
		p.taken = append(p.taken, make([]bool, min(c.Frames(n), MaxPartitions)))
		p.free = append(p.free, max(min(frames, MaxPartitions)-p.load[n], 0))
	}
	for _, partition := range c.Partitions {
		for _, of := range partition.Copies {
			p.taken[of.Node][of.Frame] = true
		}
	}
	return p
}

// rearrange takes the most urgent steps: missing copies, then draining, then growth and balance.
func (p *planner) rearrange() {
	var stuck []int
	whole := true
	for current := 1; current <= p.Replicas; current++ {
		for index, partition := range p.Partitions {
			if len(partition.Copies) != current || !p.movable(index) {
				continue
			}
			from := -1
			if current == p.Replicas {
				at := slices.IndexFunc(partition.Copies, func(of Copy) bool { return p.draining>>of.Node&1 == 1 })
				if at < 0 {
					continue
				}
				from = partition.Copies[at].Node
			}
			whole = false
			to := p.destination(index)
			if to < 0 && current < p.Replicas {
				to = p.lastResort(index)
			}
			if to >= 0 {
				p.build(index, from, to)
			} else {
				stuck = append(stuck, index)
			}
		}
	}
	switch {
	case whole && p.Health().Unavailable == 0:
		p.grow()
		p.balance()
	case p.Health().Building == 0:
		for _, index := range slices.Backward(stuck) {
			if p.budget == 0 || !p.makeRoom(index) {
				break
			}
		}
	}
}

func (p *planner) movable(index int) bool {
	_, building := p.Partitions[index].Building()
	return p.Available(index) && !building && !p.anchored[index]
}

func (p *planner) holds(node, index int) bool {
	_, holds := p.Partitions[index].On(node)
	return holds
}

// destination returns the node furthest below its share that can take a copy of a partition, or -1.
func (p *planner) destination(index int) int {
	best := -1
	for n, free := range p.free {
		if free > 0 && !p.holds(n, index) && (best < 0 || p.short(n) > p.short(best)) {
			best = n
		}
	}
	return best
}

// lastResort returns a draining node that can take a missing copy, or -1. Redundancy comes before a drain.
func (p *planner) lastResort(index int) int {
	for n, taken := range p.taken {
		if (p.draining&p.Up())>>n&1 == 1 && !p.holds(n, index) && slices.Contains(taken, false) {
			return n
		}
	}
	return -1
}

func (p *planner) take(node int) Copy {
	frame := slices.Index(p.taken[node], false)
	p.taken[node][frame] = true
	p.free[node]--
	p.load[node]++
	return Copy{Node: node, Frame: frame}
}

// build starts a copy on node to, which replaces the one on node from, if that is not -1.
func (p *planner) build(index, from, to int) {
	if p.budget == 0 {
		return
	}
	p.budget--
	copies := p.Partitions[index].Copies
	for i := range copies {
		if copies[i].Node == from {
			copies[i].Leaving = true
			p.load[from]--
		}
	}
	building := p.take(to)
	building.Building = true
	p.Partitions[index].Copies = append(copies, building)
}

// makeRoom helps when every node with a free frame already holds the stuck partition: it moves
// another partition to one of those nodes, from a node that does not. It reports whether it could.
func (p *planner) makeRoom(stuck int) bool {
	for index, partition := range p.Partitions {
		if len(partition.Copies) < p.Replicas || !p.movable(index) {
			continue
		}
		at := slices.IndexFunc(partition.Copies, func(of Copy) bool { return p.frames[of.Node] > 0 && !p.holds(of.Node, stuck) })
		if to := p.destination(index); at >= 0 && to >= 0 {
			p.build(index, partition.Copies[at].Node, to)
			return true
		}
	}
	return false
}

// grow adds partitions on nodes that are below their share, interleaving the nodes.
func (p *planner) grow() {
	for len(p.Partitions) < p.target {
		left := p.target - len(p.Partitions)
		var nodes []int
		for n, free := range p.free {
			if free > 0 && p.short(n) > 0 {
				nodes = append(nodes, n)
			}
		}
		if len(nodes) < p.Replicas {
			return
		}
		// A node that can reach its share only by being in every remaining partition goes first.
		slack := func(n int) int { return min(max(left-p.short(n), 0), 1) }
		slices.SortStableFunc(nodes, func(a, b int) int {
			return cmp.Or(slack(a)-slack(b), p.load[a]*p.share[b]-p.load[b]*p.share[a])
		})
		var partition Partition
		for _, n := range nodes[:p.Replicas] {
			partition.Copies = append(partition.Copies, p.take(n))
		}
		p.Partitions = append(p.Partitions, partition)
	}
}

// balance moves copies off nodes above their share, and to nodes that growth alone cannot bring up
// to theirs. It goes through the partitions in strides, since the pool fills from its low end.
func (p *planner) balance() {
	growth := p.target - len(p.Partitions)
	for start := range p.Nodes {
		for index := start; index < len(p.Partitions); index += len(p.Nodes) {
			from := slices.MinFunc(p.Partitions[index].Copies, func(a, b Copy) int { return p.short(a.Node) - p.short(b.Node) }).Node
			to := p.destination(index)
			if to >= 0 && p.movable(index) && (p.short(from) < 0 && p.short(to) > 0 || p.short(from) < growth && p.short(to) > growth) {
				p.build(index, from, to)
			}
		}
	}
}

// short returns how many copies a node lacks of its share.
func (p *planner) short(node int) int { return p.share[node] - p.load[node] }
