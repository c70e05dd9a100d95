package tcp

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/fabric/softnic"
)

const (
	defaultDeadline = 5 * time.Second
	// answerDeadline is long because an answer may wait for a disk.
	answerDeadline = time.Minute
)

// Options configures an endpoint.
type Options struct {
	// Dial opens a stream that the node hands to [Serve]. Nil means plain TCP.
	// A bare *net.TCPConn is the fastest.
	Dial func(ctx context.Context, addr string) (net.Conn, error)
	// Deadline is how long a node may leave Connect or posted requests without any reply.
	// Zero means 5 seconds. A Send has a minute for its answer, or Deadline if that is longer.
	// Time for which this process is paused, or does not poll, hardly counts.
	Deadline time.Duration
}

type endpoint struct {
	Options
	softnic.Endpoint
	conns    []*conn    // those not yet seen to be broken
	adding   sync.Mutex // between calls of Connect
	started  time.Time
	lastPoll time.Duration
}

// NewEndpoint returns an endpoint with no connections.
func NewEndpoint(options Options) fabric.Endpoint {
	options.Deadline = cmp.Or(options.Deadline, defaultDeadline)
	if options.Dial == nil {
		options.Dial = func(ctx context.Context, addr string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "tcp", addr)
		}
	}
	return &endpoint{Options: options, Endpoint: softnic.Endpoint{Bell: softnic.NewBell()}, started: time.Now()}
}

func (e *endpoint) Connect(ctx context.Context, addr string, token fabric.Token) (fabric.Conn, error) {
	if e.Closed {
		return nil, softnic.ErrClosed
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	dog := watchdog{expire: func() { cancel(fmt.Errorf("no reply in %v", e.Deadline)) }}
	dog.start(e.Deadline)
	defer dog.stop()
	link, err := e.open(ctx, addr, token)
	if err != nil {
		return nil, fmt.Errorf("connect to %s: %w", addr, cmp.Or(context.Cause(ctx), err))
	}
	c := &conn{endpoint: e, addr: addr, stream: newStream(link, e.Bell.Ring)}
	e.adding.Lock()
	defer e.adding.Unlock()
	e.conns = append(e.conns, c)
	return c, nil
}

// ConnectsInParallel promises that calls of Connect may overlap each other, though no other call.
func (*endpoint) ConnectsInParallel() {}

var _ fabric.KernelEndpoint = (*endpoint)(nil)

func (*endpoint) UsesKernel() {}

func (e *endpoint) open(ctx context.Context, addr string, token fabric.Token) (net.Conn, error) {
	link, err := e.Dial(ctx, addr)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { hangUp(link) })
	err = greet(link, token)
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		hangUp(link)
		return nil, err
	}
	return link, nil
}

func greet(link io.ReadWriter, token fabric.Token) error {
	if _, err := link.Write(append([]byte(magic), token[:]...)); err != nil {
		return err
	}
	var header [headerSize]byte
	if _, err := io.ReadFull(link, header[:]); err != nil {
		return err
	}
	switch kind, size := le.Uint32(header[:]), le.Uint32(header[4:]); {
	case kind == kindWelcome && size == 0:
		return nil
	case kind == kindFailure && size <= maxFailure:
		text := make([]byte, size)
		if _, err := io.ReadFull(link, text); err != nil {
			return err
		}
		return nodeFailure(text)
	}
	return fmt.Errorf("%w: the peer is not a memory node's tcp fabric", errMalformed)
}

func nodeFailure(text []byte) error {
	cause := string(text[:min(len(text), maxFailure)])
	return fmt.Errorf("the node says %q", strings.TrimPrefix(cause, fabric.ErrBroken.Error()+": "))
}

func (e *endpoint) Poll() {
	now := time.Since(e.started)
	elapsed := min(now-e.lastPoll, e.Deadline/deadlineSteps)
	e.lastPoll = now
	for _, c := range e.conns {
		c.poll(elapsed)
	}
	e.conns = slices.DeleteFunc(e.conns, func(c *conn) bool { return c.reported.Err != nil })
}

func (e *endpoint) Wait(timeout time.Duration) {
	for _, c := range e.conns {
		if c.current.Err != nil {
			return
		}
		if c.expecting() {
			timeout = min(timeout, e.Deadline/deadlineSteps)
		}
		c.stream.expect()
	}
	e.Bell.Wait(timeout)
}

func (e *endpoint) Close() error {
	for _, c := range e.conns {
		c.fail(softnic.ErrClosed)
	}
	e.Poll()
	return e.Endpoint.Close()
}
