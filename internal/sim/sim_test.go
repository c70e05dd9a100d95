package sim_test

import (
	"bytes"
	"errors"
	"iter"
	"slices"
	"testing"
	"time"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/sim"
)

const (
	seeds = 300
	size  = 1024
	ones  = 512 // where each buffer holds bytes of 1, up to its end
)

// world is a network with one node.
type world struct {
	*sim.Network
	t       testing.TB
	region  []byte
	revokes []func()
	onSend  func(answer func(error))
}

func newWorld(t testing.TB, n *sim.Network) *world {
	w := &world{Network: n, t: t, region: n.Memory(size), onSend: func(answer func(error)) { answer(nil) }}
	n.AddHost("node", w)
	return w
}

func (w *world) Region() []byte                       { return w.region }
func (w *world) Receive(_ []byte, answer func(error)) { w.onSend(answer) }
func (w *world) Admit(_ fabric.Token, revoke func()) (fabric.Session, error) {
	w.revokes = append(w.revokes, revoke)
	return w, nil
}

func (w *world) settle() {
	for w.Step() {
		continue
	}
}

// passesThrough reports whether the network, left to itself, is ever in a state.
func (w *world) passesThrough(state func() bool) bool {
	for w.Step() {
		if state() {
			return true
		}
	}
	return false
}

type client struct {
	*sim.Endpoint
	fabric.Conn
	local  []byte
	posted uint64
}

func (w *world) client(yield func()) *client {
	e := w.NewEndpoint(yield)
	conn, err := e.Connect(w.t.Context(), "node", fabric.Token{})
	buffer, allocErr := e.Alloc(size)
	if err = errors.Join(err, allocErr); err != nil {
		w.t.Fatal(err)
	}
	copy(buffer.Bytes[ones:], bytes.Repeat([]byte{1}, size))
	return &client{Endpoint: e, Conn: conn, local: buffer.Bytes}
}

func (c *client) post(batch ...fabric.Request) {
	c.Post(batch)
	c.posted++
}

func (c *client) do(batch ...fabric.Request) error {
	c.post(batch...)
	for c.Poll(); c.Progress().Completed < c.posted && c.Progress().Err == nil; c.Poll() {
		c.Wait(time.Hour)
	}
	return c.Progress().Err
}

func read(remote uint64, local, length uint32) fabric.Request {
	return fabric.Request{Op: fabric.Read, Remote: remote, Local: local, Length: length}
}

func write(remote uint64, length uint32) fabric.Request {
	return fabric.Request{Op: fabric.Write, Remote: remote, Local: ones, Length: length}
}

func add(remote uint64, local uint32) fabric.Request {
	return fabric.Request{Op: fabric.FetchAdd, Remote: remote, Local: local, Length: 8, Operand: 1}
}

var send = fabric.Request{Op: fabric.Send, Local: ones, Length: 8}

// occurrences counts the seeds in which scenario sees what it looks for.
func occurrences(t *testing.T, faults sim.Faults, scenario func(*world, *client) bool) (count int) {
	n := sim.New(sim.Options{})
	for seed := range uint64(seeds) {
		n.Reset(sim.Options{Seed: seed, Faults: faults})
		if w := newWorld(t, n); scenario(w, w.client(nil)) {
			count++
		}
	}
	return count
}

