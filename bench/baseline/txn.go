package baseline

import (
	"math/rand/v2"
	"time"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/scratch"
)

// txn is a baseline's state for one attempt.
type txn struct {
	scalars
	x      *fcp.Txn
	locks  []lockState  // by claim
	wishes []fcp.Handle // objects to lock when execution is over
	undo   []byte
}

type scalars struct {
	fcp.Attempt

	spins    bool // it waits for a lock that is held, rather than abort
	pinned   bool // others may add pins to a word that it holds
	over     bool // it wants no lock any more
	pausing  bool
	asking   int // compare-and-swaps in flight
	refusals int // rounds in a row in which some lock was held

	protocol  *optimistic
	postpones bool
	step      func(*txn) // of the commit, once the last has landed
	invalid   bool
	probed    fcp.Handle // the object whose lock word was looked at before it was read
	wasFree   bool       // that word
}

// A tag from zero up is the claim whose compare-and-swap it names.
const (
	tagSpin int32 = -1 - iota
	tagAbort
	tagEarlyProbe
	tagProbe
	tagVersion // less the object's handle
)

func begin(x *fcp.Txn, a fcp.Attempt) *txn {
	if x.Listener == nil {
		x.Listener = &txn{x: x}
	}
	t := of(x)
	t.scalars = scalars{Attempt: a, probed: fcp.None}
	scratch.Empty(&t.locks)
	scratch.Empty(&t.wishes)
	scratch.EmptyBytes(&t.undo)
	return t
}

func of(x *fcp.Txn) *txn { return x.Listener.(*txn) }

func (t *txn) Landed(tag int32, value uint64) {
	switch {
	case tag >= 0:
		t.onSwap(tag, value == 0)
	case tag == tagSpin:
		t.pausing = false
		t.askAll(refused)
	case tag == tagAbort:
		t.x.End(fcp.ErrConflict)
	case tag == tagEarlyProbe:
		t.wasFree = value == 0
	case tag == tagProbe:
		t.invalid = t.invalid || value != 0
	default:
		t.onVersion(fcp.Handle(tagVersion-tag), value)
	}
}

func (t *txn) Next() { t.step(t) }

// backOff draws a pause. Its bound starts at a round trip and doubles with each failure, up to limit round trips.
func (t *txn) backOff(failures, limit int) time.Duration {
	return rand.N(t.x.RoundTrip()*time.Duration(min(1<<min(failures, 16), limit)) + 1)
}
