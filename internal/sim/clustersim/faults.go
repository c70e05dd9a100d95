package clustersim

import (
	"bytes"
	"slices"
	"time"
)

// nemesis injects faults. It counts steps of the network, not time, so that a fault
// can fall between any two requests, and mostly falls where much is going on.
type nemesis struct {
	faulty  bool
	left    int    // faults
	fuse    int    // steps until the next
	during  string // what the fuse was shortened for
	outages int    // faults that have yet to end
	ambush  bool   // a worker that answers a writer is to be struck before it posts again
}

func (w *world) startFaults() {
	if w.faulty || w.shape.faults == 0 {
		return
	}
	w.faulty, w.left = true, w.shape.faults
	w.lightFuse()
}

func (w *world) endFaults() { w.faulty, w.ambush = false, false }

func (w *world) lightFuse() {
	w.fuse, w.during = 1+w.random.IntN(20_000/w.shape.faults), ""
	if w.chance(0.2) {
		w.fuse = w.spread(1, 1000)
	}
}

// tempt may bring the next fault forward to within so many steps.
func (w *world) tempt(during string, probability float64, steps int) {
	if w.faulty && w.chance(probability) {
		w.fuse, w.during = 1+w.random.IntN(steps), during
	}
}

func (w *world) burnFuse() {
	if w.fuse--; !w.faulty || w.fuse != 0 || w.left == 0 {
		return
	}
	if w.during != "" {
		w.note("fault during " + w.during)
	}
	w.left--
	w.lightFuse()
	w.strike(pick(w.random, w.compute...))
}

// outage calls end when a fault is over.
func (w *world) outage(d time.Duration, end func()) {
	w.outages++
	w.network.After(d, func() {
		w.outages--
		end()
	})
}

func (w *world) downtime() time.Duration { return w.between(failureTimeout/8, 30*failureTimeout) }

// strike injects one fault, which involves c if it involves a compute node.
func (w *world) strike(c *computeNode) {
	m := pick(w.random, w.memory...)
	switch w.random.IntN(22) {
	case 0, 1:
		w.crashCompute(c)
	case 2, 3:
		w.crashMemory(m)
	case 4:
		w.note("both kinds of node crash")
		w.crashCompute(c)
		w.crashMemory(m)
	case 5:
		w.blackOut()
	case 6:
		w.pause(c, w.downtime())
	case 7:
		w.note("a compute node is cut off from a memory node", c.id, m.Addr)
		w.cut(c, m, w.downtime())
	case 8, 17:
		w.isolate(c)
	case 9, 10:
		w.loseReplicas()
	case 11:
		w.note("wrong suspicion", c.id)
		c.suspicious, c.suspect, c.poked = true, pick(w.random, m, nil), true
	case 12:
		w.note("a connection breaks", c.id, m.Addr)
		for _, e := range c.endpoints {
			e.Break(m.Addr)
		}
	case 13:
		w.reshape(m)
	case 14: // One node falls behind the others, and then something else happens.
		d := w.between(20*time.Microsecond, failureTimeout/2)
		w.cut(c, m, 2*d)
		w.outage(d, func() { w.crashCompute(c) })
	case 15:
		w.note("the fabric loses requests and completions")
		faults := w.shape.liberties
		faults.Break, faults.LoseCompletion = 0.01, 0.01
		w.network.SetFaults(faults)
		w.outage(w.between(50*time.Microsecond, failureTimeout), func() { w.network.SetFaults(w.shape.liberties) })
	case 16:
		w.restartCompute(c)
	default:
		w.ambush = true
	}
}