func TestEachFaultOccursOnlyWhenAskedFor(t *testing.T) {
	for name, test := range map[string]struct {
		faults   sim.Faults
		scenario func(*world, *client) bool
	}{
		"Write passes Read": {sim.Faults{Reorder: 0.5}, func(_ *world, c *client) bool {
			return c.do(read(0, 0, 8), write(0, 8)) == nil && c.local[0] == 1
		}},
		"Write passes atomic": {sim.Faults{Reorder: 0.5}, func(_ *world, c *client) bool {
			return c.do(add(0, 0), write(0, 8)) == nil && c.local[0] == 1
		}},
		"atomic passes Read of an earlier batch": {sim.Faults{Reorder: 0.5}, func(_ *world, c *client) bool {
			c.post(read(0, 0, 8))
			return c.do(add(0, 8)) == nil && c.local[0] == 1
		}},
		"atomic passes atomic": {sim.Faults{Reorder: 0.5}, func(_ *world, c *client) bool {
			return c.do(add(0, 0), add(0, 8)) == nil && c.local[0] == 1
		}},
		"Read passes Read": {sim.Faults{Reorder: 0.5}, func(w *world, c *client) bool {
			w.client(nil).post(write(0, 8))
			return c.do(read(0, 0, 8), read(0, 8, 8)) == nil && c.local[0] > c.local[8]
		}},
		"Read torn at a line": {sim.Faults{TearLines: 1}, func(w *world, c *client) bool {
			w.After(1500*time.Nanosecond, func() { w.region[0], w.region[64] = 1, 1 })
			return c.do(read(0, 0, 128)) == nil && c.local[0] > c.local[64]
		}},
		"Write lands backwards": {sim.Faults{TearLines: 1}, func(w *world, c *client) bool {
			c.post(write(0, 128))
			return w.passesThrough(func() bool { return w.region[0] < w.region[64] })
		}},
		"line torn at a word": {sim.Faults{TearWords: 1}, func(w *world, c *client) bool {
			c.post(write(0, 16))
			return w.passesThrough(func() bool { return w.region[0] != w.region[8] })
		}},
		"completed Write unseen": {sim.Faults{LateVisibility: 1}, func(w *world, c *client) bool {
			other := w.client(nil)
			return c.do(write(0, 8)) == nil && other.do(read(0, 0, 8)) == nil && other.local[0] == 0
		}},
		"completed Write lost": {sim.Faults{LateVisibility: 1}, func(w *world, c *client) bool {
			err := c.do(write(0, 8))
			w.revokes[0]()
			return err == nil && w.region[0] == 0
		}},
		"local bytes fetched at Post": {sim.Faults{LocalTiming: 1}, func(w *world, c *client) bool {
			c.post(write(0, 8))
			c.local[ones] = 2
			w.settle()
			return w.region[0] != 2
		}},
		"result stored at Poll": {sim.Faults{LocalTiming: 1}, func(w *world, c *client) bool {
			w.region[0] = 1
			c.post(read(0, 0, 8))
			w.settle()
			before := c.local[0]
			c.Poll()
			return before < c.local[0]
		}},
		"delay": {sim.Faults{Delay: 0.5}, func(w *world, c *client) bool {
			return c.do(add(0, 0)) == nil && w.Now() > 5*time.Microsecond
		}},
		"stall": {sim.Faults{Stall: 1}, func(w *world, c *client) bool {
			return c.do(add(0, 0)) == nil && w.Now() > 500*time.Microsecond
		}},
		"lost completion": {sim.Faults{LoseCompletion: 1}, func(w *world, c *client) bool {
			return errors.Is(c.do(add(0, 0)), fabric.ErrBroken) && w.region[0] == 1
		}},
		"break inside a Write": {sim.Faults{Break: 1, TearLines: 1}, func(w *world, c *client) bool {
			err := c.do(write(0, 128))
			w.settle()
			return errors.Is(err, fabric.ErrBroken) && w.region[0] != w.region[64]
		}},
	} {
		with, without := occurrences(t, test.faults, test.scenario), occurrences(t, sim.Faults{}, test.scenario)
		if with == 0 || without > 0 {
			t.Errorf("%s: in %d seeds with its fault, and %d without", name, with, without)
		}
	}
}

func TestContractHolds(t *testing.T) {
	for name, violated := range map[string]func(*world, *client) bool{
		"a request passes a Write, or a Read an atomic": func(_ *world, c *client) bool {
			err := c.do(read(0, 400, 8), write(0, 200), add(192, 256), add(192, 264), read(0, 0, 200))
			return err != nil || c.local[0] != 1 || c.local[192] != 3 || c.local[256]+c.local[264] != 3
		},
		"Writes land out of order": func(w *world, c *client) bool {
			c.post(write(0, 200), write(256, 8))
			return w.passesThrough(func() bool { return w.region[256] == 1 && slices.Contains(w.region[:200], 0) })
		},
		"a word is torn, or a byte missed": func(w *world, c *client) bool {
			c.post(write(5, 300))
			return w.passesThrough(func() bool {
				return slices.ContainsFunc(slices.Collect(slices.Chunk(w.region[8:304], 8)), func(word []byte) bool { return word[0] != word[7] })
			}) || bytes.Count(w.region, []byte{1}) != 300
		},
		"a Send does not flush": func(w *world, c *client) (unseen bool) {
			w.onSend = func(answer func(error)) {
				unseen = slices.Contains(w.region[:200], 0)
				w.After(time.Second, func() { answer(nil) })
			}
			err := c.do(write(0, 200), send)
			early := c.Progress().Answered
			w.settle()
			c.Poll()
			return unseen || err != nil || early != 0 || c.Progress().Answered != 1
		},
		"a request lands after revocation": func(w *world, c *client) bool {
			var frozen []byte
			w.After(time.Duration(w.Rand().IntN(3000)), func() {
				w.revokes[0]()
				frozen = slices.Clone(w.region)
			})
			_ = c.do(write(0, 200), add(256, 0), write(512, 200)) // It may complete first.
			w.settle()
			c.Poll()
			return !bytes.Equal(frozen, w.region) || !errors.Is(c.Progress().Err, fabric.ErrBroken)
		},
		"a broken connection touches local bytes": func(w *world, c *client) bool {
			c.post(write(0, 200), read(0, 0, 200))
			c.Break("node")
			clear(c.local)
			w.region[0] = 7
			w.settle()
			c.Poll()
			return w.region[0] == 0 || slices.Max(c.local) != 0
		},
		"a bad request runs": func(_ *world, c *client) bool { return c.do(write(size-4, 8)) == nil },
		"a refused Send counts": func(w *world, c *client) bool {
			w.onSend = func(answer func(error)) { answer(errors.New("refused")) }
			return c.do(send) == nil || c.Progress().Answered > 0
		},
		"a crashed node serves": func(w *world, c *client) bool {
			w.RemoveHost("node")
			_, err := c.Connect(t.Context(), "node", fabric.Token{})
			return err == nil || c.do(add(0, 0)) == nil || w.region[0] != 0
		},
		"a paused endpoint runs": func(w *world, c *client) bool {
			c.Pause(time.Second)
			return c.do(add(0, 0)) != nil || w.Now() != time.Second
		},
	} {
		if count := occurrences(t, sim.Liberties(), violated); count > 0 {
			t.Errorf("%s in %d seeds", name, count)
		}
	}
}

