//go:build !race

package model

import "testing"

// The index model has two keys, in one bucket or two, and three slots. Two writers insert, update, delete and move
// records while a read-only transaction looks up both keys. Any slot may be a key's cached address.

const (
	keys, slots = 2, 3
	mostWrites  = 4
)

// cell is a record or, past the slots, a bucket. A stamp of zero is a free slot.
type cell struct {
	stamp      int8
	key, value int8
	pointers   [keys]int8 // slot plus one
}

type indexWriter struct {
	locks, toHide, toCopy set
	acknowledged          bool
	key, saw, value       int8
	takes, frees          set
	images                [slots + keys]cell
}

type indexReader struct {
	key      int8 // the one that it is looking up; then checking
	pointer  int8 // slot plus one, if the bucket gave one
	basis    int8 // the object on which the first answer rests
	stamp    int8
	found    [keys]int8
	possible uint64 // every content of the table since it began
	done     bool
}

type index struct {
	cells   [slots + keys]cell
	hidden  set
	used    set        // slots that the allocator has handed out
	table   [keys]int8 // the true values, as of each acknowledgement; zero is absent
	writes  int8
	writers [2]indexWriter
	reader  indexReader
	lost    bool // a writer replaced a value other than the one that it saw
}

type indexModel struct {
	writes int8
	apart  bool // each key has its own bucket

	insertSkipsBucketLock, insertSkipsSlotLock, deleteSkipsRecordLock, moveLeavesRecord bool
	absentUnchecked, danglingIsAbsent, keyUnchecked, stampsRestart                      bool
}

// bucket returns the object that is a key's bucket.
func (m *indexModel) bucket(key int8) int {
	if m.apart {
		return slots + int(key)
	}
	return slots
}

func content(table [keys]int8) uint64 { return 1 << (table[0]*(mostWrites+2) + table[1]) }

func (m indexModel) explore() Result {
	start := index{used: 1, table: [keys]int8{1}}
	start.cells[0], start.cells[slots] = cell{stamp: 1, value: 1}, cell{stamp: 1, pointers: [keys]int8{1}}
	return Model[index]{
		Start: start,
		Steps: func(s *index, do Do[index]) {
			for w := range s.writers {
				if s.writers[w].toCopy == 0 {
					m.beginWrite(s, w, do)
				} else {
					m.commitWrite(s, w, do)
				}
			}
			m.read(s, do)
		},
		Fault: func(s *index) string {
			switch {
			case s.lost:
				return "a write is lost"
			case s.reader.done && s.reader.possible&content(s.reader.found) == 0:
				return "the reader saw what the table never held"
			}
			return ""
		},
	}.Explore()
}

// beginWrite takes a writer's locks and reads under them, in one step.
func (m *indexModel) beginWrite(s *index, w int, do Do[index]) {
	if s.writes == m.writes || w > 0 && s.writers[0].toCopy == 0 {
		return
	}
	value := s.writes + 2
	fresh := value * (mostWrites + 2) // further from every other than updates can go
	if m.stampsRestart {
		fresh = 1
	}
	for key := range int8(keys) {
		bucket := m.bucket(key)
		// begin writes key, moving it from one slot to another; -1 stands for none.
		begin := func(what string, from, to int, skipsLock set) {
			me := indexWriter{key: key}
			if from >= 0 {
				me.saw, me.toCopy, me.frees = s.cells[from].value, one(from), one(from)
			}
			if from != to {
				me.images[bucket] = s.cells[bucket]
				me.images[bucket].stamp++
				me.images[bucket].pointers[key] = int8(to + 1)
				me.toCopy |= one(bucket)
			}
			me.toHide = me.toCopy
			if to >= 0 {
				me.value, me.takes, me.images[to] = value, one(to), cell{stamp: fresh, key: key, value: value}
				me.toCopy |= one(to)
			}
			if from == to {
				me.images[to].stamp, me.takes, me.frees = s.cells[from].stamp+1, 0, 0
			} else if from >= 0 && to >= 0 && m.moveLeavesRecord {
				me.images[from] = s.cells[from]
			}
			if me.locks = me.toCopy &^ skipsLock; me.locks&s.writers[1-w].locks == 0 {
				do(w, what, int(key), func(n *index) { n.writers[w] = me; n.writes++; n.used |= me.takes })
			}
		}
		at := int(s.cells[bucket].pointers[key]) - 1
		for slot := range slots {
			if s.cells[slot].stamp != 0 && s.cells[slot].key == key {
				begin("updates key", slot, slot, 0)
			}
			switch {
			case s.used.has(slot):
			case at >= 0:
				begin("moves key", at, slot, 0)
			default:
				begin("inserts key", -1, slot, only(m.insertSkipsBucketLock, bucket)|only(m.insertSkipsSlotLock, slot))
			}
		}
		if at >= 0 {
			begin("deletes key", at, -1, only(m.deleteSkipsRecordLock, at))
		}
	}
}

