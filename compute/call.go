package compute

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"time"

	"github.com/hdtx/hdtx/internal/engine"
	"github.com/hdtx/hdtx/internal/scratch"
	"github.com/hdtx/hdtx/internal/store"
)

// TxOption changes how one transaction runs.
type TxOption uint8

// Priority puts a transaction ahead of normal ones in the queue for each lock. Normal ones
// do not starve, and a transaction gets priority by itself if it keeps failing, or starts
// within 10 ms of its context's deadline.
const Priority TxOption = 1

func urgent(ctx context.Context) bool {
	deadline, ok := ctx.Deadline()
	return ok && time.Until(deadline) < 10*time.Millisecond
}

// Update runs fn in a transaction, on the caller's goroutine, and commits if fn returns nil.
// An error or a panic in fn rolls the transaction back and is passed on.
//
// After a conflict Update calls fn again, so fn must have no effects outside tx. A run that
// will be repeated may see records that were never there together; whatever it returns, and
// even its panic, is discarded. Any error other than [ErrUnknownOutcome] means that nothing was written.
//
// If fn blocks, its locks are lent to others after 25 ms, and it runs again if they change its
// records. That time doubles whenever it is used up, so a slow fn still finishes.
func (db *DB) Update(ctx context.Context, fn func(tx *Tx) error, options ...TxOption) error {
	return db.transact(ctx, fn, false, options)
}

// View is Update for a transaction that only reads. It takes no locks unless it keeps losing to writers.
func (db *DB) View(ctx context.Context, fn func(tx *Tx) error, options ...TxOption) error {
	return db.transact(ctx, fn, true, options)
}

// Job is a transaction that needs no goroutine of its own, and the fastest kind. A worker fetches
// its keys in one round trip, calls Run, commits, and calls Done. Jobs that want the same keys
// are run one after another and committed together, but not always in the order of Submit.
//
// From Submit until Done, the job and the bytes of its keys belong to the DB. Done may change
// the job and submit it again, which allocates nothing. A job must not be copied once submitted.
type Job struct {
	// Keys are the keys that Run is expected to use. It may use others too.
	Keys []Key
	// ReadOnly makes the job like View, and Priority is like the option of that name.
	ReadOnly, Priority bool
	// Run is like the callback of Update, except that it runs on a worker and that its panic becomes an error.
	// If Run or Done blocks, another goroutine takes over the worker within a few milliseconds.
	// Neither may call runtime.LockOSThread.
	Run func(tx *Tx) error
	// Done, if not nil, is called once with the outcome. It may be called before Submit returns.
	// Its panic ends the program, as on any goroutine.
	Done func(err error)

	// Rounds is the round trips that the job waited for, and Retries how often it lost a race. They are set for Done.
	Rounds, Retries int

	call call
}

// Submit starts a job and does not wait for it. It panics if the job is in flight already.
func (db *DB) Submit(ctx context.Context, job *Job) {
	c := &job.call
	if c.job == job {
		panic("hdtx: a job was submitted again before its Done")
	}
	if c.db != db || c.Owner != c {
		c.init(db)
	}
	c.job, c.Ctx, c.Options, c.Keys = job, ctx, store.Options{ReadOnly: job.ReadOnly, Priority: job.Priority || urgent(ctx)}, c.Keys[:0]
	err := c.declare(job)
	if err == nil && (db.pool.closing.Load() || !c.worker.post(message{call: c, kind: submit})) {
		err = ErrClosed
	}
	if err != nil {
		c.Rounds, c.Retries = 0, 0
		go c.endJob()(db.pool.explain(err)) // A Done that submits again must not recurse.
	}
}

// endJob gives the job back to its owner, and returns what to tell the outcome to.
func (c *call) endJob() (done func(error)) {
	job := c.job
	if job.Rounds, job.Retries, c.job = c.Rounds, c.Retries, nil; job.Done == nil {
		return func(error) {}
	}
	return job.Done
}

func (c *call) declare(job *Job) error {
	if job.Run == nil {
		return errors.New("the job has no Run function")
	}
	if len(job.Keys) > MaxTxRecords {
		return store.ErrTooManyRecords
	}
	for i := range job.Keys {
		k := &job.Keys[i]
		switch {
		case k.Table == nil || k.Table.db != c.db:
			return errForeignTable
		case k.Write && job.ReadOnly:
			return ErrReadOnly
		case len(k.Key) > MaxKeySize:
			return store.CheckSizes(k.Key, nil)
		}
		declared := scratch.Extend(&c.Keys)
		declared.Table, declared.Key, declared.Write = k.Table.stored, k.Key, k.Write
	}
	return nil
}

