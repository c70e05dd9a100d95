package baseline

import (
	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/layout"
)

// failuresBeforeLocking is when a transaction stops being optimistic: it locks what it reads, and waits for locks.
// FORD and FaRM have no such rule, and can starve a long transaction.
const failuresBeforeLocking = 16

// optimistic is what FORD and FaRM share: lock what is written, abort on a held lock, validate what is read, and then write.
type optimistic struct {
	// write takes a transaction on from its validation.
	write func(*txn)
	// locksLate leaves the locks until execution is over.
	locksLate bool
	// undoes logs the former images, beside the validation.
	undoes bool
}

func (p *optimistic) Begin(x *fcp.Txn, a fcp.Attempt) fcp.Policy {
	t, starving := begin(x, a), a.Failures >= failuresBeforeLocking
	t.protocol, t.spins = p, a.Patient || starving
	t.postpones = !t.spins && (p.locksLate || a.ReadOnly)
	// A read-only transaction asks for locks only so that Lock sees its reads.
	return fcp.Policy{LocksReads: starving || a.ReadOnly}
}

func (*optimistic) Lock(x *fcp.Txn, h fcp.Handle, need fcp.Need) {
	t := of(x)
	if t.postpones && need == fcp.Intent {
		t.postpone(h)
		return
	}
	t.postpones = t.postpones && t.ReadOnly
	t.wishes = append(t.wishes, h)
	for _, wish := range t.wishes {
		if !x.Object(wish).Claimed() {
			t.lock(wish)
		}
	}
	t.wishes = t.wishes[:0]
}

// postpone reads with no lock. The store knows that it has none, so it takes nothing torn for corruption.
func (t *txn) postpone(h fcp.Handle) {
	if !t.ReadOnly {
		t.wishes = append(t.wishes, h)
	}
	if !t.x.Object(h).Unfetched() {
		return
	}
	if t.ReadOnly && !t.x.Waiting() && t.unlockedReads() == 0 { // It may be the only read.
		t.probed, t.wasFree = h, false
		t.probe(h, tagEarlyProbe)
	}
	t.x.Fetch(h)
}

// probe looks at an object's lock word. Unlike a READ, an atomic is sure to come before the READ of the object behind it.
func (t *txn) probe(h fcp.Handle, tag int32) { t.x.CompareSwap(t.x.WordOf(h), 0, 0, tag) }

func (t *txn) unlockedReads() (n int) {
	for h := range fcp.Handle(t.x.Objects()) {
		if t.x.Object(h).NeedsValidation() {
			n++
		}
	}
	return n
}

func (*optimistic) Commit(x *fcp.Txn) {
	t := of(x)
	if t.step = (*txn).validate; x.Waiting() { // for locks that its writes have only just asked for
		x.Await()
	} else {
		t.validate()
	}
}

func (t *txn) validate() {
	x := t.x
	if t.protocol.undoes && len(x.Redo()) > 0 {
		t.undo = x.AppendUndo(t.undo)
		x.Log(x.Nodes(fcp.Primaries|fcp.Backups), t.undo)
	}
	alone := t.wasFree && len(t.locks) == 0 && t.unlockedReads() == 1 && x.Object(t.probed).NeedsValidation()
	asked := false
	for h := range fcp.Handle(x.Objects()) {
		if alone || !x.Object(h).NeedsValidation() {
			continue
		}
		if !x.WordClaimed(h) {
			t.probe(h, tagProbe)
		}
		x.ReadVersion(h, tagVersion-int32(h))
		asked = true
	}
	if t.step = (*txn).decide; asked {
		x.Await()
	} else {
		t.decide()
	}
}

func (t *txn) onVersion(h fcp.Handle, version uint64) {
	t.invalid = t.invalid || layout.Version(version).Stamp() != t.x.Object(h).Stamp()
}

func (t *txn) decide() {
	switch {
	case t.invalid:
		t.abort()
	case len(t.x.Redo()) == 0:
		t.succeed()
	default:
		t.protocol.write(t)
	}
}

// writeAsFORD writes every replica in one round, behind the undo log.
func (t *txn) writeAsFORD() {
	t.x.FlushLog(t.x.Nodes(fcp.Primaries | fcp.Backups))
	t.x.Install(fcp.Primaries | fcp.Backups)
	t.thenDurably((*txn).succeed)
}

// writeAsFaRM logs to the backups. They have no CPU to apply the log, so their images go too.
func (t *txn) writeAsFaRM() {
	backups := t.x.Nodes(fcp.Backups)
	if backups == 0 {
		t.commitPrimaries()
		return
	}
	t.x.Log(backups, t.x.Redo())
	t.x.Install(fcp.Backups)
	t.thenDurably((*txn).commitPrimaries)
}

// commitPrimaries unlocks in the same round: a word is on its object's primary, so that follows the image.
func (t *txn) commitPrimaries() {
	t.x.Install(fcp.Primaries)
	t.unlockAll()
	t.thenDurably((*txn).succeed)
}

func (t *txn) thenDurably(step func(*txn)) {
	t.step = step
	t.x.AwaitWrites()
}

func (t *txn) succeed() {
	t.unlockAll()
	t.x.End(nil)
}

// HandOn is never called, since these protocols make no entry of hdtx's.
func (*optimistic) HandOn(*fcp.Txn) bool { return false }

func (*optimistic) Unlock(x *fcp.Txn) { of(x).unlockAll() }
