package softnic

import (
	"encoding/binary"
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
	// stride is how many requests run between two looks ahead.
	stride = 16
)

// linePair keeps what follows it off its neighbour's cache line and the one prefetched with it.
type linePair [128]byte

// Port is the node's side of one connection. Its methods are safe from any goroutine.
type Port struct {
	_        linePair
	running  sync.Mutex // held while requests land; only revocation contends for it
	barrier  atomic.Uint32
	unfenced bool // the latest request was a Write
	region   []byte
	session  fabric.Session
	answer   func(error)
	notify   func()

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
	for prefetched := 0; len(batch) > 0; {
		if ahead := min(len(batch), 2*stride); prefetched < ahead {
			p.prefetch(batch[prefetched:ahead])
			prefetched = ahead
		}
		if p.failure.Load() != nil {
			return false
		}
		done := p.runWords(batch[:min(len(batch), stride)], buffers)
		if done == 0 {
			if done = 1; !p.runAny(&batch[0], buffers) {
				return false
			}
		}
		batch, prefetched = batch[done:], prefetched-done
	}
	return true
}

// runAny runs one request, or refuses it.
func (p *Port) runAny(r *fabric.Request, buffers Buffers) bool {
	local := buffers.Local(r)
	if local == nil || !InBounds(p.region, r) {
		p.fail(Refusal(r))
		return false
	}
	if p.order(r.Op); r.Op == fabric.Send {
		p.received.Add(1)
		p.session.Receive(local, p.answer)
	} else {
		Execute(p.region, r, local)
	}
	return true
}

// runWords runs requests until one is not a legal Read, Write or FetchAdd of whole words, and returns how many.
// Nearly all are, and a loop that calls nothing takes a third of the time.
//
//go:norace
//go:nocheckptr
func (p *Port) runWords(batch []fabric.Request, buffers Buffers) int {
	for i := range batch {
		r := &batch[i]
		n, size := uint64(r.Length), uint64(len(p.region))
		if (r.Remote|n|uint64(r.Local))%wordSize != 0 || n-1 >= fabric.MaxTransfer || r.Remote > size || n > size-r.Remote ||
			uint(r.Buffer) >= uint(len(buffers)) || uint64(r.Local)+n > uint64(len(buffers[r.Buffer])) {
			return i
		}
		to := unsafe.Add(unsafe.Pointer(unsafe.SliceData(p.region)), r.Remote)
		from := unsafe.Add(unsafe.Pointer(unsafe.SliceData(buffers[r.Buffer])), r.Local)
		switch {
		case r.Op == fabric.Write:
			p.order(fabric.Write)
		case r.Op == fabric.Read:
			p.order(fabric.Read)
			to, from = from, to
		case r.Op == fabric.FetchAdd && n == wordSize:
			p.order(fabric.FetchAdd)
			binary.LittleEndian.PutUint64((*[wordSize]byte)(from)[:], atomic.AddUint64((*uint64)(to), r.Operand)-r.Operand)
			continue
		default:
			return i
		}
		moveWords(to, from, uintptr(n))
	}
	return len(batch)
}

// order puts a fence before a request, unless the processor keeps it behind the one before anyway.
func (p *Port) order(op fabric.Op) {
	if !storesInOrder || p.unfenced && (op == fabric.Read || op == fabric.Send) {
		p.fence()
	}
	p.unfenced = op == fabric.Write
}

// prefetch overlaps the cache misses of some requests with each other, and with the requests before them.
func (p *Port) prefetch(batch []fabric.Request) {
	hardware.PrefetchSpans(unsafe.SliceData(p.region), &batch[0].Remote, &batch[0].Length, unsafe.Sizeof(batch[0]), len(batch))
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
