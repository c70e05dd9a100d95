package fabrictest

import (
	"bytes"
	"context"
	"errors"
	"math"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/hdtx/hdtx/internal/fabric"
)

// awaitMessages polls c until the node has count messages. A Send may complete before it is delivered.
func (n *node) awaitMessages(c *client, count int) []Message {
	n.t.Helper()
	for start := time.Now(); len(n.Messages()) < count; c.endpoint.Wait(time.Millisecond) {
		c.endpoint.Poll()
		if err := c.conn.Progress().Err; err != nil || time.Since(start) > patience {
			n.t.Fatalf("%d of %d messages arrived: %v", len(n.Messages()), count, err)
		}
	}
	return n.Messages()
}

func testSends(n *node) {
	c := n.newClient()
	count := scaled(4000)
	length := func(i int) int { return []int{8, 1, 100, fabric.MaxMessage}[i%4] }
	for i := range count {
		c.setWord(8*i, uint64(i+1))
	}
	for i := range count {
		c.post(c.write(0, 8*i, 8), c.send(8*i, length(i)))
	}
	const spare = bufferSize - 8
	c.do(c.read(0, spare, 8))
	c.wantWord("a Read behind unanswered Sends", spare, uint64(count))
	messages := n.awaitMessages(c, count)
	for i, m := range messages {
		if !bytes.Equal(m.Bytes, c.Bytes[8*i:][:length(i)]) {
			n.t.Fatalf("message %d is not what was sent", i)
		}
		if m.FirstWord <= uint64(i) {
			n.t.Fatalf("message %d arrived before the Write ahead of it was visible", i)
		}
	}
	answered := 0
	for _, upTo := range []int{1, count / 2, count} {
		c.do(c.read(0, spare, 8))
		if got := c.conn.Progress().Answered; got != uint64(answered) {
			n.t.Fatalf("%d answers seen, %d given", got, answered)
		}
		var session sync.WaitGroup
		session.Go(func() {
			time.Sleep(5 * time.Millisecond) // Let the client fall asleep.
			for _, m := range messages[answered:upTo] {
				m.Answer(nil)
			}
		})
		err := c.await(func(p fabric.Progress) bool { return p.Answered >= uint64(upTo) })
		session.Wait()
		must(n.t, err)
		answered = upTo
	}
}

func testRefusedSend(n *node) {
	c := n.newClient()
	c.do(c.send(0, 8), c.send(0, 8), c.send(0, 8))
	messages := n.awaitMessages(c, 3)
	messages[0].Answer(nil)
	messages[1].Answer(errors.New("disk full"))
	messages[2].Answer(nil)
	c.wantBroken()
	if got := c.conn.Progress().Answered; got > 1 {
		n.t.Fatalf("%d answers, though the second was an error", got)
	}
}

// testBadRequests checks that each breaks its own connection and nothing else.
func testBadRequests(n *node) {
	good := n.newClient()
	copy(good.Bytes, bytes.Repeat([]byte{0xff}, 64))
	unknownBuffer := good.write(0, 0, 8)
	unknownBuffer.Buffer = math.MaxUint32
	for name, bad := range map[string]fabric.Request{
		"read past the end":       good.read(regionSize, 64, 1),
		"read across the end":     good.read(regionSize-8, 64, 9),
		"write past the end":      good.write(regionSize, 0, 8),
		"write that wraps around": good.write(-8, 0, 16),
		"write far away":          good.write(1<<40, 0, 8),
		"atomic past the end":     good.add(regionSize, 64, 1),
		"unaligned atomic":        good.add(4, 64, 1),
		"read past the buffer":    good.read(0, len(good.Bytes)-4, 8),
		"local offset that wraps": good.write(0, math.MaxUint32-3, 8),
		"unknown buffer":          unknownBuffer,
		"unknown operation":       good.request(99, 0, 0, 8),
		"oversized message":       good.send(0, fabric.MaxMessage+1),
	} {
		c := good.connect(n)
		if err := c.try(bad); !errors.Is(err, fabric.ErrBroken) {
			n.t.Fatalf("%s: got %v, want ErrBroken", name, err)
		}
		if err := c.try(c.write(0, 0, 8)); !errors.Is(err, fabric.ErrBroken) || c.conn.Progress().Completed != 0 {
			n.t.Fatalf("%s: the connection went on: %+v", name, c.conn.Progress())
		}
		good.do(good.read(0, 64, 8))
	}
	if !bytes.Equal(n.Region(), make([]byte, regionSize)) || len(n.Messages()) > 0 {
		n.t.Fatal("a refused request had an effect")
	}
}

