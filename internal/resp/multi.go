package resp

import (
	"strings"

	"github.com/hdtx/hdtx/internal/resp/wire"
)

const maxQueuedCalls = 100_000

// multi is the state of MULTI and WATCH.
type multi struct {
	open    bool
	refused bool // a command could not be queued
	queue   queue
	watches watches
}

// queue holds copies of the commands of an open transaction.
type queue struct {
	calls []call
	args  [][]byte
	text  []byte
}

// add reports false if the queue, which has the limits of one request, is full.
func (q *queue) add(c call) bool {
	size := len(q.text)
	for _, arg := range c.args {
		size += len(arg)
	}
	if len(q.calls) == maxQueuedCalls || len(q.args)+len(c.args) > 2*wire.MaxArgs || size > wire.MaxRequestSize {
		return false
	}
	first := len(q.args)
	for _, arg := range c.args {
		q.text = append(q.text, arg...)
		q.args = append(q.args, q.text[len(q.text)-len(arg):])
	}
	q.calls = append(q.calls, call{c.command, q.args[first:]})
	return true
}

func (m *multi) reset() {
	q := &m.queue
	q.calls, q.args, q.text = q.calls[:0], q.args[:0], q.text[:0]
	m.open, m.refused = false, false
	m.watches.reset()
}

func (s *session) enqueue(c call) {
	if s.multi.refused || s.multi.queue.add(c) {
		s.out.Status("QUEUED")
		return
	}
	s.refuse(c.command, errorf("transaction is too large: it may queue %d commands, %d arguments and %d MiB",
		maxQueuedCalls, 2*wire.MaxArgs, wire.MaxRequestSize>>20))
}

// refuse answers a request that cannot be run, which dooms an open transaction. cmd may be nil.
func (s *session) refuse(cmd *command, reason replyError) {
	if cmd != nil && cmd.name == "exec" {
		s.multi.reset()
		s.out.Error("EXECABORT Transaction discarded because of: " + strings.TrimPrefix(string(reason), "ERR "))
		return
	}
	s.multi.refused = s.multi.open
	s.out.Error(string(reason))
}

func (s *session) begin([][]byte) error {
	if s.multi.open {
		return replyError("ERR MULTI calls can not be nested")
	}
	s.multi.open = true
	return s.ok()
}

func (s *session) exec([][]byte) error {
	if !s.multi.open {
		return replyError("ERR EXEC without MULTI")
	}
	defer s.multi.reset()
	if s.multi.refused {
		return replyError("EXECABORT Transaction discarded because of previous errors.")
	}
	return s.transact(s.multi.queue.calls, true)
}

func (s *session) discard([][]byte) error {
	if !s.multi.open {
		return replyError("ERR DISCARD without MULTI")
	}
	s.multi.reset()
	return s.ok()
}
