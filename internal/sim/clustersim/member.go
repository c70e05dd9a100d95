package clustersim

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/internal/engine"
	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/placement"
	"github.com/hdtx/hdtx/internal/sim"
	"github.com/hdtx/hdtx/internal/store"
	"github.com/hdtx/hdtx/recovery"
)

const (
	failureTimeout = time.Millisecond
	leaseTime      = 5 * failureTimeout
)

// computeNode is one life of a compute node. It keeps the rules that make [recovery.Member] safe,
// but is far more hasty: it drops any memory node that it cannot reach, and asks nobody.
type computeNode struct {
	w           *world
	id          string
	workers     []*worker
	steering    *process
	endpoints   []*sim.Endpoint
	channels    map[*memoryNode]*channel
	clockOffset time.Duration

	// Its record in the registry.
	leaseEnd              time.Duration
	floor                 uint64 // it answers from no epoch before this
	refreshing, refreshed int
	fenced                bool // an epoch has been recovered since its lease ended

	term, resumedTerm int
	session           *session
	abandoned         uint64 // the last epoch that it left, and cannot join again
	poked             bool
	lastError         error
	stalledRevision   int64
	stalledSince      time.Duration

	// Faults.
	crashed          bool
	lastRead         *memoryNode
	closing, drained bool
	cutUntil         map[*memoryNode]time.Duration
	registryCutUntil time.Duration
	suspicious       bool        // it begins an epoch for no reason,
	suspect          *memoryNode // and without this node
}

// session is an attachment to one epoch.
type session struct {
	config *placement.Config
	access recovery.Access
	term   int
	broken bool

	filling, fillEnded bool
	filled             []int
	// idleWith is what the session was offered when it last found no copy to move.
	idleWith offer
}

type offer struct{ up, draining int }

func (w *world) startCompute(workers int) *computeNode {
	c := &computeNode{
		w: w, id: fmt.Sprint("compute", len(w.members)), term: 1, leaseEnd: w.now() + leaseTime, refreshing: w.barrier, refreshed: w.barrier,
		channels: map[*memoryNode]*channel{}, cutUntil: map[*memoryNode]time.Duration{}, clockOffset: pick(w.random, 0, 1000*time.Hour),
	}
	w.members = append(w.members, c)
	shards := engine.NewShards(workers)
	for shard := range workers {
		c.workers = append(c.workers, c.startWorker(shard, shards))
	}
	c.shareLease()
	c.steering = w.spawn(c, c.steer)
	w.spawn(c, c.keepLease)
	return c
}

// halt stops everything on the node. What it has posted may still land.
func (c *computeNode) halt() {
	if c.crashed {
		return
	}
	c.crashed = true
	for _, p := range c.w.processes {
		if p.host == c {
			p.stop()
			p.ended = true
		}
	}
	for _, e := range c.endpoints {
		e.Crash()
	}
	for _, k := range c.workers {
		for _, call := range k.calls {
			call.stop()
		}
		k.engine.Suspend()
		k.engine.Store.Close()
	}
}

// clock is what the node's workers read. Some processes have been up for long.
func (c *computeNode) clock() time.Duration { return c.clockOffset + c.w.now() }

func (c *computeNode) cutOff(m *memoryNode) bool { return c.w.now() < c.cutUntil[m] }

// onWorkers runs do on each worker, and waits for all.
func (c *computeNode) onWorkers(do func(i int, k *worker)) {
	left := len(c.workers)
	for i, k := range c.workers {
		k.post(func() { do(i, k); left-- })
	}
	c.steering.await(func() bool { return left == 0 })
}

func (c *computeNode) steer(p *process) {
	w := c.w
	for !c.drained {
		state, barrier := w.state, w.barrier
		c.poked = false
		if err := c.step(); err != nil {
			c.lastError = err
			w.tracef("%s: %v", c.id, err)
			p.sleep(w.between(failureTimeout/16, failureTimeout))
			continue
		}
		p.wait(p.bell, failureTimeout, func() bool { return c.poked || w.state != state || w.barrier != barrier })
		p.sleep(w.between(time.Microsecond, failureTimeout/2))
	}
	c.leave()
}

// drain ends the workers' work, and has the node leave if they then hold nothing.
func (c *computeNode) drain(p *process) {
	retired := 0
	for _, k := range c.workers {
		k.post(func() {
			if k.engine.Close(); k.engine.Coordinator() == nil {
				return
			}
			k.engine.Store.Retire(func(err error) {
				if err == nil {
					retired++
				}
			})
		})
	}
	p.await(func() bool {
		return retired == len(c.workers) && !slices.ContainsFunc(c.workers, func(k *worker) bool { return !k.engine.Quiet() })
	})
	c.drained, c.poked = true, true
}

