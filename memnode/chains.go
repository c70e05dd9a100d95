package memnode

import (
	"errors"

	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/persist"
	"github.com/hdtx/hdtx/internal/redo"
	"github.com/hdtx/hdtx/offload"
)

// offer says who can run release chains here. The caller holds mu.
func (n *Node) offer() offload.Offer {
	switch {
	case n.storage.durability == persist.Pmem:
		return offload.Offer{Obstacle: "a chain does not flush its copy to persistent memory"}
	case n.port == nil || n.port.verbs == nil:
		return offload.Offer{Emulated: true, Obstacle: "only the verbs fabric has a NIC"}
	}
	return n.port.verbs.Offer()
}

// admitChains admits the chain connection of a worker that has not yet used its own token. The caller holds mu.
func (n *Node) admitChains(token fabric.Token, revoke func()) (fabric.Session, error) {
	for _, executor := range []offload.Mode{offload.NIC, offload.Emulated} {
		s := n.unused[offload.Token(token, executor)]
		if s == nil || s.ring == control.NoRing || s.revokeChains != nil {
			continue
		}
		if _, _, err := n.offer().Choose(executor); err != nil {
			return nil, err
		}
		s.revokeChains = revoke
		return chainSession{executor, n.storage.geometry.Ring(s.ring) + redo.CountOffset}, nil
	}
	return nil, errToken
}

// chainSession implements [offload.Session].
type chainSession struct {
	executor offload.Mode
	count    uint64
}

func (s chainSession) Chains() (offload.Mode, uint64) { return s.executor, s.count }

func (chainSession) Receive(_ []byte, answer func(error)) {
	answer(errors.New("this fabric runs no release chains"))
}