func testBadConnect(n *node) {
	c := n.newClient()
	wrong := Token
	wrong[len(wrong)-1]++
	if _, err := c.endpoint.Connect(n.t.Context(), n.addr, wrong); err == nil {
		n.t.Fatal("connected with a wrong token")
	}
	cancelled, cancel := context.WithCancel(n.t.Context())
	cancel()
	if _, err := c.endpoint.Connect(cancelled, n.addr, Token); !errors.Is(err, context.Canceled) {
		n.t.Fatalf("Connect with a cancelled context: %v", err)
	}
	c.do(c.read(0, 0, 8))
	c.connect(n).do(c.read(0, 0, 8))
}

// testRevoke revokes a connection that is adding to a counter as fast as it can.
func testRevoke(n *node) {
	bystander := n.newClient()
	counter := (*atomic.Uint64)(unsafe.Pointer(&n.Region()[0]))
	for round := range scaled(20) + 1 {
		c := bystander.connect(n)
		before := counter.Load()
		stopped := make(chan error, 1)
		go func() {
			var err error
			for start := time.Now(); err == nil && time.Since(start) < patience && !n.t.Failed(); {
				batch := make([]fabric.Request, 256)
				for i := range batch {
					batch[i] = c.add(0, 8*i, 1)
				}
				err = c.try(batch...)
			}
			stopped <- err
		}()
		for counter.Load() == before && len(stopped) == 0 {
			time.Sleep(100 * time.Microsecond)
		}
		var revokers sync.WaitGroup
		revokers.Go(func() { n.Revoke(round + 1) })
		n.Revoke(round + 1)
		atRevocation := counter.Load()
		revokers.Wait()
		if err := <-stopped; !errors.Is(err, fabric.ErrBroken) {
			n.t.Fatalf("got %v, want ErrBroken", err)
		}
		bystander.do(bystander.read(0, 4096, 8))
		bystander.wantWord("the counter after revocation", 4096, atRevocation)
	}
}

// testRevokeIdle checks that revocation holds against requests that are posted after it.
func testRevokeIdle(n *node) {
	c := n.newClient()
	c.do(c.read(0, 0, 8))
	n.Revoke(0)
	c.setWord(0, 1)
	c.post(c.write(0, 0, 8), c.send(0, 8), c.read(0, 8, 8))
	c.wantBroken()
	n.Revoke(0)
	if le.Uint64(n.Region()) != 0 || len(n.Messages()) > 0 || c.conn.Progress().Completed != 1 {
		n.t.Fatal("a request ran on a revoked connection")
	}
}

func testWake(n *node) {
	c := n.newClient()
	start := time.Now()
	c.endpoint.Wait(0)
	c.endpoint.Wait(time.Millisecond)
	c.endpoint.Wake()
	c.endpoint.Wake()
	c.endpoint.Poll()
	c.endpoint.Wait(patience)
	for i := 0; i < scaled(200) && time.Since(start) < patience; i++ {
		var called atomic.Bool
		time.AfterFunc(time.Duration(i)*time.Microsecond, func() {
			called.Store(true)
			c.endpoint.Wake()
		})
		for !called.Load() {
			c.endpoint.Poll()
			c.endpoint.Wait(patience)
		}
	}
	if time.Since(start) >= patience {
		n.t.Fatal("Wait slept through a Wake or its timeout")
	}

	// Wait may return early, but an idle worker must not spin.
	const nap, spinning = 20 * time.Millisecond, 100
	waits := 0
	for start = time.Now(); time.Since(start) < nap; waits++ {
		c.endpoint.Poll()
		c.endpoint.Wait(nap)
	}
	if waits > spinning {
		n.t.Fatalf("Wait returned %d times with no news", waits)
	}
}

func testClose(n *node) {
	c := n.newClient()
	for range 100 {
		c.post(c.read(0, 4096, 64<<10))
	}
	c.post(c.send(0, 8))
	messages := n.awaitMessages(c, 1)
	for range 100 {
		c.post(c.read(0, 4096, 64<<10))
	}
	var waker sync.WaitGroup
	waker.Go(c.endpoint.Wake)
	must(n.t, c.close())
	waker.Wait()
	c.endpoint.Wake()
	if err := c.conn.Progress().Err; !errors.Is(err, fabric.ErrBroken) {
		n.t.Fatalf("after Close: got %v, want ErrBroken", err)
	}
	if _, err := c.endpoint.Connect(n.t.Context(), n.addr, Token); err == nil {
		n.t.Fatal("a closed endpoint connected")
	}
	messages[0].Answer(nil)
	n.Revoke(0)
	other := n.newClient()
	other.do(other.read(0, 0, 8))
}
