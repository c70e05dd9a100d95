package control

import "sync"

const eventBacklog = 16

// Feed is the sending side of [Node.Events]. It never blocks and needs no goroutine.
type Feed struct {
	mu     sync.Mutex
	events chan Event
	ended  bool
}

// NewFeed returns an empty feed.
func NewFeed() *Feed { return &Feed{events: make(chan Event, eventBacklog)} }

// Events returns the receiving side.
func (f *Feed) Events() <-chan Event { return f.events }

// Send queues an event, in place of the oldest if the reader is far behind.
func (f *Feed) Send(event Event) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.send(event)
}

// End closes the channel, after a Broken event if there is a cause. Later calls do nothing.
func (f *Feed) End(cause error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.ended {
		return
	}
	if cause != nil {
		f.send(Event{Kind: Broken, Err: cause})
	}
	f.ended = true
	close(f.events)
}

func (f *Feed) send(event Event) {
	if f.ended {
		return
	}
	if len(f.events) == cap(f.events) {
		select {
		case <-f.events:
		default:
		}
	}
	f.events <- event
}
