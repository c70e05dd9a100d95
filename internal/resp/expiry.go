package resp

import (
	"math"

	"github.com/hdtx/hdtx/internal/resp/keyspace"
	"github.com/hdtx/hdtx/internal/resp/wire"
)

// timeUnit is a way to give a deadline.
type timeUnit struct {
	milliseconds int64
	fromNow      bool
}

var (
	inSeconds      = timeUnit{1000, true}
	inMilliseconds = timeUnit{1, true}
	atSecond       = timeUnit{1000, false}
	atMillisecond  = timeUnit{1, false}
)

func errExpireTime(name string) error { return errorf("invalid expire time in '%s' command", name) }

func (s *session) origin(unit timeUnit) int64 {
	if unit.fromNow {
		return s.keys.Now()
	}
	return 0
}

// parseDeadline returns Unix milliseconds. name is the command's, for the error.
func (s *session) parseDeadline(name string, arg []byte, unit timeUnit) (int64, error) {
	n, ok := wire.ParseInt(arg)
	if !ok {
		return 0, errNotInteger
	}
	origin := s.origin(unit)
	if n > (math.MaxInt64-origin)/unit.milliseconds || n < math.MinInt64/unit.milliseconds {
		return 0, errExpireTime(name)
	}
	return origin + n*unit.milliseconds, nil
}

// parseLifetime is parseDeadline for the commands that want a positive number.
func (s *session) parseLifetime(name string, arg []byte, unit timeUnit) (int64, error) {
	deadline, err := s.parseDeadline(name, arg, unit)
	if err == nil && deadline <= s.origin(unit) {
		err = errExpireTime(name)
	}
	return deadline, err
}

func (s *session) expireAt(e *keyspace.Entry, deadline int64) error {
	if deadline <= s.keys.Now() {
		return s.keys.Delete(e)
	}
	return s.keys.SetDeadline(e, deadline)
}

// expireCondition holds the options of EXPIRE.
type expireCondition struct{ nx, xx, gt, lt bool }

func parseExpireCondition(args [][]byte) (c expireCondition, err error) {
	for _, arg := range args {
		switch {
		case equalFold(arg, "nx"):
			c.nx = true
		case equalFold(arg, "xx"):
			c.xx = true
		case equalFold(arg, "gt"):
			c.gt = true
		case equalFold(arg, "lt"):
			c.lt = true
		default:
			return c, errorf("Unsupported option %s", clip(arg, maxQuoted))
		}
	}
	if c.nx && (c.xx || c.gt || c.lt) {
		return c, replyError("ERR NX and XX, GT or LT options at the same time are not compatible")
	}
	if c.gt && c.lt {
		return c, replyError("ERR GT and LT options at the same time are not compatible")
	}
	return c, nil
}

// allows treats no deadline as the latest of all.
func (c expireCondition) allows(current, wanted int64) bool {
	if current == 0 {
		return !c.xx && !c.gt
	}
	return !c.nx && (!c.gt || wanted > current) && (!c.lt || wanted < current)
}

func expirer(name string, unit timeUnit) handler {
	return func(s *session, args [][]byte) error {
		condition, err := parseExpireCondition(args[3:])
		if err != nil {
			return err
		}
		deadline, err := s.parseDeadline(name, args[2], unit)
		if err != nil {
			return err
		}
		e, err := s.loadAny(args[1])
		if err != nil || !e.Exists() || !condition.allows(e.Deadline, deadline) {
			s.out.Int(0)
			return err
		}
		s.out.Int(1)
		return s.expireAt(&e, deadline)
	}
}

func deadlineReader(unit timeUnit) handler {
	return func(s *session, args [][]byte) error {
		e, err := s.keys.Load(args[1])
		switch {
		case !e.Exists():
			s.out.Int(-2)
		case e.Deadline == 0:
			s.out.Int(-1)
		default:
			left := uint64(e.Deadline - s.origin(unit))
			s.out.Int(int64((left + uint64(unit.milliseconds/2)) / uint64(unit.milliseconds)))
		}
		return err
	}
}

func (s *session) persist(args [][]byte) error {
	e, err := s.keys.Load(args[1])
	s.out.Flag(e.Deadline != 0)
	if e.Deadline == 0 {
		return err
	}
	return s.keys.SetDeadline(&e, 0)
}
