package fabrictest

import (
	"bytes"
	"errors"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hdtx/hdtx/internal/fabric"
)

// Token is the one token that a [Host] admits, any number of times.
var Token = fabric.Token{0: 'o', 1: 'k', 31: '!'}

// Host is a memory node for tests. It keeps every message for the test to answer.
type Host struct {
	region []byte

	mu       sync.Mutex
	revokes  []func()
	messages []Message
}

// Message is a Send that a [Host] received.
type Message struct {
	Bytes     []byte
	FirstWord uint64 // of the region, when the message arrived
	Answer    func(error)
}

// NewHost returns a host whose region is a shared mapping of a memory file that stays open.
// When the test ends, it revokes every connection and unmaps the region.
func NewHost(t testing.TB, size int) *Host {
	t.Helper()
	fd, err := unix.MemfdCreate("fabrictest", unix.MFD_CLOEXEC)
	must(t, err)
	t.Cleanup(func() { must(t, unix.Close(fd)) })
	must(t, unix.Ftruncate(fd, int64(size)))
	region, err := unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	must(t, err)
	h := &Host{region: region}
	t.Cleanup(func() {
		for i := range h.Admitted() {
			h.Revoke(i)
		}
		must(t, unix.Munmap(region))
	})
	return h
}

// Region implements [fabric.Host].
func (h *Host) Region() []byte { return h.region }

// Admit implements [fabric.Host].
func (h *Host) Admit(token fabric.Token, revoke func()) (fabric.Session, error) {
	if token != Token {
		return nil, errors.New("unknown token")
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.revokes = append(h.revokes, revoke)
	return h, nil
}

// Receive implements [fabric.Session].
func (h *Host) Receive(message []byte, answer func(error)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.messages = append(h.messages, Message{bytes.Clone(message), le.Uint64(h.region), answer})
}

// Admitted counts the connections so far.
func (h *Host) Admitted() int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.revokes)
}

// Revoke revokes the i-th connection.
func (h *Host) Revoke(i int) {
	h.mu.Lock()
	revoke := h.revokes[i]
	h.mu.Unlock()
	revoke()
}

// Messages returns the messages so far, of all connections.
func (h *Host) Messages() []Message {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.messages
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
