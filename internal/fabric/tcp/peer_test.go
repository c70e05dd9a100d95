package tcp

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/fabric/fabrictest"
	"github.com/hdtx/hdtx/internal/fabric/softnic"
)

var (
	readWord = fabric.Request{Op: fabric.Read, Length: 8}
	sendWord = fabric.Request{Op: fabric.Send, Length: 8}
)

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, want an error with %q", err, text)
	}
}

// piped returns an endpoint whose connections lead to node through a pipe.
func piped(t *testing.T, node func(net.Conn)) fabric.Endpoint {
	e := NewEndpoint(Options{Dial: func(context.Context, string) (net.Conn, error) {
		near, far := net.Pipe()
		go node(far)
		return near, nil
	}})
	t.Cleanup(func() { must(t, e.Close()) })
	return e
}

func connect(t *testing.T, e fabric.Endpoint, addr string) fabric.Conn {
	c, err := e.Connect(t.Context(), addr, fabrictest.Token)
	must(t, err)
	_, err = e.Alloc(fabric.MaxTransfer)
	must(t, err)
	return c
}

// welcome admits a client and then ignores it.
func welcome(link net.Conn) {
	_, _ = io.CopyN(io.Discard, link, int64(len(magic)+len(fabric.Token{})))
	_, _ = link.Write(appendHeader(nil, kindWelcome, 0))
}

func awaitFailure(e fabric.Endpoint, c fabric.Conn) error {
	for e.Poll(); c.Progress().Err == nil; e.Poll() {
		e.Wait(time.Hour)
	}
	return c.Progress().Err
}

func requestsFrame(r fabric.Request) []byte {
	body := appendRequest(nil, &r, make([]byte, r.Length))
	return append(appendHeader(nil, kindRequests, len(body)), body...)
}

func TestConnectToSilentNode(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, err := piped(t, func(net.Conn) {}).Connect(t.Context(), "node", fabrictest.Token)
		wantError(t, err, "no reply in 5s")
	})
}

func TestNodeThatStopsReading(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := piped(t, welcome)
		c := connect(t, e, "node")
		for range 1000 {
			c.Post([]fabric.Request{{Op: fabric.Write, Length: fabric.MaxTransfer}})
		}
		if held := c.(*conn).inFlight; held > window+maxBody {
			t.Fatalf("%d bytes are framed", held)
		}
		time.Sleep(time.Hour)
		if e.Poll(); c.Progress().Err != nil {
			t.Fatalf("a pause of this process counted against the node: %v", c.Progress().Err)
		}
		wantError(t, awaitFailure(e, c), "no reply in 5s")
	})
}

func TestUnansweredSend(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		host := fabrictest.NewHost(t, 4096)
		e := piped(t, func(link net.Conn) { _ = Serve(link, host) })
		c := connect(t, e, "node")
		start := time.Now()
		c.Post([]fabric.Request{sendWord})
		wantError(t, awaitFailure(e, c), "no answer")
		if waited := time.Since(start); waited < answerDeadline {
			t.Fatalf("gave up after %v of virtual time", waited)
		}
	})
}

func TestServeDropsBadClients(t *testing.T) {
	hello := append([]byte(magic), fabrictest.Token[:]...)
	for want, client := range map[string]func(net.Conn){
		"sent no token": func(link net.Conn) { _, _ = link.Write(hello[:20]) },
		"speaks":        func(link net.Conn) { _, _ = link.Write(bytes.ToUpper(hello)) },
		"read nothing": func(link net.Conn) {
			for err := greet(link, fabrictest.Token); err == nil; {
				_, err = link.Write(requestsFrame(readWord))
			}
		},
		"malformed": func(link net.Conn) {
			_ = greet(link, fabrictest.Token)
			_, _ = link.Write(appendHeader(nil, kindRequests, maxBody+1))
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			near, far := net.Pipe()
			go client(far)
			wantError(t, Serve(near, fabrictest.NewHost(t, 4096)), want)
		})
	}
}

func TestRevocationEndsServeAndSaysWhy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		host, served := fabrictest.NewHost(t, 4096), make(chan error)
		e := piped(t, func(link net.Conn) { served <- Serve(link, host) })
		c := connect(t, e, "node")
		host.Revoke(0)
		wantError(t, awaitFailure(e, c), "revoked")
		must(t, <-served)
	})
}

func TestNoAllocation(t *testing.T) {
	e := NewEndpoint(Options{})
	defer func() { must(t, e.Close()) }()
	c := connect(t, e, listen(t, fabrictest.NewHost(t, 4096), nil))
	batch := []fabric.Request{{Op: fabric.Write, Length: 100}, {Op: fabric.FetchAdd, Length: 8}, readWord}
	allocations := testing.AllocsPerRun(200, func() {
		c.Post(batch)
		for before := c.Progress(); c.Progress() == before; e.Poll() {
			e.Wait(time.Second)
		}
	})
	if must(t, c.Progress().Err); allocations != 0 {
		t.Fatalf("%v allocations a round trip", allocations)
	}
}

func FuzzRequests(f *testing.F) {
	for op := range fabric.Send + 2 {
		f.Add(requestsFrame(fabric.Request{Op: op, Length: 8})[headerSize:])
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		batch, size, err := decodeRequests(nil, body)
		if err != nil {
			return
		}
		if size > maxBody {
			t.Fatalf("%d bytes of results", size)
		}
		buffers := softnic.Buffers{bodyBuffer: body, resultsBuffer: make([]byte, size)}
		var again []byte
		for _, r := range batch {
			if buffers.Local(&r) == nil {
				t.Fatalf("%+v is outside its buffer", r)
			}
			again = appendRequest(again, &r, buffers.Local(&r))
		}
		if !bytes.Equal(again, body) {
			t.Fatalf("encoded again as %x", again)
		}
	})
}

func FuzzReplies(f *testing.F) {
	results := le.AppendUint64(appendHeader(nil, kindResults, 8), 7)
	f.Add(results)
	f.Add(append(results, results...))
	f.Add(le.AppendUint64(appendHeader(nil, kindAnswers, 8), 2))
	f.Add(appendFailure(nil, io.EOF))
	f.Fuzz(func(t *testing.T, replies []byte) {
		proceed := make(chan struct{})
		e := piped(t, func(link net.Conn) {
			welcome(link)
			<-proceed
			_, _ = link.Write(replies)
			hangUp(link)
		})
		c := connect(t, e, "node")
		c.Post([]fabric.Request{readWord, sendWord})
		close(proceed)
		if err, p := awaitFailure(e, c), c.Progress(); !errors.Is(err, fabric.ErrBroken) || p.Completed > 1 || p.Answered > 1 {
			t.Fatalf("progress %+v", p)
		}
	})
}
