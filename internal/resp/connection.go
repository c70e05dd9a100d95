package resp

import (
	"crypto/sha256"
	"crypto/subtle"
	"fmt"
	"slices"

	"github.com/hdtx/hdtx/internal/resp/wire"
)

const (
	// redisVersion is the release whose replies these are. Clients choose features by it.
	redisVersion = "7.0.15"
	defaultUser  = "default"
	maxLabelSize = 1 << 10
)

func (s *session) ping(args [][]byte) error {
	switch len(args) {
	case 1:
		s.out.Status("PONG")
		return nil
	case 2:
		return s.echo(args)
	}
	return errArity("ping")
}

func (s *session) echo(args [][]byte) error {
	s.out.Bulk(args[1])
	return nil
}

func (s *session) selectDB(args [][]byte) error {
	s.out.Status("OK")
	return checkDatabase(args[1])
}

func (s *session) quit([][]byte) error {
	s.closing = true
	return s.ok()
}

func (s *session) reset([][]byte) error {
	s.multi.reset()
	s.client, s.out.RESP3 = client{}, false
	s.setAuthenticated(s.server.config.Password == "")
	s.out.Status("RESET")
	return nil
}

func (s *session) auth(args [][]byte) error {
	s.out.Status("OK")
	switch {
	case len(args) > 3:
		return errSyntax
	case len(args) == 3:
		return s.logIn(args[1], args[2])
	case s.server.config.Password == "":
		return replyError("ERR AUTH <password> called without any password configured for the default user. " +
			"Are you sure your configuration is correct?")
	}
	return s.logIn([]byte(defaultUser), args[1])
}

// logIn compares digests, so that its time tells nothing of the password, not even its length.
func (s *session) logIn(user, password []byte) error {
	digest := sha256.Sum256(password)
	correct := subtle.ConstantTimeCompare(digest[:], s.server.password[:]) == 1
	if string(user) != defaultUser || !correct && s.server.config.Password != "" {
		return replyError("WRONGPASS invalid username-password pair or user is disabled.")
	}
	s.setAuthenticated(true)
	return nil
}

func (s *session) protocol() int64 {
	if s.out.RESP3 {
		return 3
	}
	return 2
}

func (s *session) hello(args [][]byte) error {
	version := s.protocol()
	if len(args) > 1 {
		var ok bool
		if version, ok = wire.ParseInt(args[1]); !ok {
			return replyError("ERR Protocol version is not an integer or out of range")
		}
		if version != 2 && version != 3 {
			return replyError("NOPROTO unsupported protocol version")
		}
	}
	var credentials [][]byte
	name := s.client.name
	for options := args[min(2, len(args)):]; len(options) > 0; {
		switch {
		case equalFold(options[0], "auth") && len(options) > 2:
			credentials, options = options[1:3], options[3:]
		case equalFold(options[0], "setname") && len(options) > 1:
			if err := setLabel(&name, "Client names", options[1]); err != nil {
				return err
			}
			options = options[2:]
		default:
			return errorf("Syntax error in HELLO option '%s'", clip(options[0], maxQuoted))
		}
	}
	if credentials != nil {
		if err := s.logIn(credentials[0], credentials[1]); err != nil {
			return err
		}
	}
	if !s.client.authenticated {
		return replyError("NOAUTH HELLO must be called with the client already authenticated, otherwise the " +
			"HELLO AUTH <user> <pass> option can be used to authenticate the client and select the RESP protocol " +
			"version at the same time")
	}
	s.client.name, s.out.RESP3 = name, version == 3
	s.out.Map(7)
	s.strings("server", "redis", "version", redisVersion, "proto")
	s.out.Int(version)
	s.strings("id")
	s.out.Int(s.id)
	s.strings("mode", "standalone", "role", "master", "modules")
	s.out.Array(0)
	return nil
}

func (s *session) strings(items ...string) {
	for _, item := range items {
		s.out.String(item)
	}
}

// setLabel stores a name that CLIENT INFO can print as one word.
func setLabel(label *string, what string, value []byte) error {
	if slices.ContainsFunc(value, func(c byte) bool { return c < '!' || c > '~' }) {
		return errorf("%s cannot contain spaces, newlines or special characters.", what)
	}
	if len(value) > maxLabelSize {
		return errorf("%s cannot be longer than %d bytes.", what, maxLabelSize)
	}
	*label = string(value)
	return nil
}

func (s *session) clientID([][]byte) error {
	s.out.Int(s.id)
	return nil
}

func (s *session) clientGetName([][]byte) error {
	s.bulkOrNull([]byte(s.client.name), s.client.name != "")
	return nil
}

func (s *session) clientSetName(args [][]byte) error {
	s.out.Status("OK")
	return setLabel(&s.client.name, "Client names", args[2])
}

func (s *session) clientSetInfo(args [][]byte) error {
	s.out.Status("OK")
	switch {
	case equalFold(args[2], "lib-name"):
		return setLabel(&s.client.library, "lib-name", args[3])
	case equalFold(args[2], "lib-ver"):
		return setLabel(&s.client.release, "lib-ver", args[3])
	}
	return errorf("Unrecognized option '%s'", clip(args[2], maxQuoted))
}

func (s *session) clientInfo([][]byte) error {
	s.out.Text(fmt.Sprintf("id=%d addr=%s laddr=%s name=%s db=0 user=%s resp=%d lib-name=%s lib-ver=%s\n",
		s.id, s.sock.RemoteAddr(), s.sock.LocalAddr(), s.client.name, defaultUser, s.protocol(),
		s.client.library, s.client.release))
	return nil
}
