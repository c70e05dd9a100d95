package sim

import (
	"slices"

	"github.com/hdtx/hdtx/internal/fabric/softnic"
)

// pool keeps memory between uses and between runs.
type pool struct {
	lent, idle [][]byte // regions and buffers
	scratch    [][]byte // for bytes in transit
}

// lend returns zeroed, page-aligned memory.
func (p *pool) lend(size int) []byte {
	var memory []byte
	if i := slices.IndexFunc(p.idle, func(b []byte) bool { return len(b) == size }); i >= 0 {
		memory = p.idle[i]
		p.idle = slices.Delete(p.idle, i, i+1)
		clear(memory)
	} else {
		memory = softnic.Pages(size)
	}
	p.lent = append(p.lent, memory)
	return memory
}

func (p *pool) takeBack(memory []byte) {
	p.lent = slices.DeleteFunc(p.lent, func(b []byte) bool { return &b[0] == &memory[0] })
	p.idle = append(p.idle, memory)
}

// reclaim takes back everything, keeping a bounded number of the most recent.
func (p *pool) reclaim() {
	const kept = 256
	p.idle, p.lent = append(p.idle, p.lent...), nil
	p.idle = slices.Delete(p.idle, 0, max(0, len(p.idle)-kept))
}

func (p *pool) clone(bytes []byte) []byte {
	var spare []byte
	if last := len(p.scratch) - 1; last >= 0 {
		spare, p.scratch = p.scratch[last], p.scratch[:last]
	}
	return append(spare, bytes...)
}

func (p *pool) discard(clone []byte) { p.scratch = append(p.scratch, clone[:0]) }
