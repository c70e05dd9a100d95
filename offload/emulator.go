package offload

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// Bus is an emulator's way to the region. The offsets have been checked. Calls take effect in order.
type Bus interface {
	Copy(to, from uint64, length uint32) error
	FetchAdd(at, addend uint64) (former uint64, err error)
}

// EmulatedNumbers are the names of an emulator's queues.
var EmulatedNumbers = Numbers{Control: 1, Work: 2, Arrivals: 3}

// Emulator runs the entries of a connection's two send queues as a card would. It fetches each
// as early as a card may, so a patch that comes after the doorbell or the SEND_EN is not seen.
// After an error it must not be used again.
type Emulator struct {
	chains        *Chains
	region        Region
	bus           Bus
	control, work sendQueue
	arrived       uint64 // completions of receives
	finished      uint64 // completions on the work queue
}

type sendQueue struct {
	at           int
	number       uint32
	ran, fetched uint64
	cache        [QueueSize]byte
}

// NewEmulator returns an emulator whose doorbell has not been rung.
func NewEmulator(chains *Chains, region Region, bus Bus) *Emulator {
	e := &Emulator{chains: chains, region: region, bus: bus}
	e.control.at, e.control.number = ControlAt, chains.Control
	e.work.at, e.work.number = WorkAt, chains.Work
	return e
}

// Ring tells the emulator of the chains that have been written.
func (e *Emulator) Ring() error {
	counter, _ := e.chains.Doorbell()
	return e.fetch(&e.control, counter)
}

func (e *Emulator) fetch(q *sendQueue, counter uint16) error {
	end := q.fetched + uint64(counter-uint16(q.fetched))
	if end-q.ran > QueueBlocks {
		return fmt.Errorf("queue %d cannot go on to entry %d from %d", q.number, counter, uint16(q.ran))
	}
	for ; q.fetched < end; q.fetched++ {
		copy(q.cache[blockAt(0, q.fetched):][:blockSize], e.chains.Memory[blockAt(q.at, q.fetched):])
	}
	return nil
}

// Arrived counts a receive whose bytes are in place.
func (e *Emulator) Arrived() { e.arrived++ }

// Finished returns how many chains have run to their end.
func (e *Emulator) Finished() uint64 { return e.finished }

// Step runs one entry, and reports whether any could run.
func (e *Emulator) Step() (bool, error) {
	q := &e.work
	if q.ran == q.fetched {
		if q = &e.control; q.ran == q.fetched {
			return false, nil
		}
	}
	ran, err := e.execute(q, q.cache[blockAt(0, q.ran):][:blockSize])
	if err != nil {
		return false, fmt.Errorf("entry %d of chain queue %d: %w", q.ran, q.number, err)
	}
	if ran {
		q.ran++
	}
	return ran, nil
}

// Run steps until every queue is empty or waits.
func (e *Emulator) Run() error {
	for {
		if ran, err := e.Step(); !ran {
			return err
		}
	}
}

func (e *Emulator) execute(q *sendQueue, entry []byte) (ran bool, err error) {
	c := parseControl(entry)
	if c.index != uint16(q.ran) || c.queue != q.number || c.segments == 0 || c.segments != c.op.segments() {
		return false, fmt.Errorf("bad control segment %x", entry[:segmentSize])
	}
	switch index, number := parseTarget(entry[targetAt:]); {
	case c.op == opWait && number == e.chains.Arrivals:
		if (uint32(e.arrived)-1-index)&numberMask > numberMask/2 {
			return false, nil
		}
	case c.op == opSendEnable && number == e.work.number:
		err = e.fetch(&e.work, uint16(index))
	case c.op == opWrite:
		from := parseData(entry[writeDataAt:])
		err = e.write(parseRemote(entry[remoteAt:], from.Length), from)
	case c.op == opFetchAdd:
		err = e.fetchAdd(parseRemote(entry[remoteAt:], wordSize), be.Uint64(entry[addendAt:]), parseData(entry[atomicDataAt:]))
	default:
		err = fmt.Errorf("it names the unknown queue %d", number)
	}
	if err == nil && q == &e.work && c.flags&wantsCompletion != 0 {
		e.finished++
	}
	return true, err
}

func (e *Emulator) write(to, from Segment) error {
	if target, source := e.chains.own(to), e.chains.own(from); target != nil && source != nil {
		copy(target, source)
		return nil
	}
	target, targetOK := e.region.offset(to)
	source, sourceOK := e.region.offset(from)
	if !targetOK || !sourceOK {
		return fmt.Errorf("a copy from %+v to %+v is outside the region, or has the wrong key", from, to)
	}
	return e.bus.Copy(target, source, to.Length)
}

func (e *Emulator) fetchAdd(word Segment, addend uint64, result Segment) error {
	at, ok := e.region.offset(word)
	room := e.chains.own(result)
	if !ok || at%wordSize != 0 || len(room) != wordSize {
		return fmt.Errorf("an atomic on %+v into %+v is misaligned, outside its memory, or has the wrong key", word, result)
	}
	former, err := e.bus.FetchAdd(at, addend)
	binary.LittleEndian.PutUint64(room, former)
	return err
}

// SoftNIC is the chains of one connection to a software NIC: an emulator with a receive queue
// and memory of its own, which it refills as chains finish.
type SoftNIC struct{ *Emulator }

// NewSoftNIC posts the first chains for a [SoftRegion] of the given size.
func NewSoftNIC(size, count uint64, bus Bus) (SoftNIC, error) {
	region := SoftRegion(size)
	chains := &Chains{
		Memory: make([]byte, MemorySize), Key: region.Keys[0] + 1, Numbers: EmulatedNumbers, Count: region.Segment(count, wordSize),
	}
	n := SoftNIC{NewEmulator(chains, region, bus)}
	return n, n.refill()
}

func (n SoftNIC) refill() error {
	n.chains.Refill(n.finished)
	return n.Ring()
}

// Receive scatters a Send. Its chain runs in later calls of Step or Run.
func (n SoftNIC) Receive(message []byte) error {
	if err := n.refill(); err != nil {
		return err
	}
	if n.arrived == n.chains.Posted() {
		return errors.New("a patch found no chain posted: its sender had no credit")
	}
	if len(message) > PatchSize {
		return fmt.Errorf("a patch has %d bytes, not %d", PatchSize, len(message))
	}
	for _, s := range n.chains.Scatter(n.arrived) {
		message = message[copy(n.chains.own(s), message):]
	}
	n.Arrived()
	return nil
}
