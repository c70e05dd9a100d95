package resp

import (
	"bytes"
	"math"
	"math/big"
	"strconv"
	"strings"

	"github.com/hdtx/hdtx/internal/resp/keyspace"
	"github.com/hdtx/hdtx/internal/resp/wire"
)

// Redis adds floats as x86 long doubles, and prints 17 decimals.
const (
	floatPrecision   = 64
	maxFloatExponent = 16384
	minFloatExponent = -16444
	maxFloatText     = 5<<10 - 1
	floatDecimals    = 17
)

// incrementer handles INCR and INCRBY, or DECR and DECRBY.
func incrementer(sign int64) handler {
	return func(s *session, args [][]byte) error {
		delta := int64(1)
		if len(args) > 2 {
			var ok bool
			if delta, ok = wire.ParseInt(args[2]); !ok {
				return errNotInteger
			}
		}
		if sign < 0 && delta == math.MinInt64 {
			return replyError("ERR decrement would overflow")
		}
		e, err := s.load(args[1], keyspace.String)
		if err != nil {
			return err
		}
		if err := s.addInt(e.Value, e.Exists(), sign*delta, errNotInteger); err != nil {
			return err
		}
		return s.store(&e, s.scratch, e.Deadline)
	}
}

func (s *session) incrbyfloat(args [][]byte) error {
	e, err := s.load(args[1], keyspace.String)
	if err != nil {
		return err
	}
	delta := parseFloat(args[2])
	if delta == nil {
		return errNotFloat
	}
	if err := s.addFloat(e.Value, e.Exists(), delta, errNotFloat); err != nil {
		return err
	}
	return s.store(&e, s.scratch, e.Deadline)
}

func (s *session) hincrby(args [][]byte) error {
	delta, ok := wire.ParseInt(args[3])
	if !ok {
		return errNotInteger
	}
	return s.updateField(args, func(value []byte, found bool) error {
		return s.addInt(value, found, delta, "ERR hash value is not an integer")
	})
}

func (s *session) hincrbyfloat(args [][]byte) error {
	delta := parseFloat(args[3])
	if delta == nil {
		return errNotFloat
	}
	if delta.IsInf() {
		return replyError("ERR value is NaN or Infinity")
	}
	return s.updateField(args, func(value []byte, found bool) error {
		return s.addFloat(value, found, delta, "ERR hash value is not a float")
	})
}

// updateField sets a field to what add leaves in scratch.
func (s *session) updateField(args [][]byte, add func(value []byte, found bool) error) error {
	h, err := s.loadHash(args[1])
	if err != nil {
		return err
	}
	if err := add(h.Get(args[2])); err != nil {
		return err
	}
	h.Set(args[2], s.scratch)
	return h.Save()
}

// addInt replies with a sum, and leaves its text in scratch.
func (s *session) addInt(text []byte, found bool, delta int64, malformed replyError) error {
	n, ok := wire.ParseInt(text)
	if found && !ok {
		return malformed
	}
	if delta > 0 && n > math.MaxInt64-delta || delta < 0 && n < math.MinInt64-delta {
		return errOverflow
	}
	s.scratch = strconv.AppendInt(s.scratch[:0], n+delta, 10)
	s.out.Int(n + delta)
	return nil
}

// addFloat is addInt for floats.
func (s *session) addFloat(text []byte, found bool, delta *big.Float, malformed replyError) error {
	sum := new(big.Float).SetPrec(floatPrecision)
	if found {
		if sum = parseFloat(text); sum == nil {
			return malformed
		}
	}
	if sum.IsInf() || delta.IsInf() || sum.Add(sum, delta).MantExp(nil) > maxFloatExponent {
		return errNotFinite
	}
	text = sum.Append(s.scratch[:0], 'f', floatDecimals)
	if s.scratch = bytes.TrimSuffix(bytes.TrimRight(text, "0"), []byte(".")); string(s.scratch) == "-0" {
		s.scratch = s.scratch[1:]
	}
	s.out.Bulk(s.scratch)
	return nil
}

// parseFloat accepts what strtold does, except NaN and values out of range. It returns nil for the rest.
func parseFloat(b []byte) *big.Float {
	if len(b) > maxFloatText {
		return nil
	}
	text, base := strings.ToLower(string(b)), 10
	switch digits := strings.TrimLeft(text, "+-"); {
	case digits == "infinity":
		text = strings.TrimSuffix(text, "inity")
	case strings.HasPrefix(digits, "0x") && !strings.Contains(text, "_"):
		base = 0
	case strings.Contains(text, "p"):
		return nil
	}
	f, _, err := big.ParseFloat(text, base, floatPrecision, big.ToNearestEven)
	if err != nil || f.IsInf() && !strings.HasSuffix(text, "inf") {
		return nil
	}
	if exponent := f.MantExp(nil); exponent > maxFloatExponent || exponent < minFloatExponent {
		return nil
	}
	return f
}
