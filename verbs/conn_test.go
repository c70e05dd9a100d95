//go:build cgo && linux

package verbs

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/fabric/fabrictest"
)

func TestVerbsRegionOverOneGiB(t *testing.T) {
	localAddress(t)
	const boundary, length = 1 << maxPieceShift, 4096
	host := fabrictest.NewHost(t, boundary+regionSize)
	c := dial(t, serve(t, host, standard).Addr(), Options{})
	written, read := c.buffer.Bytes[:length], c.buffer.Bytes[length:2*length]
	for i := range written {
		written[i] = byte(i%251 + 1)
	}
	c.do(
		fabric.Request{Op: fabric.Write, Remote: boundary - 1000, Buffer: c.buffer.ID, Length: length},
		fabric.Request{Op: fabric.Read, Remote: boundary - 1000, Buffer: c.buffer.ID, Local: length, Length: length},
	)
	if !bytes.Equal(read, written) || !bytes.Equal(host.Region()[boundary-1000:][:length], written) {
		t.Fatal("bytes that cross from one piece to the next went astray")
	}
}

func TestVerbsDeadlineBreaksAStalledConnection(t *testing.T) {
	host := gatedHost{Host: fabrictest.NewHost(t, regionSize), receiveGate: make(chan struct{})}
	defer close(host.receiveGate)
	c := dial(t, serve(t, host, standard).Addr(), Options{})
	c.do(c.repeat(fabric.Send, window)...)
	// With forged credit, the next Sends meet an empty receive queue and stall in the device.
	c.conn.c.delivered = c.conn.c.sent
	c.setDeadline(100 * time.Millisecond)
	c.conn.Post(c.repeat(fabric.Send, window))
	c.wantBroken("no request completed for 100ms")
}

// setDeadline shortens the deadline after connecting, which a slow machine could not do within it.
func (c *client) setDeadline(deadline time.Duration) {
	c.endpoint.deadline = deadline
	c.endpoint.ticker.Reset(0)
}

func TestVerbsAnswersHaveADeadlineOfTheirOwn(t *testing.T) {
	c := newClient(t, Options{})
	c.do(c.repeat(fabric.Send, 1)...)
	c.setDeadline(10 * time.Millisecond)
	c.endpoint.answerDeadline = 100 * time.Millisecond
	c.wantBroken("no message was answered for 100ms")
}

func TestVerbsPauseDoesNotMissTheDeadline(t *testing.T) {
	const deadline, count = 250 * time.Millisecond, 2 * deepQueue
	c := newClient(t, Options{})
	c.setDeadline(deadline)
	c.conn.Post(c.repeat(fabric.FetchAdd, count))
	for range 2 {
		time.Sleep(2 * deadline)
		c.endpoint.Poll()
	}
	c.endpoint.deadline = patience
	must(t, c.await(1))
	c.do(c.repeat(fabric.Read, 1)...)
	if got := binary.LittleEndian.Uint64(c.buffer.Bytes); got != count {
		t.Fatalf("the counter is %d, want %d", got, count)
	}
}

// A host that answers at once makes a report for each message, far more than one window of them.
func TestVerbsCreditsSurviveEagerAnswers(t *testing.T) {
	const count = 20 * window
	c := dial(t, serve(t, gatedHost{Host: fabrictest.NewHost(t, regionSize)}, standard).Addr(), Options{})
	c.do(c.repeat(fabric.Send, count)...)
	for c.conn.Progress().Answered < count && c.conn.Progress().Err == nil {
		c.endpoint.Wait(patience)
		c.endpoint.Poll()
	}
	if got, want := c.conn.Progress(), (fabric.Progress{Completed: 1, Answered: count}); got != want {
		t.Fatalf("got %+v, want %+v", got, want)
	}
}

func TestVerbsBatchesBeforeABadRequestComplete(t *testing.T) {
	c := newClient(t, Options{})
	c.conn.Post(c.repeat(fabric.Read, 3))
	c.conn.Post([]fabric.Request{{Op: fabric.Read, Remote: regionSize, Length: 8, Buffer: c.buffer.ID}})
	c.wantBroken("outside its buffer or the region")
	if got := c.conn.Progress().Completed; got != 1 {
		t.Fatalf("%d batches completed, want 1", got)
	}
}

func TestVerbsIdleConnectionNoticesAKilledNode(t *testing.T) {
	const role = "HDTX_TEST_NODE_PROCESS"
	localAddress(t)
	if os.Getenv(role) != "" {
		fmt.Println(serve(t, fabrictest.NewHost(t, regionSize), standard).Addr())
		_, _ = io.Copy(io.Discard, os.Stdin)
		return
	}
	self, err := os.Executable()
	must(t, err)
	node := exec.CommandContext(t.Context(), self, "-test.run=^"+t.Name()+"$")
	node.Env = append(os.Environ(), role+"=1")
	_, err = node.StdinPipe()
	must(t, err)
	output, err := node.StdoutPipe()
	must(t, err)
	must(t, node.Start())
	addr, err := bufio.NewReader(output).ReadString('\n')
	must(t, err)
	c := dial(t, strings.TrimSpace(addr), Options{})
	c.do(c.repeat(fabric.FetchAdd, 10)...)
	must(t, node.Process.Kill())
	wantError(t, node.Wait(), "killed")
	c.wantBroken("the node closed the connection")
}

func TestVerbsDataPathDoesNotAllocate(t *testing.T) {
	c := newClient(t, Options{})
	batch := c.repeat(fabric.Read, 10)
	if allocations := testing.AllocsPerRun(200, func() {
		c.do(batch...)
		c.endpoint.Wake()
		c.endpoint.Wait(patience)
	}); allocations != 0 {
		t.Fatalf("%v allocations for a batch", allocations)
	}
}

// BenchmarkVerbsRequests keeps four batches of 64-byte Reads, 64-byte Writes and FetchAdds in flight.
func BenchmarkVerbsRequests(b *testing.B) {
	const inFlight = 4
	for _, size := range []int{10, 100, 300} {
		b.Run(fmt.Sprintf("batch=%d", size), func(b *testing.B) {
			c := newClient(b, Options{})
			batch := make([]fabric.Request, size)
			for i := range batch {
				op := []fabric.Op{fabric.FetchAdd, fabric.Read, fabric.Write}[i%3]
				batch[i] = fabric.Request{Op: op, Remote: uint64(i) * 64, Local: uint32(i) * 64, Length: 64, Buffer: c.buffer.ID}
				if op == fabric.FetchAdd {
					batch[i].Length = 8
				}
			}
			for posted := uint64(0); b.Loop(); posted++ {
				for posted-c.conn.Progress().Completed == inFlight && c.conn.Progress().Err == nil {
					c.endpoint.Poll()
				}
				c.conn.Post(batch)
			}
			must(b, c.conn.Progress().Err)
			b.ReportMetric(float64(b.N*size)/b.Elapsed().Seconds()/1e6, "Mreq/s")
		})
	}
}

func TestVerbsOddEndsAreSplitOnlyOnSoftRoCE(t *testing.T) {
	c := newClient(t, Options{})
	want := uint64(1)
	if strings.HasPrefix(c.endpoint.domain.name(), "rxe") {
		want = 3
	}
	before := c.conn.c.posted
	c.do(fabric.Request{Op: fabric.Read, Remote: 3, Length: 1000, Buffer: c.buffer.ID})
	if got := uint64(c.conn.c.posted - before); got != want {
		t.Fatalf("%d work requests, want %d", got, want)
	}
}
