package softnic

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/hardware"
	"github.com/hdtx/hdtx/offload"
)

// ErrRevoked is the error of a port that its host revoked.
var ErrRevoked = fmt.Errorf("%w: the node revoked it", fabric.ErrBroken)

// storesInOrder is true where the only reordering is that of a load before an earlier store.
const storesInOrder = runtime.GOARCH == "amd64"

const (
	lineSize      = 64
	prefetchAhead = 12
	prefetchBytes = 4 * lineSize
)

// linePair keeps what follows it off its neighbour's cache line and the one prefetched with it.
type linePair [128]byte

// Port is the node's side of one connection. Its methods are safe from any goroutine.
type Port struct {
	_       linePair
	running sync.Mutex // held while requests land; only revocation contends for it
	barrier atomic.Uint32
	region  []byte
	session fabric.Session
	answer  func(error)
	notify  func()

	received atomic.Uint64
	answered atomic.Uint64
	failure  atomic.Pointer[error]
	_        linePair
}

// Admit asks host for a connection. The port calls notify, which must not block, from any
// goroutine when Answered or Err has changed.
func Admit(host fabric.Host, token fabric.Token, notify func()) (*Port, error) {
	p := &Port{notify: notify}
	p.answer = p.countAnswer
	session, err := host.Admit(token, func() { p.Break(ErrRevoked) })
	if err != nil {
		return nil, err
	}
	p.session, p.region = session, host.Region()
	if uintptr(unsafe.Pointer(unsafe.SliceData(p.region)))%wordSize != 0 {
		return nil, errors.New("the region does not start on an 8-byte word")
	}
	if chained, ok := session.(offload.Session); ok {
		nic, err := NewChains(chained, p.region, Bus(p.region))
		if err != nil {
			return nil, err
		}
		p.session = chainSession{nic}
	}
	return p, nil
}

// Region returns the memory that the port's requests address.
func (p *Port) Region() []byte { return p.region }

// Run executes batch in order, and reports whether all of it ran. If not, the port is broken.
func (p *Port) Run(batch []fabric.Request, buffers Buffers) bool {
	p.running.Lock()
	defer p.running.Unlock() // Also the fence after the last Write.
	unfenced := false
	for i := range min(prefetchAhead, len(batch)) {
		p.prefetch(&batch[i])
	}
	for i := range batch {
		if i+prefetchAhead < len(batch) {
			p.prefetch(&batch[i+prefetchAhead])
		}
		if p.failure.Load() != nil {
			return false
		}
		r := &batch[i]
		local := buffers.Local(r)
		if local == nil || !InBounds(p.region, r) {
			p.fail(Refusal(r))
			return false
		}
		if !storesInOrder || unfenced && (r.Op == fabric.Read || r.Op == fabric.Send) {
			p.fence()
		}
		unfenced = r.Op == fabric.Write
		if r.Op == fabric.Send {
			p.received.Add(1)
			p.session.Receive(local, p.answer)
		} else {
			Execute(p.region, r, local)
		}
	}
	return true
}

// prefetch overlaps a request's cache misses with those of the requests before it.
func (p *Port) prefetch(r *fabric.Request) {
	end := min(r.Remote+min(uint64(r.Length), prefetchBytes), uint64(len(p.region)))
	for at := r.Remote &^ (lineSize - 1); at < end; at += lineSize {
		hardware.Prefetch(unsafe.Pointer(&p.region[at]))
	}
}

// fence orders every earlier access before every later one: a release, then an acquire.
func (p *Port) fence() {
	p.barrier.Store(0)
	p.barrier.Load()
}

func (p *Port) countAnswer(err error) {
	switch {
	case err != nil:
		p.fail(fmt.Errorf("%w: the node refused a message: %w", fabric.ErrBroken, err))
	case p.failure.Load() == nil: // A later answer must not pass for the one that failed.
		p.answered.Add(1)
		p.notify()
	}
}

func (p *Port) fail(err error) {
	if p.failure.CompareAndSwap(nil, &err) {
		p.notify()
	}
}

// Break fails the port with err, which wraps [fabric.ErrBroken], unless it has failed
// already. It returns once no request can land.
func (p *Port) Break(err error) {
	p.fail(err)
	p.running.Lock()
	defer p.running.Unlock()
}

// Received counts the Sends handed to the session.
func (p *Port) Received() uint64 { return p.received.Load() }

// Answered counts the Sends that the session answered before any failure.
func (p *Port) Answered() uint64 { return p.answered.Load() }

// Err returns why the port is broken, or nil.
func (p *Port) Err() error {
	if err := p.failure.Load(); err != nil {
		return *err
	}
	return nil
}
