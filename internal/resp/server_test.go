package resp

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strconv"
	"strings"
	"testing"

	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/resp/keyspace"
)

func TestOnlyLoopbackGoesWithoutAPassword(t *testing.T) {
	for _, address := range []string{":0", "0.0.0.0:0", "[::]:0"} {
		if server, err := Listen(Config{Address: address}); !errors.Is(err, ErrPasswordRequired) {
			t.Errorf("%s: got %v, %v", address, server, err)
		}
	}
}

func TestTLS(t *testing.T) {
	donor := httptest.NewTLSServer(nil) // for its certificate
	defer donor.Close()
	server := startServer(t, Config{Password: "secret", TLS: &tls.Config{Certificates: donor.TLS.Certificates}})
	c := wrap(t, must(tls.Dial("tcp", server.address, donor.Client().Transport.(*http.Transport).TLSClientConfig)))
	c.check("get k;auth secret", "-NOAUTH...", "+OK")
	value := strings.Repeat("v", 1<<20)
	c.write(encode([]string{"set", "k", value}, []string{"get", "k"}, []string{"quit"}))
	c.expect("+OK", "$"+value, "+OK")
	c.expectEnd()

	plain := dial(t, server.address)
	plain.write([]byte("auth secret\r\n"))
	if answer, _ := io.ReadAll(plain.in); bytes.Contains(answer, []byte("OK")) {
		t.Fatalf("a client without TLS got %q", answer)
	}
}

func TestConnectionLimit(t *testing.T) {
	server := startServer(t, Config{MaxClients: 1})
	first := dial(t, server.address)
	first.check("ping", "+PONG")
	second := dial(t, server.address)
	second.check("ping", "-ERR max number of clients reached")
	second.expectEnd()
	_ = first.Close()
	eventually(t, "the first client is gone", func() bool { return server.Clients() == 0 })
	dial(t, server.address).check("ping", "+PONG")
}

func TestConnectionEnds(t *testing.T) {
	server := startServer(t, Config{})
	for stream, replies := range map[string][]string{
		"set a 1\r\n*1\r\n$x\r\nset b 1\r\n":            {"+OK", "-ERR Protocol error: invalid bulk length"},
		"set a 1\r\nquit\r\nset b 1\r\n":                {"+OK", "+OK"},
		"POST / HTTP/1.1\r\nHost: x\r\n\r\nset b 1\r\n": nil,
	} {
		c := dial(t, server.address)
		c.write([]byte(stream))
		c.expect(replies...)
		c.expectEnd()
	}
	c := dial(t, server.address)
	c.write([]byte("mget a b\r\nmulti\r\nset b 1\r\n"))
	if err := c.Conn.(*net.TCPConn).CloseWrite(); err != nil {
		t.Fatal(err)
	}
	c.expect("*2[$1 $(nil)]", "+OK", "+QUEUED")
	c.expectEnd()
	dial(t, server.address).check("exists b", ":0")
}

func TestGuestLimits(t *testing.T) {
	server := startServer(t, Config{Password: "secret"})
	set := []string{"set", "k", strings.Repeat("v", 20<<10)}
	guest, member := dial(t, server.address), dial(t, server.address)
	guest.write(encode(set))
	guest.expect("-ERR Protocol error: unauthenticated bulk length")
	member.write(encode([]string{"auth", "secret"}, set))
	member.expect("+OK", "+OK")
}