// call is a transaction on its way between a caller and a worker.
type call struct {
	engine.Call
	db     *DB
	worker *worker
	job    *Job // while it is in flight
	jobTx  Tx
	// unusedTxs are for Update and View, whose calls are pooled: a Tx that was kept by mistake must stay ended.
	unusedTxs []Tx
	// runner is the worker's coroutine that the callback runs on. If it is nil, the callback
	// has a goroutine to itself, which gets its turns through the channel.
	runner     *runner
	turns      chan engine.Step
	early      bool // the callback has started, and the worker does not know
	wokeWorker bool // with its latest message, so the two may share a processor
	cutOff     bool // the worker stopped while the callback ran
}

func (c *call) init(db *DB) {
	*c = call{db: db, turns: make(chan engine.Step, 1)}
	c.Owner, c.jobTx.call, c.Home = c, c, db.pool.next()
	c.worker = db.pool.workers[c.Home]
}

// fetch waits until the transaction has what the callback has asked for.
func (tx *Tx) fetch() {
	c := tx.call
	if c.runner != nil && c.runner.fetch(c) {
		return
	}
	if c.post(message{call: c, kind: fetch}) {
		c.nextStep()
	} else {
		_ = tx.txn.Fail(ErrClosed)
	}
}

func (c *call) post(m message) bool {
	m.early, c.early = c.early, false
	return c.worker.post(m)
}

// handBack sends a message that ends the call's turn, and returns its next step.
func (c *call) handBack(m message) engine.Step {
	if !c.post(m) {
		c.cutOff = true
		return engine.End
	}
	return c.nextStep()
}

// callerSpinTime is how long a worker's only caller polls for its turn. Waking a goroutine
// on another processor takes longer than a round trip to a memory node.
const callerSpinTime = 20 * time.Microsecond

func (c *call) nextStep() engine.Step {
	if w := c.worker; !c.wokeWorker && w.quick.Load() && w.callers.Load() == 1 {
		for until := clock() + callerSpinTime; len(c.turns) == 0 && clock() < until; { //nolint:revive // It polls.
		}
	}
	return <-c.turns
}

func (db *DB) transact(ctx context.Context, fn func(*Tx) error, readOnly bool, options []TxOption) error {
	if db.pool.closing.Load() { // A worker stops only once its inbox is empty.
		return db.pool.explain(ErrClosed)
	}
	c, _ := db.pool.calls.Get().(*call)
	if c == nil {
		c = new(call)
		c.init(db)
		c.Reusable = true
	}
	c.Ctx, c.Options = ctx, store.Options{ReadOnly: readOnly, Priority: urgent(ctx)}
	for _, option := range options {
		c.Priority = c.Priority || option == Priority
	}
	c.worker.callers.Add(1)
	defer c.worker.callers.Add(-1)
	step := engine.Start
	if c.early = ctx.Err() == nil && c.StartEarly(); !c.early {
		step = c.handBack(message{call: c, kind: submit})
	}
	for step == engine.Start {
		step = c.runHere(fn)
	}
	if c.cutOff {
		return db.pool.explain(ErrClosed)
	}
	err := db.pool.explain(c.Err)
	c.Ctx, c.Err = nil, nil
	db.pool.calls.Put(c)
	return err
}

var errAbandoned = errors.New("the transaction's callback did not return")

// runHere runs the callback once on the caller's goroutine, and returns the call's next step.
func (c *call) runHere(fn func(*Tx) error) (step engine.Step) {
	if len(c.unusedTxs) == 0 {
		c.unusedTxs = make([]Tx, 64)
	}
	tx, returned := &c.unusedTxs[0], false
	c.unusedTxs = c.unusedTxs[1:]
	defer func() {
		if returned {
			return
		}
		// The panic is recovered only if it came of inconsistent reads, so that any other keeps its stack.
		tx.txn = nil
		step = c.handBack(message{call: c, kind: outcome, err: errAbandoned})
		if step == engine.Start && recover() == nil { // The goroutine is exiting.
			for step == engine.Start {
				step = c.handBack(message{call: c, kind: outcome, err: errAbandoned})
			}
		}
	}()
	tx.call, tx.txn = c, c.Txn()
	err := fn(tx)
	tx.txn, returned = nil, true
	return c.handBack(message{call: c, kind: outcome, err: err})
}

// runJob runs a job's callback once, and turns its panic into an error.
func (c *call) runJob() (err error) {
	returned := false
	defer func() {
		c.jobTx.txn = nil
		if returned {
			return
		}
		if r := recover(); r != nil {
			err = fmt.Errorf("panic in a job: %v\n%s", r, debug.Stack())
		} else { // The goroutine is exiting, and the watchdog will replace it.
			c.runner = nil
			c.returnFromAfar(errAbandoned)
		}
	}()
	c.jobTx.txn = c.Txn()
	err = c.job.Run(&c.jobTx)
	returned = true
	return err
}

// returnFromAfar gives a job's result to a worker that another goroutine drives by now.
func (c *call) returnFromAfar(err error) {
	if !c.worker.post(message{call: c, kind: outcome, err: err}) {
		c.endJob()(c.db.pool.explain(ErrClosed))
	}
}
