package resp

import (
	"bytes"
	"slices"
	"strings"
)

// commandsNamed returns the commands that COMMAND's subcommand names, with nil for an unknown one, or all.
func commandsNamed(args [][]byte) []*command {
	if len(args) <= 2 {
		return slices.Clone(commands)
	}
	var named []*command
	for _, name := range args[2:] {
		parent, child, isChild := bytes.Cut(name, []byte("|"))
		cmd := lookup(parent)
		if cmd != nil && isChild {
			cmd = cmd.subcommand(child)
		}
		named = append(named, cmd)
	}
	return named
}

func (s *session) commandInfo(args [][]byte) error {
	s.describe(commandsNamed(args))
	return nil
}

func (s *session) describe(list []*command) {
	s.out.Array(len(list))
	for _, cmd := range list {
		if cmd == nil || s.out.Overflowed() {
			s.out.Null()
			continue
		}
		s.out.Array(10)
		s.out.String(cmd.name)
		s.out.Int(int64(cmd.arity))
		var names []string
		for bit, name := range []string{"write", "readonly", "fast", "no_auth"} {
			if cmd.is(1 << bit) {
				names = append(names, name)
			}
		}
		s.out.Set(len(names))
		for _, name := range names {
			s.out.Status(name)
		}
		s.out.Int(int64(cmd.firstKey))
		s.out.Int(int64(cmd.lastKey))
		s.out.Int(int64(cmd.keyStep))
		s.out.Set(0) // ACL categories
		s.out.Set(0) // tips
		s.out.Set(0) // key specifications, which the positions make needless
		s.describe(cmd.subcommands)
	}
}

func (s *session) commandDocs(args [][]byte) error {
	s.document(slices.DeleteFunc(commandsNamed(args), func(cmd *command) bool { return cmd == nil }))
	return nil
}

func (s *session) document(list []*command) {
	s.out.Map(len(list))
	for _, cmd := range list {
		if s.out.Overflowed() {
			return
		}
		s.out.String(cmd.name)
		s.out.Map(2 + min(len(cmd.subcommands), 1))
		s.strings("summary", "See https://redis.io/commands/"+strings.ReplaceAll(cmd.name, "|", "-"), "group", cmd.group)
		if len(cmd.subcommands) > 0 {
			s.out.String("subcommands")
			s.document(cmd.subcommands)
		}
	}
}

func (s *session) commandCount([][]byte) error {
	s.out.Int(int64(len(commands)))
	return nil
}

func (s *session) commandList([][]byte) error {
	var names []string
	for _, cmd := range commands {
		names = append(names, cmd.name)
		for _, sub := range cmd.subcommands {
			names = append(names, sub.name)
		}
	}
	s.out.Array(len(names))
	s.strings(names...)
	return nil
}

func (s *session) commandGetKeys(args [][]byte) error {
	args = args[2:]
	cmd, refusal := commandFor(args)
	switch {
	case cmd == nil:
		return replyError("ERR Invalid command specified")
	case cmd.firstKey == 0:
		return replyError("ERR The command has no key arguments")
	case refusal != "":
		return replyError("ERR Invalid number of arguments specified for command")
	}
	first, last := cmd.keyRange(len(args))
	s.out.Array((last-first)/cmd.keyStep + 1)
	for i := first; i <= last; i += cmd.keyStep {
		s.out.Bulk(args[i])
	}
	return nil
}

func (s *session) help(args [][]byte) error {
	parent := lookup(args[0])
	s.out.Array(1 + len(parent.subcommands))
	s.out.Status(strings.ToUpper(parent.name) + " <subcommand> [<arg> ...]. Subcommands are:")
	for _, sub := range parent.subcommands {
		s.out.Status(strings.ToUpper(sub.name[len(parent.name)+1:]))
	}
	return nil
}
