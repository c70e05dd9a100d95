package tcp

import (
	"net"
	"sync"
	"time"
)

// deadlineSteps is how many parts a deadline is counted in. However long this process is
// paused, that uses up one part, so the peer is not blamed for it.
const deadlineSteps = 8

// watchdog calls a function if it is left running for a whole deadline.
type watchdog struct {
	expire func()

	mu    sync.Mutex
	timer *time.Timer
	step  time.Duration
	left  int
}

func (w *watchdog) start(deadline time.Duration) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.step, w.left = deadline/deadlineSteps, deadlineSteps
	if w.timer == nil {
		w.timer = time.AfterFunc(w.step, w.tick)
	} else {
		w.timer.Reset(w.step)
	}
}

func (w *watchdog) tick() {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch w.left--; {
	case w.left > 0:
		w.timer.Reset(w.step)
	case w.left == 0:
		w.expire()
	}
}

// stop reports whether it came in time.
func (w *watchdog) stop() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.timer.Stop()
	inTime := w.left > 0
	w.left = 0
	return inTime
}

// hangUp closes conn at once. It goes beneath TLS, whose Close waits for the peer to read.
func hangUp(conn net.Conn) {
	if layered, ok := conn.(interface{ NetConn() net.Conn }); ok {
		conn = layered.NetConn()
	}
	_ = conn.Close() // It may be closed already.
}
