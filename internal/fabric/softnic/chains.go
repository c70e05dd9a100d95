package softnic

import (
	"fmt"
	"sync/atomic"

	"github.com/hdtx/hdtx/offload"
)

// chainSession runs a chain for each Send, before Receive returns. So a port that
// waits for its running batch has also waited for its chains.
type chainSession struct{ nic offload.SoftNIC }

// NewChains returns the chains that a session asks for.
func NewChains(session offload.Session, region []byte, bus offload.Bus) (offload.SoftNIC, error) {
	executor, count := session.Chains()
	if executor != offload.Emulated {
		return offload.SoftNIC{}, fmt.Errorf("%w: a software NIC has no %s executor", offload.ErrUnsupported, executor)
	}
	return offload.NewSoftNIC(uint64(len(region)), count, bus)
}

func (s chainSession) Receive(message []byte, answer func(error)) {
	err := s.nic.Receive(message)
	if err == nil {
		err = s.nic.Run()
	}
	answer(err)
}

// Bus lets chains work on a region, which starts on a word, with the CPU.
type Bus []byte

// Copy implements [offload.Bus].
func (b Bus) Copy(to, from uint64, length uint32) error {
	move(b[to:][:length], b[from:][:length], to)
	return nil
}

// FetchAdd implements [offload.Bus].
func (b Bus) FetchAdd(at, addend uint64) (uint64, error) {
	return atomic.AddUint64(word(b[at:]), addend) - addend, nil
}
