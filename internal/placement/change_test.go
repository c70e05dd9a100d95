package placement

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/hdtx/hdtx/internal/layout"
)

func nodesOf(mebibytes ...uint64) (nodes []Node) {
	for i, size := range mebibytes {
		nodes = append(nodes, Node{ID: fmt.Sprint("n", i), Addr: fmt.Sprint("host", i), Region: layout.Region{Data: size << 20}})
	}
	return nodes
}

func form(t *testing.T, nodes []Node, replicas int) *Config {
	t.Helper()
	c, err := Form(nodes, replicas, 1)
	if err == nil {
		err = c.Validate()
	}
	if err != nil {
		t.Fatal(err)
	}
	return c
}

// checkStep returns what is wrong with a change: a current copy must have been current or filled, in the same frame.
func checkStep(before, after *Config, filled []int) error {
	if err := after.Validate(); err != nil {
		return err
	}
	for index, p := range before.Partitions {
		var kept, up int
		for _, of := range after.Partitions[index].Copies {
			old, had := p.On(of.Node)
			if of.Building {
				continue
			}
			if !had || old.Frame != of.Frame || old.Building && !slices.Contains(filled, index) || before.Nodes[of.Node].ID != after.Nodes[of.Node].ID {
				return fmt.Errorf("partition %d: the copy on node %d is not current", index, of.Node)
			}
			kept++
		}
		current := slices.DeleteFunc(slices.Clone(p.Copies), func(of Copy) bool { return of.Building })
		for _, of := range current {
			up += int(after.Up() >> of.Node & 1)
		}
		if kept < up || !after.Available(index) && (up > 0 || kept < len(current)) {
			return fmt.Errorf("partition %d lost a copy that it could have kept", index)
		}
	}
	return nil
}

func building(c *Config) (partitions []int) {
	for index, p := range c.Partitions {
		if _, ok := p.Building(); ok {
			partitions = append(partitions, index)
		}
	}
	return partitions
}

// settle rearranges and fills until nothing changes.
func settle(t *testing.T, c *Config, up []Node, draining ...string) *Config {
	t.Helper()
	for range 1000 {
		change := Change{Up: up, Draining: draining, Filled: building(c), Rearrange: true}
		next := c.Next(change)
		if err := checkStep(c, next, change.Filled); err != nil {
			t.Fatal(err)
		}
		if len(change.Filled) == 0 && next.Health().Building == 0 && len(next.Partitions) == len(c.Partitions) && slices.Equal(next.Nodes, c.Nodes) {
			return c
		}
		c = next
	}
	t.Fatal("rearranging does not end")
	return nil
}

func TestForm(t *testing.T) {
	for _, test := range []struct {
		sizes          []uint64
		replicas       int
		partitionSize  uint64
		wantPartitions int
	}{
		{[]uint64{4}, 1, 1, 4},
		{[]uint64{64 << 10}, 1, 1024, 64},
		{[]uint64{1024, 1024}, 1, 16, 128},
		{[]uint64{1024, 1024, 1024}, 3, 16, 64},
		{[]uint64{1024, 1024, 1024}, 2, 16, 64},
		{[]uint64{1024, 1024, 2048, 2048}, 2, 16, 128},
		{slices.Repeat([]uint64{1024}, 64), 1, 32, 2048},
	} {
		c := form(t, nodesOf(test.sizes...), test.replicas)
		if c.PartitionSize>>20 != test.partitionSize || len(c.Partitions) != test.wantPartitions {
			t.Errorf("%v x%d: %d partitions of %d MiB", test.sizes, test.replicas, len(c.Partitions), c.PartitionSize>>20)
		}
		primaries := make([]int, len(c.Nodes))
		for index, p := range c.Partitions {
			primaries[p.Copies[0].Node]++
			if index > 0 && len(c.Nodes) > 1 && p.Copies[0].Node == c.Partitions[index-1].Copies[0].Node {
				t.Errorf("%v x%d: partition %d has its neighbour's primary", test.sizes, test.replicas, index)
			}
		}
		if slices.Max(primaries) > 2*slices.Min(primaries)+1 {
			t.Errorf("%v x%d: primaries %v", test.sizes, test.replicas, primaries)
		}
	}
	if _, err := Form(nodesOf(64), 2, 1); err == nil || !strings.Contains(err.Error(), "too few") {
		t.Errorf("two replicas on one node: %v", err)
	}
}

