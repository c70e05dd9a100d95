package clustersim

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/engine"
	"github.com/hdtx/hdtx/internal/history"
	"github.com/hdtx/hdtx/internal/store"
)

var errRolledBack = errors.New("the callback rolled back")

// call is one transaction, from its client's side.
type call struct {
	engine.Call
	program
	w        *world
	k        *worker
	done     func(error)
	patience time.Duration // until it is cancelled, if not zero
	// afar is set if the callback stands for one on its own goroutine, which reaches the worker by mail.
	afar bool
	// fickle is set if the callback does something else each time that it runs.
	fickle bool

	// Of the latest run of the callback. It yields a time to think, or zero to fetch.
	resume   func() (time.Duration, bool)
	stop     func()
	yield    func(time.Duration) bool
	returned bool
	result   error
	record   history.Txn
}

func (c *call) submit(k *worker, done func(error)) {
	w := c.w
	c.done, c.Owner, c.Ctx, c.stop = done, c, context.Background(), func() {}
	c.record.Invoke = w.tick()
	c.record.ID = fmt.Sprint("T", c.record.Invoke)
	if c.patience > 0 {
		ctx, cancel := context.WithCancel(c.Ctx)
		c.Ctx = ctx
		w.network.After(c.patience, cancel)
	}
	c.Home = slices.Index(k.c.workers, k)
	c.sendTo(k)
}

func (c *call) sendTo(k *worker) {
	c.k, k.calls = k, append(k.calls, c)
	if c.w.chance(0.5) {
		k.post(func() { k.engine.Anticipate(&c.Call) })
	}
	k.post(func() { k.engine.Submit(&c.Call) })
}

// call runs a transaction, and waits for its outcome.
func (p *process) call(k *worker, operations ...operation) (outcome error) {
	c, done := &call{w: p.w, program: program{operations: operations}}, false
	c.submit(k, func(err error) { outcome, done = err, true })
	p.await(func() bool { return done })
	return outcome
}

func (c *call) take(step engine.Step) {
	switch step {
	case engine.Start:
		if c.Shared() {
			c.w.events["call shared a run"]++
		}
		if c.fickle && c.resume != nil {
			c.program = c.w.newProgram(c.ReadOnly)
		}
		c.returned, c.record.Ops = false, nil
		c.resume, c.stop = iter.Pull(func(yield func(time.Duration) bool) {
			c.yield = yield
			c.w.guard(func() { c.result, c.returned = c.callback(c.Txn()), true })
		})
		c.proceed()
	case engine.Continue:
		c.proceed()
	case engine.End:
		c.end(c.Err)
	case engine.Move:
		c.w.events["call moved to another shard"]++
		c.k.forget(c)
		c.sendTo(c.k.c.workers[c.Shard])
	}
}

// proceed runs the callback until it has to wait.
func (c *call) proceed() {
	if c.k.c.crashed {
		return
	}
	thinks, running := c.resume()
	if thinks > 0 {
		c.afar = true
		c.w.network.After(thinks, c.proceed)
		return
	}
	handBack := func() {
		if !running {
			c.k.engine.Return(&c.Call, c.result)
		} else if c.k.engine.Fetch(&c.Call) {
			c.proceed()
		}
	}
	if c.afar {
		c.k.post(handBack)
	} else {
		handBack()
	}
}

func (c *call) wait(thinks time.Duration) {
	if !c.yield(thinks) {
		panic(unwind{})
	}
}

func (c *call) callback(t *store.Txn) (err error) {
	for _, op := range c.operations {
		switch op.action {
		case get, getForUpdate:
			err = c.get(t, op)
		case put:
			c.w.values++
			err = t.Put(op.table.Table, op.key, makeValue(c.w.values, pick(c.w.random, c.w.shape.sizes...)))
			c.record.Put(op.table.Name, string(op.key), fmt.Sprint(c.w.values))
		case remove:
			err = t.Delete(op.table.Table, op.key)
			c.record.Delete(op.table.Name, string(op.key))
		case scan:
			err = c.scan(t, op)
		case think:
			c.wait(op.time)
		}
		if err != nil {
			return err
		}
	}
	if c.rollBack {
		return errRolledBack
	}
	return nil
}