// springAmbush stops the entry of a call that has just been acknowledged from being finished, on all nodes or on
// all but one. Meanwhile another compute node writes what the call only read. Then something else goes wrong.
func (w *world) springAmbush(victim *call) {
	if !w.ambush {
		return
	}
	if w.shape.blind > 0 && w.chance(0.5) {
		w.springBlindAmbush(victim)
		return
	}
	read := slices.IndexFunc(victim.operations, func(op operation) bool {
		return op.action == get && op.table == w.main && !slices.ContainsFunc(victim.operations, func(other operation) bool {
			return other.action != get && bytes.Equal(other.key, op.key)
		})
	})
	if (read < 0 || victim.Retries > 0) && w.chance(0.9) {
		return
	}
	w.ambush = false
	c, ahead := victim.k.c, pick(w.random, w.memory...)
	w.note("a worker stalls after an answer", c.id, ahead.Addr)
	if other := w.neighbour(c); read >= 0 && !other.crashed {
		w.startRival(other.workers[0], victim.operations[read].key)
	}
	d, frozen := w.between(100*time.Microsecond, failureTimeout/2), w.chance(0.3)
	if frozen {
		victim.k.pause(d + w.downtime())
	}
	for _, m := range w.memory {
		if m != ahead && !frozen {
			w.cut(c, m, d+w.downtime())
		}
	}
	w.outage(d, func() {
		if w.chance(0.7) {
			w.crashCompute(c)
		}
		if frozen {
			w.strike(c)
		} else {
			w.crashMemory(ahead)
		}
	})
}

// springBlindAmbush stops such an entry too. Another compute node then writes one of its keys blindly, and stalls
// before it can void its own entry, so that recovery finds both.
func (w *world) springBlindAmbush(victim *call) {
	c, other := victim.k.c, w.neighbour(victim.k.c)
	written := slices.IndexFunc(victim.operations, func(op operation) bool { return op.action != get && op.table == w.main && op.key != nil })
	if written < 0 || len(victim.operations) == 1 || other.crashed {
		return
	}
	w.ambush = false
	w.note("a blind write meets an unfinished entry", c.id, other.id)
	d, k := w.between(100*time.Microsecond, failureTimeout/2), other.workers[0]
	victim.k.pause(d + w.downtime())
	w.startRival(k, victim.operations[written].key)
	w.network.After(w.between(time.Microsecond, 5*time.Microsecond), func() { k.pause(d + 2*failureTimeout) })
	w.outage(d, func() { w.crashCompute(c) })
}

// startRival has a worker put one key of the main table.
func (w *world) startRival(k *worker, key []byte) {
	rival := &call{w: w, program: program{operations: []operation{{action: put, table: w.main, key: key}}}}
	w.working++
	rival.submit(k, func(error) { w.working-- })
}

func (w *world) crashCompute(c *computeNode) {
	if c.crashed {
		return
	}
	w.note("a compute node crashes", c.id)
	c.halt()
	for _, k := range c.workers {
		for len(k.calls) > 0 {
			k.calls[0].end(errCrashed)
		}
	}
	for _, m := range w.memory {
		w.outage(w.between(time.Microsecond, 2*failureTimeout), c.channels[m].hangUp)
	}
	w.outage(w.downtime(), func() { w.compute[slices.Index(w.compute, c)] = w.startCompute(len(c.workers)) })
}

// restartCompute closes a compute node as DB.Close does, which needs no epoch change if it is quick enough.
func (w *world) restartCompute(c *computeNode) {
	if c.crashed || c.closing {
		return
	}
	c.closing = true
	w.note("a compute node closes", c.id)
	w.outage(10*failureTimeout, func() { w.crashCompute(c) })
	w.spawn(c, c.drain)
}

// crashMemory kills a node. It loses its data if it has no disk, and now and then if it has, but never a last copy.
func (w *world) crashMemory(m *memoryNode) {
	switch {
	case m.node == nil:
	case (m.disk == nil || w.chance(0.2)) && w.survives(w.state.Config, m):
		w.note("a memory node is lost", m.Addr)
		m.halt()
		m.wipe()
		w.outage(w.downtime(), m.start)
	case m.disk == nil:
		w.unplug(m, w.downtime())
	case w.chance(0.5):
		w.killMemory(m)
	default: // The disk stops in the middle of a commit or a checkpoint.
		m.disk.CrashAfter(w.random.IntN(4))
		node := m.node
		w.outage(w.between(10*time.Microsecond, failureTimeout/4), func() {
			if m.node == node {
				w.killMemory(m)
			}
		})
	}
}

