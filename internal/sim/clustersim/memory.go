package clustersim

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/journal/journaltest"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/persist"
	"github.com/hdtx/hdtx/internal/placement"
	"github.com/hdtx/hdtx/memnode"
	"github.com/hdtx/hdtx/offload"
)

const (
	// logSize is small, so that the journal is folded in most runs.
	logSize = 512 << 10
	// patchSize is the unit in which changes to a region are tracked. Most of a region is never touched, and reading it is slow.
	patchSize = 4096
)

// memoryNode is a machine. The node on it comes and goes, and has a new ID once its data is lost.
type memoryNode struct {
	placement.Node
	w       *world
	node    *memnode.Node   // nil while it is down
	disk    *journaltest.FS // nil with memory durability
	syncing bool
	touched []bool // by patch
}

func (w *world) addMemory() *memoryNode {
	region := layout.Region{Data: w.shape.pool}
	m := &memoryNode{w: w, touched: make([]bool, region.Size()/patchSize)}
	m.Addr, m.Region = fmt.Sprint("memory", len(w.memory)), region
	w.memory = append(w.memory, m)
	m.wipe()
	m.start()
	return m
}

// wipe loses the data of a node that is down.
func (m *memoryNode) wipe() {
	if m.ID = ""; m.w.shape.durability == persist.Disk {
		m.disk = journaltest.New(m.w.random.Uint64())
	}
}

func (m *memoryNode) start() {
	var seed [32]byte
	binary.LittleEndian.PutUint64(seed[:], m.w.random.Uint64())
	options := memnode.Options{Size: m.Region.Data, Durability: m.w.shape.durability, LogSize: logSize, Rand: rand.NewChaCha8(seed), Manual: true}
	if m.disk != nil {
		options.Dir, options.FS = "data", m.disk
	}
	node, err := memnode.Open(options)
	if errors.Is(err, journaltest.ErrCrashed) {
		m.w.note("power lost during a start", m.Addr)
		m.disk.PowerLoss()
		node, err = memnode.Open(options)
	}
	m.w.must(err)
	m.node, m.syncing = node, false
	if id := node.Info().ID; m.ID == "" {
		m.ID = id
	} else if id != m.ID {
		m.w.failf("%s has lost its data", m.Addr)
	}
	m.w.network.AddHost(m.Addr, syncingHost{node.Host(), m})
}

func (m *memoryNode) halt() {
	if m.node != nil {
		m.w.network.RemoveHost(m.Addr)
		m.node.Kill()
		m.node = nil
	}
}

// syncSoon stands for the journal's goroutines.
func (m *memoryNode) syncSoon() {
	if m.syncing {
		return
	}
	m.syncing = true
	node := m.node
	m.w.network.After(m.w.between(2*time.Microsecond, 100*time.Microsecond), func() {
		if m.node != node {
			return
		}
		m.syncing = false
		sync := node.Commit
		if m.w.chance(0.005) {
			sync = node.Checkpoint
		}
		if err := sync(); !errors.Is(err, journaltest.ErrCrashed) {
			m.w.must(err)
		}
	})
}

type syncingHost struct {
	fabric.Host
	m *memoryNode
}

func (h syncingHost) Admit(token fabric.Token, revoke func()) (fabric.Session, error) {
	session, err := h.Host.Admit(token, revoke)
	if _, ok := session.(offload.Session); ok {
		h.m.w.events["chains posted"]++
		return session, err
	}
	return syncingSession{session, h.m}, err
}

type syncingSession struct {
	fabric.Session
	m *memoryNode
}

func (s syncingSession) Receive(message []byte, answer func(error)) {
	s.Session.Receive(message, answer)
	s.m.syncSoon()
}
