package fabrictest

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"unsafe"

	"github.com/hdtx/hdtx/internal/fabric"
)

func testReadWrite(n *node) {
	c := n.newClient()
	random := rand.NewChaCha8([32]byte{})
	model := make([]byte, regionSize)
	const back = bufferSize / 2
	for i, length := range []int{1, 2, 7, 8, 9, 31, 32, 33, 63, 64, 65, 220, 257, 1023, 4096, 4099, 70001, fabric.MaxTransfer} {
		for _, remote := range []int{0, 8 + 64*i, 4093 + i, regionSize - length} {
			source, target := c.Bytes[i:][:length], c.Bytes[back+i:][:length+2]
			_, _ = random.Read(source) // It never fails.
			copy(model[remote:], source)
			clear(target)
			c.do(c.write(remote, i, length), c.read(remote, back+i+1, length))
			if !bytes.Equal(target, slices.Concat([]byte{0}, source, []byte{0})) {
				n.t.Fatalf("%d bytes at %d: the Read did not store exactly what was written", length, remote)
			}
		}
	}
	if !bytes.Equal(n.Region(), model) {
		n.t.Fatal("the region does not hold exactly what was written")
	}
}

func testBuffers(n *node) {
	c := n.newClient()
	for round, size := range []int{8, 4096, 5000, 1 << 20, 8} {
		b, err := c.endpoint.Alloc(size)
		must(n.t, err)
		if len(b.Bytes) < size || b.ID == c.ID || uintptr(unsafe.Pointer(&b.Bytes[0]))%uintptr(os.Getpagesize()) != 0 {
			n.t.Fatalf("Alloc(%d): buffer %d, %d bytes at %p", size, b.ID, len(b.Bytes), b.Bytes)
		}
		le.PutUint64(b.Bytes[size-8:], uint64(round+1))
		write := c.write(0, size-8, 8)
		write.Buffer = b.ID
		c.do(write, c.read(0, 0, 8))
		c.wantWord("copy between buffers", 0, uint64(round+1))
		c.endpoint.Free(b)
	}
}

func testAtomics(n *node) {
	c := n.newClient()
	const at, big = regionSize - 8, 0x0102030405060708
	for _, step := range []struct {
		name          string
		request       fabric.Request
		before, after uint64
	}{
		{"add", c.add(at, 8, big), 0, big},
		{"add zero", c.add(at, 8, 0), big, big},
		{"swap that misses", c.swap(at, 8, big+1, 5), big, big},
		{"swap", c.swap(at, 8, big, math.MaxUint32), big, math.MaxUint32},
		{"carry", c.add(at, 8, 1), math.MaxUint32, 1 << 32},
		{"wrap", c.add(at, 8, math.MaxUint64), 1 << 32, math.MaxUint32},
	} {
		c.do(step.request, c.read(at, 16, 8))
		c.wantWord(step.name+", former value", 8, step.before)
		c.wantWord(step.name+", new value", 16, step.after)
	}
}

// testContendedAtomics counts with FetchAdd on one word and with CompareSwap on the next.
func testContendedAtomics(n *node) {
	const clients, width = 3, 16
	rounds := scaled(1000)
	var (
		tickets [clients][]uint64
		swapped [clients]uint64
	)
	n.together(clients, func(i int, c *client) error {
		var guess uint64
		for range rounds {
			batch := []fabric.Request{c.swap(8, 8*width, guess, guess+1)}
			for j := range width {
				batch = append(batch, c.add(0, 8*j, 1))
			}
			if err := c.try(batch...); err != nil {
				return err
			}
			for j := range width {
				tickets[i] = append(tickets[i], c.word(8*j))
			}
			if found := c.word(8 * width); found == guess {
				swapped[i]++
				guess++
			} else {
				guess = found
			}
		}
		return nil
	})
	for want, got := range slices.Sorted(slices.Values(slices.Concat(tickets[:]...))) {
		if got != uint64(want) {
			n.t.Fatalf("ticket %d was given out twice or never", want)
		}
	}
	c := n.newClient()
	c.do(c.read(8, 0, 8))
	c.wantWord("count of successful swaps", 0, swapped[0]+swapped[1]+swapped[2])
}

