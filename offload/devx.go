package offload

// Stock verbs cannot make a queue pair that runs WAIT or is managed, so the two send queues are
// made with firmware commands, through DEVX. A command is an array of big-endian 32-bit words.

// field is some bits of the word at a byte offset.
type field struct{ at, high, low int }

func (f field) mask() uint32 { return uint32(1<<(f.high-f.low+1) - 1) }

func (f field) get(b []byte) uint32 { return be.Uint32(b[f.at:]) >> f.low & f.mask() }

// set needs the field to be zero.
func (f field) set(b []byte, value uint32) {
	be.PutUint32(b[f.at:], be.Uint32(b[f.at:])|value&f.mask()<<f.low)
}

// Sizes of the commands' outputs.
const (
	ReplySize      = 0x10
	CapabilitySize = ReplySize + 0x1000
)

const (
	queryCapabilities = 0x100
	createQP          = 0x500
	resetToInit       = 0x502
	initToReceiving   = 0x503
	receivingToReady  = 0x504

	qpCommandSize = 0x110
	qpc           = 0x18 // the queue pair's context, within a command

	doorbellOffsetAt = qpc + 0xa0
	gidAt, macAt     = qpc + 0x28, qpc + 0x3e
)

var (
	commandOpcode   = field{0x00, 31, 16}
	commandModifier = field{0x04, 15, 0}
	commandQP       = field{0x08, 23, 0} // also in the reply to createQP
	optionalFields  = field{0x10, 31, 0}
	queueMemory     = field{0x108, 31, 0}
	queueMemoryOK   = field{0x10c, 31, 31}
	replyStatus     = field{0x00, 31, 24}
	replySyndrome   = field{0x04, 31, 0}

	hasCrossChannel = field{ReplySize + 0x44, 19, 19}
	forcesLoopback  = field{ReplySize + 0x00, 25, 25}
	timestampKinds  = field{ReplySize + 0x00, 1, 0}

	migrationState   = field{qpc + 0x00, 12, 11}
	protectionDomain = field{qpc + 0x04, 23, 0}
	pathMTU          = field{qpc + 0x08, 31, 29}
	logMaxMessage    = field{qpc + 0x08, 28, 24}
	logQueueBlocks   = field{qpc + 0x08, 14, 11}
	timestampFormat  = field{qpc + 0x08, 7, 6}
	doorbellPage     = field{qpc + 0x0c, 23, 0}
	remoteQP         = field{qpc + 0x14, 23, 0}
	forceLoopback    = field{qpc + 0x18, 31, 31}
	remoteLID        = field{qpc + 0x1c, 15, 0}
	ackTimeout       = field{qpc + 0x20, 31, 27}
	sourceGID        = field{qpc + 0x20, 23, 16}
	hopLimit         = field{qpc + 0x20, 7, 0}
	sourceUDPPort    = field{qpc + 0x38, 15, 0}
	portNumber       = field{qpc + 0x3c, 23, 16}
	logOwnAtomics    = field{qpc + 0x70, 23, 21}
	retries          = field{qpc + 0x70, 18, 16}
	sendCQ           = field{qpc + 0x7c, 23, 0}
	logPeerAtomics   = field{qpc + 0x90, 23, 21}
	atomicMode       = field{qpc + 0x90, 19, 16}
	remoteAccess     = field{qpc + 0x90, 15, 13}
	managedSends     = field{qpc + 0x90, 1, 1}
	runsWaits        = field{qpc + 0x90, 0, 0}
	receiveCQ        = field{qpc + 0x9c, 23, 0}
	receiveQueueKind = field{qpc + 0xac, 26, 24}
	doorbellMemoryOK = field{qpc + 0xd0, 28, 28}
	doorbellMemory   = field{qpc + 0xe4, 31, 0}
)

func command(op uint32, size int, values map[field]uint32) []byte {
	b := make([]byte, size)
	commandOpcode.set(b, op)
	for f, value := range values {
		f.set(b, value)
	}
	return b
}

// QueryGeneral returns the command that fetches a card's general capabilities.
func QueryGeneral() []byte {
	return command(queryCapabilities, ReplySize, map[field]uint32{commandModifier: 1})
}