func randomNodes(r *rand.Rand, count int) []Node {
	sizes := make([]uint64, count)
	for i := range sizes {
		sizes[i] = 4 + r.Uint64N(60)
	}
	return nodesOf(sizes...)
}

func TestAnyOneNodeCanBeRebuiltOrDrained(t *testing.T) {
	for seed := range uint64(150) {
		r := rand.New(rand.NewPCG(seed, 0))
		replicas := 2 + r.IntN(2)
		nodes := randomNodes(r, replicas+1+r.IntN(4))
		c := form(t, nodes, replicas)
		if settled := settle(t, c, nodes); settled != c {
			t.Fatalf("seed %d: a new cluster is rearranged", seed)
		}
		lost := r.IntN(len(nodes))
		if health := settle(t, c, slices.Delete(slices.Clone(nodes), lost, lost+1)).Health(); health != (Health{}) {
			t.Fatalf("seed %d: after a loss: %+v", seed, health)
		}
		if err := c.CheckDrain([]string{nodes[lost].ID}); err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
		if drained := settle(t, c, nodes, nodes[lost].ID); drained.Index(nodes[lost].ID) >= 0 || drained.Health() != (Health{}) {
			t.Fatalf("seed %d: after a drain: %v, %+v", seed, drained.Copies(), drained.Health())
		}
	}
}

func TestRandomChangesKeepEveryLastCopy(t *testing.T) {
	for seed := range uint64(150) {
		r := rand.New(rand.NewPCG(seed, 1))
		replicas := 1 + r.IntN(3)
		nodes := randomNodes(r, 7)
		c := form(t, nodes[:replicas+r.IntN(3)], replicas)
		for range 30 {
			change := Change{Rearrange: r.IntN(3) > 0}
			change.Up = slices.DeleteFunc(slices.Clone(nodes), func(Node) bool { return r.IntN(5) == 0 })
			change.Filled = slices.DeleteFunc(building(c), func(int) bool { return r.IntN(4) == 0 })
			next := c.Next(change)
			if err := checkStep(c, next, change.Filled); err != nil {
				t.Fatalf("seed %d: %v", seed, err)
			}
			c = next
		}
		if c = settle(t, c, nodes); c.Health() != (Health{}) || len(c.Partitions) < c.room(c.frames(0)) {
			t.Fatalf("seed %d: %+v, with %d of %d partitions", seed, c.Health(), len(c.Partitions), c.room(c.frames(0)))
		}
	}
}

func TestCheckStepCatchesAStaleCopy(t *testing.T) {
	nodes := nodesOf(8, 8)
	whole := form(t, nodes, 2)
	if checkStep(whole.Next(Change{Up: nodes[:1]}), whole, nil) == nil {
		t.Error("a dropped copy came back as current")
	}
}

func TestAddedNodeGrowsThePoolAndTakesAShare(t *testing.T) {
	nodes := nodesOf(64, 64, 64, 64)
	c := settle(t, form(t, nodes[:3], 2), nodes)
	if len(c.Partitions) != 96 || !slices.Equal(c.Copies(), []int{48, 48, 48, 48}) {
		t.Errorf("%d partitions, copies %v", len(c.Partitions), c.Copies())
	}
}

