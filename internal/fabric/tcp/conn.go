package tcp

import (
	"errors"
	"fmt"
	"time"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/fabric/softnic"
)

const (
	// window bounds the bytes, requests and results together, of the frames in flight.
	window = 2 << 20
	// idleCheck is how often Poll spends a system call on a connection that expects nothing.
	idleCheck = time.Millisecond
)

type posted struct {
	fabric.Request
	endsBatch bool
}

// flight is a requests frame whose results have not come.
type flight struct {
	requests, results, cost int
}

type conn struct {
	endpoint *endpoint
	addr     string
	stream   *stream
	in       inbox
	out      []byte

	queue    softnic.Queue[posted] // every unfinished request
	framed   int                   // how many of them are in flights
	flights  softnic.Queue[flight]
	inFlight int    // the sum of their costs
	sends    uint64 // framed so far

	// How long the connection has gone without results, without an answer, and without being read.
	resultsWait, answerWait, unread time.Duration

	current, reported fabric.Progress
}

func (c *conn) Progress() fabric.Progress { return c.reported }

func (c *conn) Post(batch []fabric.Request) {
	if c.current.Err != nil {
		return
	}
	for i := range batch {
		c.queue.Push(posted{Request: batch[i], endsBatch: i == len(batch)-1})
	}
	c.fail(c.transmit())
}

// fail breaks the connection, unless err is nil or it is broken already.
func (c *conn) fail(err error) {
	if err == nil || c.current.Err != nil {
		return
	}
	if !errors.Is(err, fabric.ErrBroken) {
		err = fmt.Errorf("%w: %w", fabric.ErrBroken, err)
	}
	c.stream.close()
	*c = conn{endpoint: c.endpoint, addr: c.addr, current: c.current, reported: c.reported}
	c.current.Err = fmt.Errorf("%s: %w", c.addr, err)
}

// transmit sends as many queued requests as the window allows, with one write.
func (c *conn) transmit() error {
	out := c.out[:0]
	for c.framed < c.queue.Len() && c.inFlight < window {
		var f flight
		header := len(out)
		out = appendHeader(out, kindRequests, 0)
		body := len(out)
		for ; c.framed < c.queue.Len() && f.cost < frameTarget; c.framed++ {
			r := &c.queue.At(c.framed).Request
			local := c.endpoint.Buffers.Local(r)
			if local == nil {
				return softnic.Refusal(r)
			}
			if r.Op == fabric.Send {
				c.sends++
			}
			out = appendRequest(out, r, local)
			f.requests++
			f.results += resultSize(r)
			f.cost = len(out) - body + f.results
		}
		appendHeader(out[:header], kindRequests, len(out)-body)
		c.flights.Push(f)
		c.inFlight += f.cost
	}
	if c.out = out; len(out) > 0 {
		c.stream.write(out)
	}
	return nil
}

func (c *conn) expecting() bool { return c.flights.Len() > 0 || c.current.Answered < c.sends }

func (c *conn) poll(elapsed time.Duration) {
	if c.current.Err == nil {
		c.fail(c.advance(elapsed))
	}
	c.reported = c.current
}

func (c *conn) advance(elapsed time.Duration) error {
	c.unread += elapsed
	if !c.stream.readable.Swap(false) && !c.expecting() && c.unread < idleCheck {
		return nil
	}
	c.unread = 0
	if c.flights.Len() > 0 {
		c.resultsWait += elapsed
	}
	if c.current.Answered < c.sends {
		c.answerWait += elapsed
	}
	if err := c.receive(); err != nil {
		return err
	}
	deadline := c.endpoint.Deadline
	if c.resultsWait > deadline {
		return fmt.Errorf("no reply in %v", deadline)
	}
	if deadline = max(deadline, answerDeadline); c.answerWait > deadline {
		return fmt.Errorf("no answer to a message in %v", deadline)
	}
	return c.transmit()
}

// receive handles the frames that have arrived. It stops after a window of them, so that
// no node can keep Poll from returning.
func (c *conn) receive() error {
	for range window / frameTarget {
		full, err := c.in.fill(c.stream.read)
		if err == nil {
			err = c.handleFrames()
		}
		if err != nil || !full {
			return err
		}
	}
	c.stream.announce()
	return nil
}

func (c *conn) handleFrames() error {
	for {
		kind, body, err := c.in.next()
		switch {
		case kind == 0:
			return err
		case kind == kindResults && c.flights.Len() > 0 && len(body) == c.flights.At(0).results:
			if err := c.complete(body); err != nil {
				return err
			}
		case kind == kindAnswers && len(body) == 8 && le.Uint64(body) <= c.sends:
			if answered := le.Uint64(body); answered > c.current.Answered {
				c.current.Answered, c.answerWait = answered, 0
			}
		case kind == kindFailure:
			return nodeFailure(body)
		default:
			return fmt.Errorf("%w: kind %d, %d bytes", errMalformed, kind, len(body))
		}
	}
}

// complete stores the results of the oldest flight.
func (c *conn) complete(results []byte) error {
	f := *c.flights.At(0)
	for i := range f.requests {
		p := c.queue.At(i)
		if size := resultSize(&p.Request); size > 0 {
			local := c.endpoint.Buffers.Local(&p.Request)
			if local == nil {
				return softnic.Refusal(&p.Request)
			}
			copy(local, results)
			results = results[size:]
		}
		if p.endsBatch {
			c.current.Completed++
		}
	}
	c.flights.Drop(1)
	c.queue.Drop(f.requests)
	c.framed -= f.requests
	c.inFlight -= f.cost
	c.resultsWait = 0
	return nil
}
