package resp

import (
	"errors"
	"fmt"

	"go.uber.org/zap"

	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/resp/keyspace"
	"github.com/hdtx/hdtx/internal/resp/wire"
)

// replyError is a command's own failure, with its code. The command has written nothing, and
// the other commands of its transaction carry on.
type replyError string

func (e replyError) Error() string { return string(e) }

const (
	errSyntax     replyError = "ERR syntax error"
	errWrongType  replyError = "WRONGTYPE Operation against a key holding the wrong kind of value"
	errNotInteger replyError = "ERR value is not an integer or out of range"
	errNotFloat   replyError = "ERR value is not a valid float"
	errOverflow   replyError = "ERR increment or decrement would overflow"
	errNotFinite  replyError = "ERR increment would produce NaN or Infinity"
	errNoDatabase replyError = "ERR DB index is out of range"
	errTooLong    replyError = "ERR string exceeds maximum allowed size (proto-max-bulk-len)"
	errForeign    replyError = "WRONGTYPE Operation against a key whose value was not written in the Redis port's encoding"
)

var errReplyTooLarge = fmt.Errorf("%w: a reply may hold %d MiB", compute.ErrTooLarge, wire.MaxReplySize>>20)

func errorf(format string, args ...any) replyError {
	return replyError("ERR " + fmt.Sprintf(format, args...))
}

func errArity(name string) replyError {
	return errorf("wrong number of arguments for '%s' command", name)
}

func asReply(err error) (replyError, bool) {
	if errors.Is(err, keyspace.ErrForeign) {
		return errForeign, true
	}
	return errors.AsType[replyError](err)
}

// fail answers a command whose transaction failed. No client resends on any of these codes.
func (s *session) fail(err error) {
	switch {
	case errors.Is(err, compute.ErrUnknownOutcome):
		s.out.Error("UNKNOWNOUTCOME The command may or may not have taken effect: " + err.Error())
	case errors.Is(err, compute.ErrFull):
		s.out.Error("OOM command not allowed: " + err.Error())
	case errors.Is(err, compute.ErrUnavailable), errors.Is(err, compute.ErrClosed):
		s.out.Error("UNAVAILABLE The command had no effect: " + err.Error())
	case errors.Is(err, compute.ErrCorrupt):
		s.server.config.Logger.Error("a command met corrupt data", zap.Error(err))
		fallthrough
	default:
		s.out.Error("ERR " + err.Error())
	}
}
