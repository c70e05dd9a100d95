//go:build !race

package model

import "math/bits"

// The cluster model runs three transactions through commit, Finish and recovery. A lock is abstract:
// a word has an owning worker and pins. Objects are never torn, and a fenced worker does nothing more.

const (
	txns     = 3
	nodes    = 3
	allNodes = 1<<nodes - 1
)

// flaw names the one rule that a variant of the cluster model lacks.
type flaw uint8

const (
	noFlaw flaw = iota
	validationIgnoresLocks
	noPins
	unpinAtAck
	answerBeforeVoid
	unlockAtPrimaryMark
	noHide
	noCheckAfterJointRead
	readLocksGoBeforeAck
	handOverBeforeAck
	successorOvertakesFinish
	successorOvertakesMark
	handOverIgnoresLocalPins
	localPinIgnoresHolder
	ticketIgnoresLocalPins
	tailPassesEarly
	hideHasNoEpoch
	bystanderMarksCount
	absentIsUnfinished
	noWriterRule
	writersOfAnyEpoch
	abortsAfterUndecided
	noStampRule
	stampOfEntryUnfinishedAnywhere
	forgetsMissing
	judgesUnavailable
	nothingHeld
	nothingPinned
	rebuildsHeld
	verdictsNotStored
	noAppliedMark
	freesEveryRing
)

// shape is a transaction's program. It reads what it writes.
type shape struct {
	worker        int8
	reads, writes set
	locked        set  // the reads that it makes under a lock
	late          bool // it runs after the first recovery, not before
}

type scenario struct {
	shapes  []shape
	copies  [][]int // each object's nodes, primary first
	shared  bool    // all objects have one lock word
	reuse   bool    // tails move
	rebuild bool    // copies are added between epochs
	epochs  []set   // the nodes that are up in each later epoch; zero stands for any
}

type phase uint8

const (
	idle phase = iota
	executing
	committing
	finishing
	voiding
	over
)

type status uint8

const (
	absent status = iota
	pending
	void
	applied
)

type outcome uint8

const (
	undecided outcome = iota
	committed
	aborted
)

type txn struct {
	phase        phase
	answer       outcome
	failed       bool
	epoch, seq   int8 // seq is zero without an entry
	participants set
	after        set
	saw          values

	fetched, checked, hid set        // objects
	locks, under          set        // words that it may use, and whose tickets wait for it
	pins, localPins       set        // words
	follows               set        // transactions whose Finish precedes its requests
	copied                [nodes]set // objects that its Finish has dealt with
	finished              set        // nodes
}

// stored is what outlives an epoch: the memory nodes and the configuration.
type stored struct {
	data         [nodes]values
	log          [nodes][txns]status
	covered      [nodes]set // entries that the node's mark covers
	current      [objects]set
	verdicts     [txns]outcome
	missed       set // entries that a recovery did not find on a participant
	held, pinned set
	up           set
}

type cluster struct {
	stored
	epoch    int8
	recovery recoveryPhase
	replayed [nodes]set
	hidden   set
	owner    [objects]int8 // by word: the worker with the ticket, plus one
	txn      [txns]txn
}

type clusterModel struct {
	scenario
	flaw flaw
}

func (sc scenario) explore(f flaw) Result {
	m := clusterModel{sc, f}
	start := cluster{stored: stored{up: allNodes}}
	for k, copies := range sc.copies {
		for _, node := range copies {
			start.current[k] |= one(node)
		}
	}
	return Model[cluster]{Start: start, Fault: m.fault, Steps: func(s *cluster, do Do[cluster]) {
		m.recoverySteps(s, do)
		for t := 0; t < len(m.shapes) && s.recovery == active; t++ {
			m.steps(s, t, do)
		}
	}}.Explore()
}

func (m *clusterModel) word(k int) int {
	if m.shared {
		return 0
	}
	return k
}

func (m *clusterModel) words(of set) set {
	if m.shared {
		return min(of, 1)
	}
	return of
}

func (m *clusterModel) primary(s *stored, k int) int {
	for _, node := range m.copies[k] {
		if s.current[k].has(node) {
			return node
		}
	}
	return bits.TrailingZeros8(uint8(s.current[k]))
}

func (m *clusterModel) unavailable(s *stored) (lost set) {
	for k := range m.copies {
		if s.current[k]&s.up == 0 {
			lost |= one(k)
		}
	}
	return lost
}

// earlier reports whether u's entry precedes t's in one session.
func (m *clusterModel) earlier(s *cluster, u, t int) bool {
	a, b := &s.txn[u], &s.txn[t]
	return m.shapes[u].worker == m.shapes[t].worker && a.epoch == b.epoch && a.seq != 0 && a.seq < b.seq
}

// imagesOn returns the objects that t's Finish touches on a node.
func (m *clusterModel) imagesOn(s *cluster, t, node int) (images set) {
	for k := range m.copies {
		if m.shapes[t].writes.has(k) && s.current[k].has(node) && (s.txn[t].phase != voiding || m.primary(&s.stored, k) == node) {
			images |= one(k)
		}
	}
	return images
}