func TestAbandonedRequestsMayLand(t *testing.T) {
	for name, abandon := range map[string]func(*client){
		"crash": func(c *client) {
			c.post(add(0, 0))
			c.Crash()
		},
		"partition": func(c *client) {
			c.Partition("node", time.Second)
			if c.do(add(0, 0)) == nil {
				t.Fatal("a batch outlived its deadline")
			}
		},
	} {
		landed := occurrences(t, sim.Faults{}, func(w *world, c *client) bool {
			abandon(c)
			before := w.region[0]
			w.settle()
			return w.region[0] > before
		})
		if landed == 0 || landed == seeds {
			t.Errorf("%s: landed late in %d of %d seeds", name, landed, seeds)
		}
	}
}

// contend has blocking clients, as coroutines, each add to a counter rounds times. It returns the steps taken.
func contend(t testing.TB, n *sim.Network, rounds int) (steps int) {
	w := newWorld(t, n)
	var (
		clients [4]*client
		resume  [4]func() (struct{}, bool)
	)
	for i := range clients {
		var stop func()
		resume[i], stop = iter.Pull(func(yield func(struct{}) bool) {
			c := w.client(func() { yield(struct{}{}) })
			clients[i] = c
			for range rounds {
				if err := c.do(write(64, 200), add(0, 0), read(64, 64, 200), send); err != nil {
					t.Error(err)
				}
			}
			c.Crash()
		})
		defer stop()
		resume[i]()
	}
	for ; n.Step(); steps++ {
		for i, c := range clients {
			if c.Runnable() {
				resume[i]()
			}
		}
	}
	if want := byte(len(clients) * rounds); w.region[0] != want {
		t.Errorf("the counter is %d, want %d", w.region[0], want)
	}
	return steps
}

func TestSeedReplaysExactly(t *testing.T) {
	reused, hashes := sim.New(sim.Options{}), map[uint64]bool{}
	for seed := range uint64(20) {
		options := sim.Options{Seed: seed, Faults: sim.Liberties()}
		fresh := sim.New(options)
		reused.Reset(options)
		if contend(t, fresh, 50) != contend(t, reused, 50) || fresh.Hash() != reused.Hash() || hashes[fresh.Hash()] {
			t.Fatalf("seed %d: hashes %x and %x", seed, fresh.Hash(), reused.Hash())
		}
		hashes[fresh.Hash()] = true
	}
}

func TestFreeOfBufferInUsePanics(t *testing.T) {
	c := newWorld(t, sim.New(sim.Options{})).client(nil)
	c.post(add(0, 0))
	defer func() {
		if recover() == nil {
			t.Error("no panic")
		}
	}()
	c.Free(fabric.Buffer{Bytes: c.local})
}

func BenchmarkStep(b *testing.B) {
	steps := contend(b, sim.New(sim.Options{Faults: sim.Liberties()}), b.N)
	b.ReportMetric(float64(steps)/b.Elapsed().Seconds(), "steps/s")
}
