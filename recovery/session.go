package recovery

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/persist"
	"github.com/hdtx/hdtx/internal/placement"
	"github.com/hdtx/hdtx/offload"
)

// parallelFills is how many copies are filled at once. Each spends most of its time waiting for syncs and locks.
const parallelFills = 8

// session is a member's attachment to one epoch.
type session struct {
	config     *placement.Config
	access     Access
	endpoints  []fabric.Endpoint
	since      time.Time
	stoodAside bool                      // its control connections have been closed
	failure    atomic.Pointer[NodeError] // the first that a worker saw

	ctx   context.Context // of its background work
	stop  context.CancelFunc
	tally atomic.Uint64 // the latest that it knows every node to have

	filling bool
	filled  atomic.Pointer[[]int] // set when the filling has finished
}

// attach resumes the workers in the state's epoch.
func (m *Member) attach(state *cluster.State, access Access, term int) error {
	s := &session{config: state.Config, access: access, since: time.Now()}
	s.ctx, s.stop = context.WithCancel(m.ctx)
	for range m.config.Workers.Count() {
		endpoint, err := m.config.NewEndpoint(state.Fabric)
		if err != nil {
			s.close()
			return permanent{err}
		}
		s.endpoints = append(s.endpoints, endpoint)
	}
	access.Member, access.Release, access.Logger = m.id, m.config.Release, m.log
	attachments, err := Attach(m.ctx, state, access, s.endpoints, func() uint64 { return rand.Uint64() | 1 })
	if errors.Is(err, offload.ErrUnsupported) {
		err = permanent{errors.New(err.Error())} // The node is not to blame.
	}
	if err != nil {
		s.close()
		return err
	}
	m.mu.Lock()
	m.attachedTo = access.Nodes
	if term == m.term {
		m.resumed = term
		m.config.Workers.SetLease(m.until)
	}
	m.mu.Unlock()
	m.session = s
	m.config.Workers.Resume(attachments, Verdicts(state), func(node int, err error) {
		s.failure.CompareAndSwap(nil, &NodeError{Node: node, Err: err})
		m.poke()
	})
	if state.Durability != persist.Memory {
		m.tasks.Go(func() { m.keepTally(s) })
	}
	health := state.Config.Health()
	m.log.Info("attached", zap.Uint64("epoch", state.Config.Epoch), zap.Int("unavailable", health.Unavailable),
		zap.Int("degraded", health.Degraded), zap.Int("building", health.Building))
	return nil
}

// abandon suspends the workers, which leaves their locks and entries to the next epoch change.
func (m *Member) abandon() {
	if s := m.session; s != nil {
		m.config.Workers.Suspend()
		s.close()
		m.session, m.abandoned = nil, s
	}
}

func (s *session) close() {
	s.stop()
	for _, endpoint := range s.endpoints {
		_ = endpoint.Close() // Its connections may be broken already.
	}
}

// detach gives the rings back. Losing to a fence or a failure is no error: recovery then frees them.
func (s *session) detach(ctx context.Context) error {
	return s.access.eachUp(s.config, func(n int) error {
		err := s.access.Nodes[n].Detach(ctx, s.config.Epoch)
		if errors.Is(err, control.ErrStale) || errors.Is(err, control.ErrClosed) || errors.Is(err, context.DeadlineExceeded) {
			return nil
		}
		return err
	})
}

// startFill fills the epoch's building copies in the background.
func (m *Member) startFill(s *session) {
	s.filling = true
	m.tasks.Go(func() {
		filled := m.fill(s.ctx, s.config)
		if len(filled) == 0 {
			sleep(s.ctx, leaseTimeouts*m.timeout) // Starting over costs everyone an epoch change.
		}
		s.filled.Store(&filled)
		m.poke()
	})
}

// fill returns the partitions whose building copies it has filled.
func (m *Member) fill(ctx context.Context, config *placement.Config) (filled []int) {
	done, slots := make([]bool, len(config.Partitions)), make(chan struct{}, parallelFills)
	var fills sync.WaitGroup
	for index, p := range config.Partitions {
		of, building := p.Building()
		if !building || ctx.Err() != nil {
			continue
		}
		slots <- struct{}{}
		fills.Go(func() {
			defer func() { <-slots }()
			err := m.config.Workers.Fill(ctx, config.Epoch, index, of.Node)
			if done[index] = err == nil; err != nil && ctx.Err() == nil {
				m.log.Info("a copy was not filled", zap.Int("partition", index), zap.Error(err))
			}
		})
	}
	fills.Wait()
	for index := range done {
		if done[index] {
			filled = append(filled, index)
		}
	}
	return filled
}
