package recovery

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/offload"
)

// DefaultFailureTimeout is how long a node may be silent, unless Config says otherwise.
const DefaultFailureTimeout = time.Second

// Other periods, in failure timeouts.
const (
	leaseTimeouts = 5
	// A member that has just started waits so long for memory nodes that may be starting too.
	startTimeouts = 3
	// Any member waits so long before it makes a partition unavailable.
	lossTimeouts = 2
	// Join gives up after so long, plus joinAllowance for etcd and large logs.
	joinTimeouts  = 15
	joinAllowance = 15 * time.Second
)

// ErrLeft is returned by a Barrier that Leave cut short.
var ErrLeft = errors.New("compute node has left the cluster")

// Workers is the part of a compute node that runs transactions.
type Workers interface {
	// Count is the number of attachments that Resume wants.
	Count() int
	// Resume starts an epoch. The workers use the endpoints until Suspend returns; the caller closes them.
	// failed does not block, and is called when a worker sees a connection break. That worker stops by itself.
	Resume(attachments []fcp.Attachment, verdicts fcp.Verdicts, failed func(node int, err error))
	// Suspend returns once no worker uses its endpoint or answers from the old epoch. It is idempotent and quick.
	Suspend()
	// SetLease makes the workers answer nothing after until. The zero time means no limit.
	SetLease(until time.Time)
	// Refresh returns once the workers have dropped what they knew of tables, suspended or not.
	Refresh(ctx context.Context) error
	// Fill copies a partition to its building copy on the given node, under load, and makes it durable.
	// It fails if the epoch is not, or stops being, the given one. Several calls may run at once.
	Fill(ctx context.Context, epoch uint64, partition, node int) error
}

// Config is what a member needs.
type Config struct {
	// Cluster stays the caller's to close, after Leave.
	Cluster *cluster.Cluster
	Workers Workers
	// Dial opens a control connection. ctx bounds only the dialling.
	Dial func(ctx context.Context, addr string) (control.Node, error)
	// NewEndpoint returns an endpoint of the named fabric.
	NewEndpoint func(fabric string) (fabric.Endpoint, error)
	// Release is the mode to ask each memory node for.
	Release offload.Mode
	// FailureTimeout sets the pace of leases, takeovers and retries.
	FailureTimeout time.Duration
	Logger         *zap.Logger
}

// Member keeps a compute node's workers attached to the active epoch, and runs epoch changes when it can.
type Member struct {
	config  Config
	id      string
	timeout time.Duration
	log     *zap.Logger

	ctx     context.Context // ends at Leave
	stop    context.CancelFunc
	tasks   sync.WaitGroup // the steering, and what it starts
	wake    chan struct{}
	started time.Time
	joined  chan error // gets the outcome of Join

	// Control connections outlive ctx, since Leave detaches through them.
	peerCtx   context.Context
	stopPeers context.CancelFunc
	peerTasks sync.WaitGroup

	steering

	mu        sync.Mutex
	lease     *cluster.Lease
	until     time.Time
	term      int // counts leases; the workers get the lease only while term is resumed
	resumed   int
	refreshed int64
	fence     bool // a barrier waits for members that are past their lease
	view      *cluster.View
	viewed    chan struct{} // closed when view is replaced
	obstacle  error         // why the workers are not attached

	attachedTo []control.Node // the connections that hold the latest session's rings
}

// Join returns once the workers have been resumed in an active epoch, which it recovers first if need be.
// ctx bounds only the joining.
func Join(ctx context.Context, config Config) (*Member, error) {
	m := &Member{
		config: config, id: rand.Text()[:16], timeout: cmp.Or(config.FailureTimeout, DefaultFailureTimeout),
		wake: make(chan struct{}, 1), joined: make(chan error, 1), viewed: make(chan struct{}), started: time.Now(), term: 1,
	}
	m.log = cmp.Or(config.Logger, zap.NewNop()).With(zap.String("member", m.id))
	host, _ := os.Hostname() // Only for status reports.
	m.record = cluster.Member{ID: m.id, Host: host, PID: os.Getpid(), Workers: config.Workers.Count(), Newcomer: true}
	m.peers = map[string]*peer{}

	view, err := config.Cluster.View(ctx)
	if err != nil {
		return nil, err
	}
	if view.State == nil {
		return nil, cluster.ErrNotFormed
	}
	m.refreshed = view.Barrier
	if m.lease, err = config.Cluster.Enroll(ctx, m.id, leaseTimeouts*m.timeout); err != nil {
		return nil, err
	}
	m.until = m.lease.Until
	config.Workers.SetLease(m.until)
	m.ctx, m.stop = context.WithCancel(context.WithoutCancel(ctx))
	m.peerCtx, m.stopPeers = context.WithCancel(context.WithoutCancel(ctx))
	m.tasks.Go(func() { config.Cluster.Watch(m.ctx, m.poke) })
	m.tasks.Go(m.steer)
	if !m.until.IsZero() {
		m.tasks.Go(m.keepLease)
	}

	ctx, cancel := context.WithTimeout(ctx, joinTimeouts*m.timeout+joinAllowance)
	defer cancel()
	select {
	case err = <-m.joined:
	case <-ctx.Done():
		m.mu.Lock()
		err = ctx.Err()
		if m.obstacle != nil {
			err = fmt.Errorf("%w: %w", m.obstacle, err)
		}
		m.mu.Unlock()
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("join the cluster: %w", err), m.Leave(true))
	}
	return m, nil
}

