// Package lock is the 64-bit lock word and the rule for who holds it. It does no I/O:
// the caller adds the addends given here with fetch-and-add, and reads the word to poll.
//
// From the low bit up, a word holds the normal queue's served and taken counters and a
// guard bit, the same for the priority queue, the turn bit, and the count of pins.
package lock

const (
	// MaxTickets is the most tickets that one queue can have out. A worker has one, or two
	// while its release and its next ticket are both in flight. The same goes for pins.
	MaxTickets = 1024
	// Burst is the most priority grants in a row before the oldest ticket is served.
	Burst = 4

	normalBits   = 11 // above MaxTickets
	priorityBits = 13 // at least (Burst+1)*MaxTickets
	priorityAt   = 2*normalBits + 1
	turnAt       = priorityAt + 2*priorityBits + 1
	pinsAt       = turnAt + 1
)

// Addends that place and remove a pin.
const (
	Pin   uint64 = 1 << pinsAt
	Unpin uint64 = ^Pin + 1
)

// Word is a value of the lock word. Zero is a free lock.
type Word uint64

// Queue is one of the two classes of ticket.
type Queue uint8

// The queues.
const (
	Normal Queue = iota
	Priority
)

// at and bits give the place and width of the served counter; the taken counter follows it.
func (q Queue) at() uint   { return uint(q) * priorityAt }
func (q Queue) bits() uint { return normalBits + uint(q)*(priorityBits-normalBits) }
func (q Queue) mask() Word { return 1<<q.bits() - 1 }

func (q Queue) served(w Word) Word { return w >> q.at() & q.mask() }
func (q Queue) taken(w Word) Word  { return w >> (q.at() + q.bits()) & q.mask() }

// Take returns the addend that takes a ticket.
func (q Queue) Take() uint64 { return 1 << (q.at() + q.bits()) }

// Out returns how many of q's tickets are out, the holder's included.
func (w Word) Out(q Queue) int { return int((q.taken(w) - q.served(w)) & q.mask()) }

// Tickets returns how many tickets of either queue are out.
func (w Word) Tickets() int { return w.Out(Normal) + w.Out(Priority) }

// Pins returns how many pins are in place. The holder may use the lock once it has seen none.
func (w Word) Pins() int { return int(w >> pinsAt) }

// Free reports whether the word has no ticket and no pin.
func (w Word) Free() bool {
	const served = 1<<normalBits - 1 | (1<<priorityBits-1)<<priorityAt
	taken := w>>normalBits&(1<<normalBits-1) | w>>priorityBits&((1<<priorityBits-1)<<priorityAt)
	return w&served == taken && w>>turnAt == 0
}

// Passed reports whether the lock has changed hands since the word was then.
func (w Word) Passed(then Word) bool {
	return Normal.served(w) != Normal.served(then) || Priority.served(w) != Priority.served(then)
}

// Ticket is a place in a queue. It cannot be withdrawn: its owner must release it when it is entitled.
type Ticket struct {
	Queue Queue
	// Saw is what the fetch-and-add returned.
	Saw Word
}

// Issued returns the word just after the ticket was taken.
func (t Ticket) Issued() Word { return t.Saw + Word(t.Queue.Take()) }

// Ahead returns how many tickets of t's own queue are still before it.
func (t Ticket) Ahead(now Word) int {
	return int((t.Queue.taken(t.Saw) - t.Queue.served(now)) & t.Queue.mask())
}

// Entitled reports whether t holds the lock. Once true, it stays true until t is released.
func (t Ticket) Entitled(now Word) bool {
	if t.Ahead(now) != 0 {
		return false
	}
	if now>>turnAt&1 == 1 {
		return t.Queue == Priority
	}
	other := 1 - t.Queue
	return (other.served(now)-other.taken(t.Saw))&other.mask() <= other.mask()-MaxTickets
}

// Release returns the addend that passes the lock on. held is any value of the word
// from while t was entitled; a later one lets more priority waiters overtake.
func (t Ticket) Release(held Word) uint64 {
	const lastNumber, priorityFields = (1<<normalBits - 1) << normalBits, 1<<pinsAt - 1<<priorityAt
	if t.Queue == Normal && held&priorityFields == 0 && t.Saw&lastNumber != lastNumber {
		return 1
	}
	return t.releaseAny(held)
}

func (t Ticket) releaseAny(held Word) uint64 {
	q, number := t.Queue, t.Queue.taken(t.Saw)
	add := uint64(1) << q.at()
	if number == q.mask() { // Undo the carries out of the served and the taken counter.
		add -= q.Take() + q.Take()<<q.bits()
	}
	add -= uint64(held) & (1 << turnAt)
	priorityWaits, burstOver := held.Out(Priority) > int(q), q == Priority && number%Burst == Burst-1
	if priorityWaits && !burstOver {
		add += 1 << turnAt
	}
	return add
}