func (w *world) killMemory(m *memoryNode) {
	m.halt()
	if w.chance(0.8) {
		w.note("a memory node loses power", m.Addr)
		m.disk.PowerLoss()
	} else {
		w.note("a memory node is killed", m.Addr)
		m.disk.Restart()
	}
	if w.chance(0.2) {
		m.disk.CrashAfter(w.random.IntN(8))
	}
	w.outage(w.downtime(), m.start)
}

// takeDown stops a node for a while, and leaves its data.
func (w *world) takeDown(m *memoryNode) {
	if m.disk == nil {
		w.unplug(m, w.downtime())
	} else if m.node != nil {
		w.killMemory(m)
	}
}

func (w *world) blackOut() {
	w.note("everything stops")
	for _, c := range w.compute {
		w.crashCompute(c)
	}
	for _, m := range w.memory {
		w.takeDown(m)
	}
}

func (w *world) loseReplicas() {
	config := w.state.Config
	index := w.random.IntN(min(len(config.Partitions), len(config.Nodes))) // The data is in the first few.
	w.note("every replica of a partition goes down", index)
	for _, of := range config.Partitions[index].Copies {
		if m := w.memoryOf(config.Nodes[of.Node].ID); m != nil {
			w.takeDown(m)
		}
	}
}

func (w *world) unplug(m *memoryNode, d time.Duration) {
	w.note("a memory node is cut off", m.Addr, d)
	for _, c := range w.compute {
		w.cut(c, m, d)
	}
}

func (w *world) cut(c *computeNode, m *memoryNode, d time.Duration) {
	c.cutUntil[m] = max(c.cutUntil[m], w.now()+d)
	for _, e := range c.endpoints {
		e.Partition(m.Addr, d)
	}
	w.outage(d, func() {})
	w.outage(w.between(failureTimeout/4, 2*failureTimeout), func() {
		if c.cutOff(m) {
			c.channels[m].hangUp()
		}
	})
}

// isolate leaves a compute node with only a memory node that the others drop, and with no news of that.
// It goes on reading a key there, which they write.
func (w *world) isolate(c *computeNode) {
	d, other := w.between(2*failureTimeout, 30*failureTimeout), w.neighbour(c)
	w.note("a compute node is cut off from etcd", c.id, d)
	c.registryCutUntil = max(c.registryCutUntil, w.now()+d)
	w.outage(d, func() {})
	if w.main == nil {
		return
	}
	key := w.main.keys[w.random.IntN(w.shape.hotKeys)]
	use := func(p *process, node *computeNode, a action) {
		if !node.crashed {
			_ = p.call(node.workers[0], operation{action: a, table: w.main, key: key}) // The history has the outcome.
		}
	}
	w.outages++
	w.spawn(nil, func(p *process) {
		defer func() { w.outages-- }()
		p.sleep(failureTimeout / 2) // for its writers to finish
		if use(p, c, get); c.lastRead == nil {
			return
		}
		for _, m := range w.memory {
			if m != c.lastRead {
				w.cut(c, m, d)
			}
		}
		w.cut(other, c.lastRead, d)
		other.suspicious, other.suspect, other.poked = true, c.lastRead, true
		p.sleep(failureTimeout / 2)
		use(p, other, put)
		use(p, c, get)
	})
}

func (w *world) neighbour(c *computeNode) *computeNode {
	return w.compute[(slices.Index(w.compute, c)+1)%len(w.compute)]
}

func (w *world) pause(c *computeNode, d time.Duration) {
	w.note("a compute node pauses", c.id, d)
	for _, p := range w.processes {
		if p.host == c {
			p.pause(d)
		}
	}
	if d > failureTimeout && w.chance(0.5) { // The memory nodes miss its heartbeat.
		for _, m := range w.memory {
			w.outage(failureTimeout, c.channels[m].hangUp)
		}
	}
}

// reshape drains a node if the others have room, and otherwise adds one.
func (w *world) reshape(m *memoryNode) {
	switch config := w.state.Config; {
	case len(w.draining) == 0 && config.Index(m.ID) >= 0 && config.CheckDrain([]string{m.ID}) == nil:
		w.note("a memory node is drained", m.Addr)
		w.draining = []string{m.ID}
	case len(w.memory) == w.shape.memoryNodes:
		w.note("a memory node is added", w.addMemory().Addr)
	}
}