// testOrder posts each chain in one batch or in several, and all chains before any completes.
func testOrder(n *node) {
	c := n.newClient()
	chains := scaled(1000)
	for i := range chains {
		at := 64 * i
		c.setWord(at, math.MaxUint64)
		c.setWord(at+8, uint64(i))
		chain := []fabric.Request{c.write(at, at, 8), c.write(at, at+8, 8), c.add(at, at+16, 7), c.read(at, at+24, 8)}
		for part := range slices.Chunk(chain, 1+i%len(chain)) {
			c.post(part...)
		}
	}
	must(n.t, c.finish())
	for i := range chains {
		c.wantWord("an atomic after two Writes", 64*i+16, uint64(i))
		c.wantWord("a Read after an atomic", 64*i+24, uint64(i)+7)
	}
}

// testVisibility has two clients each write a counter, flush it with a Read, and then read the other's.
// Of two such rounds, at least one must see the other.
func testVisibility(n *node) {
	rounds := scaled(3000)
	var seen [2][]uint64
	n.together(2, func(i int, c *client) error {
		for round := range rounds {
			c.setWord(0, uint64(round+1))
			if err := c.try(c.write(64*i, 0, 8), c.read(64*i, 8, 8)); err != nil {
				return err
			}
			if err := c.try(c.read(64*(1-i), 16, 8)); err != nil {
				return err
			}
			seen[i] = append(seen[i], c.word(16))
		}
		return nil
	})
	for round, missed := range seen[0] {
		if missed < uint64(rounds) && seen[1][missed] <= uint64(round) {
			n.t.Fatalf("rounds %d and %d each missed the other's flushed Write", round, missed)
		}
	}
}

// testWholeWords races Reads with Writes that fill a span with one byte value.
func testWholeWords(n *node) {
	const remote, length, depth = 56, 1003, 8
	n.together(3, func(i int, c *client) error {
		for round := range scaled(400) {
			for j := range depth {
				if local := 1024*j + 3; i == 0 {
					c.post(c.read(remote, local, length))
				} else {
					copy(c.Bytes[local:], bytes.Repeat([]byte{byte(round*depth + j + 100*i)}, length))
					c.post(c.write(remote, local, length))
				}
			}
			if err := c.finish(); err != nil {
				return err
			}
			for j := range depth {
				for word := range slices.Chunk(c.Bytes[1024*j+3:][:length&^7], 8) {
					if le.Uint64(word) != uint64(word[0])*0x0101010101010101 {
						return fmt.Errorf("torn word %x", word)
					}
				}
			}
		}
		return nil
	})
}

func testHugeBatch(n *node) {
	c := n.newClient()
	pairs := scaled(250_000)
	const back = bufferSize / 2
	var batch []fabric.Request
	for i := range pairs {
		c.setWord(8*i, uint64(i+1))
		batch = append(batch, c.write(8*i, 8*i, 8))
	}
	for i := range pairs {
		batch = append(batch, c.read(8*i, back+8*i, 8))
	}
	c.do(batch...)
	if !bytes.Equal(c.Bytes[:back], c.Bytes[back:]) {
		n.t.Fatal("a batch of many requests completed without all of its results")
	}

	batch = batch[:0]
	for range scaled(40) {
		batch = append(batch, c.write(back, 0, fabric.MaxTransfer), c.read(back, back, fabric.MaxTransfer))
	}
	clear(c.Bytes[back:])
	c.do(batch...)
	if !bytes.Equal(c.Bytes[:fabric.MaxTransfer], c.Bytes[back:][:fabric.MaxTransfer]) {
		n.t.Fatal("a batch of large requests completed without all of its results")
	}
}

// testManyBatches checks that the count of completions never runs ahead of the results.
func testManyBatches(n *node) {
	c := n.newClient()
	for i := range scaled(20_000) {
		le.PutUint64(n.Region()[8*i:], uint64(i+1))
		c.post(c.read(8*i, 8*i, 8))
	}
	if p := c.conn.Progress(); p != (fabric.Progress{}) {
		n.t.Fatalf("progress %+v before any Poll", p)
	}
	checked := 0
	must(n.t, c.await(func(p fabric.Progress) bool {
		for ; checked < int(p.Completed); checked++ {
			c.wantWord("a completed Read", 8*checked, uint64(checked+1))
		}
		return p.Completed == c.posted
	}))
}

func testTwoNodes(n *node) {
	other := newNode(n.t, n.fabric) // First, so that it outlives the endpoint.
	first := n.newClient()
	second := first.connect(other)
	first.setWord(0, 42)
	first.do(first.write(0, 0, 8), first.read(0, 8, 8))
	second.do(second.write(8, 8, 8), second.read(0, 16, 16))
	second.wantWord("a word written on the other node", 16, 0)
	second.wantWord("a word copied from the other node", 24, 42)
}
