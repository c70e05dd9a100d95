// Package memnode is the memory node. It offers a region of shared memory to a fabric, admits
// and fences connections, and makes durable the bytes that it is asked to. It knows nothing of
// what the region holds, apart from the lock table and the rings.
package memnode

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/journal"
	"github.com/hdtx/hdtx/internal/redo"
)

// Node is a memory node. It is safe for concurrent use.
type Node struct {
	storage *storage
	logger  *zap.Logger
	rand    io.Reader
	manual  bool
	done    chan struct{}

	closing     sync.Once
	closeErr    error
	stopMerging func() // nil unless it uses huge pages

	// changing is held through each control request, revocation and sync included. It is taken before mu.
	changing sync.Mutex

	mu          sync.Mutex
	stopped     error // why requests are refused; wraps control.ErrClosed
	fatal       error
	epoch       uint64
	dirty       bool
	rings       []ring
	connections []*connection
	unused      map[fabric.Token]*session
	port        *port

	restarted       bool
	tally           control.Tally
	talliedMessages uint64 // the count of messages when tally.Own was raised
	roster          control.Roster

	fences, messages atomic.Uint64
}

type ring struct {
	inUse bool
	epoch uint64
}

// Open starts a node, which is dirty until it is fenced to a higher epoch.
func Open(options Options) (*Node, error) {
	o, err := options.complete()
	if err != nil {
		return nil, err
	}
	n := &Node{logger: o.Logger, rand: o.Rand, manual: o.Manual, done: make(chan struct{}), dirty: true, unused: map[fabric.Token]*session{}}
	if n.storage, err = openStorage(o, n.fail); err != nil {
		return nil, err
	}
	n.epoch, n.tally = n.storage.epoch()
	n.restarted = n.epoch > 0
	n.rings = make([]ring, n.storage.geometry.Rings())
	if n.epoch > 0 { // No ring is granted before the first fence.
		if err := n.findRings(); err != nil {
			return nil, errors.Join(err, n.storage.close(false))
		}
	}
	n.logger.Info("memory node open", zap.String("id", n.storage.id), zap.String("durability", string(o.Durability)),
		zap.Uint64("size", n.storage.geometry.Data), zap.Uint64("epoch", n.epoch))
	return n, nil
}

// findRings reads the file and not the mapping, which would allocate a page for every ring.
func (n *Node) findRings() error {
	b := make([]byte, redo.RingHeaderSize)
	for i := range n.rings {
		if _, err := n.storage.file.ReadAt(b, int64(n.storage.geometry.Ring(i))); err != nil {
			return err
		}
		header := redo.ParseHeader(b)
		n.rings[i] = ring{inUse: header.Session != 0, epoch: min(header.Epoch, n.epoch)}
	}
	return nil
}

// Info describes the node as it is now.
func (n *Node) Info() control.Info {
	n.mu.Lock()
	defer n.mu.Unlock()
	s := n.storage
	info := control.Info{ID: s.id, Region: s.geometry, Fabric: "local", Durability: s.durability, Epoch: n.epoch, Dirty: n.dirty}
	info.Chains, info.Restarted, info.Tally, info.Written = n.offer(), n.restarted, n.tally, n.written()
	info.Roster = n.roster
	info.Roster.Members = slices.Clone(n.roster.Members)
	for _, c := range n.connections {
		if !c.closed {
			info.Connected = append(info.Connected, c.member)
		}
	}
	if n.port != nil {
		info.Fabric, info.DataAddr = n.port.fabric, n.port.dataAddr
	}
	for i, r := range n.rings {
		if r.inUse {
			info.Rings = append(info.Rings, i)
		}
	}
	return info
}

// Stats are a node's gauges, and its counters since Open.
type Stats struct {
	ControlConnections int
	DataConnections    int    // admitted and not yet revoked
	Refused            uint64 // TCP connections that did not pass the handshake
	Fences             uint64
	Messages           uint64 // Sends received
	Syncs              uint64 // group commits
	LogBytes           uint64
	Checkpoints        uint64
}

// Stats returns the figures for metrics.
func (n *Node) Stats() Stats {
	stats := Stats{Fences: n.fences.Load(), Messages: n.messages.Load()}
	if j := n.storage.journal; j != nil {
		s := j.Stats()
		stats.Syncs, stats.LogBytes, stats.Checkpoints = s.Syncs, s.Bytes, s.Checkpoints
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, c := range n.connections {
		stats.ControlConnections++
		stats.DataConnections += len(c.sessions) - c.unusedTokens
	}
	if n.port != nil {
		stats.Refused = n.port.control.Refused()
	}
	return stats
}

// Pending returns how many Sends wait for the next Commit.
func (n *Node) Pending() int {
	if n.storage.journal == nil {
		return 0
	}
	return n.storage.journal.Pending()
}

// Commit makes the Sends received so far durable, and answers them. Only a Manual node needs the call.
func (n *Node) Commit() error { return n.runJournal((*journal.Journal).Commit) }

// Checkpoint commits, and folds the whole log into the image.
func (n *Node) Checkpoint() error { return n.runJournal((*journal.Journal).Checkpoint) }

func (n *Node) runJournal(step func(*journal.Journal) error) error {
	if n.storage.journal == nil {
		return nil
	}
	err := step(n.storage.journal)
	if err != nil {
		n.revokeAll()
	}
	return err
}

// Done is closed when the node stops serving: at Close, or after a fatal error. It must still be closed.
func (n *Node) Done() <-chan struct{} { return n.done }

// Err returns the fatal error, such as a full disk or a failed sync, or nil.
func (n *Node) Err() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.fatal
}

// fail may run inside Receive, where a connection cannot be revoked. A Manual node revokes at its next Commit.
func (n *Node) fail(err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.fatal != nil {
		return
	}
	n.fatal = err
	n.logger.Error("memory node failed", zap.Error(err))
	n.stop(fmt.Errorf("%w: the memory node failed: %w", control.ErrClosed, err))
	if !n.manual {
		go n.revokeAll()
	}
}

// stop refuses all further requests and tokens. The caller holds mu.
func (n *Node) stop(cause error) {
	if n.stopped != nil {
		return
	}
	n.stopped = cause
	close(n.done)
	for _, c := range n.connections {
		c.feed.End(cause)
	}
}

func (n *Node) revokeAll() {
	n.changing.Lock()
	defer n.changing.Unlock()
	n.revoke(nil)
}

// Close revokes every connection and stops cleanly: disk folds its log, and memory saves its image.
// The region is unmapped. After a fatal error it writes nothing, and returns that error.
func (n *Node) Close() error { return n.shutDown(true) }

// Kill is Close without the writing: it leaves what the death of the process would.
func (n *Node) Kill() { _ = n.shutDown(false) }

func (n *Node) shutDown(clean bool) error {
	n.closing.Do(func() {
		n.mu.Lock()
		n.stop(fmt.Errorf("%w: the memory node stopped", control.ErrClosed))
		n.mu.Unlock()
		n.revokeAll() // It also waits for a request or a Listen that is under way.
		if n.port != nil {
			n.closeErr = n.port.close()
		}
		if n.stopMerging != nil {
			n.stopMerging()
		}
		fatal := n.Err()
		n.closeErr = errors.Join(fatal, n.closeErr, n.storage.close(clean && fatal == nil))
	})
	return n.closeErr
}
