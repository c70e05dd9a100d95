package store

import (
	"errors"
	"fmt"
	"iter"
	"runtime/debug"
	"time"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/scratch"
)

// Task is work that is too rare to be worth a state machine. It is written as blocking code,
// and runs as a coroutine of the worker.
type Task struct {
	s      *Store
	resume func() (struct{}, bool)
	stop   func()
	yield  func(struct{}) bool
	wake   func()
	queued bool
}

// stopped unwinds a task whose store is closing.
type stopped struct{}

// job is the outcome of something that others wait for.
type job struct {
	done    bool
	err     error
	waiters []func()
}

func (j *job) finish(err error) {
	j.done, j.err = true, err
	for _, wake := range j.waiters {
		wake()
	}
	j.waiters = nil
}

// Go starts a task, and calls done with its result unless the store is closed first.
func (s *Store) Go(work func(*Task) error, done func(error)) {
	j := s.start(work)
	j.waiters = append(j.waiters, func() { done(j.err) })
}

func (s *Store) start(work func(*Task) error) *job {
	j, k := &job{}, &Task{s: s}
	k.wake = func() {
		if !k.queued {
			k.queued = true
			s.runnable.Push(k)
		}
	}
	k.resume, k.stop = iter.Pull(func(yield func(struct{}) bool) {
		defer func() {
			delete(s.tasks, k)
			if r := recover(); r != nil && r != (stopped{}) {
				panic(fmt.Sprintf("%v\n\n%s", r, debug.Stack())) // iter.Pull would pass it on without its stack.
			}
		}()
		k.yield = yield
		j.finish(work(k))
	})
	s.tasks[k] = struct{}{}
	k.wake()
	return j
}

// RunTasks gives a turn to each task that can go on, and reports whether there was any.
func (s *Store) RunTasks(now time.Duration) bool {
	s.now = now
	n := s.runnable.Len()
	for range n {
		k := s.runnable.Pop()
		k.queued = false
		k.resume()
	}
	return n > 0
}

// Runnable reports whether RunTasks has work.
func (s *Store) Runnable() bool { return s.runnable.Len() > 0 }

// Close ends every task. The coordinator must have been stopped.
func (s *Store) Close() { s.stopTasks(nil) }

func (s *Store) stopTasks(except *Task) {
	for k := range s.tasks {
		if k != except {
			k.stop()
			delete(s.tasks, k)
		}
	}
}

func (k *Task) park() {
	if !k.yield(struct{}{}) {
		panic(stopped{})
	}
}

func (k *Task) await(j *job) error {
	if !j.done {
		j.waiters = append(j.waiters, k.wake)
	}
	for !j.done {
		k.park()
	}
	return j.err
}

// begin starts a transaction over objects. Others may be waiting for the task, so it has priority.
func (k *Task) begin() *fcp.Txn { return k.s.c.Begin(new(scratch.Arena), true, k.wake) }

// wait returns the error of x, or else of one of the given objects, once x has what it asked for.
func (k *Task) wait(x *fcp.Txn, handles ...fcp.Handle) error {
	for x.Waiting() {
		k.park()
	}
	if err := x.Err(); err != nil {
		return err
	}
	return firstError(x, handles...)
}

func (k *Task) commit(x *fcp.Txn) error {
	x.Commit()
	return k.wait(x)
}

// retryable reports whether work that is safe to repeat should be.
func retryable(err error) bool {
	return errors.Is(err, fcp.ErrConflict) || errors.Is(err, fcp.ErrInterrupted) || errors.Is(err, fcp.ErrUnknownOutcome)
}

// ignoreRetryable is for a job whose waiters look again anyway, and start another if they must.
func ignoreRetryable(err error) error {
	if retryable(err) {
		return nil
	}
	return err
}

// update runs fn in a transaction over keys, again after each conflict. An error from fn rolls back.
func (k *Task) update(fn func(t *Txn) error) error {
	var t Txn
	t.Begin(k.s, Options{}, k.wake)
	defer t.End()
	for {
		err := fn(&t)
		if err != nil {
			t.Rollback()
		}
		for !t.Commit() {
			k.park()
		}
		switch {
		case t.Err() != nil:
			return t.Err()
		case !t.Stale():
			return err
		}
		t.Rerun()
	}
}

// get is Txn.Get that waits.
func (k *Task) get(t *Txn, table *Table, key []byte, forUpdate bool) ([]byte, error) {
	for {
		value, ready, err := t.Get(table, key, forUpdate)
		if ready {
			return value, err
		}
		k.fetch(t)
	}
}

func (k *Task) fetch(t *Txn) {
	for !t.Fetch() {
		k.park()
	}
}
