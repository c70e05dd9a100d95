//go:build !race

package model

import (
	"flag"
	"strings"
	"testing"
)

var large = flag.Bool("large", false, "explore larger bounds")

// set holds objects, nodes or transactions, one a bit.
type set uint8

const (
	x set = 1 << iota
	y
	z
)

func one(i int) set          { return 1 << i }
func (s set) has(i int) bool { return s>>i&1 == 1 }

// only returns the set of i if wanted, or the empty one.
func only(wanted bool, i int) set {
	if wanted {
		return one(i)
	}
	return 0
}

func holds(t *testing.T, name string, r Result) {
	t.Helper()
	if r.Fault != "" {
		t.Errorf("%s: %v", name, r)
		return
	}
	t.Logf("%s: %v", name, r)
}

// fails demands a counterexample whose fault mentions want.
func fails(t *testing.T, name string, r Result, want string) {
	t.Helper()
	if r.Fault == "" || !strings.Contains(r.Fault, want) {
		t.Errorf("%s: want a fault with %q, got: %v", name, want, r)
		return
	}
	t.Logf("%s: %v", name, r)
}

const objects = 3

// values names the last writer of each object: 0 for the initial load, t+1 for transaction t.
type values [objects]int8

func (v *values) write(those set, t int) {
	for k := range v {
		if those.has(k) {
			v[k] = int8(t + 1)
		}
	}
}

// observed is what a transaction did, as its caller sees it.
type observed struct {
	reads, writes set
	after         set // transactions acknowledged before it began
	saw           values
}

type history [4]observed

// serial reports whether some order of the transactions in todo respects real time,
// explains their reads, and leads from now to final.
func (h *history) serial(todo set, now, final values) bool {
	if todo == 0 {
		return now == final
	}
	for t := range h {
		fits, next := todo.has(t) && h[t].after&todo == 0, now
		for k := 0; fits && k < objects; k++ {
			fits = !h[t].reads.has(k) || h[t].saw[k] == now[k]
			if h[t].writes.has(k) {
				next[k] = int8(t + 1)
			}
		}
		if fits && h.serial(todo&^one(t), next, final) {
			return true
		}
	}
	return false
}

func TestExplorerFindsAShortestTrace(t *testing.T) {
	r := Model[int]{
		Steps: func(_ *int, do Do[int]) {
			do(0, "adds", 1, func(n *int) { *n++ })
			do(0, "adds", 3, func(n *int) { *n += 3 })
		},
		Fault: func(s *int) string { return map[int]string{6: "six"}[*s] },
	}.Explore()
	if got, want := r.String(), "#0 adds 3; #0 adds 3; => six"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestExplorerJudgesProgressUnderFairness(t *testing.T) {
	type state struct{ open, done bool }
	gate := func(swings bool, passes func(open bool) bool) Result {
		return Model[state]{
			Steps: func(s *state, do Do[state]) {
				if swings {
					do(0, "swings the gate", -1, func(n *state) { n.open = !n.open })
				}
				if !s.done && passes(s.open) {
					do(1, "passes", -1, func(n *state) { n.done = true })
				}
			},
			Waiting: func(s *state) uint8 { return map[bool]uint8{false: 2}[s.done] },
		}.Explore()
	}
	ifOpen := func(open bool) bool { return open }
	holds(t, "always able", gate(true, func(bool) bool { return true }))
	fails(t, "able now and then", gate(true, ifOpen), "starves")
	fails(t, "never able", gate(false, ifOpen), "deadlock")
	fails(t, "only an optional step helps", Model[bool]{
		Steps:   func(_ *bool, do Do[bool]) { do(Optional, "finishes", -1, func(n *bool) { *n = true }) },
		Waiting: func(done *bool) uint8 { return uint8(only(!*done, 0)) },
	}.Explore(), "deadlock")
}
