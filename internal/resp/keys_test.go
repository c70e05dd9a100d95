package resp

import (
	"encoding/binary"
	"fmt"
	"maps"
	"math/rand/v2"
	"path"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/resp/keyspace"
)

// records returns what the table holds, as a Go client sees it.
func (s testServer) records(t *testing.T) map[string]string {
	records := map[string]string{}
	for record, err := range must(s.db.Table(t.Context(), keyspace.TableName)).All(t.Context()) {
		if err != nil {
			t.Fatal(err)
		}
		records[string(record.Key)] = string(record.Value)
	}
	return records
}

func (s testServer) put(t *testing.T, key, value string) {
	table := must(s.db.Table(t.Context(), keyspace.TableName))
	if err := s.db.Update(t.Context(), func(tx *compute.Tx) error { return tx.Put(table, []byte(key), []byte(value)) }); err != nil {
		t.Fatal(err)
	}
}

// fill sends a command with count pairs, whose first halves are prefix0, prefix1...
func fill(c *conn, command, prefix string, count int) reply {
	args := strings.Fields(command)
	for i := range count {
		args = append(args, prefix+strconv.Itoa(i), "some value "+strconv.Itoa(i))
	}
	return c.do(args...)
}

func TestEncodingIsAsDocumented(t *testing.T) {
	server := startServer(t, Config{})
	c := dial(t, server.address)
	c.check(`set s v;set e v pxat 9000000000000;hset h f vv;set "\xffk" v`, "+OK", "+OK", ":1", "+OK")
	want := map[string]string{
		"s": "\x10v", "e": "\x18" + string(binary.BigEndian.AppendUint64(nil, 9e12)) + "v", "h": "\x11\x01f\x02vv", "\xff\xffk": "\x10v",
	}
	if got := server.records(t); !maps.Equal(got, want) {
		t.Fatalf("got %q, want %q", got, want)
	}
	c.check("watch s", "+OK")
	server.put(t, "s", "\x1041")
	c.check("multi;exec;incr s", "+OK", "*-1", ":42")
}

func TestForeignValues(t *testing.T) {
	server := startServer(t, Config{})
	c := dial(t, server.address)
	const refused = "-" + string(errForeign)
	for _, value := range []string{"", "text", "\x20next version", "\x18short", "\x11", "\x12not a head"} {
		server.put(t, "k", value)
		c.check("get k;mget k;incr k;hset k f v;expire k 1;rename k j", refused, refused, refused, refused, refused, refused)
		c.check("type k;exists k;keys *;ttl k", "+foreign", ":1", "*1[$k]", ":-1")
		if got := server.records(t)["k"]; got != value {
			t.Fatalf("%q became %q", value, got)
		}
		c.check("set k v;get k", "+OK", "$v")
	}
	server.put(t, "k", "\x11\x05f")
	c.check("hgetall k;hset k f v;del k", refused, refused, ":1")
}

func TestExpiryFreesRecords(t *testing.T) {
	first := startServer(t, Config{})
	c := dial(t, first.address)
	fill(c, "hset paged", "f", 500)
	for i := range 300 {
		c.check(fmt.Sprintf("set k%d v px 50", i), "+OK")
	}
	c.check("pexpire paged 50;set kept v;set later v ex 1000", ":1", "+OK", "+OK")
	first.stop()
	// Servers that have seen none of this, and get no command, find it all.
	serveDB(t, first.db, Config{})
	second := serveDB(t, first.db, Config{})
	eventually(t, "two records remain", func() bool { return len(second.records(t)) == 2 })
	dial(t, second.address).check("exists kept later", ":2")
}

func TestWatchSeesExpiry(t *testing.T) {
	c := dial(t, startServer(t, Config{}).address)
	for lifetime := 20 * time.Millisecond; ; lifetime *= 2 {
		c.check(fmt.Sprintf("set k v px %d;watch k", lifetime.Milliseconds()), "+OK", "+OK")
		if c.do("exists", "k").text == "1" {
			time.Sleep(lifetime + 2*time.Millisecond)
			break
		}
		c.check("unwatch", "+OK")
	}
	c.check("multi;ping;exec", "+OK", "+QUEUED", "*-1")
}

