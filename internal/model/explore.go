// Package model checks small models of the protocol by visiting every state that they can reach.
// The explorer is here, and the models are its tests.
package model

import (
	"fmt"
	"slices"
	"strings"
)

// Optional is added to the actor of a step that may never happen, so that progress cannot rest on it.
const Optional = 8

// Step labels a transition.
type Step struct {
	Actor int
	What  string
	// At completes What with an object or a node. It is left out if negative.
	At int
}

func (s Step) String() string {
	if s.At < 0 {
		return fmt.Sprintf("#%d %s", s.Actor, s.What)
	}
	return fmt.Sprintf("#%d %s %d", s.Actor, s.What, s.At)
}

// Model is a finite transition system with at most eight actors.
type Model[S comparable] struct {
	Start S
	// Steps calls do for everything that can happen in s. Each change gets its own copy of s.
	Steps func(s *S, do Do[S])
	// Fault returns what is wrong in s, or "". It may be nil.
	Fault func(s *S) string
	// Waiting has a bit for each actor with unfinished work. If it is not nil, no actor may wait for
	// ever in a fair run: one in which no actor stays able to move and never does.
	Waiting func(s *S) uint8
}

// Do records one transition.
type Do[S any] func(actor int, what string, at int, change func(next *S))

// Result is the outcome of a search. Fault is empty if the model holds.
type Result struct {
	States int
	Fault  string
	// Trace is a shortest path to the fault, or to a cycle.
	Trace []Step
}

func (r Result) String() string {
	if r.Fault == "" {
		return fmt.Sprintf("holds in %d states", r.States)
	}
	var b strings.Builder
	for _, step := range r.Trace {
		fmt.Fprintf(&b, "%v; ", step)
	}
	return b.String() + "=> " + r.Fault
}

type edge struct {
	to    int32
	actor uint8
}

// able returns the actors that have a step which is not optional.
func able(edges []edge) (actors uint8) {
	for _, e := range edges {
		actors |= 1 << e.actor
	}
	return actors
}

type search[S comparable] struct {
	Model[S]
	states  []S
	parents []int32
	edges   [][]edge // kept only to check progress
}

// Explore searches breadth first and stops at the first fault.
func (m Model[S]) Explore() Result {
	g := search[S]{Model: m, states: []S{m.Start}, parents: []int32{0}}
	ids := map[S]int32{m.Start: 0}
	var from int32
	var current, next S
	var out []edge
	visit := func(actor int, _ string, _ int, change func(*S)) {
		next = current
		change(&next)
		id, seen := ids[next]
		if !seen {
			id = int32(len(g.states))
			ids[next] = id
			g.states, g.parents = append(g.states, next), append(g.parents, from)
		}
		out = append(out, edge{id, uint8(actor)})
	}
	for ; int(from) < len(g.states); from++ {
		current, out = g.states[from], out[:0]
		if m.Fault != nil {
			if fault := m.Fault(&current); fault != "" {
				return g.failure(from, fault)
			}
		}
		m.Steps(&current, visit)
		if m.Waiting != nil {
			if able(out) == 0 && m.Waiting(&current) != 0 {
				return g.failure(from, "deadlock")
			}
			g.edges = append(g.edges, slices.Clone(out))
		}
	}
	if m.Waiting != nil {
		for actor := range Optional {
			if at := g.fairCycle(actor); at >= 0 {
				return g.failure(at, fmt.Sprintf("#%d starves in a cycle from here", actor))
			}
		}
	}
	return Result{States: len(g.states)}
}

// failure finds the labels on the way to a state again, so that the search need not store them.
func (g *search[S]) failure(at int32, fault string) Result {
	r := Result{States: len(g.states), Fault: fault}
	for ; at != 0; at = g.parents[at] {
		parent := g.states[g.parents[at]]
		var label Step
		g.Steps(&parent, func(actor int, what string, where int, change func(*S)) {
			next := parent
			if change(&next); next == g.states[at] {
				label = Step{actor &^ Optional, what, where}
			}
		})
		r.Trace = append(r.Trace, label)
	}
	slices.Reverse(r.Trace)
	return r
}

// fairCycle returns the state nearest the start on a fair cycle in which victim always waits, or -1.
// It runs Tarjan's algorithm on the states in which victim waits.
func (g *search[S]) fairCycle(victim int) int32 {
	const closed = 1<<31 - 1
	order, component := make([]int32, len(g.states)), make([]int32, len(g.states))
	for v := range g.states {
		if g.Waiting(&g.states[v])>>victim&1 == 0 {
			order[v] = closed
		}
	}
	var stack []int32
	var visit func(v int32) int32
	count, nearest := int32(0), int32(-1)
	visit = func(v int32) int32 {
		count++
		order[v] = count
		low, base := count, len(stack)
		stack = append(stack, v)
		for _, e := range g.edges[v] {
			if order[e.to] == 0 {
				low = min(low, visit(e.to))
			} else {
				low = min(low, order[e.to])
			}
		}
		if low == order[v] {
			members := stack[base:]
			for _, u := range members {
				order[u], component[u] = closed, low
			}
			if first := slices.Min(members); g.fair(members, component) && (nearest < 0 || first < nearest) {
				nearest = first
			}
			stack = stack[:base]
		}
		return low
	}
	for v := range order {
		if order[v] == 0 {
			visit(int32(v))
		}
	}
	return nearest
}

// fair reports whether a component has a cycle on which each actor moves, or is somewhere unable to.
func (g *search[S]) fair(members, component []int32) bool {
	moves, alwaysAble := uint8(0), ^uint8(0)
	for _, v := range members {
		for _, e := range g.edges[v] {
			if component[e.to] == component[v] {
				moves |= 1 << e.actor
			}
		}
		alwaysAble &= able(g.edges[v])
	}
	return moves != 0 && alwaysAble&^moves == 0
}
