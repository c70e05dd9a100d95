package resp

import (
	"bytes"
	"fmt"
	"strings"

	"go.uber.org/zap"

	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/resp/keyspace"
)

// maxQuoted is how much of a client's text an error repeats.
const maxQuoted = 128

// call is a command with its arguments, the first of which is its name.
type call struct {
	*command
	args [][]byte
}

// dispatch runs a request, or adds it to the batch or to the open transaction.
func (s *session) dispatch(args [][]byte) {
	cmd, refusal := s.resolve(args)
	c := call{cmd, args}
	if refusal == "" && cmd.firstKey > 0 && !cmd.is(control) && !s.multi.open {
		s.addToBatch(c)
		return
	}
	s.runBatch()
	switch {
	case cmd == nil && (equalFold(args[0], "post") || equalFold(args[0], "host:")):
		// A web page can make a browser send commands to loopback, in the body of an HTTP request.
		s.server.config.Logger.Warn("closed a connection that spoke HTTP", zap.Stringer("client", s.sock.RemoteAddr()))
		s.closing = true
	case refusal != "":
		s.refuse(cmd, refusal)
	case s.multi.open && !cmd.is(control):
		s.enqueue(c)
	default:
		mark := s.out.Len()
		if err := s.execute(c); err != nil {
			s.out.Truncate(mark)
			s.fail(err)
		}
	}
}

// resolve finds a request's command, and the reason if it cannot be run.
func (s *session) resolve(args [][]byte) (*command, replyError) {
	cmd, refusal := commandFor(args)
	if refusal != "" {
		return cmd, refusal
	}
	if !s.client.authenticated && !cmd.is(noAuth) {
		return cmd, "NOAUTH Authentication required."
	}
	first, last := cmd.keyRange(len(args))
	for i := first; i <= last; i += cmd.keyStep {
		if len(args[i]) >= compute.MaxKeySize && len(keyspace.RecordKey(args[i])) > compute.MaxKeySize {
			return cmd, errorf("key exceeds maximum allowed size (%d bytes)", compute.MaxKeySize)
		}
	}
	return cmd, ""
}

// commandFor finds a request's command or subcommand, and checks the number of arguments.
func commandFor(args [][]byte) (*command, replyError) {
	cmd := lookup(args[0])
	if cmd == nil {
		var quoted []byte
		for _, arg := range args[1:] {
			if len(quoted) >= maxQuoted {
				break
			}
			quoted = fmt.Appendf(quoted, "'%s' ", clip(arg, maxQuoted-len(quoted)))
		}
		return nil, errorf("unknown command '%s', with args beginning with: %s", clip(args[0], maxQuoted), quoted)
	}
	if len(cmd.subcommands) > 0 && len(args) > 1 {
		sub := cmd.subcommand(args[1])
		if sub == nil {
			return nil, errorf("unknown subcommand '%s'. Try %s HELP.", clip(args[1], maxQuoted), strings.ToUpper(cmd.name))
		}
		cmd = sub
	}
	if len(args) != cmd.arity && (cmd.arity > 0 || len(args) < -cmd.arity) {
		return cmd, errArity(cmd.name)
	}
	return cmd, ""
}

// clip shortens text for an error as Redis does: to a limit, or to its first NUL.
func clip(text []byte, limit int) []byte {
	text, _, _ = bytes.Cut(text[:min(len(text), limit)], []byte{0})
	return text
}

// execute runs a command and writes its reply, which may be an error. It returns only those
// errors that must roll the transaction back.
func (s *session) execute(c call) error {
	mark := s.out.Len()
	err := c.run(s, c.args)
	if err == nil {
		if s.out.Overflowed() {
			return errReplyTooLarge
		}
		return nil
	}
	if text, ok := asReply(err); ok {
		s.out.Truncate(mark)
		s.out.Error(string(text))
		return nil
	}
	return err
}

// equalFold compares an argument with a word in lower case.
func equalFold(arg []byte, word string) bool {
	if len(arg) != len(word) {
		return false
	}
	for i, c := range arg {
		if lower(c) != word[i] {
			return false
		}
	}
	return true
}

func lower(c byte) byte {
	if 'A' <= c && c <= 'Z' {
		return c + 'a' - 'A'
	}
	return c
}
