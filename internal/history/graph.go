package history

import "slices"

// graph lists each node's successors.
type graph [][]int32

func (g graph) link(from, to int) { g[from] = append(g[from], int32(to)) }

// shortCycle returns the nodes below counted of a cycle that has few of them, or nil if
// there is no cycle. The other nodes must form none among themselves.
func (g graph) shortCycle(counted int) []int {
	const attempts = 16
	best := slices.DeleteFunc(g.anyCycle(), func(node int) bool { return node >= counted })
	for i := 0; i < min(attempts, len(best)); i++ {
		if cycle := g.shortestThrough(best[i], counted); len(cycle) < len(best) {
			best = cycle
		}
	}
	return best
}

// anyCycle searches depth first, with its own stack since paths are as long as the history.
func (g graph) anyCycle() []int {
	followed := make([]int, len(g)) // edges of each node
	onPath := make([]bool, len(g))
	var path []int
	for root := range g {
		path, onPath[root] = append(path, root), true
		for len(path) > 0 {
			node := path[len(path)-1]
			if followed[node] == len(g[node]) {
				path, onPath[node] = path[:len(path)-1], false
				continue
			}
			next := int(g[node][followed[node]])
			if onPath[next] {
				return path[slices.Index(path, next):]
			}
			followed[node]++
			path, onPath[next] = append(path, next), true
		}
	}
	return nil
}

// shortestThrough searches breadth first from a node that is on a cycle. Only nodes below counted add to the length.
func (g graph) shortestThrough(start, counted int) []int {
	previous := slices.Repeat([]int{-1}, len(g)) // the last counted node on the way to each
	for queue := []int{start}; previous[start] < 0; queue = queue[1:] {
		for free := []int{queue[0]}; len(free) > 0; free = free[1:] {
			for _, edge := range g[free[0]] {
				next := int(edge)
				if previous[next] >= 0 {
					continue
				}
				if previous[next] = queue[0]; next < counted {
					queue = append(queue, next)
				} else {
					free = append(free, next)
				}
			}
		}
	}
	cycle := []int{start}
	for node := previous[start]; node != start; node = previous[node] {
		cycle = append(cycle, node)
	}
	slices.Reverse(cycle[1:])
	return cycle
}
