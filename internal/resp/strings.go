package resp

import (
	"github.com/hdtx/hdtx/internal/resp/keyspace"
	"github.com/hdtx/hdtx/internal/resp/wire"
)

func (s *session) ok() error {
	s.out.Status("OK")
	return nil
}

// load reads a key that must be absent or of the given kind.
func (s *session) load(key []byte, kind keyspace.Kind) (keyspace.Entry, error) {
	e, err := s.loadAny(key)
	if err == nil && e.Exists() && e.Kind != kind {
		err = errWrongType
	}
	return e, err
}

// loadAny reads a key that must not be foreign.
func (s *session) loadAny(key []byte) (keyspace.Entry, error) {
	e, err := s.keys.Load(key)
	if e.Kind == keyspace.Foreign {
		err = errForeign
	}
	return e, err
}

func (s *session) store(e *keyspace.Entry, value []byte, deadline int64) error {
	if len(value) > keyspace.MaxStringSize {
		return errTooLong
	}
	return s.keys.SetString(e, value, deadline)
}

func (s *session) overwrite(key, value []byte, deadline int64) error {
	e, err := s.keys.Load(key)
	if err != nil {
		return err
	}
	return s.store(&e, value, deadline)
}

func (s *session) bulkOrNull(value []byte, found bool) {
	if found {
		s.out.Bulk(value)
	} else {
		s.out.Null()
	}
}

// getEntry replies with a string's value.
func (s *session) getEntry(key []byte) (keyspace.Entry, error) {
	e, err := s.load(key, keyspace.String)
	if err == nil {
		s.bulkOrNull(e.Value, e.Exists())
	}
	return e, err
}

func (s *session) get(args [][]byte) error {
	_, err := s.getEntry(args[1])
	return err
}

// setOptions are the options of SET and GETEX.
type setOptions struct {
	nx, xx, get bool
	expiry      string // the option that says what becomes of the deadline
	unit        timeUnit
	time        []byte
}

var expiryOptions = [...]struct {
	name string
	unit timeUnit
}{{"ex", inSeconds}, {"px", inMilliseconds}, {"exat", atSecond}, {"pxat", atMillisecond}}

func parseSetOptions(args [][]byte, isSet bool) (o setOptions, err error) {
	for ; len(args) > 0; args = args[1:] {
		expiry := o.expiry
		switch arg := args[0]; {
		case isSet && !o.xx && equalFold(arg, "nx"):
			o.nx = true
		case isSet && !o.nx && equalFold(arg, "xx"):
			o.xx = true
		case isSet && equalFold(arg, "get"):
			o.get = true
		case isSet && equalFold(arg, "keepttl"):
			o.expiry = "keepttl"
		case !isSet && equalFold(arg, "persist"):
			o.expiry = "persist"
		default:
			o.expiry = ""
			for _, option := range expiryOptions {
				if equalFold(arg, option.name) {
					o.expiry, o.unit = option.name, option.unit
				}
			}
			if args = args[1:]; o.expiry == "" || len(args) == 0 {
				return o, errSyntax
			}
			o.time = args[0]
		}
		if expiry != "" && expiry != o.expiry {
			return o, errSyntax
		}
	}
	return o, nil
}

func (s *session) set(args [][]byte) error {
	o, err := parseSetOptions(args[3:], true)
	if err != nil {
		return err
	}
	var deadline int64
	if o.unit.milliseconds != 0 {
		if deadline, err = s.parseLifetime("set", o.time, o.unit); err != nil {
			return err
		}
	}
	var e keyspace.Entry
	if o.get {
		e, err = s.getEntry(args[1])
	} else {
		e, err = s.keys.Load(args[1])
	}
	if err != nil {
		return err
	}
	if o.nx && e.Exists() || o.xx && !e.Exists() {
		if !o.get {
			s.out.Null()
		}
		return nil
	}
	if o.expiry == "keepttl" {
		deadline = e.Deadline
	}
	if !o.get {
		s.out.Status("OK")
	}
	return s.store(&e, args[2], deadline)
}

func setExpiring(name string, unit timeUnit) handler {
	return func(s *session, args [][]byte) error {
		deadline, err := s.parseLifetime(name, args[2], unit)
		if err != nil {
			return err
		}
		s.out.Status("OK")
		return s.overwrite(args[1], args[3], deadline)
	}
}

