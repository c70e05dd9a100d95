// Package offload lets a memory node's NIC copy an object's new image from the node's log to the
// object, so that the image crosses the network once for each replica. docs/offload.md has the design.
//
// A worker opens a second connection to the node, on which every Send is a patch ([Region.Patch])
// that aims and starts one pre-posted chain. [Chains] encodes the chains as mlx5 work-queue entries.
// A ConnectX card runs those bytes, and so does an [Emulator].
package offload

import (
	"errors"
	"fmt"

	"github.com/hdtx/hdtx/internal/fabric"
)

// Mode says who copies a committed image to its object.
type Mode string

const (
	// Auto is NIC on each node that offers it, and Remote on the others. The empty mode means the same.
	Auto Mode = "auto"
	// NIC has a ConnectX card run the chains.
	NIC Mode = "nic"
	// Emulated has the memory node's CPU run the chains.
	Emulated Mode = "emulated"
	// Remote uses no chain: the worker sends each image again.
	Remote Mode = "remote"
)

// Modes lists every mode.
var Modes = []Mode{Auto, NIC, Emulated, Remote}

// ErrUnsupported is wrapped by the error for a mode that a node cannot give.
var ErrUnsupported = errors.New("release mode unsupported")

// Offer says which executors a memory node has.
type Offer struct {
	NIC      bool `json:"nic"`
	Emulated bool `json:"emulated"`
	// Obstacle says why one is missing.
	Obstacle string `json:"obstacle,omitempty"`
}

// Choose returns the mode to use with a node, which is never Auto, and the reason.
func (o Offer) Choose(wanted Mode) (mode Mode, reason string, err error) {
	switch {
	case wanted == Remote, wanted == NIC && o.NIC, wanted == Emulated && o.Emulated:
		return wanted, "it was asked for", nil
	case wanted != Auto && wanted != "":
		return "", "", fmt.Errorf("%w: %s was asked for, but %s", ErrUnsupported, wanted, o.Obstacle)
	case o.NIC:
		return NIC, "the card passed its self-test", nil
	}
	return Remote, o.Obstacle + "; emulated chains would spend the memory node's CPU", nil
}

// Token turns a worker's token into the one for its chain connection with the given executor, and
// back. The node takes it once, and only before the worker's own, so that it cannot outlive that.
func Token(token fabric.Token, executor Mode) fabric.Token {
	for i := range token {
		token[i] ^= executor[i%len(executor)]
	}
	return token
}

// Session is what a host admits a chain connection with. The fabric then gives the connection's
// Sends to chains and not to Receive, and need not answer them. Revocation stops the chains too.
type Session interface {
	fabric.Session
	// Chains returns the executor, and the offset of the word in the region that counts finished chains.
	Chains() (executor Mode, count uint64)
}