// reaches reports whether t's next request on a node's connection has nothing ahead of it.
func (m *clusterModel) reaches(s *cluster, t, node int) bool {
	for u := range m.shapes {
		before := &s.txn[u]
		if !s.txn[t].follows.has(u) || before.phase != finishing || !before.participants.has(node) || before.finished.has(node) {
			continue
		}
		if m.flaw != successorOvertakesFinish && (m.flaw != successorOvertakesMark || before.copied[node] != m.imagesOn(s, u, node)) {
			return false
		}
	}
	return true
}

// users returns the transactions, other than t, that have a word locked, pinned, and unfinished.
func (m *clusterModel) users(s *cluster, t, w int) (holders, pinners, unfinished set) {
	for u := range m.shapes {
		other := &s.txn[u]
		if u == t {
			continue
		}
		if other.locks.has(w) && (m.flaw != handOverBeforeAck || other.phase != committing) {
			holders |= one(u)
		}
		if other.pins.has(w) || other.localPins.has(w) && m.shapes[u].worker == m.shapes[t].worker && m.flaw != handOverIgnoresLocalPins {
			pinners |= one(u)
		}
		if other.under.has(w) {
			unfinished |= one(u)
		}
	}
	return holders, pinners, unfinished
}

// returnTickets gives back each ticket that its worker no longer needs.
func (m *clusterModel) returnTickets(s *cluster) {
	var needed set
	for t := range m.shapes {
		needed |= s.txn[t].locks | s.txn[t].under
		if m.flaw != ticketIgnoresLocalPins {
			needed |= s.txn[t].localPins
		}
	}
	for w := range s.owner {
		if !needed.has(w) {
			s.owner[w] = 0
		}
	}
}

func (m *clusterModel) steps(s *cluster, t int, do Do[cluster]) {
	switch s.txn[t].phase {
	case idle, executing:
		m.execute(s, t, do)
	case committing:
		m.commit(s, t, do)
	case finishing, voiding:
		m.finish(s, t, do)
	}
	for node := 0; m.reuse && node < nodes; node++ {
		me := &s.txn[t]
		passes := me.finished == me.participants || m.flaw == tailPassesEarly && me.finished.has(node)
		for u := range m.shapes {
			passes = passes && (!m.earlier(s, u, t) || s.log[node][u] == absent)
		}
		if passes && me.epoch == s.epoch && s.log[node][t] != absent {
			do(t, "leaves the ring of node", node, func(n *cluster) { n.log[node][t] = absent; n.covered[node] |= one(t) })
		}
	}
}

func (m *clusterModel) execute(s *cluster, t int, do Do[cluster]) {
	sh, me := m.shapes[t], &s.txn[t]
	all, toLock := sh.reads|sh.writes, sh.writes|sh.locked
	if sh.late != (s.epoch > 0) || all&(m.unavailable(&s.stored)|s.held) != 0 || sh.writes&s.pinned != 0 {
		return
	}
	begin := func(n *cluster) *txn {
		next := &n.txn[t]
		for u := range m.shapes {
			if me.phase == idle && s.txn[u].answer == committed {
				next.after |= one(u)
			}
		}
		next.phase, next.epoch = executing, s.epoch
		return next
	}
	for k := range m.copies {
		w, primary := m.word(k), m.primary(&s.stored, k)
		holders, pinners, unfinished := m.users(s, t, w)
		switch {
		case !all.has(k) || me.fetched.has(k):
		case toLock.has(k) && !me.locks.has(w):
			inOrder := m.words(toLock)&^me.locks&(one(w)-1) == 0
			if inOrder && holders == 0 && (s.owner[w] == 0 || s.owner[w] == sh.worker+1) {
				do(t, "locks word", w, func(n *cluster) {
					next := begin(n)
					n.owner[w] = sh.worker + 1
					next.locks |= one(w)
					next.follows |= unfinished
				})
			}
		case m.reaches(s, t, primary) && (toLock.has(k) && pinners == 0 || !toLock.has(k) && !s.hidden.has(k)):
			do(t, "reads object", k, func(n *cluster) {
				next := begin(n)
				next.saw[k] = s.data[primary][k]
				if next.fetched |= one(k); next.fetched == all {
					m.startCommit(n, t, k)
				}
			})
		}
	}
}

func (m *clusterModel) startCommit(s *cluster, t, last int) {
	sh, me := m.shapes[t], &s.txn[t]
	me.phase, me.checked = committing, sh.locked
	if sh.writes == 0 {
		me.checked |= one(last)
		if m.flaw == noCheckAfterJointRead {
			me.checked = sh.reads
		}
		m.decide(s, t)
		return
	}
	for k := range m.copies {
		if (sh.writes | sh.reads&^sh.locked).has(k) {
			me.participants |= s.current[k]
		}
	}
	var latest int8
	for u := range m.shapes {
		if m.shapes[u].worker == sh.worker {
			latest = max(latest, s.txn[u].seq)
		}
	}
	me.seq, me.under = latest+1, m.words(sh.writes)
	if m.flaw == readLocksGoBeforeAck {
		me.locks = me.under
		m.returnTickets(s)
	}
}

