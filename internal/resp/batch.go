package resp

import (
	"errors"

	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/resp/keyspace"
)

// A batch is run once it has this many commands, arguments or bytes.
const (
	maxBatchCalls = 128
	maxBatchArgs  = 1024
	maxBatchSize  = 256 << 10
)

// batch squashes pipelined commands into one transaction, and holds the job that runs every transaction.
type batch struct {
	args  [][]byte // of all the calls
	calls []call
	size  int

	job      gatedJob
	table    *compute.Table
	running  []call
	exec     bool     // running is the body of an EXEC
	finished int      // calls that the last attempt got through
	before   snapshot // where each attempt starts
}

// snapshot is all that an attempt can change in a session.
type snapshot struct {
	replies int
	resp3   bool
	client  client
}

func (s *session) addToBatch(c call) {
	b := &s.batch
	b.calls = append(b.calls, c)
	for _, arg := range c.args {
		b.size += len(arg)
	}
	if len(b.calls) >= maxBatchCalls || len(b.args) >= maxBatchArgs || b.size >= maxBatchSize {
		s.runBatch()
	}
}

// runBatch answers the commands of the batch, in order.
func (s *session) runBatch() {
	b := &s.batch
	for calls, limit := b.calls, len(b.calls); len(calls) > 0 && !s.closing; s.flushIfLarge() {
		n := min(len(calls), limit)
		switch err := s.transact(calls[:n], false); {
		case err == nil:
			n = b.finished
		case n == 1 || errors.Is(err, compute.ErrUnknownOutcome):
			for range n {
				s.fail(err)
			}
		default:
			// Nothing was written. One at a time, only the commands at fault will fail.
			n, limit = 0, 1
		}
		calls = calls[n:]
	}
	b.calls, b.size = b.calls[:0], 0
}

// transact runs commands in one transaction. If it fails, it leaves no reply.
func (s *session) transact(calls []call, exec bool) error {
	b, space := &s.batch, s.server.space
	b.running, b.exec, b.before = calls, exec, snapshot{s.out.Len(), s.out.RESP3, s.client}
	err := space.WithTable(s.ctx, func(table *compute.Table) error {
		b.table = table
		s.declareKeys()
		return s.server.gate.run(s.ctx, s.server.db, &b.job)
	})
	b.exec = false
	if err != nil {
		s.rewind()
		return err
	}
	space.Committed(&s.keys)
	return nil
}

func (s *session) declareKeys() {
	b := &s.batch
	keys, writes := b.job.Keys[:0], false
	for _, c := range b.running {
		first, last := c.keyRange(len(c.args))
		for i := first; i <= last; i += c.keyStep {
			keys = append(keys, compute.Key{Table: b.table, Key: keyspace.RecordKey(c.args[i]), Write: c.is(write)})
		}
		writes = writes || c.is(write)
	}
	if b.exec {
		for _, watch := range s.multi.watches.byKey {
			keys = append(keys, compute.Key{Table: b.table, Key: watch.Key})
		}
	}
	b.job.Keys, b.job.ReadOnly = keys, !writes
}

// attempt is the job's Run. A batch stops early once its replies are large, and the rest follows later.
func (s *session) attempt(tx *compute.Tx) error {
	b := &s.batch
	s.rewind()
	s.keys.Begin(tx, b.table)
	if b.exec {
		if changed, err := s.watchesChanged(); changed || err != nil {
			s.out.NullArray()
			return err
		}
		s.out.Array(len(b.running))
	}
	b.finished = 0
	for _, c := range b.running {
		if err := s.execute(c); err != nil {
			return err
		}
		if b.finished++; !b.exec && s.out.Len() >= flushSize {
			break
		}
	}
	return nil
}

func (s *session) rewind() {
	before := &s.batch.before
	s.out.Truncate(before.replies)
	s.out.RESP3, s.client = before.resp3, before.client
}
