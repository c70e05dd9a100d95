// Package baseline has the protocols that hdtx is measured against, as docs/baselines.md describes them.
// They are strictly serializable while nothing fails, and have no recovery.
package baseline

import (
	"fmt"
	"strings"

	"github.com/hdtx/hdtx/fcp"
)

// Product is the name of hdtx's own protocol.
const Product = "hdtx"

// Names lists what New accepts.
var Names = []string{Product, "ford", "farm", "cas", "faa"}

// New returns a value for compute.Options.Protocol, which is nil for Product.
func New(name string) (fcp.Protocol, error) {
	switch name {
	case Product:
		return nil, nil
	case "ford":
		return &optimistic{write: (*txn).writeAsFORD, undoes: true}, nil
	case "farm":
		return &optimistic{write: (*txn).writeAsFaRM, locksLate: true}, nil
	case "cas":
		return &spinning{}, nil
	case "faa":
		return &ticketed{}, nil
	}
	return nil, fmt.Errorf("protocol %q is not one of %s", name, strings.Join(Names, ", "))
}

// ticketed is hdtx with every ticket in the normal queue.
type ticketed struct{ fcp.Standard }

func (p *ticketed) Begin(x *fcp.Txn, a fcp.Attempt) fcp.Policy {
	return fcp.Policy{LocksReads: p.Standard.Begin(x, a).LocksReads}
}

// spinning is hdtx's commit under spin locks.
type spinning struct{ ticketed }

func (p *spinning) Begin(x *fcp.Txn, a fcp.Attempt) fcp.Policy {
	t := begin(x, a)
	t.spins, t.pinned = true, true
	return p.ticketed.Begin(x, a)
}

func (*spinning) Lock(x *fcp.Txn, h fcp.Handle, _ fcp.Need) { of(x).lock(h) }

func (*spinning) HandOn(x *fcp.Txn) bool {
	t := of(x)
	for claim := range int32(len(t.locks)) {
		if !x.GuardsWrites(claim) {
			t.unlock(claim)
		}
	}
	return false
}

func (*spinning) Unlock(x *fcp.Txn) { of(x).unlockAll() }
