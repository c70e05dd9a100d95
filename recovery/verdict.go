package recovery

import (
	"slices"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/layout"
)

// Verdicts answers, from an active state, for the entries that workers had not acknowledged.
func Verdicts(state *cluster.State) fcp.Verdicts {
	return func(epoch, session uint64, sequence uint32, participants uint64) fcp.Verdict {
		return storedVerdict(state, cluster.EntryID{Epoch: epoch, Session: session, Sequence: sequence}, participants)
	}
}

// storedVerdict looks an entry up. Aborts are not listed: once a participant's rings have been
// read, an entry that is neither committed nor unsettled was aborted there, or was missing.
func storedVerdict(state *cluster.State, id cluster.EntryID, participants uint64) fcp.Verdict {
	record := recordOf(state, id.Epoch)
	switch {
	case record == nil:
		return fcp.Unknown
	case slices.ContainsFunc(record.Committed, func(run cluster.Run) bool {
		return run.Session == id.Session && id.Sequence-run.First <= run.Last-run.First
	}):
		return fcp.Committed
	case participants&record.Read == 0,
		slices.ContainsFunc(state.Unsettled, func(u cluster.Unsettled) bool { return u.EntryID == id }):
		return fcp.Unknown
	}
	return fcp.Aborted
}

func recordOf(state *cluster.State, epoch uint64) *cluster.Record {
	if at := slices.IndexFunc(state.History, func(r cluster.Record) bool { return r.Epoch == epoch }); at >= 0 {
		return &state.History[at]
	}
	return nil
}

// object is an address during one epoch. Entries of different epochs never conflict:
// a node that was down can return with a pending write that the others applied long ago.
type object struct {
	epoch uint64
	addr  layout.Addr
}

// write is an entry's new stamp for an object.
type write struct {
	by    *entry
	stamp uint64
}

// blindWrite is a blind entry, and what the primary has in its place.
type blindWrite struct {
	by    *entry
	at    layout.Addr
	found layout.Object
}

// judge holds the evidence for the verdict table of docs/protocol.md.
type judge struct {
	*logs
	writes map[object][]write            // of entries that are pending on some node, in order
	stored map[layout.Addr]layout.Object // the version words of the objects that they read
	blind  []blindWrite                  // pending on some node, and not in writes
}

// decide sets each entry's verdict.
func (l *logs) decide(w *wire) error {
	j := judge{logs: l, writes: map[object][]write{}, stored: map[layout.Addr]layout.Object{}}
	for _, e := range l.entries {
		e.verdict = storedVerdict(l.state, e.EntryID, e.redo.Participants)
		if e.pending == 0 {
			continue
		}
		for a, image := range e.redo.Writes() {
			if key := (object{e.Epoch, a}); e.redo.Blind() {
				j.blind = append(j.blind, blindWrite{e, a, l.readPrimary(w, a, len(image))})
			} else {
				j.writes[key] = append(j.writes[key], write{e, image.Version().Stamp()})
			}
		}
		for a := range e.redo.Reads() {
			if j.stored[a] == nil {
				j.stored[a] = l.readPrimary(w, a, 8)
			}
		}
	}
	if err := w.flush(); err != nil {
		return err
	}
	for _, e := range l.entries {
		if e.verdict == fcp.Unknown {
			e.verdict = j.verdict(e)
		}
	}
	j.decideBlind()
	return nil
}

// readPrimary returns bytes that the next flush fills, or nil if the partition is unavailable.
func (l *logs) readPrimary(w *wire, a layout.Addr, size int) layout.Object {
	if !l.available(a) {
		return nil
	}
	partition, offset := l.config.PartitionOf(a)
	primary, found := l.config.Partitions[partition].Copies[0], make(layout.Object, size)
	w.read(primary.Node, l.config.Offset(primary)+offset, found)
	return found
}

// decideBlind judges, last of all, the blind entries that are whole everywhere and finished nowhere. Such an
// entry may or may not have had its lock. Either way it can be the object's last write, unless another must be.
func (j *judge) decideBlind() {
	taken := map[object]uint64{} // the nodes where another entry is still to be applied
	for _, b := range j.blind {
		if b.by.verdict == fcp.Committed {
			taken[object{b.by.Epoch, b.at}] |= b.by.pending
		}
	}
	for _, b := range j.blind {
		e, key := b.by, object{b.by.Epoch, b.at}
		if e.verdict != fcp.Unknown || b.found == nil {
			continue
		}
		for _, w := range j.writes[key] {
			if w.by.verdict != fcp.Aborted {
				taken[key] |= w.by.pending
			}
		}
		if e.verdict = fcp.Aborted; taken[key]&e.pending == 0 && e.redo.Replaces(j.config.Seed, b.found) {
			e.verdict, taken[key] = fcp.Committed, taken[key]|e.pending
		}
	}
}