// leave gives the rings back, so that the others notice nothing.
func (c *computeNode) leave() {
	s := c.session
	if c.abandon(); s == nil || s.broken {
		return
	}
	for _, node := range s.access.Nodes {
		if node != nil && node.Detach(context.Background(), s.config.Epoch) != nil {
			return
		}
	}
	c.w.note("a compute node has left cleanly", c.id)
	c.w.outage(0, func() {
		c.w.crashCompute(c)
		c.leaseEnd, c.fenced = 0, true
	})
}

func (c *computeNode) step() error {
	w, term := c.w, c.term
	if c.session != nil && !c.sound() {
		c.abandon()
	}
	if err := c.reachRegistry(); err != nil {
		return err
	}
	state, alive := w.state, c.alive()
	epoch := state.Config.Epoch
	if c.session != nil && c.session.config.Epoch != epoch {
		c.abandon()
	}
	if recovery.Unfenced(state) {
		c.floor = epoch
	}
	if c.refreshing < w.barrier {
		c.refresh(w.barrier)
	}
	up, damaged := c.survey(state.Config)
	change := placement.Change{Up: up, Draining: w.draining}
	holdsUpBarrier := func(other *computeNode) bool { return !other.alive() && other.behind(w.barrier) }
	switch {
	case !alive, len(up) == 0, !state.Active && !c.mayTakeOver(state):
		c.suspicious, c.suspect = false, nil
		return nil
	case !state.Active, damaged, c.suspicious, c.abandoned >= epoch, slices.ContainsFunc(w.members, holdsUpBarrier):
		return c.change(state, change)
	case c.session != nil:
		return c.maintain(state, change)
	}
	return c.attach(state, term)
}

// sound reports whether the session still has its lease and all its connections.
func (c *computeNode) sound() bool {
	s := c.session
	return !s.broken && s.term == c.term && !slices.ContainsFunc(s.access.Nodes, func(n control.Node) bool { return n != nil && !n.(*channel).open() })
}

// survey returns the nodes for the next epoch, and whether this one cannot go on.
func (c *computeNode) survey(config *placement.Config) (up []placement.Node, damaged bool) {
	w := c.w
	for _, m := range w.memory {
		if !c.channels[m].open() && m.node != nil && !c.cutOff(m) {
			c.channels[m] = &channel{Node: m.node.Connect(), c: c, m: m, node: m.node}
		}
		n := config.Index(m.ID)
		inEpoch := n >= 0 && !config.Nodes[n].Down
		switch {
		case !c.channels[m].open(), m == c.suspect, n < 0 && slices.Contains(w.draining, m.ID):
		case inEpoch:
			up, damaged = append(up, m.Node), damaged || m.node.Info().Dirty
		case !slices.ContainsFunc(w.compute, func(other *computeNode) bool { return other.alive() && other.cutOff(m) }):
			up = append(up, m.Node)
		}
	}
	for _, node := range config.Nodes {
		damaged = damaged || node.ID != "" && !node.Down && !slices.ContainsFunc(up, func(u placement.Node) bool { return u.ID == node.ID })
	}
	return up, damaged
}

func (c *computeNode) access(config *placement.Config) (access recovery.Access, err error) {
	access.Nodes = make([]control.Node, len(config.Nodes))
	for n, node := range config.Nodes {
		if node.ID == "" || node.Down {
			continue
		}
		ch := c.channels[c.w.memoryOf(node.ID)]
		if !ch.open() {
			return access, control.ErrClosed
		}
		access.Nodes[n] = ch
	}
	return access, nil
}

func (w *world) recovererAlive(state *cluster.State) bool {
	return slices.ContainsFunc(w.members, func(c *computeNode) bool { return c.id == state.Recoverer && c.alive() })
}

func (c *computeNode) mayTakeOver(state *cluster.State) bool {
	if state.Revision != c.stalledRevision {
		c.stalledRevision, c.stalledSince = state.Revision, c.w.now()
	}
	return state.Recoverer == c.id || !c.w.recovererAlive(state) || c.w.now()-c.stalledSince > failureTimeout<<min(state.Attempts, 8)
}

