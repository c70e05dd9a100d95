package lock

import (
	"math/rand/v2"
	"slices"
	"testing"
)

// The model in internal/model explores every interleaving of a few workers. This walks the
// real widths with the most tickets, far enough for every counter to wrap.
func TestOneTicketIsEntitledAtTheRealWidths(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 1))
	var word Word
	var out []Ticket
	for step := range 60_000 {
		if word.Tickets() != len(out) || word.Free() != (len(out) == 0) {
			t.Fatalf("step %d: %#x does not show %d tickets", step, word, len(out))
		}
		if pinned := word + Word(Pin); pinned.Free() || pinned.Pins() != 1 || pinned+Word(Unpin) != word {
			t.Fatalf("step %d: a pin on %#x is wrong", step, word)
		}
		most := []int{3, MaxTickets}[step/5000%2]
		if len(out) == 0 || len(out) < most && r.IntN(3) > 0 {
			ticket := Ticket{Queue(r.IntN(2)), word}
			word, out = ticket.Issued(), append(out, ticket)
			continue
		}
		entitled := func(ticket Ticket) bool { return ticket.Entitled(word) }
		holder := slices.IndexFunc(out, entitled)
		if holder < 0 || slices.ContainsFunc(out[holder+1:], entitled) {
			t.Fatalf("step %d: not exactly one ticket is entitled to %#x", step, word)
		}
		word += Word(out[holder].Release(word))
		out = slices.Delete(out, holder, holder+1)
	}
}

func TestPriorityOvertakesButOnlyForABurst(t *testing.T) {
	var word Word
	var out []Ticket
	for i := range 3 + 2*Burst {
		ticket := Ticket{Queue(min(i/3, 1)), word}
		word, out = ticket.Issued(), append(out, ticket)
	}
	order := ""
	for len(out) > 0 {
		holder := slices.IndexFunc(out, func(ticket Ticket) bool { return ticket.Entitled(word) })
		order += string("np"[out[holder].Queue])
		word += Word(out[holder].Release(word))
		out = slices.Delete(out, holder, holder+1)
	}
	if order != "nppppnppppn" {
		t.Fatalf("served %s", order)
	}
}
