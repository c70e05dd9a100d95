package clustersim

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"
	"strconv"
	"time"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/engine"
	"github.com/hdtx/hdtx/internal/history"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/store"
)

// load is the clients and what they have seen.
type load struct {
	main, side *table
	issued     int
	working    int // clients
	values     uint64
	moment     int64 // orders invocations and answers
	history    []history.Txn
}

type table struct {
	*store.Table
	keys [][]byte
	// The moments at which Seal and Drop returned, or zero.
	sealed, dropped int64
}

type action uint8

const (
	get action = iota
	getForUpdate
	put
	remove
	scan
	think
)

type operation struct {
	action
	table *table
	key   []byte
	end   store.Cursor  // of a scan
	time  time.Duration // to think
}

// program is what a callback does.
type program struct {
	operations []operation
	rollBack   bool
}

func (w *world) tick() int64 {
	w.moment++
	return w.moment
}

// persist repeats a task that a fault may stop.
func (p *process) persist(work func(*store.Task) error) {
	for err := p.task(work); err != nil; err = p.task(work) {
		if !p.w.excused(err) && !errors.Is(err, fcp.ErrInterrupted) {
			p.w.failf("a task failed: %w", err)
		}
		p.sleep(failureTimeout)
	}
}

// excused reports whether the run's faults can explain an error.
func (w *world) excused(err error) bool {
	return w.shape.faults > 0 && slices.ContainsFunc([]error{errCrashed, engine.ErrClosed, fcp.ErrUnavailable, fcp.ErrUnknownOutcome},
		func(cause error) bool { return errors.Is(err, cause) })
}

// createTable makes a table, and picks keys that fall in the first buckets of its index.
// That makes inserts collide, scans cheap, and a few dozen keys enough for a split.
func (w *world) createTable(p *process, name string, keys int) *table {
	t := new(table)
	p.persist(func(task *store.Task) (err error) {
		if t.Table, err = task.CreateTable(name, w.shape.blind > 0 && (name == "main" || w.chance(0.5))); errors.Is(err, store.ErrTableExists) {
			t.Table, err = task.OpenTable(name)
		}
		return err
	})
	var k *worker
	p.await(func() bool {
		k = w.anyWorker()
		return k != nil && k.c.session != nil
	})
	for n, key := int64(0), []byte("k"); len(t.keys) < keys; n++ {
		key = strconv.AppendInt(key[:1], n, 36)
		if uint32(k.engine.Store.Anticipate(t.Table, key))>>24 < uint32(w.shape.buckets) {
			t.keys = append(t.keys, bytes.Clone(key))
		}
	}
	return t
}

func (w *world) startClients() {
	w.working = w.shape.clients
	for range w.shape.clients {
		w.serve(nil)
	}
	if w.shape.sideTable {
		w.working++
		w.spawn(nil, w.runSideTable)
	}
}

// serve issues a client's next transaction, most often to the worker of its last.
func (w *world) serve(k *worker) {
	if k == nil || k.c.crashed || w.chance(0.2) {
		k = w.anyWorker()
	}
	switch {
	case w.issued >= w.shape.transactions:
		w.working--
	case k == nil, w.now() < k.c.registryCutUntil && w.chance(0.95):
		w.network.After(failureTimeout/16, func() { w.serve(nil) })
	default:
		w.issued++
		w.newCall().submit(k, func(err error) {
			rest := w.between(100*time.Nanosecond, 20*time.Microsecond)
			if errors.Is(err, fcp.ErrUnavailable) {
				rest = w.between(failureTimeout/8, 2*failureTimeout)
			}
			w.network.After(rest, func() { w.serve(k) })
		})
	}
}

func (w *world) runSideTable(p *process) {
	awaitShare := func(percent int) {
		p.await(func() bool { return 100*w.issued >= percent*w.shape.transactions })
	}
	t := w.createTable(p, "side", 2)
	w.side = t
	if awaitShare(50); w.chance(0.7) {
		p.persist(func(task *store.Task) error { return task.Seal(t.Table) })
		t.sealed = w.tick()
		w.note("table sealed")
	}
	if awaitShare(75); w.chance(0.7) {
		p.persist(func(task *store.Task) error {
			if err := task.Drop(t.Table); !errors.Is(err, store.ErrTableNotFound) {
				return err
			}
			return task.ReclaimDropped()
		})
		t.dropped = w.tick()
		w.note("table dropped")
	}
	w.working--
}

