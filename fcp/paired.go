package fcp

import (
	"cmp"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/scratch"
)

// onChains, added to a request's operation, sends it on the node's chain connection.
const onChains fabric.Op = 0x80

// pairedConn makes a node's two connections look like one, whose batches complete when both their halves have.
type pairedConn struct {
	plain, chains half
	unfinished    scratch.Queue[[2]uint64] // for each batch, what each half has to complete
	completed     uint64
	looks         []fabric.Request
}

type half struct {
	fabric.Conn
	requests []fabric.Request
	posted   uint64
}

func newPairedConn(plain, chains fabric.Conn) *pairedConn {
	completed := plain.Progress().Completed
	return &pairedConn{
		plain: half{Conn: plain, posted: completed}, chains: half{Conn: chains, posted: chains.Progress().Completed}, completed: completed,
	}
}

// Post moves a Read of the count behind all of the batch's patches, in the hope that it finds them done.
func (p *pairedConn) Post(batch []fabric.Request) {
	for _, r := range batch {
		to := &p.plain.requests
		switch r.Op {
		case onChains | fabric.Send:
			to = &p.chains.requests
		case onChains | fabric.Read:
			to = &p.looks
		}
		r.Op &^= onChains
		*to = append(*to, r)
	}
	p.chains.requests, p.looks = append(p.chains.requests, p.looks...), p.looks[:0]
	p.chains.flush()
	p.plain.flush()
	p.unfinished.Push([2]uint64{p.plain.posted, p.chains.posted})
}

func (h *half) flush() {
	if len(h.requests) > 0 {
		h.Post(h.requests)
		h.posted++
		scratch.Empty(&h.requests)
	}
}

func (p *pairedConn) Progress() fabric.Progress {
	plain, chains := p.plain.Progress(), p.chains.Progress()
	for p.unfinished.Len() > 0 && p.unfinished.At(0)[0] <= plain.Completed && p.unfinished.At(0)[1] <= chains.Completed {
		p.unfinished.Pop()
		p.completed++
	}
	return fabric.Progress{Completed: p.completed, Answered: plain.Answered, Err: cmp.Or(plain.Err, chains.Err)}
}