// change runs an epoch change.
func (c *computeNode) change(state *cluster.State, change placement.Change) error {
	w, ctx := c.w, context.Background()
	c.suspicious, c.suspect = false, nil
	lapsed := map[*computeNode]int{}
	for _, other := range w.members {
		if !other.alive() {
			lapsed[other] = other.term
		}
	}
	begun, err := recovery.Begin(ctx, c, state, c.id, change)
	if err != nil {
		return err
	}
	w.tempt("recovery", 0.2, 300)
	c.abandon()
	access, err := c.access(begun.Config)
	if err != nil {
		return err
	}
	endpoint := c.newEndpoint(c.steering)
	recoverer := recovery.Recoverer{Store: c, Access: access, Endpoint: endpoint, AwaitStopped: c.awaitStopped}
	active, err := recoverer.Recover(ctx, begun)
	if w.must(endpoint.Close()); err != nil {
		return err
	}
	for other, term := range lapsed {
		other.fenced = other.fenced || other.term == term
	}
	if w.events["epoch recovered"]++; active.Config.Health().Unavailable > 0 {
		w.events["partition unavailable"]++
	}
	return nil
}

func (c *computeNode) awaitStopped(_ context.Context, state *cluster.State, attached func(string) bool) error {
	w := c.w
	c.steering.await(func() bool {
		return w.state.Revision != state.Revision || !slices.ContainsFunc(w.members, func(other *computeNode) bool {
			return other != c && attached(other.id) && other.alive() && other.floor < state.Config.Epoch
		})
	})
	return nil // If the state has changed, the next Swap says so.
}

func (c *computeNode) attach(state *cluster.State, term int) error {
	access, err := c.access(state.Config)
	if err != nil {
		return err
	}
	var endpoints []fabric.Endpoint
	for _, k := range c.workers {
		endpoints = append(endpoints, c.newEndpoint(k.process))
	}
	access.Member, access.Release = c.id, c.w.shape.release
	attachments, err := recovery.Attach(context.Background(), state, access, endpoints, func() uint64 { return c.w.random.Uint64() | 1 })
	if err != nil {
		c.closeEndpoints()
		return err
	}
	if term == c.term {
		c.resumedTerm = term
		c.shareLease()
	}
	s := &session{config: state.Config, access: access, term: term}
	c.onWorkers(func(i int, k *worker) {
		k.endpoint = endpoints[i].(endpoint).Endpoint
		c.w.tracef("%s resumes session %d in epoch %d", c.id, attachments[i].Session, state.Config.Epoch)
		k.engine.Resume(attachments[i], recovery.Verdicts(state), func(int, error) { s.broken, c.poked = true, true })
	})
	c.session = s
	return nil
}

func (c *computeNode) abandon() {
	if s := c.session; s != nil {
		c.session, c.abandoned = nil, s.config.Epoch
		c.onWorkers(func(_ int, k *worker) { k.engine.Suspend() })
		c.closeEndpoints()
	}
}

func (c *computeNode) closeEndpoints() {
	for _, e := range c.endpoints {
		c.w.must(e.Close())
	}
	c.endpoints = nil
}

// maintain takes in nodes that come or go, and fills copies.
func (c *computeNode) maintain(state *cluster.State, change placement.Change) error {
	s, config := c.session, state.Config
	health, offered := config.Health(), offer{len(change.Up), len(change.Draining)}
	if health.Unavailable > 0 && config.Next(change).Health().Unavailable < health.Unavailable {
		return c.change(state, change)
	}
	change.Rearrange = true
	switch {
	case s.idleWith == offered:
		return nil
	case health.Building == 0:
		next := config.Next(change)
		if next.Health().Building == 0 && len(next.Partitions) == len(config.Partitions) && slices.Equal(next.Nodes, config.Nodes) {
			s.idleWith = offered
			return nil
		}
		if c.w.chance(0.5) { // Let the degraded cluster work for a while.
			return nil
		}
	case state.Recoverer != c.id:
		if c.w.recovererAlive(state) {
			return nil
		}
	case !s.fillEnded:
		c.fill(s)
		return nil
	}
	change.Filled = s.filled
	c.w.events["copy rebuilt"] += len(s.filled)
	return c.change(state, change)
}

func (c *computeNode) fill(s *session) {
	if s.filling {
		return
	}
	s.filling = true
	k := c.workers[0]
	work := func(task *store.Task) error {
		for index, p := range s.config.Partitions {
			if of, building := p.Building(); building && task.Fill(s.config.Epoch, index, of.Node) == nil {
				s.filled = append(s.filled, index)
			}
		}
		return nil
	}
	k.post(func() { k.engine.Store.Go(work, func(error) { s.fillEnded, c.poked = true, true }) })
}