func TestSizeLimitsFailOnlyTheirCommand(t *testing.T) {
	c := dial(t, startServer(t, Config{}).address)
	longest, tooLong := strings.Repeat("k", compute.MaxKeySize), strings.Repeat("v", keyspace.MaxStringSize+1)
	c.write(encode(
		[]string{"set", longest, "1"},
		[]string{"set", longest + "k", "1"},
		[]string{"get", "\xff" + longest[1:]},
		[]string{"mset", "a", "1", "b", tooLong},
		[]string{"hset", "h", "f", tooLong + tooLong[:100]},
		[]string{"exists", "a", "b", "h"},
	))
	c.expect("+OK", "-ERR key exceeds...", "-ERR key exceeds...", "-"+string(errTooLong), "-ERR...", ":0")
	c.check(fmt.Sprintf("setrange big %d x;append big x;expire big 1000", keyspace.MaxStringSize-1),
		":"+strconv.Itoa(keyspace.MaxStringSize), "-"+string(errTooLong), ":1")
	c.check("incr n;mget"+strings.Repeat(" big", 9)+";incr n", ":1", "-ERR too large: a reply may hold 64 MiB", ":2")

	// Together these pass a transaction's size. Squashed, they must still succeed; in MULTI, none may.
	const copies = "incr n;copy big c1;copy big c2;copy big c3;copy big c4;copy big c5"
	c.check("multi;"+copies+";exec", "+OK", "+QUEUED", "+QUEUED", "+QUEUED", "+QUEUED", "+QUEUED", "+QUEUED", "-ERR...")
	c.check(copies, ":3", ":1", ":1", ":1", ":1", ":1")
}

func TestFullPoolFailsOnlyItsCommand(t *testing.T) {
	c := dial(t, serveDB(t, openDB(t, compute.Options{Size: 64 << 20}), Config{}).address)
	c.check("set n 0", "+OK")
	for i := 1; i < 100; i++ {
		c.check(fmt.Sprintf("incr n;setrange k%d 4000000 x;get n", i), fmt.Sprint(":", i))
		answer := c.read().String()
		c.expect(fmt.Sprint("$", i))
		if strings.HasPrefix(answer, "-OOM ") {
			c.check(fmt.Sprintf("exists k%d;flushall", i), ":0", "+OK")
			return
		}
	}
	t.Fatal("the pool never filled")
}

func TestTransactionLimits(t *testing.T) {
	c := dial(t, startServer(t, Config{}).address)
	c.check("multi;set k 1", "+OK", "+QUEUED")
	c.write(bytes.Repeat([]byte("ping\r\n"), maxQueuedCalls))
	for range maxQueuedCalls - 1 {
		c.expect("+QUEUED")
	}
	c.check("exec;get k", "-ERR transaction is too large...", "-EXECABORT...", "$(nil)")

	c.write(encode(strings.Fields("watch" + strings.Repeat(" k", maxWatches+1))))
	c.check("multi;set k 1;exec;multi;exec", "-ERR a connection may watch...", "+OK", "+QUEUED", "*-1", "+OK", "*0")
}

const stalledSize, stalledRequests = 1 << 20, 100

// stall returns a client that has asked for more than the server will keep for it, and read nothing.
func stall(t *testing.T, server testServer) *conn {
	c := dial(t, server.address)
	c.check(fmt.Sprintf("setrange big %d x", stalledSize-1), fmt.Sprint(":", stalledSize))
	c.write(bytes.Repeat([]byte("incr n\r\nget big\r\n"), stalledRequests))
	eventually(t, "the backlog is full", func() (full bool) {
		for _, sock := range server.openSockets() {
			sock.mu.Lock()
			if len(sock.backlog)*backlogChunk > maxBacklog {
				t.Errorf("the backlog has %d chunks", len(sock.backlog))
			}
			full = full || len(sock.backlog)*backlogChunk == maxBacklog
			sock.mu.Unlock()
		}
		return full
	})
	return c
}

func TestStalledClientThatLeavesIsForgotten(t *testing.T) {
	server := startServer(t, Config{})
	_ = stall(t, server).Close()
	eventually(t, "the connection is gone", func() bool { return server.Clients() == 0 })
}

func TestClientThatDoesNotRead(t *testing.T) {
	server := startServer(t, Config{})
	const size, requests = stalledSize, stalledRequests
	stalled, other := stall(t, server), dial(t, server.address)
	other.check("setrange big 0 y", fmt.Sprint(":", size))
	if n := must(strconv.Atoi(other.do("incrby", "n", "0").text)); n == requests {
		t.Fatal("the server ran every request of a client that reads nothing")
	}
	for i := range requests {
		stalled.expect(fmt.Sprint(":", i+1))
		if got := stalled.read(); len(got.text) != size {
			t.Fatalf("reply %d has %d bytes", i, len(got.text))
		}
	}
}

