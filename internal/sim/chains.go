package sim

import (
	"fmt"
	"time"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/fabric/softnic"
	"github.com/hdtx/hdtx/offload"
)

// chainPause is the chance that a connection's chains stand still before a step, for up to MaxStall.
const chainPause = 0.005

// chains runs a connection's release chains one entry, or one part of a copy, at a time, while its
// other requests go on. Once the connection is severed they stay where they are.
type chains struct {
	softnic.Bus
	conn  *conn
	nic   offload.SoftNIC
	runAt time.Duration

	copying fabric.Request
	source  []byte // in the region, and read only as each part lands
	parts   parts
}

// CutChains counts the chains that were stopped for good between the start of their copy and its end.
func (n *Network) CutChains() int { return n.cutChains }

func (c *conn) openChains(session offload.Session) (err error) {
	c.chains = &chains{Bus: c.region, conn: c, runAt: never}
	c.session = c.chains
	c.chains.nic, err = softnic.NewChains(session, c.region, c.chains)
	return err
}

func (c *conn) chainsAt() time.Duration {
	if c.chains == nil || c.severed {
		return never
	}
	return c.chains.runAt
}

func (h *chains) Receive(message []byte, answer func(error)) {
	if h.runAt == never {
		h.runLater()
	}
	answer(h.nic.Receive(message))
}

func (h *chains) runLater() {
	n := h.conn.network
	if h.runAt = n.now + n.latency(nicLatency); n.chance(chainPause) {
		h.runAt += n.upTo(n.options.MaxStall)
	}
}

// Copy only begins the copy. The emulator takes no step until it has ended.
func (h *chains) Copy(to, from uint64, length uint32) error {
	h.copying, h.source = fabric.Request{Op: fabric.Write, Remote: to, Length: length}, h.Bus[from:][:length]
	h.parts = h.conn.network.cut(&h.copying)
	return nil
}

func (h *chains) step() {
	h.runLater()
	if h.parts.left != 0 {
		h.conn.runPart(h.copying, h.source, &h.parts)
		return
	}
	if ran, err := h.nic.Step(); err != nil {
		h.conn.sever(fmt.Errorf("%w: %w", fabric.ErrBroken, err))
	} else if !ran {
		h.runAt = never
	}
}
