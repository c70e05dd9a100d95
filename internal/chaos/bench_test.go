package chaos

import (
	"context"
	"encoding/binary"
	"flag"
	"math/rand/v2"
	"slices"
	"syscall"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"go.uber.org/zap/zaptest/observer"

	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/recovery"
)

var (
	benchKeys       = flag.Uint64("keys", 100_000, "keys that the benchmarks load")
	benchDurability = flag.String("durability", "disk", "durability in the benchmarks: disk or memory")
)

// outage is a loaded cluster of three memory nodes on tcp, with default timeouts and two
// compute nodes that share hot keys. The benchmark's own process is one of them, and survives.
type outage struct {
	*rig
	survivor goClient
	loaded   *compute.Table
	other    *process
	log      *observer.ObservedLogs
}

func loadedKey(n uint64) []byte { return binary.BigEndian.AppendUint64(nil, n) }

func newOutage(b *testing.B) *outage {
	bed := tcpBed()
	bed.direct, bed.timeout, bed.durability = true, recovery.DefaultFailureTimeout, compute.Durability(*benchDurability)
	bed.size, bed.logSize, bed.pace = 64<<20+128**benchKeys, 0, time.Millisecond
	o := &outage{rig: newRig(b, bed)}
	options := o.store
	var core zapcore.Core
	core, o.log = observer.New(zap.InfoLevel)
	options.Logger = zap.New(core)
	o.survivor = o.client(options)
	o.loaded = must(o.survivor.db.CreateTable(b.Context(), "loaded"))
	loader, value := o.loaded.NewLoader(b.Context()), make([]byte, 16)
	for n := range *benchKeys {
		check(loader.Put(loadedKey(n), value))
	}
	check(loader.Close())
	o.other = o.addCompute()
	return o
}

// commit writes a hot key, which the other compute node may hold, and loaded keys, which are on every memory node.
func (o *outage) commit(ctx context.Context) error {
	keys := []compute.Key{{Table: o.survivor.table, Key: []byte("r0"), Write: true}}
	for range 8 {
		keys = append(keys, compute.Key{Table: o.loaded, Key: loadedKey(rand.N(*benchKeys)), Write: true})
	}
	return o.survivor.db.Update(ctx, func(tx *compute.Tx) error {
		err := tx.Fetch(keys...)
		for i := 0; i < len(keys) && err == nil; i++ {
			err = tx.Put(keys[i].Table, keys[i].Key, []byte(stringTag+"fifteen letters"))
		}
		return err
	})
}

// attachments lists the epochs that the survivor has joined since the log was last taken.
func (o *outage) attachments() []observer.LoggedEntry { return o.log.FilterMessage("attached").All() }

// untilCommit returns the time from a signal until the survivor has committed in a later epoch.
func (o *outage) untilCommit(victim *process, signal syscall.Signal) time.Duration {
	o.awaitCommits(o.other)
	for range 20 {
		noError(o.t, o.commit(o.t.Context()))
	}
	o.log.TakeAll()
	start := time.Now()
	victim.signal(signal)
	for len(o.attachments()) == 0 {
		noError(o.t, o.commit(o.t.Context()))
	}
	// A commit that was under way may be answered from its verdict, so only the next one proves the epoch.
	noError(o.t, o.commit(o.t.Context()))
	return time.Since(start)
}

// BenchmarkFailover reports the median and the worst time from a failure until survivors commit again.
func BenchmarkFailover(b *testing.B) {
	o := newOutage(b)
	for _, c := range []struct {
		name    string
		victims []*process
		signal  syscall.Signal
	}{
		{"killed-compute", o.compute, syscall.SIGKILL},
		{"silent-compute", o.compute, syscall.SIGSTOP},
		{"killed-memory", o.memory, syscall.SIGKILL},
		{"silent-memory", o.memory, syscall.SIGSTOP},
	} {
		b.Run(c.name, func(b *testing.B) {
			o.t = b
			var times []time.Duration
			for b.Loop() {
				o.awaitWhole(len(o.memory))
				victim := c.victims[len(times)%len(c.victims)]
				times = append(times, o.untilCommit(victim, c.signal))
				if c.signal == syscall.SIGKILL {
					kill(victim)
				}
				o.heal()
			}
			slices.Sort(times)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(times[len(times)/2].Seconds()*1000, "median-ms")
			b.ReportMetric(times[len(times)-1].Seconds()*1000, "worst-ms")
		})
	}
}

// BenchmarkRebuild reports how fast a killed memory node's copies are made again under load, in
// megabytes of pages in use a second. The time runs from the kill, and so includes the epoch changes.
func BenchmarkRebuild(b *testing.B) {
	o := newOutage(b)
	var lost float64
	for round := 0; b.Loop(); round++ {
		b.StopTimer()
		o.heal()
		o.awaitWhole(len(o.memory))
		o.awaitCommits(o.other)
		usage := must(o.survivor.db.Usage(b.Context()))
		b.StartTimer()
		kill(o.memory[round%len(o.memory)])
		o.awaitWhole(len(o.memory) - 1)
		lost += float64(usage.TouchedBytes) * replicas / float64(len(o.memory))
	}
	b.ReportMetric(lost/1e6/float64(b.N), "MB/op")
	b.ReportMetric(lost/1e6/b.Elapsed().Seconds(), "MB/s")
}