func (m *indexModel) commitWrite(s *index, w int, do Do[index]) {
	me := &s.writers[w]
	for at := range s.cells {
		switch {
		case me.toHide.has(at):
			do(w, "hides object", at, func(n *index) { n.hidden |= one(at); n.writers[w].toHide &^= one(at) })
		case me.acknowledged && me.toCopy.has(at):
			do(w, "shows object", at, func(n *index) {
				n.cells[at] = me.images[at]
				n.hidden &^= one(at)
				if n.writers[w].toCopy &^= one(at); n.writers[w].toCopy == 0 {
					n.writers[w] = indexWriter{}
				}
			})
		}
	}
	if me.toHide == 0 && !me.acknowledged {
		do(w, "is acknowledged", -1, func(n *index) {
			n.writers[w].acknowledged, n.lost = true, s.table[me.key] != me.saw
			n.table[me.key] = me.value
			n.used &^= me.frees
			if s.reader.possible != 0 && !s.reader.done {
				n.reader.possible |= content(n.table)
			}
		})
	}
}

func (m *indexModel) read(s *index, do Do[index]) {
	const actor = 2
	me := &s.reader
	if me.key == keys {
		// The second key was read alone and last, so only the first is checked.
		at := int(me.basis)
		if !me.done && (at >= slots && m.absentUnchecked || s.cells[at].stamp == me.stamp && !s.hidden.has(at)) {
			do(actor, "validates object", at, func(n *index) { n.reader.done = true })
		}
		return
	}
	bucket := m.bucket(me.key)
	conclude := func(n *index, at int, value int8) {
		n.reader.found[me.key], n.reader.pointer = value, 0
		if n.reader.key++; me.key == 0 {
			n.reader.basis, n.reader.stamp = int8(at), s.cells[at].stamp
		}
	}
	for at, c := range s.cells {
		if s.hidden.has(at) || at >= slots && at != bucket || me.pointer != 0 && at != int(me.pointer)-1 {
			continue
		}
		do(actor, "reads object", at, func(n *index) {
			n.reader.possible |= content(s.table)
			switch {
			case at == bucket && c.pointers[me.key] == 0:
				conclude(n, bucket, 0)
			case at == bucket:
				n.reader.pointer = c.pointers[me.key]
			case c.stamp != 0 && (c.key == me.key || m.keyUnchecked):
				conclude(n, at, c.value)
			case me.pointer != 0 && m.danglingIsAbsent:
				conclude(n, bucket, 0)
			default:
				n.reader.pointer = 0
			}
		})
	}
}

func TestIndex(t *testing.T) {
	writes := int8(3)
	if *large {
		writes++
	}
	holds(t, "one bucket", indexModel{writes: writes}.explore())
	holds(t, "two buckets", indexModel{writes: writes, apart: true}.explore())
	for name, m := range map[string]indexModel{
		"insert does not lock the bucket":   {insertSkipsBucketLock: true},
		"insert does not lock the slot":     {insertSkipsSlotLock: true, apart: true},
		"delete does not lock the record":   {deleteSkipsRecordLock: true},
		"a move leaves the old record":      {moveLeavesRecord: true},
		"absence is not validated":          {absentUnchecked: true},
		"a dangling pointer means absent":   {danglingIsAbsent: true},
		"a record's key is not compared":    {keyUnchecked: true},
		"an insert's stamp starts from one": {stampsRestart: true},
	} {
		m.writes = 3
		fails(t, name, m.explore(), "")
	}
}
