package resp

import (
	"fmt"
	"math/rand/v2"
	"net"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
)

// startRedis runs the reference server, and returns a function that connects to it.
func startRedis(t *testing.T, args ...string) func() *conn {
	needProgram(t, "redis-server")
	if referenceVersion() < 700 {
		t.Skip("redis-server is not Redis 7.0 or later")
	}
	dir := t.TempDir()
	socket := filepath.Join(dir, "s")
	cmd := exec.Command("redis-server", append([]string{
		"--port", "0", "--unixsocket", socket, "--dir", dir, "--save", "", "--databases", "1"}, args...)...)
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	return func() *conn {
		var c net.Conn
		eventually(t, "redis-server listens", func() bool {
			c, _ = net.Dial("unix", socket)
			return c != nil
		})
		return wrap(t, c)
	}
}

// twin is a connection to each server.
type twin struct {
	ours, theirs *conn
	queued       [][]string
}

// compare sends one pipeline to both servers, and describes the first difference in their replies.
func (w *twin) compare(requests ...[]string) error {
	requests = slices.DeleteFunc(slices.Clone(requests), actsDifferently)
	if at := 1 + slices.IndexFunc(requests[min(1, len(requests)):], mustLeadPipeline); at > 0 {
		if err := w.compare(requests[:at]...); err != nil {
			return err
		}
		return w.compare(requests[at:]...)
	}
	w.ours.write(encode(requests...))
	w.theirs.write(encode(requests...))
	for _, request := range requests {
		got, want := w.ours.read(), w.theirs.read()
		if !w.same(request, got, want) {
			return fmt.Errorf("%.80q after queueing %.80q:\n got %.500q\nwant %.500q", request, w.queued, got, want)
		}
		if want.String() == "+QUEUED" {
			w.queued = append(w.queued, request)
		} else if want.String() == "+OK" && strings.EqualFold(request[0], "multi") {
			w.queued = nil
		}
	}
	return nil
}

// same allows for what Redis leaves open: the order of keys and fields, the time of day, a connection's id,
// the server's version and modules.
func (w *twin) same(request []string, got, want reply) bool {
	if want = asRedis70(want); got.kind != want.kind || len(got.items) != len(want.items) {
		return false
	}
	switch name := strings.ToLower(request[0]); {
	case name == "exec" && want.items != nil:
		for i := range want.items {
			if !w.same(w.queued[i], got.items[i], want.items[i]) {
				return false
			}
		}
		return true
	case name == "keys" || name == "hkeys" || name == "hvals":
		return slices.Equal(sortedGroups(got, 1), sortedGroups(want, 1)) && got.text == want.text
	case name == "hgetall":
		return slices.Equal(sortedGroups(got, 2), sortedGroups(want, 2)) && got.text == want.text
	case name == "hello" && want.items != nil:
		got.items[3], got.items[7], got.items[13] = want.items[3], want.items[7], want.items[13]
	case want.kind == ':' && want.text[0] != '-' && (strings.HasSuffix(name, "ttl") || strings.HasSuffix(name, "expiretime")):
		slack := int64(patience / time.Second)
		if name[0] == 'p' {
			slack *= 1000
		}
		difference := must(strconv.ParseInt(got.text, 10, 64)) - must(strconv.ParseInt(want.text, 10, 64))
		return max(difference, -difference) <= slack
	}
	return got.String() == want.String()
}

func sortedGroups(r reply, size int) (groups []string) {
	for group := range slices.Chunk(r.items, size) {
		groups = append(groups, fmt.Sprint(group))
	}
	slices.Sort(groups)
	return groups
}

// templates are commands to draw from. A word that is in generator.word stands for a random one of its class.
var templates = strings.Split(`get K;get K;set K V;set K N;set K V OPT;set K V OPT OPT;set K V OPT ex SEC;set K V px MS OPT;`+
	`set K V exat AT;set K V pxat ATMS;set K V ex SEC px MS;set K V ex SEC EX SEC;setnx K V;setex K SEC V;psetex K MS V;`+
	`getset K V;getdel K;getex K;getex K OPT;getex K ex SEC;getex K pxat ATMS;getex K exat 1;getex K persist ex SEC;`+
	`mget K K K;mset K V K N;msetnx K V K V;append K V;strlen K;getrange K N N;substr K I I;getrange K I I;setrange K I V;`+
	`incr K;decr K;incrby K N;decrby K N;incrbyfloat K R;incrbyfloat K R;`+
	`hset K F V;hset K F N F V;hset K F BIG F BIG F BIG;hmset K F V F R;hsetnx K F V;hget K F;hmget K F F;hdel K F F;hdel K F F F F F;`+
	`hlen K;hstrlen K F;hexists K F;hkeys K;hvals K;hgetall K;hincrby K F N;hincrbyfloat K F R;hscan K x;hscan K 0 count 0;`+
	`del K K;unlink K;exists K K K;touch K K;type K;rename K K;renamenx K K;copy K K;copy K K OPT;copy K K db N replace;`+
	`expire K SEC;expire K SEC COND;pexpire K MS COND COND;expireat K AT COND;pexpireat K ATMS;expire K -1 COND;pexpireat K 1;`+
	`ttl K;pttl K;expiretime K;pexpiretime K;persist K;keys GLOB;keys *;dbsize;scan x;scan 0 count 0;scan 0 count x match;`+
	`multi;multi;multi;exec;exec;exec;exec;exec;exec;discard;watch K;watch K K;watch K;unwatch;`+
	`ping;ping V;echo V;select N;client setname V;client getname;client V;config get databases;V V V`, ";")

