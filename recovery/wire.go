package recovery

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/persist"
	"github.com/hdtx/hdtx/internal/placement"
)

const (
	// Most recoveries fit the first buffer, and fresh memory is slow to get.
	firstBufferSize = 128 << 10
	wireBufferSize  = 2 * fabric.MaxTransfer
	// contextInterval is how long a wait for completions may leave the context unchecked.
	contextInterval = 50 * time.Millisecond
)

// wire queues the recoverer's requests, and runs them on all nodes at once. A request
// may run at any time up to the next flush, which returns the first error.
type wire struct {
	ctx      context.Context
	config   *placement.Config
	endpoint fabric.Endpoint
	buffer   fabric.Buffer
	used     int
	lanes    []lane
	arrivals []arrival
	err      error
	live     map[place][]control.Span // of the rings whose nodes have said
}

// place is an offset on a node.
type place struct {
	node   int
	offset uint64
}

// lane is the traffic to one node.
type lane struct {
	fcp.Link
	batch         []fabric.Request
	ranges        []byte // a persist message in the making
	written       bool   // since the last flush
	posted, sends uint64
}

// arrival is a read's bytes in the buffer, and where they are wanted.
type arrival struct{ from, to []byte }

func newWire(ctx context.Context, config *placement.Config, endpoint fabric.Endpoint, links []fcp.Link) (*wire, error) {
	if config.Up() == 0 {
		return nil, errors.New("no memory node is up")
	}
	w := &wire{ctx: ctx, config: config, endpoint: endpoint, live: map[place][]control.Span{}}
	for _, link := range links {
		w.lanes = append(w.lanes, lane{Link: link})
	}
	var err error
	w.buffer, err = endpoint.Alloc(firstBufferSize)
	return w, err
}

// queue adds a request, and returns its local bytes.
func (w *wire) queue(node int, op fabric.Op, remote uint64, size int) []byte {
	if w.used+size > len(w.buffer.Bytes) {
		if w.run(); w.err == nil && len(w.buffer.Bytes) < wireBufferSize {
			w.buffer, w.err = w.endpoint.Alloc(wireBufferSize)
		}
		if w.err != nil {
			return make([]byte, size)
		}
	}
	at := w.used
	w.used += (size + 7) &^ 7
	l := &w.lanes[node]
	l.batch = append(l.batch, fabric.Request{Op: op, Remote: remote, Buffer: w.buffer.ID, Local: uint32(at), Length: uint32(size)})
	return w.buffer.Bytes[at : at+size]
}

// noteRings takes a fenced node's word on which parts of its rings are worth reading.
func (w *wire) noteRings(node int, fenced control.Info) {
	for i, spans := range fenced.Live[:min(len(fenced.Live), len(fenced.Rings))] {
		if !slices.ContainsFunc(spans, func(s control.Span) bool { return s.Start > s.End || s.End > layout.RingSize }) {
			w.live[place{node, w.config.Nodes[node].Region.Ring(fenced.Rings[i])}] = spans
		}
	}
}

// read fills to by the next flush. Of a whole ring, it fills only the live parts.
func (w *wire) read(node int, offset uint64, to []byte) {
	spans, known := w.live[place{node, offset}]
	if !known || len(to) != layout.RingSize {
		w.readAll(node, offset, to)
		return
	}
	for _, s := range spans {
		w.readAll(node, offset+uint64(s.Start), to[s.Start:s.End])
	}
}

func (w *wire) readAll(node int, offset uint64, to []byte) {
	for len(to) > 0 && w.err == nil {
		size := min(len(to), fabric.MaxTransfer)
		from := w.queue(node, fabric.Read, offset, size)
		w.arrivals = append(w.arrivals, arrival{from, to[:size]})
		offset, to = offset+uint64(size), to[size:]
	}
}

// write makes at most MaxTransfer bytes visible and durable by the next flush.
func (w *wire) write(node int, offset uint64, data []byte) {
	if w.err == nil {
		copy(w.queue(node, fabric.Write, offset, len(data)), data)
		w.lanes[node].written = true
		w.persist(node, offset, uint64(len(data)))
	}
}

// persist makes bytes of a node's region durable by the next flush, no earlier than those named before.
func (w *wire) persist(node int, offset, length uint64) {
	l := &w.lanes[node]
	for l.Sync && length > 0 {
		size := min(length, fabric.MaxTransfer)
		l.ranges = persist.AppendRange(l.ranges, offset, size)
		if len(l.ranges) == fabric.MaxMessage || size == fabric.MaxTransfer {
			w.send(node)
		}
		offset, length = offset+size, length-size
	}
}

func (w *wire) send(node int) {
	l := &w.lanes[node]
	if w.err == nil {
		copy(w.queue(node, fabric.Send, 0, len(l.ranges)), l.ranges)
		l.sends++
	}
	l.ranges = l.ranges[:0]
}

func (w *wire) flush() error {
	for n := range w.lanes {
		l := &w.lanes[n]
		if len(l.ranges) > 0 {
			w.send(n)
		} else if l.written && !l.Sync && w.err == nil {
			w.queue(n, fabric.Read, w.config.Nodes[n].Region.Pool(), 8)
		}
		l.written = false
	}
	w.run()
	return w.err
}

// run posts what is queued and waits for it, which empties the buffer.
func (w *wire) run() {
	for n := range w.lanes {
		l := &w.lanes[n]
		if len(l.batch) > 0 && w.err == nil {
			l.Conn.Post(l.batch)
			l.posted++
		}
		l.batch = l.batch[:0]
	}
	for w.err == nil && !w.finished() {
		w.endpoint.Wait(contextInterval)
	}
	if w.err == nil {
		for _, a := range w.arrivals {
			copy(a.to, a.from)
		}
	}
	w.used, w.arrivals = 0, w.arrivals[:0]
}

// finished reports whether every request has completed, or one has failed.
func (w *wire) finished() bool {
	w.endpoint.Poll()
	finished := true
	for n := range nodesOf(w.config.Up()) {
		l := &w.lanes[n]
		progress := l.Conn.Progress()
		if w.err = nodeError(w.config, n, progress.Err); w.err != nil {
			return true
		}
		finished = finished && progress.Completed == l.posted && progress.Answered == l.sends
	}
	w.err = w.ctx.Err()
	return finished || w.err != nil
}
