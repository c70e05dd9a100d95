package control

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
)

type client struct {
	link  *link
	addr  string
	feed  *Feed
	slots chan struct{} // one for each unanswered request
	ended chan struct{}

	mu      sync.Mutex
	lastID  uint64
	waiting map[uint64]chan *frame
}

// Dial opens a control connection to the node at addr. ctx bounds only the dialling.
func Dial(ctx context.Context, addr string, options Options) (Node, error) {
	if err := options.check(); err != nil {
		return nil, err
	}
	conn, err := dial(ctx, addr, options.Secret, purposeControl)
	if err != nil {
		return nil, err
	}
	c := &client{
		link:    newLink(conn, options.Heartbeat, maxReply),
		addr:    addr,
		feed:    NewFeed(),
		slots:   make(chan struct{}, maxInFlight),
		ended:   make(chan struct{}),
		waiting: map[uint64]chan *frame{},
	}
	go func() {
		defer close(c.ended)
		c.link.run(c.receive)
		c.feed.End(context.Cause(c.link.ctx))
	}()
	return c, nil
}

func (c *client) receive(f *frame) error {
	if f.Event != nil {
		if f.Event.Kind == Dirty || f.Event.Kind == Fenced {
			c.feed.Send(*f.Event)
		}
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	replies, ok := c.waiting[f.ID]
	if !ok {
		return errors.New("a reply matches no request")
	}
	delete(c.waiting, f.ID)
	<-c.slots
	replies <- f
	return nil
}

// call returns the reply, which is empty if there is an error.
func (c *client) call(ctx context.Context, request frame) (frame, error) {
	if err := ctx.Err(); err != nil {
		return frame{}, err
	}
	slots, replies := c.slots, make(chan *frame, 1)
	for {
		select {
		case slots <- struct{}{}:
			slots = nil
			c.mu.Lock()
			c.lastID++
			request.ID = c.lastID
			c.waiting[request.ID] = replies
			c.mu.Unlock()
			c.link.send(&request)
		case reply := <-replies:
			if reply.Error != nil {
				return frame{}, reply.Error
			}
			return *reply, nil
		case <-ctx.Done():
			return frame{}, ctx.Err()
		case <-c.link.ctx.Done():
			return frame{}, context.Cause(c.link.ctx)
		}
	}
}

// reachable gives info a data address that works from here, also if the node listens on every interface.
func (c *client) reachable(info Info) Info {
	if info.Fabric == "tcp" {
		info.DataAddr = c.addr
	} else if data, err := netip.ParseAddrPort(info.DataAddr); err == nil && data.Addr().IsUnspecified() {
		peer := c.link.conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr().Unmap()
		info.DataAddr = netip.AddrPortFrom(peer, data.Port()).String()
	}
	return info
}

func (c *client) Info(ctx context.Context) (Info, error) { return c.Introduce(ctx, "") }

func (c *client) Introduce(ctx context.Context, member string) (Info, error) {
	reply, err := c.call(ctx, frame{Method: "info", Member: member})
	return c.reachable(reply.Info), err
}

func (c *client) Logs(ctx context.Context) ([]Log, error) {
	reply, err := c.call(ctx, frame{Method: "logs"})
	return reply.Logs, err
}

func (c *client) RaiseTally(ctx context.Context, epoch uint64, to Tally) error {
	_, err := c.call(ctx, frame{Method: "tally", Epoch: epoch, Tally: to})
	return err
}

func (c *client) Fence(ctx context.Context, epoch uint64) (Info, error) {
	reply, err := c.call(ctx, frame{Method: "fence", Epoch: epoch})
	return c.reachable(reply.Info), err
}

func (c *client) Attach(ctx context.Context, epoch uint64, workers int) ([]Grant, error) {
	reply, err := c.call(ctx, frame{Method: "attach", Epoch: epoch, Workers: workers})
	return reply.Grants, err
}

func (c *client) Detach(ctx context.Context, epoch uint64) error {
	_, err := c.call(ctx, frame{Method: "detach", Epoch: epoch})
	return err
}

func (c *client) FreeRings(ctx context.Context, epoch uint64, keep []int) error {
	// Without repeats, any list of rings fits a frame.
	_, err := c.call(ctx, frame{Method: "free", Epoch: epoch, Keep: slices.Compact(slices.Sorted(slices.Values(keep)))})
	return err
}

func (c *client) Zero(ctx context.Context, epoch uint64, offset, length uint64) error {
	_, err := c.call(ctx, frame{Method: "zero", Epoch: epoch, Offset: offset, Length: length})
	return err
}

func (c *client) Events() <-chan Event { return c.feed.Events() }

func (c *client) Close() error {
	c.feed.End(nil)
	c.link.end(net.ErrClosed)
	<-c.ended
	return nil
}
