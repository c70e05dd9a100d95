package recovery

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/internal/placement"
)

// steering is the part of a member that only its steer goroutine uses, and Leave after it.
type steering struct {
	record    cluster.Member
	published int // the term of the lease under which the record was last stored
	peers     map[string]*peer
	session   *session
	abandoned *session // the last one; its epoch cannot be joined again
	joinedYet bool
	alarm     time.Time // when to look again, if nothing happens before

	refreshing atomic.Bool
	suspicion  *suspicion
	fenced     []cluster.Member // past their lease before an epoch that this member recovered
	// The state with this revision has kept others waiting since then.
	stalledRevision int64
	stalledSince    time.Time
	losingSince     time.Time
	repaired        time.Time // when this member last changed the epoch because of a failure
}

// suspicion is a failed request, which counts against the node unless a later epoch explains it.
type suspicion struct {
	epoch uint64
	id    string
	node  control.Node
	err   error
}

// permanent marks an error that makes Join give up at once.
type permanent struct{ error }

func (p permanent) Unwrap() error { return p.error }

// steer takes one step after each piece of news, until Leave.
func (m *Member) steer() {
	for failures := 0; m.ctx.Err() == nil; {
		m.alarm = time.Time{}
		if err := m.step(); err == nil {
			failures = 0
		} else if m.ctx.Err() == nil {
			m.report(err)
			// The first retries are immediate, since most errors mean that another member was quicker.
			if failures++; failures > 3 {
				sleep(m.ctx, min(time.Millisecond<<min(failures, 20), m.timeout/2))
			}
			continue
		}
		var alarm <-chan time.Time
		if !m.alarm.IsZero() {
			alarm = time.After(time.Until(m.alarm))
		}
		select {
		case <-m.wake:
		case <-alarm:
		case <-m.ctx.Done():
		}
	}
}

// passed reports whether a time has come, and if not, arranges a step for then.
func (m *Member) passed(t time.Time) bool {
	if !time.Now().Before(t) {
		return true
	}
	if m.alarm.IsZero() || t.Before(m.alarm) {
		m.alarm = t
	}
	return false
}

// report notes why the member is not making progress.
func (m *Member) report(err error) {
	if errors.Is(err, cluster.ErrConflict) || errors.Is(err, control.ErrStale) {
		return
	}
	m.mu.Lock()
	repeated := m.obstacle != nil && gist(m.obstacle) == gist(err)
	m.obstacle = err
	m.mu.Unlock()
	if !repeated {
		m.log.Warn("held up", zap.Error(err))
	}
	if errors.As(err, new(permanent)) || errors.Is(err, control.ErrSecret) || errors.Is(err, control.ErrNoRings) {
		m.finishJoin(err)
	}
}

// gist is an error's text without the details of a connection, whose port differs with each attempt.
func gist(err error) string {
	if conn, ok := errors.AsType[*net.OpError](err); ok {
		return strings.Replace(err.Error(), conn.Error(), "", 1)
	}
	return err.Error()
}

func (m *Member) finishJoin(err error) {
	if !m.joinedYet {
		m.joinedYet = true
		m.joined <- err
	}
}

func (m *Member) step() (err error) {
	m.mu.Lock()
	term, fence := m.term, m.fence
	m.mu.Unlock()
	if term != m.published || m.sessionBroken() {
		m.abandon()
	}
	if term != m.published {
		if err := m.config.Cluster.Publish(m.ctx, m.record); err != nil {
			return err
		}
		m.published = term
	}
	view, err := m.look()
	if err != nil {
		return err
	}
	state := view.State
	epoch := state.Config.Epoch
	if m.session != nil && m.session.config.Epoch != epoch {
		m.abandon()
	}
	if s := m.suspicion; s != nil && s.epoch == epoch && m.peers[s.id] != nil {
		m.peers[s.id].strike(s.node, s.err)
	}
	m.suspicion = nil
	survey := m.survey(view)
	if survey.refusal != nil && len(survey.nodes) == 0 && !m.joinedYet {
		return survey.refusal // A stranger's vote could get a healthy node dropped.
	}
	// The record is stored while the step goes on, since a repair need not wait for it.
	ready, published := m.publish(view, survey)
	defer func() { err = cmp.Or(err, published()) }()
	if !ready {
		return nil
	}

	switch {
	case !state.Active && !m.mayTakeOver(view), survey.undecided:
		return nil
	case !state.Active, survey.damaged, m.abandoned != nil && m.abandoned.config.Epoch >= epoch,
		fence && len(m.fenced) == 0 && len(lapsed(view)) > 0:
		return m.repair(view, survey)
	case m.session != nil:
		m.losingSince = time.Time{}
		return m.maintain(view, survey)
	case m.record.Refreshed < view.Barrier && m.resumed != term:
		return nil // Others may have passed this barrier without a member that had no lease.
	}
	access := survey.access(state.Config)
	if err := m.attach(state, access, term); err != nil {
		if errors.Is(err, control.ErrDirty) {
			return m.repair(view, survey)
		}
		return m.suspect(err, state.Config, access)
	}
	m.mu.Lock()
	m.obstacle = nil
	m.mu.Unlock()
	m.record.Newcomer = false
	m.finishJoin(nil)
	m.poke()
	return nil
}