// poke makes the member look at the cluster again.
func (m *Member) poke() {
	select {
	case m.wake <- struct{}{}:
	default:
	}
}

// keepLease renews the lease, or takes another when it has run out.
func (m *Member) keepLease() {
	lease, interval := m.lease, m.timeout
	expiry := time.AfterFunc(time.Until(lease.Until), m.hangUp)
	defer expiry.Stop()
	for sleep(m.ctx, interval); m.ctx.Err() == nil; sleep(m.ctx, interval) {
		ctx, cancel := context.WithTimeout(m.ctx, max(2*m.timeout, time.Second))
		err := lease.Renew(ctx)
		lost := errors.Is(err, cluster.ErrLeaseLost)
		if lost {
			var next *cluster.Lease
			if next, err = m.config.Cluster.Enroll(ctx, m.id, leaseTimeouts*m.timeout); err == nil {
				lease = next
			}
		}
		cancel()
		if err != nil {
			if interval == m.timeout && m.ctx.Err() == nil {
				m.log.Warn("cannot renew the lease; transactions wait once it ends", zap.Time("ends", lease.Until), zap.Error(err))
			}
			interval = m.timeout / 10
			continue
		}
		interval = m.timeout
		expiry.Reset(time.Until(lease.Until))
		m.mu.Lock()
		m.lease, m.until = lease, lease.Until
		if lost {
			m.log.Warn("lost the lease, and will rejoin")
			m.term++
			m.poke()
		} else if m.resumed == m.term {
			m.config.Workers.SetLease(m.until)
		}
		m.mu.Unlock()
	}
}

// hangUp makes the other members recover this one. Past its lease its workers
// stand still, and would keep their locks for as long as it cannot reach etcd.
func (m *Member) hangUp() {
	m.mu.Lock()
	nodes := m.attachedTo
	m.mu.Unlock()
	for _, node := range nodes {
		if node != nil {
			_ = node.Close() // Its peer dials again.
		}
	}
}

// Barrier returns once every compute node, this one too, has run Refresh, or is fenced and past its lease.
func (m *Member) Barrier(ctx context.Context) error {
	barrier, err := m.config.Cluster.RaiseBarrier(ctx)
	if err != nil {
		return err
	}
	m.poke()
	for {
		m.mu.Lock()
		view, viewed := m.view, m.viewed
		behind := slices.DeleteFunc(slices.Clone(view.Members), func(other cluster.Member) bool { return other.Refreshed >= barrier })
		current := view.Barrier >= barrier
		if current && !m.fence && slices.ContainsFunc(behind, func(other cluster.Member) bool { return !other.Alive }) {
			m.fence = true
			m.poke()
		}
		m.mu.Unlock()
		if current && len(behind) == 0 {
			return nil
		}
		select {
		case <-viewed:
		case <-ctx.Done():
			return ctx.Err()
		case <-m.ctx.Done():
			return ErrLeft
		}
	}
}

// parting bounds one step of Leave.
func (m *Member) parting() (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.Background(), max(2*m.timeout, time.Second))
}

// Leave suspends the workers and detaches. clean says that they hold no lock, pin or
// unfinished entry; then the other members notice nothing. It must be called once.
func (m *Member) Leave(clean bool) (err error) {
	m.stop()
	m.tasks.Wait()
	m.config.Workers.Suspend()
	if clean = clean && m.session != nil && m.session.failure.Load() == nil; clean {
		if err := m.storeTally(m.session); err != nil {
			m.log.Info("the last tally was not stored", zap.Error(err))
		}
	}
	ctx, cancel := m.parting()
	defer cancel()
	if s := m.session; s != nil {
		if clean {
			err = s.detach(ctx)
		}
		s.close()
	}
	m.stopPeers()
	m.peerTasks.Wait()
	if err := errors.Join(m.config.Cluster.Withdraw(ctx, m.id), m.lease.Revoke(ctx)); err != nil {
		m.log.Warn("cannot withdraw from etcd; the lease will expire", zap.Error(err))
	}
	return err
}
