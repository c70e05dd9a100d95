package resp

import "strings"

type flags uint8

const (
	write    flags = 1 << iota // may write its keys
	readOnly                   // reads keys
	fast
	noAuth  // allowed before AUTH
	control // runs at once inside MULTI
)

// command describes a command to dispatch, to the job that declares its keys, and to COMMAND.
type command struct {
	name  string // "parent|child" for a subcommand
	arity int    // the name included; negative for "at least"
	flags flags
	keyPositions
	// run writes the reply. A command that has keys runs in a transaction, and perhaps more than once.
	run handler

	group       string
	subcommands []*command
}

// keyPositions says which arguments are keys. A lastKey of -1 is the last argument.
type keyPositions struct{ firstKey, lastKey, keyStep int }

var (
	noKeys     = keyPositions{}
	oneKey     = keyPositions{1, 1, 1}
	twoKeys    = keyPositions{1, 2, 1}
	allKeys    = keyPositions{1, -1, 1}
	pairedKeys = keyPositions{1, -1, 2}
)

var (
	commands       []*command
	commandsByName = map[string]*command{}
)

// The table is filled here because COMMAND, which is in it, reads it.
func init() {
	define("string", []row{
		{"get", 2, readOnly | fast, oneKey, (*session).get},
		{"set", -3, write, oneKey, (*session).set},
		{"setnx", 3, write | fast, oneKey, (*session).msetnx},
		{"setex", 4, write, oneKey, setExpiring("setex", inSeconds)},
		{"psetex", 4, write, oneKey, setExpiring("psetex", inMilliseconds)},
		{"getset", 3, write | fast, oneKey, (*session).getset},
		{"getdel", 2, write | fast, oneKey, (*session).getdel},
		{"getex", -2, write | fast, oneKey, (*session).getex},
		{"mget", -2, readOnly | fast, allKeys, (*session).mget},
		{"mset", -3, write, pairedKeys, (*session).mset},
		{"msetnx", -3, write, pairedKeys, (*session).msetnx},
		{"append", 3, write | fast, oneKey, (*session).append},
		{"strlen", 2, readOnly | fast, oneKey, (*session).strlen},
		{"getrange", 4, readOnly, oneKey, (*session).getrange},
		{"substr", 4, readOnly, oneKey, (*session).getrange},
		{"setrange", 4, write, oneKey, (*session).setrange},
		{"incr", 2, write | fast, oneKey, incrementer(+1)},
		{"decr", 2, write | fast, oneKey, incrementer(-1)},
		{"incrby", 3, write | fast, oneKey, incrementer(+1)},
		{"decrby", 3, write | fast, oneKey, incrementer(-1)},
		{"incrbyfloat", 3, write | fast, oneKey, (*session).incrbyfloat},
	})
	define("hash", []row{
		{"hset", -4, write | fast, oneKey, (*session).hset},
		{"hmset", -4, write | fast, oneKey, (*session).hmset},
		{"hsetnx", 4, write | fast, oneKey, onHash((*session).hsetnx)},
		{"hget", 3, readOnly | fast, oneKey, onHash((*session).hget)},
		{"hmget", -3, readOnly | fast, oneKey, onHash((*session).hmget)},
		{"hdel", -3, write | fast, oneKey, onHash((*session).hdel)},
		{"hlen", 2, readOnly | fast, oneKey, onHash((*session).hlen)},
		{"hstrlen", 3, readOnly | fast, oneKey, onHash((*session).hstrlen)},
		{"hexists", 3, readOnly | fast, oneKey, onHash((*session).hexists)},
		{"hkeys", 2, readOnly, oneKey, onHash((*session).hkeys)},
		{"hvals", 2, readOnly, oneKey, onHash((*session).hvals)},
		{"hgetall", 2, readOnly, oneKey, onHash((*session).hgetall)},
		{"hincrby", 4, write | fast, oneKey, (*session).hincrby},
		{"hincrbyfloat", 4, write | fast, oneKey, (*session).hincrbyfloat},
		{"hscan", -3, readOnly, oneKey, (*session).hscan},
	})
	define("generic", []row{
		{"del", -2, write, allKeys, (*session).del},
		{"unlink", -2, write | fast, allKeys, (*session).del},
		{"exists", -2, readOnly | fast, allKeys, (*session).exists},
		{"touch", -2, readOnly | fast, allKeys, (*session).exists},
		{"type", 2, readOnly | fast, oneKey, (*session).typeOf},
		{"rename", 3, write, twoKeys, (*session).rename},
		{"renamenx", 3, write | fast, twoKeys, (*session).renamenx},
		{"copy", -3, write, twoKeys, (*session).copy},
		{"expire", -3, write | fast, oneKey, expirer("expire", inSeconds)},
		{"pexpire", -3, write | fast, oneKey, expirer("pexpire", inMilliseconds)},
		{"expireat", -3, write | fast, oneKey, expirer("expireat", atSecond)},
		{"pexpireat", -3, write | fast, oneKey, expirer("pexpireat", atMillisecond)},
		{"ttl", 2, readOnly | fast, oneKey, deadlineReader(inSeconds)},
		{"pttl", 2, readOnly | fast, oneKey, deadlineReader(inMilliseconds)},
		{"expiretime", 2, readOnly | fast, oneKey, deadlineReader(atSecond)},
		{"pexpiretime", 2, readOnly | fast, oneKey, deadlineReader(atMillisecond)},
		{"persist", 2, write | fast, oneKey, (*session).persist},
		{"scan", -2, readOnly, noKeys, (*session).scan},
		{"keys", 2, readOnly, noKeys, (*session).listKeys},
	})
	define("transactions", []row{
		{"multi", 1, control | fast, noKeys, (*session).begin},
		{"exec", 1, control, noKeys, (*session).exec},
		{"discard", 1, control | fast, noKeys, (*session).discard},
		{"watch", -2, control | fast, allKeys, (*session).watch},
		{"unwatch", 1, fast, noKeys, (*session).unwatch},
	})
	define("connection", []row{
		{"hello", -1, noAuth | fast, noKeys, (*session).hello},
		{"auth", -2, noAuth | fast, noKeys, (*session).auth},
		{"ping", -1, fast, noKeys, (*session).ping},
		{"echo", 2, fast, noKeys, (*session).echo},
		{"select", 2, fast, noKeys, (*session).selectDB},
		{"quit", -1, control | noAuth | fast, noKeys, (*session).quit},
		{"reset", 1, control | noAuth | fast, noKeys, (*session).reset},
		{"client", -2, 0, noKeys, nil},
		{"client|id", 2, 0, noKeys, (*session).clientID},
		{"client|getname", 2, 0, noKeys, (*session).clientGetName},
		{"client|setname", 3, 0, noKeys, (*session).clientSetName},
		{"client|setinfo", 4, 0, noKeys, (*session).clientSetInfo},
		{"client|info", 2, 0, noKeys, (*session).clientInfo},
		{"client|help", 2, 0, noKeys, (*session).help},
	})
	define("server", []row{
		{"dbsize", 1, readOnly | fast, noKeys, (*session).dbsize},
		{"flushall", -1, write, noKeys, (*session).flushAll},
		{"flushdb", -1, write, noKeys, (*session).flushAll},
		{"info", -1, 0, noKeys, (*session).info},
		{"time", 1, fast, noKeys, (*session).time},
		{"config", -2, 0, noKeys, nil},
		{"config|get", -3, 0, noKeys, (*session).configGet},
		{"config|help", 2, 0, noKeys, (*session).help},
		{"command", -1, 0, noKeys, (*session).commandInfo},
		{"command|count", 2, 0, noKeys, (*session).commandCount},
		{"command|info", -2, 0, noKeys, (*session).commandInfo},
		{"command|docs", -2, 0, noKeys, (*session).commandDocs},
		{"command|list", 2, 0, noKeys, (*session).commandList},
		{"command|getkeys", -3, 0, noKeys, (*session).commandGetKeys},
		{"command|help", 2, 0, noKeys, (*session).help},
	})
}