// sessionBroken reports whether a connection that the workers depend on has failed.
func (m *Member) sessionBroken() bool {
	s := m.session
	if s == nil {
		return false
	}
	if failure := s.failure.Load(); failure != nil {
		_ = m.suspect(failure, s.config, s.access)
		return true
	}
	for n := range nodesOf(s.config.Up()) {
		p := m.peers[s.config.Nodes[n].ID]
		if p == nil {
			return true
		}
		if status, _ := p.status(); status.node != s.access.Nodes[n] {
			return true
		}
	}
	return false
}

// suspect notes the node that an error names, and returns the error.
func (m *Member) suspect(err error, config *placement.Config, access Access) error {
	var failure *NodeError
	if errors.As(err, &failure) && failure.Node >= 0 && failure.Node < len(config.Nodes) &&
		!errors.Is(err, control.ErrStale) && !errors.Is(err, control.ErrDirty) && !errors.Is(err, control.ErrNoRings) {
		m.suspicion = &suspicion{config.Epoch, config.Nodes[failure.Node].ID, access.Nodes[failure.Node], failure.Err}
	}
	return err
}

// look reads the cluster, and shares the view with barriers.
func (m *Member) look() (*cluster.View, error) {
	view, err := m.config.Cluster.View(m.ctx)
	if err != nil {
		return nil, err
	}
	if view.State == nil {
		return nil, permanent{cluster.ErrNotFormed}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.view = view
	m.fence = m.fence && len(lapsed(view)) > 0
	close(m.viewed)
	m.viewed = make(chan struct{})
	return view, nil
}

func lapsed(view *cluster.View) []cluster.Member {
	return slices.DeleteFunc(slices.Clone(view.Members), func(m cluster.Member) bool { return m.Alive })
}

// publish starts to bring the member's stored record up to date, and wait returns the outcome. It reports
// whether the view showed the member alive: only then will whoever begins the next epoch know to wait for it.
func (m *Member) publish(view *cluster.View, survey *survey) (ready bool, wait func() error) {
	if Unfenced(view.State) {
		m.record.Floor = max(m.record.Floor, view.State.Config.Epoch)
	} else if m.abandoned != nil && m.session == nil && len(survey.unreachable) > 0 {
		// The next epoch will most likely ask for this promise, which costs nothing beside the vote.
		m.record.Floor = max(m.record.Floor, m.abandoned.config.Epoch+1)
	}
	m.mu.Lock()
	m.record.Refreshed, m.record.Unreachable = m.refreshed, survey.unreachable
	m.mu.Unlock()
	if m.record.Refreshed < view.Barrier && m.refreshing.CompareAndSwap(false, true) {
		m.tasks.Go(func() { m.refresh(view.Barrier) })
	}
	stored, found := memberOf(view, m.id)
	record := m.record
	if found && stored.Floor == record.Floor && stored.Refreshed == record.Refreshed && stored.Newcomer == record.Newcomer &&
		slices.Equal(stored.Unreachable, record.Unreachable) {
		return stored.Alive, func() error { return nil }
	}
	outcome := make(chan error, 1)
	go func() { outcome <- m.config.Cluster.Publish(m.ctx, record) }()
	return stored.Alive, func() error { return <-outcome }
}

func memberOf(view *cluster.View, id string) (cluster.Member, bool) {
	if at := slices.IndexFunc(view.Members, func(m cluster.Member) bool { return m.ID == id }); at >= 0 {
		return view.Members[at], true
	}
	return cluster.Member{}, false
}

func (m *Member) refresh(barrier int64) {
	if err := m.config.Workers.Refresh(m.ctx); err != nil {
		sleep(m.ctx, m.timeout/10)
	} else {
		m.mu.Lock()
		m.refreshed = barrier
		m.mu.Unlock()
	}
	m.refreshing.Store(false)
	m.poke()
}

// running reports whether a member other than the recoverer may still answer from an epoch before the state's.
func running(view *cluster.View, attached func(member string) bool) bool {
	return slices.ContainsFunc(view.Members, func(m cluster.Member) bool {
		return m.Alive && m.ID != view.State.Recoverer && m.Floor < view.State.Config.Epoch && attached(m.ID)
	})
}

// mayTakeOver reports whether the recoverer of an epoch that is not active has failed or stalled.
// Its time doubles with each attempt, so that a slow recovery finishes in the end.
func (m *Member) mayTakeOver(view *cluster.View) bool {
	state := view.State
	if recoverer, _ := memberOf(view, state.Recoverer); !recoverer.Alive || recoverer.ID == m.id {
		return true
	}
	if state.Revision != m.stalledRevision || Unfenced(state) && running(view, anyMember) {
		m.stalledRevision, m.stalledSince = state.Revision, time.Now()
	}
	return m.passed(m.stalledSince.Add(m.timeout << min(max(state.Attempts-1, 0), maxDoublings)))
}

// repair runs an epoch change after a failure, if this member is in a position to.
func (m *Member) repair(view *cluster.View, survey *survey) error {
	state := view.State
	change := placement.Change{Up: survey.up, Draining: view.Draining}
	if survey.cutOff || len(survey.up) == 0 {
		m.standAside()
		m.losingSince = time.Time{}
		m.report(survey.obstacle)
		return nil
	}
	if survey.dropping {
		if m.losingSince.IsZero() {
			m.losingSince = time.Now()
		}
		losing := plan(state, change).Health().Unavailable > state.Config.Health().Unavailable
		if !m.joinedYet && !m.passed(m.started.Add(startTimeouts*m.timeout)) || losing && !m.passed(m.losingSince.Add(lossTimeouts*m.timeout)) {
			m.report(survey.obstacle)
			return nil
		}
	}
	defer func() { m.repaired = time.Now() }()
	return m.change(view, survey, change)
}

// standAside closes the connections through which this member holds rings, so that the others recover them.
func (m *Member) standAside() {
	m.abandon()
	s := m.abandoned
	if s == nil || s.stoodAside {
		return
	}
	for n, node := range s.access.Nodes {
		if p := m.peers[s.config.Nodes[n].ID]; p != nil && node != nil {
			p.drop(node, nil)
		}
	}
	s.stoodAside = true
}

// maintain does the work of a healthy epoch: it fills copies, and takes in nodes that come or go.
func (m *Member) maintain(view *cluster.View, survey *survey) error {
	for len(m.fenced) > 0 {
		if err := m.config.Cluster.Forget(m.ctx, m.fenced[0]); err != nil {
			return err
		}
		m.fenced = m.fenced[1:]
	}
	s, state := m.session, view.State
	config, health := state.Config, state.Config.Health()
	change := placement.Change{Up: survey.up, Draining: view.Draining}
	if health.Unavailable > 0 && plan(state, change).Health().Unavailable < health.Unavailable {
		return m.change(view, survey, change)
	}
	change.Rearrange = true
	recoverer, _ := memberOf(view, state.Recoverer)
	if health.Building > 0 && recoverer.ID == m.id {
		if !s.filling {
			m.startFill(s)
		}
		if filled := s.filled.Load(); filled != nil {
			change.Filled = *filled
			return m.change(view, survey, change)
		}
		return nil
	}
	working := recoverer.Alive && !slices.ContainsFunc(recoverer.Unreachable, func(id string) bool {
		return config.Index(id) >= 0 && has(config.Up(), config.Index(id))
	})
	if health.Building > 0 && working {
		return nil
	}
	next := plan(state, change)
	if health.Building == 0 && next.Health().Building == 0 && len(next.Partitions) == len(config.Partitions) && slices.Equal(next.Nodes, config.Nodes) {
		return nil
	}
	// Callers first get a moment to catch up after a failure. The last recoverer goes first, which saves a race.
	due := m.repaired.Add(m.timeout / 2)
	if working && recoverer.ID != m.id {
		due = s.since.Add(m.timeout)
	}
	if !m.passed(due) {
		return nil
	}
	return m.change(view, survey, change)
}

// change runs an epoch change. The workers go on until it has begun, so a failure of etcd does not stop them.
func (m *Member) change(view *cluster.View, survey *survey, change placement.Change) error {
	last, infos, err := m.verify(view.State, survey)
	if err != nil {
		return err
	}
	if change, err = m.vet(last, survey, change, infos); err != nil {
		return err
	}
	endpoint, err := m.config.NewEndpoint(view.State.Fabric)
	if err != nil {
		return permanent{err}
	}
	defer func() { _ = endpoint.Close() }()
	start := time.Now()
	state, err := Begin(m.ctx, m.config.Cluster, last, m.id, change)
	if err != nil {
		return err
	}
	m.abandon()
	recoverer := Recoverer{Store: m.config.Cluster, Access: survey.access(state.Config), Endpoint: endpoint, AwaitStopped: m.awaitStopped}
	active, err := recoverer.Recover(m.ctx, state)
	if err != nil {
		return m.suspect(fmt.Errorf("recover epoch %d: %w", state.Config.Epoch, err), state.Config, recoverer.Access)
	}
	m.log.Info("recovered", zap.Uint64("epoch", state.Config.Epoch), zap.Duration("took", time.Since(start)),
		zap.Int("nodes", len(change.Up)), zap.Int("unsettled", len(active.Unsettled)))
	m.fenced, m.losingSince = lapsed(view), time.Time{}
	m.poke()
	return nil
}

func (m *Member) awaitStopped(ctx context.Context, state *cluster.State, attached func(member string) bool) error {
	for {
		view, err := m.look()
		switch {
		case err != nil:
			return err
		case view.State.Revision != state.Revision:
			return cluster.ErrConflict
		case !running(view, attached):
			return nil
		}
		select {
		case <-m.wake:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