func TestReturningAndReplacedNodes(t *testing.T) {
	nodes := nodesOf(8, 8)
	down := form(t, nodes, 2).Next(Change{Up: nodes[:1]})
	if back := down.Next(Change{Up: nodes}); back.Nodes[1].Joined != back.Epoch || back.Copies()[1] != 0 {
		t.Errorf("a node with stale copies returned as %+v", back.Nodes[1])
	}
	nodes[1].ID = "new"
	if c := settle(t, down, nodes); len(c.Nodes) != 2 || c.Index("new") != 1 || c.Health() != (Health{}) {
		t.Errorf("after a replacement: %+v, %+v", c.Nodes, c.Health())
	}
}

func TestDrainIsRefusedWithTheReason(t *testing.T) {
	nodes := nodesOf(8, 8)
	for want, c := range map[string]*Config{
		"1 memory nodes would be left for 2 replicas": form(t, nodes, 2),
		"room for 8 of the 16 partitions":             form(t, nodes, 1),
		"has the last copy":                           form(t, nodes, 1).Next(Change{Up: nodes[:1]}),
	} {
		if err := c.CheckDrain([]string{"n1"}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestWipedNodeThatIsBackAtOnceReplacesTheOldOne(t *testing.T) {
	nodes := nodesOf(8, 8)
	c := form(t, nodes, 2)
	nodes[0].ID = "new"
	if c = settle(t, c, nodes); c.Index("n0") >= 0 || c.Index("new") < 0 || c.Health() != (Health{}) {
		t.Errorf("%+v, %+v", c.Nodes, c.Health())
	}
}

func TestDrainingNodeTakesCopiesThatNoOtherCan(t *testing.T) {
	nodes := nodesOf(64, 64, 64)
	c := settle(t, form(t, nodes, 2), nodes[:2], "n0")
	if c.Health() != (Health{}) {
		t.Errorf("with two nodes up: %+v", c.Health())
	}
	if c = settle(t, c, nodes, "n0"); c.Index("n0") >= 0 || c.Health() != (Health{}) {
		t.Errorf("after the third returned: %v, %+v", c.Copies(), c.Health())
	}
}

// Every epoch change pauses the callers, so a pool with no spare frame must not be rebuilt copy by copy.
func TestAFullPoolIsRebuiltInBatches(t *testing.T) {
	for seed := range uint64(20) {
		r := rand.New(rand.NewPCG(seed, 2))
		nodes := nodesOf(64, 64, 64, 64)
		c := settle(t, settle(t, form(t, nodes[:3], 2), nodes), nodes, "n3")
		nodes = nodes[:3]
		r.Shuffle(len(c.Partitions), func(i, j int) { c.Partitions[i], c.Partitions[j] = c.Partitions[j], c.Partitions[i] })
		r.Shuffle(len(nodes), func(i, j int) { nodes[i], nodes[j] = nodes[j], nodes[i] })
		back := c.Next(Change{Up: nodes[:1]}).Next(Change{Up: nodes[:2]}).Next(Change{Up: nodes})
		whole := settle(t, back, nodes)
		if health, epochs := whole.Health(), whole.Epoch-back.Epoch; health != (Health{}) || epochs > 6 {
			t.Errorf("seed %d: %+v after %d epochs", seed, health, epochs)
		}
	}
}

func TestDrainingBeforeAddingKeepsRoomToRebuild(t *testing.T) {
	nodes := nodesOf(64, 64, 64, 64)
	drainedFirst := settle(t, settle(t, form(t, nodes[:3], 2), nodes[:3], "n0"), nodes[1:])
	addedFirst := settle(t, settle(t, form(t, nodes[:3], 2), nodes), nodes, "n0")
	if health := settle(t, drainedFirst, nodes[2:]).Health(); health != (Health{}) {
		t.Errorf("drained first, after a loss: %+v", health)
	}
	if health := settle(t, addedFirst, nodes[2:]).Health(); health != (Health{Degraded: 64}) {
		t.Errorf("added first, after a loss: %+v", health)
	}
}
