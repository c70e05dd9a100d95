package resp

import (
	"bytes"
	"math"

	"github.com/hdtx/hdtx/internal/resp/wire"
)

func (s *session) del(args [][]byte) error    { return s.countKeys(args[1:], true) }
func (s *session) exists(args [][]byte) error { return s.countKeys(args[1:], false) }

func (s *session) countKeys(keys [][]byte, remove bool) error {
	var count int64
	for _, key := range keys {
		e, err := s.keys.Load(key)
		if err == nil && remove {
			err = s.keys.Delete(&e)
		}
		if err != nil {
			return err
		}
		if e.Exists() {
			count++
		}
	}
	s.out.Int(count)
	return nil
}

func (s *session) typeOf(args [][]byte) error {
	e, err := s.keys.Load(args[1])
	s.out.Status(e.Kind.String())
	return err
}

func (s *session) rename(args [][]byte) error {
	_, err := s.move(args[1], args[2], true)
	s.out.Status("OK")
	return err
}

func (s *session) renamenx(args [][]byte) error {
	moved, err := s.move(args[1], args[2], false)
	s.out.Flag(moved)
	return err
}

func (s *session) move(source, target []byte, replace bool) (moved bool, err error) {
	from, err := s.loadAny(source)
	if err != nil {
		return false, err
	}
	if !from.Exists() {
		return false, replyError("ERR no such key")
	}
	to, err := s.keys.Load(target)
	if err != nil || bytes.Equal(source, target) || to.Exists() && !replace {
		return false, err
	}
	return true, s.keys.Rename(&from, &to)
}

func (s *session) copy(args [][]byte) error {
	replace := false
	for options := args[3:]; len(options) > 0; options = options[1:] {
		switch {
		case equalFold(options[0], "replace"):
			replace = true
		case equalFold(options[0], "db") && len(options) > 1:
			options = options[1:]
			if err := checkDatabase(options[0]); err != nil {
				return err
			}
		default:
			return errSyntax
		}
	}
	if bytes.Equal(args[1], args[2]) {
		return replyError("ERR source and destination objects are the same")
	}
	from, err := s.loadAny(args[1])
	if err != nil {
		return err
	}
	to, err := s.keys.Load(args[2])
	if err != nil || !from.Exists() || to.Exists() && !replace {
		s.out.Int(0)
		return err
	}
	s.out.Int(1)
	return s.keys.Copy(&from, &to)
}

// checkDatabase accepts the number of the only database.
func checkDatabase(arg []byte) error {
	switch n, ok := wire.ParseInt(arg); {
	case !ok:
		return errNotInteger
	case n < math.MinInt32 || n > math.MaxInt32:
		return errorf("value is out of range, value must between %d and %d", math.MinInt32, math.MaxInt32)
	case n != 0:
		return errNoDatabase
	}
	return nil
}
