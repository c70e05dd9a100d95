package offload

const (
	// Depth is how many chains a connection's queues hold.
	Depth = 256
	// Batch is how many are posted again at once.
	Batch = 32
	// Credits is how many chains a sender may have unfinished. A node that refills as they
	// finish then always has one posted.
	Credits = Depth - Batch

	// QueueBlocks is the length of each send queue. A chain has two entries in each.
	QueueBlocks = 2 * Depth
	// QueueSize is the size of each send queue.
	QueueSize = QueueBlocks * blockSize

	receiveSize = 2 * segmentSize
	wordSize    = 8
)

// The parts of a connection's memory. Each send queue starts on a page.
const (
	// ControlAt is the queue of WAITs and SEND_ENs.
	ControlAt = 0
	// WorkAt is the managed queue, which a card fetches only as far as SEND_EN has allowed.
	WorkAt     = ControlAt + QueueSize
	receivesAt = WorkAt + QueueSize
	scratchAt  = receivesAt + Depth*receiveSize
	// MemorySize is the size of it all.
	MemorySize = scratchAt + blockSize
)

// Numbers are the names that the executor gave to a connection's queues.
type Numbers struct {
	Control, Work uint32 // queue pairs
	Arrivals      uint32 // the completion queue of the connection's receives, and of nothing else
}

// Chains writes one connection's queues. Chain k is:
//
//	receive  RECV, scattered over the WRITE's addresses and length, and the FETCH_ADD's addend
//	control  WAIT for receive k; SEND_EN the work queue up to the end of chain k
//	work     WRITE from the log to the object; FETCH_ADD on the count
//
// Unpatched, a chain copies one scratch word to another and adds nothing.
type Chains struct {
	// Memory is MemorySize bytes, registered at Address with one Key for local and remote access.
	Memory  []byte
	Address uint64
	Key     uint32
	Numbers
	// Count is the word that finished chains add to.
	Count Segment

	posted uint64
}

// Posted returns how many chains have been written.
func (c *Chains) Posted() uint64 { return c.posted }

// Refill writes new chains, in whole batches, over those that have finished, and returns their numbers.
// The caller posts their receives and rings the control queue's doorbell.
func (c *Chains) Refill(finished uint64) (first, end uint64) {
	first = c.posted
	for end = finished - finished%Batch + Depth; c.posted < end; c.posted++ {
		c.write(c.posted)
	}
	return first, c.posted
}

func blockAt(queue int, index uint64) int { return queue + int(index%QueueBlocks)*blockSize }

func (c *Chains) segment(at int, length uint32) Segment {
	return Segment{c.Address + uint64(at), length, c.Key}
}

func (c *Chains) start(queue int, number uint32, index uint64, op opcode, flags uint8) []byte {
	b := c.Memory[blockAt(queue, index):]
	putControl(b, uint16(index), op, number, flags)
	return b
}

func (c *Chains) write(k uint64) {
	first, second := 2*k, 2*k+1

	b := c.start(WorkAt, c.Work, first, opWrite, 0)
	putRemote(b[remoteAt:], c.segment(scratchAt, wordSize))
	putData(b[writeDataAt:], c.segment(scratchAt+wordSize, wordSize))

	b = c.start(WorkAt, c.Work, second, opFetchAdd, wantsCompletion)
	putRemote(b[remoteAt:], c.Count)
	putData(b[atomicDataAt:], c.segment(scratchAt+2*wordSize, wordSize))

	putTarget(c.start(ControlAt, c.Control, first, opWait, 0)[targetAt:], uint32(k)&numberMask, c.Arrivals)
	putTarget(c.start(ControlAt, c.Control, second, opSendEnable, 0)[targetAt:], uint32(uint16(second+1)), c.Work)

	b = c.receive(k)
	putData(b, c.segment(blockAt(WorkAt, first)+remoteAt, copyPatchSize))
	putData(b[segmentSize:], c.segment(blockAt(WorkAt, second)+addendAt, addendSize))
}

func (c *Chains) receive(k uint64) []byte { return c.Memory[receivesAt+k%Depth*receiveSize:] }

// Scatter returns the scatter list of chain k's receive.
func (c *Chains) Scatter(k uint64) [2]Segment {
	b := c.receive(k)
	return [2]Segment{parseData(b), parseData(b[segmentSize:])}
}

// Doorbell returns the control queue's producer counter, and its latest entry.
func (c *Chains) Doorbell() (counter uint16, entry []byte) {
	return uint16(2 * c.posted), c.Memory[blockAt(ControlAt, 2*c.posted-1):][:blockSize]
}

// own returns the bytes that s names in the connection's memory, or nil.
func (c *Chains) own(s Segment) []byte {
	at := s.Address - c.Address
	if s.Key != c.Key || s.Address < c.Address || s.Length == 0 || at > MemorySize || uint64(s.Length) > MemorySize-at {
		return nil
	}
	return c.Memory[at:][:s.Length]
}
