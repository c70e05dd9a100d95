package control

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"time"
)

// Heartbeat sets how one side of a control connection notices that the other fell silent.
type Heartbeat struct {
	// Interval is the time between pings. Both sides use the shorter of theirs.
	// Zero means 100 ms, or a quarter of Timeout if that is less.
	Interval time.Duration
	// Timeout is the silence that breaks the connection. Zero means 1 s.
	Timeout time.Duration
}

const minInterval = time.Millisecond

func (h Heartbeat) withDefaults() Heartbeat {
	h.Timeout = cmp.Or(h.Timeout, time.Second)
	h.Interval = cmp.Or(h.Interval, min(100*time.Millisecond, h.Timeout/4))
	return h
}

// Options are the settings of either side of a node's port.
type Options struct {
	// Secret is the cluster's, at least MinSecret bytes long. Without one, only loopback is allowed.
	Secret    string
	Heartbeat Heartbeat
}

func (o Options) check() error {
	if h := o.Heartbeat.withDefaults(); h.Interval < minInterval || h.Timeout <= h.Interval {
		return fmt.Errorf("heartbeat interval %v must be at least %v and below the timeout, %v", h.Interval, minInterval, h.Timeout)
	}
	return checkSecret(o.Secret)
}

// A link carries frames and heartbeats. When it ends, its context's cause wraps ErrClosed.
type link struct {
	conn      net.Conn
	heartbeat Heartbeat
	limit     uint32
	out       chan []byte
	ctx       context.Context
	cancel    context.CancelCauseFunc
}

func newLink(conn net.Conn, heartbeat Heartbeat, readLimit uint32) *link {
	l := &link{conn: conn, heartbeat: heartbeat.withDefaults(), limit: readLimit, out: make(chan []byte, maxInFlight)}
	l.ctx, l.cancel = context.WithCancelCause(context.Background())
	return l
}

func (l *link) end(cause error) {
	l.cancel(fmt.Errorf("%w: %s: %w", ErrClosed, l.conn.RemoteAddr(), cause))
	hangUp(l.conn)
}

func (l *link) send(f *frame) {
	b, err := f.encode()
	if err != nil {
		l.end(err)
		return
	}
	select {
	case l.out <- b:
	case <-l.ctx.Done():
	}
}

// run gives handle, which must not block, every frame but the pings, until the link ends.
func (l *link) run(handle func(*frame) error) {
	interval := l.heartbeat.Interval
	pings := time.NewTicker(interval)
	defer pings.Stop()
	var writer sync.WaitGroup
	defer writer.Wait()
	writer.Go(func() { l.end(l.write(pings.C)) })
	in := bufio.NewReader(l)
	for {
		f, err := readFrame(in, l.limit)
		switch {
		case err != nil:
		case f.Ping == 0:
			err = handle(f)
		case f.Ping < interval:
			interval = max(f.Ping, minInterval)
			pings.Reset(interval)
		}
		if err != nil {
			l.end(err)
			return
		}
	}
}

func (l *link) write(pings <-chan time.Time) error {
	ping, err := (&frame{Ping: l.heartbeat.Interval}).encode()
	for next := ping; err == nil; {
		if _, err = l.conn.Write(next); err != nil {
			break
		}
		select {
		case next = <-l.out:
		case <-pings:
			next = ping
		case <-l.ctx.Done():
			err = l.ctx.Err()
		}
	}
	return err
}

// Read fails when the peer is silent. It looks a second time, since the
// first deadline also passes when it is this process that was paused.
func (l *link) Read(b []byte) (int, error) {
	for _, wait := range [...]time.Duration{l.heartbeat.Timeout - l.heartbeat.Interval, l.heartbeat.Interval} {
		if err := l.conn.SetReadDeadline(time.Now().Add(wait)); err != nil {
			return 0, err
		}
		if n, err := l.conn.Read(b); n > 0 {
			return n, nil
		} else if !errors.Is(err, os.ErrDeadlineExceeded) {
			return 0, err
		}
	}
	return 0, fmt.Errorf("silent for %v", l.heartbeat.Timeout)
}
