package recovery

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/hdtx/hdtx/internal/control"
)

const (
	firstRedialDelay = 10 * time.Millisecond
	// A node whose data connections fail so often, while its control connection holds, is shunned for a while.
	strikesAllowed = 2
	maxDoublings   = 5
)

// peer keeps a control connection to one memory node, in the background.
type peer struct {
	id, addr string
	member   string // whose it is
	epoch    uint64 // in which it was made
	timeout  time.Duration
	stop     context.CancelFunc
	refused  bool // belongs to the steer goroutine

	mu sync.Mutex
	peerStatus
	strikes    int
	lastStrike time.Time
	shunned    error
	shunUntil  time.Time
}

// peerStatus has a node or an error, or neither during the first attempt to connect or reconnect.
type peerStatus struct {
	node control.Node
	info control.Info // as of connecting, with Epoch and Dirty kept up to date
	err  error
}

// status returns what is known of the node, and if it is shunned, for how much longer.
func (p *peer) status() (peerStatus, time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if left := time.Until(p.shunUntil); left > 0 {
		return peerStatus{err: p.shunned}, left
	}
	return p.peerStatus, 0
}

// run connects until ctx ends, and calls changed after each change of status.
func (p *peer) run(ctx context.Context, dial func(context.Context, string) (control.Node, error), changed func()) {
	for delay := firstRedialDelay; ctx.Err() == nil; {
		status := p.connect(ctx, dial)
		p.mu.Lock()
		news := status.err == nil || p.err == nil
		p.peerStatus = status
		p.mu.Unlock()
		if news {
			changed()
		}
		if status.err == nil {
			p.listen(ctx, status.node, changed)
			delay = firstRedialDelay
			continue
		}
		sleep(ctx, delay)
		delay = min(2*delay, p.timeout/4)
	}
}

func (p *peer) connect(ctx context.Context, dial func(context.Context, string) (control.Node, error)) peerStatus {
	ctx, cancel := context.WithTimeout(ctx, p.timeout/2)
	defer cancel()
	node, err := dial(ctx, p.addr)
	if err != nil {
		return peerStatus{err: err}
	}
	info, err := node.Introduce(ctx, p.member)
	if err == nil && info.ID != p.id {
		err = fmt.Errorf("its region is %s, and no longer %s", info.ID, p.id)
	}
	if err != nil {
		return peerStatus{err: errors.Join(err, node.Close())}
	}
	return peerStatus{node: node, info: info}
}

// listen follows a connection's events until it ends.
func (p *peer) listen(ctx context.Context, node control.Node, changed func()) {
	defer context.AfterFunc(ctx, func() { _ = node.Close() })()
	for event := range node.Events() {
		p.mu.Lock()
		if event.Kind == control.Dirty && event.Epoch >= p.info.Epoch || event.Kind == control.Fenced && event.Epoch > p.info.Epoch {
			p.info.Epoch, p.info.Dirty = event.Epoch, event.Kind == control.Dirty
		}
		p.mu.Unlock()
		changed()
	}
	p.drop(node, nil)
	changed()
}

// drop closes a connection, which makes the peer dial again. With a cause, the node counts as unreachable meanwhile.
func (p *peer) drop(node control.Node, cause error) {
	p.mu.Lock()
	if p.node == node {
		p.peerStatus, p.strikes = peerStatus{err: cause}, 0
	}
	p.mu.Unlock()
	_ = node.Close() // The connection is given up either way.
}

// strike counts a failure that the node's control connection has survived.
func (p *peer) strike(node control.Node, cause error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.node != node {
		return
	}
	if time.Since(p.lastStrike) > p.timeout<<(maxDoublings+1) {
		p.strikes = 0
	}
	p.strikes++
	p.lastStrike = time.Now()
	if p.strikes > strikesAllowed {
		p.shunned, p.shunUntil = cause, time.Now().Add(p.timeout<<min(p.strikes-strikesAllowed-1, maxDoublings))
	}
}

// shun makes the node count as unreachable for a while.
func (p *peer) shun(cause error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.shunned, p.shunUntil = cause, time.Now().Add(2*p.timeout)
}

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}

// inParallel is [Access.Each] with a goroutine for each call.
func inParallel(count int, fn func(i int) error) error {
	errs := make([]error, count)
	var calls sync.WaitGroup
	for i := range count {
		calls.Go(func() { errs[i] = fn(i) })
	}
	calls.Wait()
	for _, err := range errs {
		if err != nil {
			return err
		}
	}
	return nil
}