func (s *session) getset(args [][]byte) error {
	e, err := s.getEntry(args[1])
	if err != nil {
		return err
	}
	return s.store(&e, args[2], 0)
}

func (s *session) getdel(args [][]byte) error {
	e, err := s.getEntry(args[1])
	if err != nil {
		return err
	}
	return s.keys.Delete(&e)
}

func (s *session) getex(args [][]byte) error {
	o, err := parseSetOptions(args[2:], false)
	if err != nil {
		return err
	}
	e, err := s.getEntry(args[1])
	switch {
	case err != nil || !e.Exists():
		return err
	case o.unit.milliseconds != 0:
		deadline, err := s.parseLifetime("getex", o.time, o.unit)
		if err != nil {
			return err
		}
		return s.expireAt(&e, deadline)
	case o.expiry == "persist" && e.Deadline != 0:
		return s.keys.SetDeadline(&e, 0)
	}
	return nil
}

func (s *session) mget(args [][]byte) error {
	s.out.Array(len(args) - 1)
	for _, key := range args[1:] {
		e, err := s.loadAny(key)
		if err != nil {
			return err
		}
		s.bulkOrNull(e.Value, e.Kind == keyspace.String)
	}
	return nil
}

func (s *session) mset(args [][]byte) error {
	if len(args)%2 == 0 {
		return errArity("mset")
	}
	s.out.Status("OK")
	return s.setPairs(args[1:])
}

func (s *session) msetnx(args [][]byte) error {
	if len(args)%2 == 0 {
		return errArity("msetnx")
	}
	for i := 1; i < len(args); i += 2 {
		if e, err := s.keys.Load(args[i]); err != nil || e.Exists() {
			s.out.Int(0)
			return err
		}
	}
	s.out.Int(1)
	return s.setPairs(args[1:])
}

func (s *session) setPairs(pairs [][]byte) error {
	for i := 1; i < len(pairs); i += 2 {
		if len(pairs[i]) > keyspace.MaxStringSize {
			return errTooLong // before the first write
		}
	}
	for ; len(pairs) > 0; pairs = pairs[2:] {
		if err := s.overwrite(pairs[0], pairs[1], 0); err != nil {
			return err
		}
	}
	return nil
}

func (s *session) append(args [][]byte) error {
	e, err := s.load(args[1], keyspace.String)
	if err != nil {
		return err
	}
	return s.splice(&e, int64(len(e.Value)), args[2])
}

func (s *session) setrange(args [][]byte) error {
	offset, ok := wire.ParseInt(args[2])
	if !ok {
		return errNotInteger
	}
	if offset < 0 {
		return replyError("ERR offset is out of range")
	}
	if len(args[3]) == 0 {
		return s.strlen(args)
	}
	e, err := s.load(args[1], keyspace.String)
	if err != nil {
		return err
	}
	return s.splice(&e, offset, args[3])
}

// splice writes part of a string, padding it with zeros, and replies with its length.
func (s *session) splice(e *keyspace.Entry, offset int64, part []byte) error {
	if offset > int64(keyspace.MaxStringSize-len(part)) {
		return errTooLong
	}
	padding := max(int(offset)+len(part)-len(e.Value), 0)
	s.scratch = append(append(s.scratch[:0], e.Value...), make([]byte, padding)...)
	copy(s.scratch[offset:], part)
	s.out.Int(int64(len(s.scratch)))
	return s.store(e, s.scratch, e.Deadline)
}

func (s *session) strlen(args [][]byte) error {
	e, err := s.load(args[1], keyspace.String)
	s.out.Int(int64(len(e.Value)))
	return err
}

func (s *session) getrange(args [][]byte) error {
	from, fromOK := wire.ParseInt(args[2])
	to, toOK := wire.ParseInt(args[3])
	if !fromOK || !toOK {
		return errNotInteger
	}
	e, err := s.load(args[1], keyspace.String)
	if err != nil {
		return err
	}
	size, backwards := int64(len(e.Value)), from < 0 && to < 0 && from > to
	if from < 0 {
		from = max(from+size, 0)
	}
	if to < 0 {
		to = max(to+size, 0)
	}
	if to = min(to, size-1); backwards || from > to {
		s.out.Bulk(nil)
	} else {
		s.out.Bulk(e.Value[from : to+1])
	}
	return nil
}
