package memnode

import (
	"errors"

	"github.com/hdtx/hdtx/internal/fabric"
)

var errToken = errors.New("token is unknown, used or revoked")

// Host returns the node as a fabric sees it. Its region is valid until Close.
func (n *Node) Host() fabric.Host { return host{n} }

type host struct{ node *Node }

func (h host) Region() []byte { return h.node.storage.bytes }

func (h host) Admit(token fabric.Token, revoke func()) (fabric.Session, error) {
	n := h.node
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.stopped != nil {
		return nil, n.stopped
	}
	s := n.unused[token]
	if s == nil {
		return n.admitChains(token, revoke)
	}
	delete(n.unused, token)
	s.owner.unusedTokens--
	s.revoke = revoke
	return s, nil
}

// A session is a token, and then the data connection that it admitted.
type session struct {
	owner  *connection
	token  fabric.Token
	revoke func() // nil until admitted

	ring         int
	revokeChains func() // nil without a chain connection
}

func (s *session) Receive(message []byte, answer func(error)) {
	n := s.owner.node
	n.messages.Add(1)
	n.storage.receive(message, answer)
}

// revoke ends the tokens and data connections of one control connection, or of all if only is nil.
// When it returns, none of their requests can land. The caller holds changing.
func (n *Node) revoke(only *connection) {
	var sessions []*session
	n.mu.Lock()
	for _, c := range n.connections {
		if only == nil || c == only {
			sessions = append(sessions, c.sessions...)
			c.sessions, c.unusedTokens = nil, 0
		}
	}
	for _, s := range sessions {
		delete(n.unused, s.token)
	}
	n.mu.Unlock()
	for _, s := range sessions {
		if s.revoke != nil {
			s.revoke()
		}
		if s.revokeChains != nil {
			s.revokeChains()
		}
	}
}
