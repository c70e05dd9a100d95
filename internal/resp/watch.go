package resp

import "github.com/hdtx/hdtx/internal/resp/keyspace"

const maxWatches = 10_000

// watches is the state of WATCH.
type watches struct {
	byKey map[string]keyspace.Watch
	blind bool // a WATCH failed, so EXEC cannot tell that nothing changed

	noted []keyspace.Watch // by the last attempt, which stops at a key that has expired
}

// The transactions that WATCH is made of.
var (
	noteKeys    = &command{keyPositions: allKeys, run: (*session).noteKeys}
	freeExpired = &command{keyPositions: allKeys, flags: write, run: (*session).freeExpired}
)

func (w *watches) reset() { *w = watches{} }

func (s *session) watch(args [][]byte) error {
	w := &s.multi.watches
	if s.multi.open {
		return replyError("ERR WATCH inside MULTI is not allowed")
	}
	if err := s.noteAllKeys(args); err != nil {
		w.blind = true
		return err
	}
	if w.byKey == nil {
		w.byKey = map[string]keyspace.Watch{}
	}
	for _, watch := range w.noted {
		if _, watched := w.byKey[string(watch.Key)]; !watched {
			w.byKey[string(watch.Key)] = watch
		}
	}
	return s.ok()
}

func (s *session) noteAllKeys(args [][]byte) error {
	w := &s.multi.watches
	if len(w.byKey)+len(args[1:]) > maxWatches {
		return errorf("a connection may watch %d keys", maxWatches)
	}
	run := func(step *command) error { return s.transact([]call{{step, args}}, false) }
	for {
		if err := run(noteKeys); err != nil || len(w.noted) == len(args[1:]) {
			return err
		}
		if err := run(freeExpired); err != nil {
			return err
		}
	}
}

func (s *session) noteKeys(args [][]byte) error {
	w := &s.multi.watches
	w.noted = w.noted[:0]
	for _, key := range args[1:] {
		watch, ok, err := s.keys.Watch(key)
		if err != nil || !ok {
			return err
		}
		w.noted = append(w.noted, watch)
	}
	return nil
}

func (s *session) freeExpired(args [][]byte) error {
	for _, key := range args[1:] {
		e, err := s.keys.Load(key)
		if err == nil && !e.Exists() {
			err = s.keys.Delete(&e)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *session) watchesChanged() (bool, error) {
	for _, watch := range s.multi.watches.byKey {
		if changed, err := s.keys.Changed(&watch); changed || err != nil {
			return changed, err
		}
	}
	return s.multi.watches.blind, nil
}

func (s *session) unwatch([][]byte) error {
	// Inside EXEC, another attempt may still need the watches.
	if !s.batch.exec {
		s.multi.watches.reset()
	}
	return s.ok()
}