func TestPipelineSentWholeBeforeReading(t *testing.T) {
	c := dial(t, startServer(t, Config{}).address)
	const requests = 400 // more, each way, than the kernel buffers
	text := strings.Repeat("e", 60<<10)
	for i := range requests {
		c.write(encode([]string{"echo", strconv.Itoa(i) + text}))
	}
	for i := range requests {
		c.expect("$" + strconv.Itoa(i) + text)
	}
}

func TestStopAnswersWhatItRan(t *testing.T) {
	db := openDB(t, compute.Options{})
	server := serveDB(t, db, Config{})
	idle, busy := dial(t, server.address), dial(t, server.address)
	idle.check("ping", "+PONG")
	go func() {
		for err := error(nil); err == nil; {
			_, err = busy.Write([]byte("incr n\r\nincr n\r\n"))
		}
	}()
	last := busy.read()
	go server.stop()
	for {
		r, err := readReply(busy.in)
		if err != nil {
			break
		}
		last = r
	}
	idle.expectEnd()
	server.stop()
	dial(t, serveDB(t, db, Config{}).address).check("get n", "$"+last.text)
}

func TestIdleConnectionKeepsItsStateAndNoBuffers(t *testing.T) {
	s := &session{}
	s.out.RESP3 = true
	s.out.String("reply")
	s.multi.open = true
	s.multi.queue.add(call{commandsByName["ping"], [][]byte{[]byte("ping")}})
	if s.release(); cap(s.out.Bytes()) > 0 || !s.out.RESP3 || len(s.multi.queue.calls) != 1 {
		t.Fatalf("after release: %+v", s)
	}
}

func TestFailuresHaveTheirOwnCodes(t *testing.T) {
	for cause, code := range map[error]string{
		compute.ErrUnknownOutcome: "-UNKNOWNOUTCOME ", compute.ErrUnavailable: "-UNAVAILABLE ", compute.ErrFull: "-OOM ",
		errors.Join(compute.ErrUnavailable, compute.ErrUnknownOutcome): "-UNKNOWNOUTCOME ",
	} {
		var s session
		if s.fail(cause); !bytes.HasPrefix(s.out.Bytes(), []byte(code)) || bytes.Count(s.out.Bytes(), []byte("\n")) != 1 {
			t.Errorf("%v: got %q", cause, s.out.Bytes())
		}
	}
}

func TestCommandsDoNotAllocate(t *testing.T) {
	c := dial(t, startServer(t, Config{}).address)
	const commands = 200
	pipeline := bytes.Repeat(encode(requestsOf("set k v ex 1000;get k;incrby n 0;hset h f v;hget h f;mget k n;multi;set k v;exec;ping")...), commands/10)
	c.check("hset h f v", ":1")
	replies := make([]byte, commands/10*len("+OK\r\n$1\r\nv\r\n:0\r\n:0\r\n$1\r\nv\r\n*2\r\n$1\r\nv\r\n$1\r\n0\r\n+OK\r\n+QUEUED\r\n*1\r\n+OK\r\n+PONG\r\n"))
	allocations := testing.AllocsPerRun(50, func() {
		must(c.Write(pipeline))
		must(io.ReadFull(c.in, replies))
	})
	// The count is of the whole process, so it allows for the store's background work.
	if allocations >= commands/20 {
		t.Fatalf("%v allocations for %d commands", allocations, commands)
	}
}

func TestLargeRequestLeavesNoBuffers(t *testing.T) {
	const size = 24 << 20
	liveHeap := func() uint64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return stats.HeapAlloc
	}
	c := dial(t, startServer(t, Config{}).address)
	for name, meanwhile := range map[string]func(){"idle": func() {}, "busy": func() { c.check("ping", "+PONG") }} {
		before := liveHeap()
		c.write(encode([]string{"hget", "k", strings.Repeat("f", size)}))
		c.expect("$(nil)")
		eventually(t, "the buffers are freed while the connection is "+name, func() bool {
			meanwhile()
			return liveHeap() < before+size/2
		})
	}
}