type handler = func(s *session, args [][]byte) error

type row struct {
	name  string
	arity int
	flags flags
	keys  keyPositions
	run   handler
}

func define(group string, rows []row) {
	for _, r := range rows {
		cmd := &command{name: r.name, arity: r.arity, flags: r.flags, keyPositions: r.keys, run: r.run, group: group}
		if parent, _, isChild := strings.Cut(r.name, "|"); isChild {
			commandsByName[parent].subcommands = append(commandsByName[parent].subcommands, cmd)
		} else {
			commands, commandsByName[r.name] = append(commands, cmd), cmd
		}
	}
}

// lookup returns nil for an unknown name.
func lookup(name []byte) *command {
	var folded [16]byte
	if len(name) > len(folded) {
		return nil
	}
	for i, c := range name {
		folded[i] = lower(c)
	}
	return commandsByName[string(folded[:len(name)])]
}

func (c *command) subcommand(name []byte) *command {
	for _, sub := range c.subcommands {
		if equalFold(name, sub.name[len(c.name)+1:]) {
			return sub
		}
	}
	return nil
}

func (c *command) is(f flags) bool { return c.flags&f != 0 }

// keyRange returns the first and last positions that may hold keys, among count arguments.
func (p keyPositions) keyRange(count int) (first, last int) {
	switch {
	case p.firstKey == 0:
		return 1, 0
	case p.lastKey < 0:
		return p.firstKey, count - 1
	}
	return p.firstKey, p.lastKey
}
