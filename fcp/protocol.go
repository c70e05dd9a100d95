package fcp

import "github.com/hdtx/hdtx/lock"

// Protocol is how transactions lock, commit and let go. It is [Standard] except in benchmarks, which build
// others from the methods in primitives.go. All workers of a cluster must have the same one, and may share its value.
type Protocol interface {
	// Begin is called for each new transaction.
	Begin(t *Txn, a Attempt) Policy
	// Lock asks for the lock of an object, or with None for that of the overflow log.
	Lock(t *Txn, h Handle, need Need)
	// Commit is Txn.Commit.
	Commit(t *Txn)
	// HandOn is called when the Finish of a committed log entry is posted. It reports
	// whether it has seen to every lock. If not, Unlock follows once the entry is finished.
	HandOn(t *Txn) bool
	// Unlock gives up what the transaction still holds or waits for. It may be called twice.
	Unlock(t *Txn)
}

// Attempt describes a transaction that is about to begin.
type Attempt struct {
	Priority, ReadOnly bool
	// Patient is set if the caller counts on getting each lock when it asks, however long it waits.
	Patient bool
	// Failures counts the earlier attempts that lost a race.
	Failures int
}

// Policy is how a protocol wants an attempt to go.
type Policy struct {
	// Priority puts it in the priority queues.
	Priority bool
	// LocksReads tells the caller to ask for the lock of what it only reads, too.
	LocksReads bool
	// Replaces allows Txn.Replace.
	Replaces bool
}

// Need says why a lock is asked for.
type Need uint8

const (
	// Intent is for an object that may be written later.
	Intent Need = iota
	// Exclusion is for a caller that is about to rely on the lock.
	Exclusion
	// Overdue is for an object that is being written, and whose lock is not held.
	Overdue
)

// Standard is the fast commit protocol, with its ticket locks.
type Standard struct{}

// failuresBeforePriority is when a transaction that keeps failing joins the priority queues.
const failuresBeforePriority = 3

// Begin makes each failure lock more, so that no transaction starves.
func (*Standard) Begin(_ *Txn, a Attempt) Policy {
	return Policy{
		Priority:   a.Priority || a.Failures >= failuresBeforePriority,
		LocksReads: a.Failures > 1 || a.Failures == 1 && !a.ReadOnly,
		Replaces:   true,
	}
}

// Lock queues for the word at once.
func (*Standard) Lock(t *Txn, h Handle, need Need) {
	if need == Overdue {
		panic("fcp: write of an object that is not locked")
	}
	if index, fresh := t.Claim(h); fresh {
		t.c.unheld++
		t.c.enqueue(t, index)
	}
}

// Commit logs the writes and validates the reads in one round.
func (*Standard) Commit(t *Txn) {
	if len(t.body) == 0 {
		t.validate()
		return
	}
	t.state = preparing
	t.prepare()
}

// HandOn lets local successors have the locks, since their requests follow the images just posted.
func (*Standard) HandOn(t *Txn) bool {
	for i := range t.claims {
		cl := &t.claims[i]
		if w := cl.word; cl.writes {
			w.unfinished++
			t.written = append(t.written, w)
			if w.holder, cl.state = nil, unclaimed; w.hasWaiters() {
				t.c.review(w, 0)
			}
		} else if !t.GuardsWrites(int32(i)) {
			t.c.withdraw(t, cl)
		}
	}
	return !t.entry.Overflow
}

// Unlock withdraws every claim.
func (*Standard) Unlock(t *Txn) {
	for i := range t.claims {
		t.c.withdraw(t, &t.claims[i])
	}
	t.c.unheld -= t.unheld
	t.unheld = 0
}

func (p Policy) queue() lock.Queue {
	if p.Priority {
		return lock.Priority
	}
	return lock.Normal
}