func (w *world) newCall() *call {
	c := &call{w: w, afar: w.chance(0.3), fickle: w.chance(0.3)}
	c.ReadOnly, c.Priority = w.chance(w.shape.readOnly), w.chance(0.1)
	if c.program = w.newProgram(c.ReadOnly); w.chance(w.shape.declared) && (len(c.operations) > 1 || w.shape.blind == 0) {
		for _, op := range c.operations {
			if op.key != nil && w.chance(0.9) {
				c.Keys = append(c.Keys, engine.Key{Table: op.table.Table, Key: op.key, Write: op.action != get})
			}
		}
	}
	c.Reusable = c.afar && len(c.Keys) == 0 // as Update's are
	if w.chance(w.shape.cancelled) {
		c.patience = w.between(time.Microsecond, 2*time.Millisecond)
	}
	return c
}

func (w *world) newProgram(readOnly bool) program {
	s, p := &w.shape, program{rollBack: w.chance(0.08)}
	add := func(a action, t *table, key []byte) {
		if a == put && w.chance(s.deletes) {
			a = remove
		}
		p.operations = append(p.operations, operation{action: a, table: t, key: key, end: store.Cursor(s.buckets) << 32})
	}
	if !readOnly && w.chance(s.blind) {
		t, key := w.main, w.main.keys[w.random.IntN(s.hotKeys)]
		if w.side != nil && w.chance(0.3) {
			t, key = w.side, pick(w.random, w.side.keys...)
		}
		add(put, t, key)
		return p
	}
	if !readOnly && w.chance(s.crossed) {
		order := w.random.Perm(s.hotKeys)
		add(get, w.main, w.main.keys[order[0]])
		add(getForUpdate, w.main, w.main.keys[order[1]])
		add(put, w.main, w.main.keys[order[1]])
		return p
	}
	for left := 1 + w.random.IntN(3); left > 0; left-- {
		t, key := w.main, w.main.keys[w.random.IntN(s.hotKeys)]
		if w.side != nil && w.chance(0.3) {
			t, key = w.side, pick(w.random, w.side.keys...)
		} else if s.coldKeys > 0 && w.chance(0.3) {
			key = pick(w.random, w.main.keys...)
		}
		if w.chance(s.scans) {
			add(scan, t, nil)
		}
		switch n := w.random.IntN(10); {
		case readOnly, left > 1 && n < 6:
			add(get, t, key)
		case n%3 == 0:
			add(put, t, key)
		default:
			add(pick(w.random, get, getForUpdate, getForUpdate), t, key)
			add(put, t, key)
		}
		if w.chance(s.slow) {
			p.operations = append(p.operations, operation{action: think, time: w.between(10*time.Microsecond, 80*time.Millisecond)})
		}
	}
	for s.coldKeys > 0 && !readOnly && w.chance(0.55) {
		add(put, w.main, pick(w.random, w.main.keys...))
	}
	return p
}

// A value is a number that no other has, its own length, and words that follow from both.
const valueHeader = 16

func makeValue(number uint64, size int) []byte {
	value := binary.LittleEndian.AppendUint64(make([]byte, 0, size+8), number)
	value = binary.LittleEndian.AppendUint64(value, uint64(size))
	for word := layout.Mix(number); len(value) < size; word++ {
		value = binary.LittleEndian.AppendUint64(value, word)
	}
	return value[:size]
}

// nameOf returns what stands for a value in the history. Not even a doomed callback may see a damaged one.
func (w *world) nameOf(value []byte) string {
	if len(value) < valueHeader || !bytes.Equal(value, makeValue(binary.LittleEndian.Uint64(value), len(value))) {
		w.failf("a callback read a damaged value of %d bytes: %.32x", len(value), value)
	}
	return strconv.FormatUint(binary.LittleEndian.Uint64(value), 10)
}
