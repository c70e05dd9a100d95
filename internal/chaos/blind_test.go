package chaos

import (
	"context"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/history"
)

const blindKeys = 4

// overwrite puts a value of a fixed size, and reads nothing.
func (c goClient) overwrite(ctx context.Context, key string) error {
	txn, value := c.recorder.Begin(), fmt.Sprintf("%40s", c.unique())
	txn.Put("", key, value)
	return c.end(txn, c.db.Update(ctx, func(tx *compute.Tx) error { return tx.Put(c.table, []byte(key), []byte(value)) }))
}

// The usual workload reads each key before it writes it, so it leaves recovery no blind entry to judge.
func TestBlindWritesSurviveKilledMemoryNodes(t *testing.T) {
	t.Parallel()
	r := newRig(t, tcpBed())
	clients := []goClient{r.client(r.store), r.client(r.store), r.client(r.store)}
	for i, c := range clients {
		clients[i].table = must(c.db.CreateTableIfNotExists(t.Context(), "blind", compute.BlindWrites))
	}
	first := clients[0]
	for oneRound, tries := false, 0; !oneRound; tries++ {
		if tries == 100 {
			t.Fatal("no write took one round")
		}
		before := first.db.Stats().Rounds
		noError(t, first.overwrite(t.Context(), "0"))
		oneRound = first.db.Stats().Rounds == before+1
	}

	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	var commits atomic.Int64
	for _, c := range clients {
		running.Go(func() {
			c.run(ctx, time.Millisecond, func(context.Context) bool {
				key := fmt.Sprint(rand.N(blindKeys))
				if rand.N(3) == 0 {
					_ = c.update(context.Background(), []string{key}, 0) // The history has the outcome.
					return false
				}
				return c.overwrite(context.Background(), key) == nil
			}, func() { commits.Add(1) })
		})
	}
	r.stopClients = func() { cancel(); running.Wait() }
	goOn := func() {
		goal := commits.Load() + 20
		r.await("blind writes commit", func() bool { return commits.Load() >= goal })
	}
	for _, victims := range [][]*process{r.memory, r.memory[:1], r.memory[1:]} {
		r.awaitWhole(len(r.memory))
		goOn()
		kill(victims...)
		r.heal()
		goOn()
	}
	r.awaitWhole(len(r.memory))
	r.stopClients()

	report := must(first.db.Check(t.Context()))
	if findings := slices.Concat(report.Problems, report.Repaired); len(findings) > 0 {
		t.Errorf("%v: %q", errUnsound, findings)
	}
	for key := range blindKeys {
		noError(t, first.update(t.Context(), []string{fmt.Sprint(key)}, 0))
	}
	noError(t, history.Check(must(history.Load(must(filepath.Glob(filepath.Join(r.dir, "*.history")))...))))
}