type generator struct {
	*rand.Rand
	lifetimes int
}

func (g *generator) pick(words ...string) string { return words[g.IntN(len(words))] }

func (g *generator) word(class string) string {
	switch class {
	case "K":
		return g.pick("a", "b", "c", "ab", "", "\xff", "\xffp\x00")
	case "F":
		return g.pick("f", "g", "h", "i", "j", "")
	case "V":
		return g.pick("", "x", "hello", "a b\r\n", "\x00\x10", "12", "1.5", strings.Repeat("v", 130))
	case "BIG":
		return strings.Repeat(g.pick("p", "q"), g.IntN(3000))
	case "I":
		return strconv.Itoa(g.IntN(20) - 8)
	case "N":
		return g.pick("0", "0", "1", "-1", "7", "-20", "007", "+1", "1 ", "", "x", "9223372036854775807", "-9223372036854775808")
	case "R":
		return g.pick("0.1", "-0.1", "3", "1e3", "5.0E-7", ".5", "2.", "-0", "1e30", "0x1.8p1", "inf", "-Infinity", "nan", " 1",
			"1_0", "1e5000", "1e-5000", "1p2", "")
	case "OPT":
		return g.pick("nx", "XX", "get", "keepttl", "persist", "replace", "ex")
	case "COND":
		return g.pick("nx", "xx", "GT", "lt", "gt", "LT", "zz")
	case "GLOB":
		var pattern string
		for range g.IntN(5) {
			pattern += g.pick("*", "*", "?", "a", "b", "[", "]", "[a-b]", "[^a]", "[c-a]", `\`, "^")
		}
		return pattern
	case "SEC", "MS", "AT", "ATMS":
		if g.IntN(8) == 0 {
			return g.pick("0", "-5", "x", "9223372036854775807", "-9223372036854775808")
		}
		// Lifetimes are far apart, so that no comparison of two depends on the clock.
		g.lifetimes++
		seconds := (g.IntN(50)*10_000 + g.lifetimes) * 1000
		if strings.HasPrefix(class, "AT") {
			seconds += 1 << 33
		}
		if strings.HasSuffix(class, "MS") {
			seconds *= 1000
		}
		return strconv.Itoa(seconds)
	}
	return class
}

func (g *generator) request() []string {
	if g.IntN(200) == 0 {
		return strings.Fields(g.pick("flushall", "flushdb async", "flushall x", "flushall sync sync"))
	}
	request := strings.Fields(g.pick(templates...))
	for i, class := range request {
		request[i] = g.word(class)
	}
	switch g.IntN(60) {
	case 0:
		request = request[:max(len(request)-1, 1)]
	case 1:
		request = append(request, "extra")
	case 2:
		request[0] = strings.ToUpper(request[0])
	}
	return request
}

func TestRandomCommandsMatchRedis(t *testing.T) {
	dialRedis, server := startRedis(t), startServer(t, Config{})
	for seed := range uint64(6) {
		g := generator{Rand: rand.New(rand.NewPCG(seed, 0))}
		var twins [2]twin
		for i := range twins {
			twins[i] = twin{ours: dial(t, server.address), theirs: dialRedis()}
			if err := twins[i].compare([]string{"hello", strconv.Itoa(2 + int(seed%2))}, []string{"flushall"}); err != nil {
				t.Fatal(err)
			}
		}
		for step := range 800 {
			pipeline := make([][]string, 1+g.IntN(8))
			for i := range pipeline {
				pipeline[i] = g.request()
			}
			if err := twins[g.IntN(2)].compare(pipeline...); err != nil {
				t.Fatalf("seed %d, step %d: %v", seed, step, err)
			}
		}
	}
}

func TestComparisonSeesADifference(t *testing.T) {
	w := twin{ours: dial(t, startServer(t, Config{}).address), theirs: startRedis(t)()}
	w.ours.check("set s 1 ex 1000;hset h f 1 g 2", "+OK", ":2")
	w.theirs.check("set s 2 ex 2000;hset h f 2 g 1;set other 1", "+OK", ":2", "+OK")
	for _, script := range []string{"get s", "ttl s", "hgetall h", "keys *", "multi;get s;exec"} {
		if w.compare(requestsOf(script)...) == nil {
			t.Errorf("%s: no difference was seen", script)
		}
	}
}

func requestsOf(script string) (requests [][]string) {
	for line := range strings.SplitSeq(script, ";") {
		if words := strings.Fields(line); len(words) > 0 {
			requests = append(requests, words)
		}
	}
	return requests
}

// Every state of a watched key, against every kind of change by a second connection.
func TestWatchMatchesRedis(t *testing.T) {
	dialRedis, server := startRedis(t), startServer(t, Config{})
	watcher := twin{ours: dial(t, server.address), theirs: dialRedis()}
	other := twin{ours: dial(t, server.address), theirs: dialRedis()}
	large := "hset k f 1 g " + strings.Repeat("x", 3000) + " h " + strings.Repeat("y", 3000)
	for _, protocol := range []string{"2", "3"} {
		for _, state := range []string{"", "set k 1", "set k 1 ex 1000", "hset k f 1", large, "set k 1 pxat 1"} {
			for _, change := range []string{
				"", "get k", "set k 1", "set k 1 nx", "set k 1 xx", "del k", "set k 2;del k", "incr k", "hset k f 1", "hdel k f",
				"hdel k none", "hsetnx k f 2", "expire k 500", "expire k -1", "persist k", "getex k persist", "rename k j",
				"rename k k", "set j 1;rename j k", "copy k j", "set j 1;copy j k", "set j 1", "set j 1;del j", "flushall",
				"set k 3;flushall", "multi;flushall;exec", "multi;set k 1;discard",
			} {
				for _, step := range []struct {
					twin   *twin
					script string
				}{
					{&other, "flushall;" + state},
					{&watcher, "hello " + protocol + ";watch k"},
					{&other, change},
					{&watcher, "watch k;multi;incr done;exec;get done"},
				} {
					if err := step.twin.compare(requestsOf(step.script)...); err != nil {
						t.Fatalf("state %.30q, change %q: %v", state, change, err)
					}
				}
			}
		}
	}
}

func TestScriptsMatchRedis(t *testing.T) {
	for _, c := range []struct{ password, script string }{
		{"", "set s x;multi;set a 1;incr s;set b 1;exec;mget a b"},
		{"", "multi;set a 1;nosuch 1 2;exec;get a;multi;get;exec;multi;exec x;exec;multi;multi;watch a;exec"},
		{"", "watch a;set a 1;multi;exec;watch a;unwatch;set a 2;multi;exec;watch a;set a 3;multi;unwatch;exec"},
		{"", "mset a 1 b 2;multi;dbsize;set c 3;keys *;flushall;dbsize;set d 4;keys *;exec;keys *"},
		{"", "multi;get a;hello 3;get a;client setname n;exec;client getname;multi;reset;exec;get a;client getname"},
		{"", "hello;hello 1;hello x;hello 3 x;hello 3 setname n;client getname;hello 2 auth default any;auth x;auth a b;auth a b c"},
		{"", "hset h a 1 b 2 ab 3;hscan h 0;hscan h 0 match a*;hscan h 0 type x;hscan none 0 x;set s 1;hscan s 0"},
		{"", "command getkeys mset a 1 b 2;command getkeys ping x;command getkeys nosuch x;command getkeys get a b;command x;" +
			"command info nosuch;config;config get;config get nosuch;config get SAV*;client;client id x;select 4294967296"},
		{"", "set f 1e4932;incrbyfloat f 1e4932;incrbyfloat g 0.1;incrbyfloat g 0.2;incrbyfloat g 1e-20;incrbyfloat g -0.3"},
		{"secret", "get a;nosuch;get;multi;exec;hello 3;auth wrong;auth other secret;hello 3 auth default wrong;ping;" +
			"auth secret;ping;auth wrong;ping;reset;ping;hello 3 auth default secret;get a;quit"},
	} {
		w := twin{
			ours:   dial(t, startServer(t, Config{Password: c.password}).address),
			theirs: startRedis(t, "--requirepass", c.password)(),
		}
		if err := w.compare(requestsOf(c.script)...); err != nil {
			t.Error(err)
		}
	}
}

func TestCommandTableMatchesRedis(t *testing.T) {
	ours, theirs := dial(t, startServer(t, Config{}).address), startRedis(t)()
	for _, name := range ours.do("command", "list").items {
		if name.text == "client|setinfo" { // from Redis 7.2
			continue
		}
		got, want := ours.do("command", "info", name.text).items[0].items, theirs.do("command", "info", name.text).items[0].items
		for _, flag := range got[2].items {
			if !slices.Contains(sortedGroups(want[2], 1), fmt.Sprint([]reply{flag})) {
				t.Errorf("%s: Redis has no flag %s", name.text, flag)
			}
		}
		// Redis gives the arity of these two more loosely, and checks later.
		if name.text == "command|list" || name.text == "command|getkeys" {
			continue
		}
		if got[2] = want[2]; len(got) != len(want) || fmt.Sprint(got[:6]) != fmt.Sprint(want[:6]) {
			t.Errorf("got %v, want %v", got[:6], want[:6])
		}
	}
}
