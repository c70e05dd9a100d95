package store

import (
	"errors"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/scratch"
)

// The methods in this file are the worker's side of a Txn. Fetch and Commit return false
// when they must wait; they are called again after the wake function, which may also run early.

type phase uint8

const (
	running  phase = iota
	planning       // the callback has returned
	deciding       // the fcp transaction is committing
	finished
)

// Begin starts a transaction in a Txn that is new or has ended.
func (t *Txn) Begin(s *Store, options Options, wake func()) {
	t.txnScalars = txnScalars{}
	t.s, t.seed, t.Options, t.wake = s, s.seed, options, wake
	t.beginAttempt()
}

// BeginAgain is Begin on the callback's side, for a Txn that has ended. Its first attempt begins with Fetch or Commit.
func (t *Txn) BeginAgain(options Options) {
	t.txnScalars = txnScalars{s: t.s, seed: t.seed, Options: options, wake: t.wake}
}

// End gives up what the transaction holds, and makes the Txn ready for Begin.
func (t *Txn) End() {
	t.Release()
	t.arena.Reset()
	t.index.Reset()
	if t.written+t.fetched > scratch.KeptBytes {
		clear(t.entries) // They would keep large values alive.
		clear(t.undo[:cap(t.undo)])
	}
	scratch.Empty(&t.entries)
	scratch.Empty(&t.wanted)
	scratch.Empty(&t.undo)
	t.scans, t.jobs = t.scans[:0], t.jobs[:0]
}

// Release gives up the transaction's locks and slots. It can go on afterwards, with a new attempt.
func (t *Txn) Release() {
	if t.x == nil {
		return
	}
	if len(t.reserved)+len(t.vacated) > 0 {
		for _, s := range t.reserved {
			s.settle(t.x.MayCommit()) // A slot that an entry may fill must never be handed out again.
		}
		scratch.Empty(&t.reserved)
		scratch.Empty(&t.vacated)
	}
	if t.phase == deciding {
		t.phase = planning
		t.s.commitEnded(t.generation)
	}
	t.rounds += t.x.Rounds()
	t.x.Close()
	t.x = nil
}

// Rerun forgets what the callback did, so that it can run again. What has been fetched stays, and so do the locks.
func (t *Txn) Rerun() {
	t.Rollback()
	for i := range t.entries {
		e := &t.entries[i]
		e.touched, e.observed, e.exact = false, false, false
	}
	t.scans, t.undo = t.scans[:0], t.undo[:0]
	t.stale, t.records, t.phase = false, 0, running
}

// Locking reports whether the transaction holds or waits for any lock.
func (t *Txn) Locking() bool { return t.x != nil && t.x.Locking() }

// Contested yields the hash of each record whose lock another worker had first.
func (t *Txn) Contested(yield func(hash uint64) bool) {
	for i := 0; t.x != nil && t.x.Contested(fcp.None) && i < len(t.entries); i++ {
		if e := &t.entries[i]; e.state == resolved && e.present && e.lock && !e.immutable && t.x.Contested(e.record) && !yield(e.hash) {
			return
		}
	}
}

// Wish is a key that has been asked for and is not at hand.
type Wish struct {
	Table *Table
	Key   []byte
	Hash  uint64
	Write bool
}

// Wishes returns how many keys the next Fetch is to get.
func (t *Txn) Wishes() int { return len(t.wanted) }

// Wish returns one of them. Its bytes last until End.
func (t *Txn) Wish(i int) Wish {
	e := &t.entries[t.wanted[i]]
	return Wish{e.table, e.key, e.hash, e.lock}
}

// NextLocks yields the hash of each key that the next Fetch is to lock or, if nothing has been asked for, that Commit is.
func (t *Txn) NextLocks(yield func(hash uint64) bool) {
	commits := len(t.wanted)+len(t.scans) == 0
	for i := range t.entries {
		if e := &t.entries[i]; (e.state == wanted && e.lock || commits && e.dirty) && !yield(e.hash) {
			return
		}
	}
}

// Written returns the bytes of the keys and values that the transaction writes.
func (t *Txn) Written() int { return t.written }

// Failures returns how many attempts have lost a race.
func (t *Txn) Failures() int { return t.failures }

// Rounds returns the round trips that all attempts have waited for.
func (t *Txn) Rounds() int {
	if t.x == nil {
		return t.rounds
	}
	return t.rounds + t.x.Rounds()
}

// Deciding reports whether the commit has gone too far to be given up.
func (t *Txn) Deciding() bool { return t.phase == deciding && t.x.MayCommit() }

// locksReads reports whether the transaction has failed often enough to lock what it only reads.
func (t *Txn) locksReads() bool { return t.x.LocksReads() }

func (t *Txn) beginAttempt() {
	t.x = t.s.c.BeginAttempt(&t.arena, fcp.Attempt{Priority: t.Priority, ReadOnly: t.ReadOnly, Failures: t.failures}, t.wake)
	t.generation, t.fetched = t.s.generation, 0
}

