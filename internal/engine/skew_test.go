package engine

import (
	"context"
	"math"
	"math/rand/v2"
	"strconv"
	"testing"
	"time"
)

// commitsPerRoundTrip runs a closed loop of clients that each write two keys of a Zipf law.
func commitsPerRoundTrip(t *testing.T, clients int) float64 {
	const keys, roundTrips = 5000, 400
	r, random := newRig(t), rand.New(rand.NewPCG(1, 0))
	for first := 0; first < keys; first += 100 {
		var names []string
		for key := first; key < first+100; key++ {
			names = append(names, strconv.Itoa(key))
		}
		load := r.start(context.Background())
		r.put(load, names...)
		r.await(load, End)
	}
	draw := func() Key {
		return Key{Table: r.table, Key: []byte(strconv.Itoa(int(math.Pow(keys, random.Float64())))), Write: true}
	}
	submit := func() { r.Submit(&Call{Ctx: context.Background(), Keys: []Key{draw(), draw()}}) }
	before := r.Stats.Commits
	for trip := range roundTrips {
		for range min(clients-10*trip, 10) { // They do not arrive together.
			submit()
		}
		r.Flush()
		r.Poll()
		r.Advance(r.now + 10*time.Microsecond)
		for turn, ok := r.NextTurn(); ok; turn, ok = r.NextTurn() {
			if c := turn.Call; turn.Step == Start {
				r.put(c, string(c.Keys[0].Key), string(c.Keys[1].Key))
			} else if submit(); c.Err != nil {
				t.Fatal(c.Err)
			}
		}
	}
	return float64(r.Stats.Commits-before) / roundTrips
}

// A run takes two round trips, so the most that hot keys allow is half of the clients, or of a full run.
func TestSkewedWritersFormLargeRuns(t *testing.T) {
	for clients, least := range map[int]float64{64: 28, 200: 35, 1000: 35} {
		if got := commitsPerRoundTrip(t, clients); got < least {
			t.Errorf("%d clients commit %.1f times in a round trip, want %v", clients, got, least)
		}
	}
}
