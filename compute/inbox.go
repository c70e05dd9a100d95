package compute

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/scratch"
)

type messageKind uint8

const (
	submit messageKind = iota
	moved
	fetch
	outcome
	command
)

type message struct {
	kind  messageKind
	early bool // it is the first that the worker hears of the call
	call  *call
	err   error  // of an outcome
	do    func() // of a command
}

// inbox is how other goroutines reach a worker, and where the worker sleeps.
type inbox struct {
	filled  atomic.Bool
	callers atomic.Int32 // that are in Update or View

	mu       sync.Mutex
	messages []message
	closed   bool
	asleep   bool
	endpoint fabric.Endpoint // that it sleeps on; nil if on alarm

	alarm chan struct{}
	timer *time.Timer
}

// post reports whether the worker will see m. It will not once it has stopped.
func (b *inbox) post(m message) bool {
	if !b.open() {
		return false
	}
	slot := scratch.Extend(&b.messages)
	if slot.kind, slot.early, slot.call, slot.err, slot.do = m.kind, m.early, m.call, m.err, m.do; m.call != nil {
		m.call.wokeWorker = b.asleep
	}
	b.ring()
	return true
}

// postJobs is post for jobs that come from another worker.
func (b *inbox) postJobs(calls []*call) bool {
	if !b.open() {
		return false
	}
	for _, c := range calls {
		*scratch.Extend(&b.messages) = message{kind: moved, call: c}
	}
	b.ring()
	return true
}

// open locks the inbox, unless it is closed.
func (b *inbox) open() bool {
	if b.mu.Lock(); !b.closed {
		return true
	}
	b.mu.Unlock()
	return false
}

// ring unlocks an inbox that has messages, and wakes the worker.
func (b *inbox) ring() {
	if !b.filled.Load() {
		b.filled.Store(true)
	}
	asleep, endpoint := b.asleep, b.endpoint
	b.asleep = false
	b.mu.Unlock()
	if asleep && endpoint != nil {
		endpoint.Wake()
	} else if asleep {
		select {
		case b.alarm <- struct{}{}:
		default:
		}
	}
}

// take returns the messages, and keeps spare for the next ones.
func (b *inbox) take(spare []message) []message {
	b.mu.Lock()
	defer b.mu.Unlock()
	taken := b.messages
	b.messages = spare[:0]
	b.filled.Store(false)
	return taken
}

// closeIfEmpty reports whether the inbox is closed.
func (b *inbox) closeIfEmpty() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.closed = len(b.messages) == 0
	return b.closed
}

// sleep waits for a message, the timeout or, unless it is nil, news from the endpoint.
func (b *inbox) sleep(endpoint fabric.Endpoint, timeout time.Duration) {
	b.mu.Lock()
	asleep := len(b.messages) == 0
	b.asleep, b.endpoint = asleep, endpoint
	b.mu.Unlock()
	switch {
	case !asleep:
		return
	case endpoint != nil:
		endpoint.Wait(min(timeout, time.Second))
	case timeout > fcp.Never/2:
		<-b.alarm
	default:
		b.timer.Reset(timeout)
		select {
		case <-b.alarm:
			b.timer.Stop()
		case <-b.timer.C:
		}
	}
	b.mu.Lock()
	b.asleep = false
	b.mu.Unlock()
}
