package history

import (
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/anishathalye/porcupine"
)

// searchLimit bounds Check, whose search is exponential in the number of concurrent transactions.
const searchLimit = time.Minute

// Check returns nil if txns are strictly serializable, and otherwise an error that wraps
// [ErrViolation] or [ErrUndecided]. Keep under 10 concurrent, counting unknown ones that
// may have written as concurrent with everything after them.
func Check(txns []Txn) error {
	all, err := effects(txns)
	if err != nil {
		return err
	}
	s := search{slots: map[key]int{}, numbers: map[version]int32{}, versions: []version{{}}}
	var operations []porcupine.Operation
	for _, e := range relevant(all) {
		m := &move{Txn: e.Txn, reads: s.cells(e.reads), writes: s.cells(e.writes)}
		operation := porcupine.Operation{Input: m, Call: e.Invoke, Return: e.Return}
		if e.Outcome == Unknown {
			operation.Return = math.MaxInt64 // One that never took effect can go last.
		}
		s.moves, operations = append(s.moves, m), append(operations, operation)
	}
	model := porcupine.Model{
		Init:  func() any { return make(state, len(s.slots)) },
		Step:  func(before, input, _ any) (bool, any) { return input.(*move).apply(before.(state)) },
		Equal: func(a, b any) bool { return slices.Equal(a.(state), b.(state)) },
	}
	switch result, info := porcupine.CheckOperationsVerbose(model, operations, searchLimit); result {
	case porcupine.Ok:
		return nil
	case porcupine.Illegal:
		return s.explain(info.PartialLinearizations()[0])
	}
	return fmt.Errorf("%w: no verdict on %d transactions in %v", ErrUndecided, len(operations), searchLimit)
}

// relevant leaves out the aborted, and those of unknown outcome whose writes nobody can have read.
func relevant(all []effect) []effect {
	all = slices.DeleteFunc(all, func(e effect) bool { return e.Outcome == Aborted || e.flaw != nil })
	read := map[version]bool{}
	for _, e := range all {
		for _, v := range e.reads {
			read[v] = true
		}
	}
	return slices.DeleteFunc(all, func(e effect) bool {
		return e.Outcome == Unknown && !slices.ContainsFunc(e.writes, func(v version) bool { return read[v] })
	})
}

// state holds the number of each key's version. Zero is absence.
type state []int32

type cell struct {
	slot   int
	number int32
}

// move is an effect in terms of a state.
type move struct {
	*Txn
	reads, writes []cell
}

// mismatch returns the index of a read that s contradicts, or -1.
func (m *move) mismatch(s state) int {
	return slices.IndexFunc(m.reads, func(c cell) bool { return s[c.slot] != c.number })
}

func (m *move) apply(s state) (bool, state) {
	if m.mismatch(s) >= 0 {
		return m.Outcome == Unknown, s
	}
	if len(m.writes) > 0 {
		s = slices.Clone(s)
	}
	for _, c := range m.writes {
		s[c.slot] = c.number
	}
	return true, s
}

type search struct {
	moves    []*move
	slots    map[key]int
	keys     []key // by slot
	numbers  map[version]int32
	versions []version // by number
}

func (s *search) cells(versions []version) []cell {
	cells := make([]cell, len(versions))
	for i, v := range versions {
		if _, ok := s.slots[v.key]; !ok {
			s.slots[v.key], s.keys = len(s.keys), append(s.keys, v.key)
		}
		if v.present && s.numbers[v] == 0 {
			s.numbers[v], s.versions = int32(len(s.versions)), append(s.versions, v)
		}
		cells[i] = cell{s.slots[v.key], s.numbers[v]}
	}
	return cells
}

func (s *search) version(slot int, number int32) version {
	v := s.versions[number]
	v.key = s.keys[slot]
	return v
}

// explain replays the longest legal order, and says why the transaction that returned first
// among the rest cannot follow it.
func (s *search) explain(orders [][]int) error {
	var longest []int
	for _, order := range orders {
		if len(order) > len(longest) || len(order) == len(longest) && slices.Compare(order, longest) < 0 {
			longest = order
		}
	}
	now, writers, placed := make(state, len(s.slots)), map[int]*Txn{}, map[*move]bool{}
	for _, i := range longest {
		m := s.moves[i]
		if placed[m] = true; m.mismatch(now) < 0 {
			for _, c := range m.writes {
				now[c.slot], writers[c.slot] = c.number, m.Txn
			}
		}
	}
	var stuck *move
	for _, m := range s.moves {
		if !placed[m] && m.Outcome == Committed && m.mismatch(now) >= 0 && (stuck == nil || m.Return < stuck.Return) {
			stuck = m
		}
	}
	explanation := fmt.Sprintf("the longest legal order has %d of %d transactions", len(longest), len(s.moves))
	if stuck == nil {
		return violation(explanation)
	}
	read := stuck.reads[stuck.mismatch(now)]
	explanation += fmt.Sprintf(" and leaves %v, but %s read %v",
		s.version(read.slot, now[read.slot]), stuck.ID, s.version(read.slot, read.number))
	if writer := writers[read.slot]; writer != nil {
		return violation(explanation, writer, stuck.Txn)
	}
	return violation(explanation, stuck.Txn)
}