func (c *call) get(t *store.Txn, op operation) error {
	for ; ; c.wait(0) {
		switch value, ready, err := t.Get(op.table.Table, op.key, op.action == getForUpdate); {
		case !ready:
			continue
		case errors.Is(err, store.ErrNotFound):
			c.record.Get(op.table.Name, string(op.key), "", false)
		case err != nil:
			return err
		default:
			c.record.Get(op.table.Name, string(op.key), c.w.nameOf(value), true)
		}
		return nil
	}
}

func (c *call) scan(t *store.Txn, op operation) error {
	var pairs []history.Pair
	for at := store.Cursor(0); at < op.end; {
		scan := t.Scan(op.table.Table, at, op.end, pick(c.w.random, c.w.shape.buckets/2+1+int(op.end>>34), allBuckets))
		c.wait(0)
		records, next, err := t.Scanned(scan)
		for key, value := range records {
			pairs = append(pairs, history.Pair{Key: history.Text(key), Value: history.Text(c.w.nameOf(value))})
		}
		if err = errors.Join(err, t.Problem()); err != nil {
			return err
		}
		at = next
	}
	if len(pairs) > bucketCapacity && c.w.shape.buckets == 1 {
		c.w.events["index split"]++
	}
	c.record.Scan(op.table.Name, pairs)
	return nil
}

func writes(op history.Op) bool { return op.Kind == history.Put || op.Kind == history.Delete }

// end records what the client was told.
func (c *call) end(err error) {
	w, record := c.w, c.record
	c.k.forget(c)
	record.Return, record.Outcome = w.tick(), history.Aborted
	switch {
	case err == nil && (!c.returned || c.result != nil):
		w.failf("%v committed, though its callback did not return nil", record)
	case err == nil:
		record.Outcome = history.Committed
		c.checkTables()
	case errors.Is(err, errRolledBack): // What it read before its first write must still be consistent.
		if first := slices.IndexFunc(record.Ops, writes); first >= 0 {
			record.Ops = record.Ops[:first]
		}
		record.Outcome = history.Committed
	case errors.Is(err, store.ErrFull) && w.shape.tight:
		w.events["pool full"]++
	case !c.excused(err):
		w.failf("%v failed: %w", record, err)
	case (errors.Is(err, errCrashed) || errors.Is(err, fcp.ErrUnknownOutcome)) && c.returned && c.result == nil:
		record.Outcome = history.Unknown
	}
	w.history = append(w.history, record)
	w.events["transaction "+string(record.Outcome)]++
	if w.options.Trace != nil {
		w.tracef("%s: %v: %v", c.k.c.id, record, err)
	}
	if err == nil && slices.ContainsFunc(record.Ops, writes) {
		if c.Rounds == 1 && len(record.Ops) == 1 {
			w.events["blind write in one round"]++
		}
		w.springAmbush(c)
	}
	c.done(err)
}

func (c *call) excused(err error) bool {
	usesSide := slices.ContainsFunc(c.operations, func(op operation) bool { return op.table != nil && op.table == c.w.side })
	return c.w.excused(err) || errors.Is(err, context.Canceled) && c.Ctx.Err() != nil ||
		usesSide && (errors.Is(err, store.ErrSealed) || errors.Is(err, store.ErrTableNotFound))
}

// checkTables fails the run if a committed call did what a table had come to forbid before it began.
func (c *call) checkTables() {
	before := func(moment int64) bool { return moment != 0 && moment < c.record.Invoke }
	for _, op := range c.operations {
		if t := op.table; t != nil && (before(t.dropped) || before(t.sealed) && (op.action == put || op.action == remove)) {
			c.w.failf("%v committed on a table that was sealed or dropped", c.record)
		}
	}
}