func (j *judge) verdict(e *entry) fcp.Verdict {
	switch {
	case e.void:
		return fcp.Aborted
	case e.finished != 0:
		return fcp.Committed
	case e.redo.Participants&witnesses(j.config, e.Epoch)&^e.pending != 0:
		return fcp.Aborted
	case e.redo.Blind():
		return fcp.Unknown
	case j.handedOver(e):
		return fcp.Committed
	}
	verdict := fcp.Committed
	for a, stamp := range e.redo.Reads() {
		if v := j.validate(e, a, stamp); v == fcp.Aborted {
			return v
		} else if v == fcp.Unknown {
			verdict = v
		}
	}
	for a := range e.redo.Writes() {
		if !j.available(a) {
			return fcp.Unknown
		}
	}
	return verdict
}

// handedOver reports whether a later entry of e's session writes an object that e writes. A worker hands
// a lock on only after it has acknowledged. Without this, e could get its verdict late and undo that write.
func (j *judge) handedOver(e *entry) bool {
	for a := range e.redo.Writes() {
		if slices.ContainsFunc(j.writes[object{e.Epoch, a}], func(w write) bool {
			return w.by.Session == e.Session && compareIDs(w.by.EntryID, e.EntryID) > 0
		}) {
			return true
		}
	}
	return false
}

// validate repeats e's check of an object that it only read. Committed means that the check passes.
func (j *judge) validate(e *entry, a layout.Addr, read uint64) fcp.Verdict {
	partition, _ := j.config.PartitionOf(a)
	primary := j.config.Partitions[partition].Copies[0].Node
	known, stamp := j.available(a), uint64(0)
	if known {
		stamp = j.stored[a].Version().Stamp()
	}
	for _, w := range j.writes[object{e.Epoch, a}] {
		switch {
		case w.by == e:
		case w.by.Session != e.Session, compareIDs(w.by.EntryID, e.EntryID) > 0, w.by.verdict == fcp.Aborted:
			return fcp.Aborted
		case w.by.verdict == fcp.Unknown:
			known = false // Both may have been acknowledged.
		case has(w.by.pending, primary):
			stamp = w.stamp
		}
	}
	switch {
	case !known:
		return fcp.Unknown
	case stamp != read:
		return fcp.Aborted
	}
	return fcp.Committed
}

func (l *logs) available(a layout.Addr) bool {
	partition, _ := l.config.PartitionOf(a)
	return partition < len(l.config.Partitions) && l.config.Available(partition)
}

// matter reports whether the verdicts could change anything, now or on a node that returns.
func (l *logs) matter() bool {
	return len(l.state.Unsettled) > 0 || slices.ContainsFunc(l.entries, func(e *entry) bool {
		return e.pending != 0 || e.redo.Participants&^witnesses(l.config, e.Epoch) != 0
	})
}

// record puts the verdicts in a state. A late entry stays unsettled until it has been applied.
func (l *logs) record(state *cluster.State) {
	state.History = slices.Clone(state.History)
	for i := range state.History {
		record := &state.History[i]
		record.Read |= record.Waiting & witnesses(l.config, record.Epoch)
		record.Committed = slices.Clone(record.Committed)
	}
	var unsettled []cluster.Unsettled
	for _, e := range l.entries {
		if e.verdict == fcp.Committed && storedVerdict(l.state, e.EntryID, e.redo.Participants) != fcp.Committed {
			addCommitted(recordOf(state, e.Epoch), e.EntryID)
		}
		if e.late != nil && e.verdict != fcp.Aborted {
			unsettled = append(unsettled, *e.late)
		} else if e.verdict == fcp.Unknown {
			unsettled = append(unsettled, e.unsettled())
		}
	}
	for _, u := range l.state.Unsettled {
		missing := u.Participants&witnesses(l.config, u.Epoch) != 0 && storedVerdict(l.state, u.EntryID, u.Participants) != fcp.Committed
		if l.find(u.EntryID) == nil && !missing {
			unsettled = append(unsettled, u)
		}
	}
	state.SetUnsettled(unsettled)
}

func addCommitted(record *cluster.Record, id cluster.EntryID) {
	if n := len(record.Committed); n > 0 {
		if last := &record.Committed[n-1]; last.Session == id.Session && last.Last+1 == id.Sequence {
			last.Last++
			return
		}
	}
	record.Committed = append(record.Committed, cluster.Run{Session: id.Session, First: id.Sequence, Last: id.Sequence})
}

func (e *entry) unsettled() cluster.Unsettled {
	u := cluster.Unsettled{EntryID: e.EntryID, Participants: e.redo.Participants, Overflow: e.redo.Overflow}
	for a := range e.redo.Writes() {
		u.Held = append(u.Held, a)
	}
	for a := range e.redo.Reads() {
		u.Pinned = append(u.Pinned, a)
	}
	slices.Sort(u.Held)
	slices.Sort(u.Pinned)
	return u
}

// settle releases the objects to which late entries have now been applied, and reports whether there were such entries.
func (l *logs) settle(state *cluster.State) (changed bool) {
	var unsettled []cluster.Unsettled
	for _, u := range state.Unsettled {
		if e := l.find(u.EntryID); e != nil && e.verdict == fcp.Committed {
			changed = true
			u.Held, u.Pinned = slices.DeleteFunc(slices.Clone(u.Held), l.available), nil
			if len(u.Held) == 0 {
				continue
			}
		}
		unsettled = append(unsettled, u)
	}
	state.SetUnsettled(unsettled)
	return changed
}