func TestLargeHash(t *testing.T) {
	server := startServer(t, Config{})
	c := dial(t, server.address)
	random := rand.New(rand.NewPCG(1, 1))
	model := map[string]string{}
	for range 150 {
		set, remove := []string{"hset", "h"}, []string{"hdel", "h"}
		before := len(model)
		for range 40 {
			field, value := strconv.Itoa(random.IntN(5000)), strings.Repeat("v", random.IntN(100))
			set, model[field] = append(set, field, value), value
		}
		added, before := len(model)-before, len(model)
		for range 10 {
			remove = append(remove, strconv.Itoa(random.IntN(5000)))
			delete(model, remove[len(remove)-1])
		}
		c.write(encode(set, remove))
		c.expect(fmt.Sprint(":", added), fmt.Sprint(":", before-len(model)))
	}

	before := server.records(t)
	c.check("hset h one more", ":1")
	model["one"] = "more"
	written := 0
	for key, value := range server.records(t) {
		if before[key] != value {
			written += len(value)
		}
	}
	if len(before) < 50 || written > 16<<10 {
		t.Fatalf("one HSET wrote %d bytes of a hash in %d records", written, len(before))
	}

	c.check("copy h twin;rename h moved;dbsize", ":1", "+OK", ":2")
	scanned := map[string]string{}
	for cursor, steps := "", 0; cursor != "0"; steps++ {
		r := c.do("hscan", "moved", max(cursor, "0"), "count", "100")
		cursor = r.items[0].text
		maps.Copy(scanned, pairsOf(r.items[1]))
		fill(c, "hset moved", fmt.Sprintf("new%d-", steps), 30) // splits pages under the scan
	}
	maps.DeleteFunc(scanned, func(field, _ string) bool { return strings.HasPrefix(field, "new") })
	if all := pairsOf(c.do("hgetall", "twin")); !maps.Equal(all, model) || !maps.Equal(scanned, model) {
		t.Fatalf("HGETALL gave %d fields and HSCAN %d, of %d", len(all), len(scanned), len(model))
	}

	remove := []string{"hdel", "twin"}
	for field := range model {
		remove = append(remove, field)
	}
	c.write(encode(remove))
	c.check("set moved v", fmt.Sprint(":", len(model)), "+OK")
	eventually(t, "every page is freed", func() bool { return len(server.records(t)) == 1 })
}

func pairsOf(r reply) map[string]string {
	pairs := map[string]string{}
	for i := 0; i < len(r.items); i += 2 {
		pairs[r.items[i].text] = r.items[i+1].text
	}
	return pairs
}

func TestScan(t *testing.T) {
	c := dial(t, startServer(t, Config{}).address)
	fill(c, "mset", "k", 500)
	fill(c, "hset k1hash", "f", 500)
	c.check("set k1gone v pxat 1", "+OK")
	for options, want := range map[string]int{"": 501, "match k1* count 50": 112, "type HASH count 1000": 1} {
		seen := 0
		for cursor := ""; cursor != "0"; {
			r := c.do(append([]string{"scan", max(cursor, "0")}, strings.Fields(options)...)...)
			cursor, seen = r.items[0].text, seen+len(r.items[1].items)
		}
		if seen != want {
			t.Errorf("SCAN %s gave %d keys, want %d", options, seen, want)
		}
	}
	c.check("multi;scan 0 match k49;exec", "+OK", "+QUEUED", "*1[*2[$0 *1[$k49]]]")
	c.check("scan 18446744073709551615;scan 12345", "-ERR cursor...", "*2[...")
}

func TestFlushOfManyKeysReplacesTheTable(t *testing.T) {
	first := startServer(t, Config{})
	a, b := dial(t, first.address), dial(t, serveDB(t, first.db, Config{}).address)
	fill(a, "mset", "k", 1500)
	old := first.space.Table()
	b.check("watch k1;dbsize", "+OK", ":1500")
	a.check("flushall;set new 1", "+OK", "+OK")
	if first.space.Table() == old {
		t.Fatal("the table was not dropped")
	}
	b.check("multi;set k1 x;exec;incr new;keys *", "+OK", "+QUEUED", "*-1", ":2", "*1[$new]")
}

// FuzzGlob compares with path.Match, where the two languages agree.
func FuzzGlob(f *testing.F) {
	f.Add("a*[b-d]?\\*", "axxcz*")
	f.Add("[^a]*b*b", "cbab")
	f.Add(strings.Repeat("a*", 50)+"b", strings.Repeat("a", 100))
	f.Fuzz(func(t *testing.T, pattern, name string) {
		got := matchGlob([]byte(pattern), []byte(name))
		want, err := path.Match(pattern, name)
		exotic := strings.ContainsFunc(pattern+name, func(r rune) bool { return r > '~' || r == '/' })
		for i := 1; i < len(pattern)-1; i++ {
			exotic = exotic || pattern[i] == '-' && (pattern[i-1] > pattern[i+1] || strings.Contains(pattern, `\`))
		}
		if err == nil && !exotic && name != "" && got != want {
			t.Fatalf("matchGlob(%q, %q) = %t", pattern, name, got)
		}
	})
}