func (m *clusterModel) commit(s *cluster, t int, do Do[cluster]) {
	sh, me := m.shapes[t], &s.txn[t]
	for k := range m.copies {
		if !m.reaches(s, t, m.primary(&s.stored, k)) {
			continue
		}
		if sh.reads.has(k) && !me.checked.has(k) {
			do(t, "validates object", k, func(n *cluster) { m.validate(n, t, k); m.decide(n, t) })
		}
		if sh.writes.has(k) && !me.hid.has(k) {
			do(t, "hides object", k, func(n *cluster) {
				if n.txn[t].hid |= one(k); m.flaw != noHide {
					n.hidden |= one(k)
				}
				m.decide(n, t)
			})
		}
	}
	for node := range nodes {
		next := me.participants.has(node) && s.log[node][t] == absent && m.reaches(s, t, node)
		for u := range m.shapes {
			unsent := m.earlier(s, u, t) && s.txn[u].phase == committing && s.txn[u].participants.has(node) && s.log[node][u] == absent
			next = next && !unsent
		}
		if next {
			do(t, "logs on node", node, func(n *cluster) { n.log[node][t] = pending; m.decide(n, t) })
		}
	}
}

// validate is a pin and a READ in one step: after a good pin nothing changes, and a bad one fails anyway.
func (m *clusterModel) validate(s *cluster, t, k int) {
	sh, me, w := m.shapes[t], &s.txn[t], m.word(k)
	me.checked |= one(k)
	me.failed = me.failed || s.data[m.primary(&s.stored, k)][k] != me.saw[k] || s.hidden.has(k)
	holders, _, _ := m.users(s, t, w)
	switch {
	case sh.writes == 0:
	case m.flaw == validationIgnoresLocks:
	case s.owner[w] == sh.worker+1:
		me.localPins |= one(w)
		me.failed = me.failed || holders != 0 && m.flaw != localPinIgnoresHolder
	default:
		me.failed = me.failed || s.owner[w] != 0
		if m.flaw != noPins {
			me.pins |= one(w)
		}
	}
}

// decide ends round 2 if all of it has completed.
func (m *clusterModel) decide(s *cluster, t int) {
	sh, me := m.shapes[t], &s.txn[t]
	complete := me.checked == sh.reads && me.hid == sh.writes
	for node := range nodes {
		complete = complete && (!me.participants.has(node) || s.log[node][t] != absent)
	}
	switch {
	case !complete:
		return
	case sh.writes == 0 && me.failed:
		*me = txn{phase: over, answer: aborted}
	case sh.writes == 0:
		*me = txn{phase: over, answer: committed, after: me.after, saw: me.saw}
	case me.failed:
		me.phase, me.pins, me.localPins = voiding, 0, 0
		if m.flaw == answerBeforeVoid {
			me.answer = aborted
		}
	default:
		me.phase, me.answer, me.locks = finishing, committed, 0
		if m.flaw == unpinAtAck {
			me.pins = 0
		}
	}
	m.returnTickets(s)
}

func (m *clusterModel) finish(s *cluster, t int, do Do[cluster]) {
	me := &s.txn[t]
	for node := range nodes {
		if !me.participants.has(node) || me.finished.has(node) {
			continue
		}
		left := m.imagesOn(s, t, node) &^ me.copied[node]
		for k := range m.copies {
			if left.has(k) {
				do(t, "shows an object on node", node, func(n *cluster) {
					n.txn[t].copied[node] |= one(k)
					if me.phase == finishing {
						n.data[node][k] = int8(t + 1)
					}
					if node == m.primary(&s.stored, k) {
						n.hidden &^= one(k)
					}
				})
			}
		}
		// The mark is one number, so it covers every earlier entry of the session.
		covers, inTurn := one(t), true
		for u := range m.shapes {
			if m.earlier(s, u, t) {
				covers |= one(u)
				inTurn = inTurn && !(s.txn[u].participants &^ s.txn[u].finished).has(node)
			}
		}
		switch {
		case left != 0:
		case me.phase == voiding:
			do(t, "voids on node", node, func(n *cluster) { n.log[node][t] = void; m.finishedOn(n, t, node) })
		case inTurn:
			do(t, "marks node", node, func(n *cluster) { n.covered[node] |= covers; m.finishedOn(n, t, node) })
		}
	}
	if me.finished == me.participants {
		do(t, "unlocks", -1, func(n *cluster) {
			if n.txn[t].forget(); me.phase == voiding {
				n.txn[t].answer = aborted
			}
			m.returnTickets(n)
		})
	}
}

func (m *clusterModel) finishedOn(s *cluster, t, node int) {
	s.txn[t].finished |= one(node)
	for k := range m.copies {
		if m.flaw == unlockAtPrimaryMark && m.primary(&s.stored, k) == node {
			s.txn[t].under &^= one(m.word(k))
			m.returnTickets(s)
		}
	}
}

// forget ends a transaction, and keeps what its entry and its caller know.
func (me *txn) forget() {
	*me = txn{
		phase: over, answer: me.answer, epoch: me.epoch, seq: me.seq, after: me.after, saw: me.saw,
		participants: me.participants, finished: me.participants,
	}
}
