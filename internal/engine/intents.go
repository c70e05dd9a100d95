package engine

// intents maps a key's hash to the latest run that declared it for writing.
type intents struct {
	table [2048]intent // direct-mapped

	// The latest run's intents are recorded only when somebody looks, which nobody may while it has all the calls.
	late       *run
	lateSerial uint32
	lateFrom   int // its first member that is not recorded

	// While resting, intents are neither recorded nor looked at, which saves a few percent on keys that never conflict.
	resting  bool
	calm     int    // calls since the latest conflict
	troubles uint64 // as of the latest call
}

const calmCalls = 256

// noteCall is given a count that grows when transactions conflict without the scheduler's help.
// Pools allow no rest, since one conflict would hold up all their members.
func (t *intents) noteCall(troubles uint64, pools bool) {
	if t.calm++; pools || troubles != t.troubles {
		t.calm, t.troubles = 0, troubles
	}
	t.resting = t.calm > calmCalls
}

func (t *intents) wake() { t.calm, t.resting = 0, false }

type intent struct {
	run          *run
	bits, serial uint32
}

// declare gives a run the intents of its members from the given one on.
func (t *intents) declare(r *run, member int) {
	if t.late != r || t.lateSerial != r.serial {
		t.catchUp()
		t.late, t.lateSerial, t.lateFrom = r, r.serial, member
	}
}

// catchUp comes before record and holder.
func (t *intents) catchUp() {
	r := t.late
	if t.late = nil; r == nil || r.serial != t.lateSerial {
		return
	}
	for _, c := range r.members[t.lateFrom:] {
		for i := range c.Keys {
			if k := &c.Keys[i]; k.Write {
				t.record(k.hash, r)
			}
		}
	}
}

func (t *intents) record(hash uint64, r *run) {
	e := &t.table[hash%uint64(len(t.table))]
	e.run, e.bits, e.serial = r, uint32(hash>>32), r.serial
}

func (t *intents) holder(hash uint64) *run {
	if e := &t.table[hash%uint64(len(t.table))]; e.bits == uint32(hash>>32) && e.run != nil && e.serial == e.run.serial {
		return e.run
	}
	return nil
}