// QueryRoCE returns the command that fetches its RoCE capabilities.
func QueryRoCE() []byte {
	return command(queryCapabilities, ReplySize, map[field]uint32{commandModifier: 9})
}

// HasCrossChannel reports whether the reply to QueryGeneral promises WAIT and SEND_EN.
func HasCrossChannel(reply []byte) bool { return hasCrossChannel.get(reply) == 1 }

// Refusal returns what a reply says of a command that failed.
func Refusal(reply []byte) (status, syndrome uint32) {
	return replyStatus.get(reply), replySyndrome.get(reply)
}

// Path is the way from a port back to itself.
type Path struct {
	Port, MTU uint8 // the MTU as verbs numbers it: 1 is 256 bytes
	LID       uint16
	Ethernet  bool
	GIDIndex  uint8
	GID       [16]byte
	MAC       [6]byte
}

// Card is what the commands need to know of a device.
type Card struct {
	Path
	// RoCE is the reply to QueryRoCE, on Ethernet.
	RoCE []byte
	// Domain is the number of the protection domain.
	Domain uint32
}

// QueuePair describes a reliable queue pair with QueueBlocks of send queue and no receive queue.
type QueuePair struct {
	Managed        bool
	CQ, Page       uint32 // the numbers of its completion queue and its doorbell's page
	Queue, Records uint32 // the ids of the memory with its send queue, and with its doorbell record
	RecordAt       uint64
}

// Create returns the command that makes a queue pair.
func (c *Card) Create(q QueuePair) []byte {
	const migrated, noReceiveQueue, log2QueueBlocks = 3, 3, 9
	var _ = [1]struct{}{}[1<<log2QueueBlocks-QueueBlocks]
	b := command(createQP, qpCommandSize, map[field]uint32{
		migrationState: migrated, protectionDomain: c.Domain, doorbellPage: q.Page, sendCQ: q.CQ, receiveCQ: q.CQ,
		logQueueBlocks: log2QueueBlocks, receiveQueueKind: noReceiveQueue, runsWaits: 1,
		queueMemory: q.Queue, queueMemoryOK: 1, doorbellMemory: q.Records, doorbellMemoryOK: 1,
	})
	be.PutUint64(b[doorbellOffsetAt:], q.RecordAt)
	if q.Managed {
		managedSends.set(b, 1)
	}
	if c.Ethernet && timestampKinds.get(c.RoCE) != 0 {
		timestampFormat.set(b, 1)
	}
	return b
}

// Created returns the queue pair's number from the reply to Create.
func Created(reply []byte) uint32 { return commandQP.get(reply) }

// Connect returns the commands that connect a new queue pair to itself, in order.
func (c *Card) Connect(number uint32) [][]byte {
	const (
		migrated, standardAtomics = 3, 1
		readWriteAtomic           = 0b111
		log2Atomics               = 4
		firstRoCEPort             = 0xC000
	)
	port := uint32(c.Port)
	receiving := command(initToReceiving, qpCommandSize, map[field]uint32{
		commandQP: number, remoteQP: number, portNumber: port, pathMTU: uint32(c.MTU), logMaxMessage: 30, logPeerAtomics: log2Atomics,
		optionalFields: readWriteAtomic << 1, remoteAccess: readWriteAtomic, atomicMode: standardAtomics,
	})
	switch {
	case !c.Ethernet:
		remoteLID.set(receiving, uint32(c.LID))
	case forcesLoopback.get(c.RoCE) == 1:
		forceLoopback.set(receiving, 1)
	default:
		copy(receiving[gidAt:], c.GID[:])
		copy(receiving[macAt:], c.MAC[:])
		sourceGID.set(receiving, uint32(c.GIDIndex))
		hopLimit.set(receiving, 1)
		sourceUDPPort.set(receiving, firstRoCEPort)
	}
	return [][]byte{
		command(resetToInit, qpCommandSize, map[field]uint32{
			commandQP: number, portNumber: port, migrationState: migrated, remoteAccess: readWriteAtomic, atomicMode: standardAtomics,
		}),
		receiving,
		command(receivingToReady, qpCommandSize, map[field]uint32{commandQP: number, logOwnAtomics: log2Atomics, retries: 6, ackTimeout: 16}),
	}
}