// restart begins an attempt that asks for every key that the last one had.
func (t *Txn) restart() {
	t.Release()
	t.beginAttempt()
	for i := range t.entries {
		e := &t.entries[i]
		e.plan, e.asked, e.loose = plan{}, false, false
		switch {
		case e.state != resolved:
		case e.touched || t.phase == running && len(t.entries) <= 2*MaxTxRecords:
			t.ask(e)
		default: // Only an earlier run wanted it.
			e.state = idle
		}
	}
	for i := range t.scans {
		t.scans[i].resolved = false
	}
}

// attempt reports whether there is an fcp transaction that is sound and has all that it asked for.
func (t *Txn) attempt() bool {
	if len(t.jobs) > 0 && !t.jobsDone() || t.err != nil {
		return false
	}
	if t.x != nil {
		if t.x.Waiting() {
			return false
		}
		if err := t.x.Err(); err != nil {
			t.lose(err)
		} else if t.generation == t.s.generation {
			return true
		}
	}
	if t.err == nil {
		t.restart()
	}
	return t.err == nil
}

// lose ends an attempt that failed.
func (t *Txn) lose(err error) {
	t.Release()
	if errors.Is(err, fcp.ErrConflict) {
		t.failures++
	} else if !errors.Is(err, fcp.ErrInterrupted) {
		t.err, t.stale = err, false
	}
}

// await makes the transaction wait for a job. It holds no lock meanwhile, since the job may need any.
func (t *Txn) await(j *job) {
	for _, other := range t.jobs {
		if other == j {
			return
		}
	}
	t.jobs = append(t.jobs, j)
	j.waiters = append(j.waiters, t.wake)
}

func (t *Txn) jobsDone() bool {
	for _, j := range t.jobs {
		if !j.done {
			t.Release()
			return false
		}
	}
	for _, j := range t.jobs {
		if j.err != nil && t.err == nil {
			t.err = j.err
		}
	}
	t.jobs = t.jobs[:0]
	return true
}

// Fetch reports whether everything that was asked for is at hand, or the transaction has failed.
func (t *Txn) Fetch() bool {
	for t.attempt() {
		if len(t.wanted)+len(t.scans) == 0 {
			return true
		}
		if len(t.entries) > t.prefetched+2 {
			t.prefetch()
		}
		done := true
		for i := range t.scans {
			done = t.resolveScan(&t.scans[i]) && done
		}
		t.resolveWanted()
		if waiting := t.x.Waiting(); !waiting && done && len(t.wanted) == 0 {
			return true
		} else if waiting && len(t.jobs) == 0 {
			break
		}
	}
	return t.err != nil
}

// Anticipate starts the cache misses of the keys that have just been asked for. If it reports true, none is of
// a sealed table. Fetch is then likely to wait for the network anyway, and is best left until other work is done.
func (t *Txn) Anticipate() bool {
	remote := t.anticipated < len(t.entries)
	for ; t.anticipated < len(t.entries); t.anticipated++ {
		e := &t.entries[t.anticipated]
		remote = !t.s.prefetchAddress(e.table, e.hash) && remote
	}
	return remote
}

// prefetch overlaps the cache misses that looking up the newest entries will have.
func (t *Txn) prefetch() {
	t.Anticipate()
	for ; t.prefetched < len(t.entries); t.prefetched++ {
		if e := &t.entries[t.prefetched]; !e.lock && t.s.state(e.table.ID).status == sealed {
			t.s.sealed.prefetch(e.hash)
		}
	}
}

// Commit reports whether the transaction has an outcome: Err, or Stale, or else it has committed.
func (t *Txn) Commit() bool {
	if t.phase == running {
		t.phase = planning
		for i := range t.reserved {
			t.reserved[i].used = false
		}
		for i := 0; i < len(t.entries) && (t.writes || t.loose); i++ {
			e := &t.entries[i]
			if e.dirty {
				e.plan, e.lock = plan{}, true // An earlier run may have planned for a value of another size.
			}
			if e.dirty && e.state == idle || e.loose && (e.dirty || e.observed) {
				e.loose = false
				t.ask(e)
			}
		}
		if len(t.entries) == 1 && t.entries[0].blind {
			t.tryBlindWrite(&t.entries[0])
		}
	}
	for t.phase != finished && t.err == nil {
		if t.phase == deciding {
			if t.x.Waiting() {
				return false
			}
			if err := t.x.Err(); err != nil {
				t.lose(err)
			} else {
				t.committed()
			}
			continue
		}
		if t.stale {
			break
		}
		if !t.Fetch() {
			return false
		}
		if t.err == nil && !t.stale && (!t.writes || t.planWrites() && t.stageWrites()) {
			t.beginDeciding()
			t.x.Commit()
		}
	}
	return true
}

func (t *Txn) beginDeciding() {
	t.phase = deciding
	t.s.committing++
}
