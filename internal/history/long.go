package history

import (
	"cmp"
	"fmt"
	"slices"
	"sort"
)

// CheckLong is [Check] for histories of any length and concurrency. A transaction must read
// each key before it writes it, no two that may have committed may leave the same value in a
// key, and none may delete; otherwise the error wraps [ErrUndecided]. A scan costs as much
// as reading every key that its table ever has.
//
// Those rules make the order of each key's versions known, so the history is strictly
// serializable exactly if dependencies and real time form no cycle.
func CheckLong(txns []Txn) error {
	all, err := effects(txns)
	if err != nil {
		return err
	}
	d := dependencies{all: all, writers: map[version]int{}, overwriters: map[version]int{}}
	for _, phase := range []func() error{d.findWriters, d.findCommitted, d.findOverwriters} {
		if err := phase(); err != nil {
			return err
		}
	}
	if cycle := d.graph().shortCycle(len(all)); cycle != nil {
		return d.explain(cycle)
	}
	return nil
}

// dependencies names transactions by their index in all.
type dependencies struct {
	all         []effect
	writers     map[version]int
	committed   []int // the acknowledged, and those of unknown outcome that they depend on
	overwriters map[version]int
}

func (d *dependencies) findWriters() error {
	for i, e := range d.all {
		for _, v := range e.writes {
			other, taken := d.writers[v]
			switch {
			case e.Outcome == Aborted && (taken || !v.present):
				continue // A retry may write what its aborted attempt did.
			case !v.present:
				return fmt.Errorf("%w: %s deletes %v", ErrUndecided, e.ID, v.key)
			case taken && d.all[other].Outcome != Aborted:
				return fmt.Errorf("%w: %s and %s both write %v", ErrUndecided, d.all[other].ID, e.ID, v)
			}
			d.writers[v] = i
		}
	}
	return nil
}

func (d *dependencies) findCommitted() error {
	included := make([]bool, len(d.all))
	for i, e := range d.all {
		if e.Outcome == Committed {
			included[i], d.committed = true, append(d.committed, i)
		}
	}
	for next := 0; next < len(d.committed); next++ {
		e := &d.all[d.committed[next]]
		if e.flaw != nil {
			return e.flaw
		}
		for _, v := range e.reads {
			switch writer, ok := d.writers[v]; {
			case !v.present:
			case !ok:
				return violation(fmt.Sprintf("%s read %v, which no transaction left", e.ID, v), e.Txn)
			case d.all[writer].Outcome == Aborted:
				return violation(fmt.Sprintf("aborted read: %s read %v from %s", e.ID, v, d.all[writer].ID), d.all[writer].Txn, e.Txn)
			case writer == d.committed[next]:
				return violation(fmt.Sprintf("%s read %v before writing it", e.ID, v), e.Txn)
			case !included[writer]:
				included[writer], d.committed = true, append(d.committed, writer)
			}
		}
	}
	return nil
}

func (d *dependencies) findOverwriters() error {
	for _, i := range d.committed {
		e := &d.all[i]
		read := map[key]version{}
		for _, v := range e.reads {
			read[v.key] = v
		}
		for _, v := range e.writes {
			old, ok := read[v.key]
			if !ok {
				return fmt.Errorf("%w: %s writes %v without reading it first", ErrUndecided, e.ID, v.key)
			}
			if other, taken := d.overwriters[old]; taken {
				return violation(fmt.Sprintf("lost update: %s and %s both replaced %v", d.all[other].ID, e.ID, old), d.all[other].Txn, e.Txn)
			}
			d.overwriters[old] = i
		}
	}
	return nil
}

// graph has a node for each transaction, and after those a chain of nodes for the moments
// at which they returned, which stands for all real-time edges in linear space.
func (d *dependencies) graph() graph {
	returned := slices.DeleteFunc(slices.Clone(d.committed), func(i int) bool { return d.all[i].Outcome != Committed })
	slices.SortStableFunc(returned, func(a, b int) int { return cmp.Compare(d.all[a].Return, d.all[b].Return) })
	moments := len(d.all)
	g := make(graph, moments+len(returned))
	for rank, i := range returned {
		g.link(i, moments+rank)
		if rank > 0 {
			g.link(moments+rank-1, moments+rank)
		}
	}
	for _, i := range d.committed {
		e := &d.all[i]
		if before := sort.Search(len(returned), func(rank int) bool { return d.all[returned[rank]].Return >= e.Invoke }); before > 0 {
			g.link(moments+before-1, i)
		}
		for _, v := range e.reads {
			if v.present {
				g.link(d.writers[v], i)
			}
			if overwriter, ok := d.overwriters[v]; ok && overwriter != i {
				g.link(i, overwriter)
			}
		}
	}
	return g
}

func (d *dependencies) explain(cycle []int) error {
	const shown = 12
	explanation := fmt.Sprintf("each of %d transactions must precede the next, in a cycle", len(cycle))
	first := slices.Index(cycle, slices.Min(cycle))
	cycle = slices.Concat(cycle[first:], cycle[:first])
	var involved []*Txn
	for at, i := range cycle[:min(len(cycle), shown)] {
		explanation += "\n  " + d.reason(i, cycle[(at+1)%len(cycle)])
		involved = append(involved, d.all[i].Txn)
	}
	return violation(explanation, involved...)
}

// reason says why transaction i precedes j.
func (d *dependencies) reason(i, j int) string {
	first, second := d.all[i].ID, d.all[j].ID
	for _, v := range d.all[j].reads {
		if v.present && d.writers[v] == i {
			return fmt.Sprintf("%s wrote %v, which %s read", first, v, second)
		}
	}
	for _, v := range d.all[i].reads {
		if overwriter, ok := d.overwriters[v]; ok && overwriter == j {
			return fmt.Sprintf("%s read %v, which %s replaced", first, v, second)
		}
	}
	return fmt.Sprintf("%s returned before %s began", first, second)
}
