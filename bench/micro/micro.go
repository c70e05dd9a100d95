// Package micro is a workload of counters, with a chosen skew, size and share of writes.
package micro

import (
	"context"
	"encoding/binary"
	"fmt"
	"slices"

	"golang.org/x/sys/cpu"

	"github.com/hdtx/hdtx/bench"
	"github.com/hdtx/hdtx/compute"
)

// Options shape the workload.
type Options struct {
	Keys int
	// Records is the number of distinct records in a transaction.
	Records int
	// Writes is the percentage of those that are incremented; the rest are read.
	Writes int
	// Priority is the percentage of transactions that have priority.
	Priority int
	// Zipf is the exponent of the keys' distribution. Zero is uniform.
	Zipf float64
	// ValueSize includes the counter, in the first 8 bytes.
	ValueSize int
}

const (
	maxKeys     = 10_000_000_000
	maxRecords  = 1000
	maxZipf     = 10
	counterSize = 8
)

const (
	read = iota
	update
)

const incrementSum = 0

type workload struct {
	Options
	zipf     zipf
	counters *compute.Table
}

// New returns the workload, or says which option is out of range.
func New(o Options) (bench.Workload, error) {
	switch {
	case o.Keys < 1 || int64(o.Keys) > maxKeys:
		return nil, fmt.Errorf("scale must be from 1 to %d keys, not %d", int64(maxKeys), o.Keys)
	case o.Records < 1 || o.Records > min(o.Keys, maxRecords):
		return nil, fmt.Errorf("records must be from 1 to %d, not %d", min(o.Keys, maxRecords), o.Records)
	case o.Writes < 0 || o.Writes > 100:
		return nil, fmt.Errorf("writes must be from 0 to 100 percent, not %d", o.Writes)
	case o.Priority < 0 || o.Priority > 100:
		return nil, fmt.Errorf("priority must be from 0 to 100 percent, not %d", o.Priority)
	case !(o.Zipf >= 0 && o.Zipf <= maxZipf):
		return nil, fmt.Errorf("zipf must be from 0 to %d, not %v", maxZipf, o.Zipf)
	case o.ValueSize < counterSize || o.ValueSize > compute.MaxValueSize:
		return nil, fmt.Errorf("value-size must be from %d to %d bytes, not %d", counterSize, compute.MaxValueSize, o.ValueSize)
	case o.Records*o.ValueSize > compute.MaxTxBytes:
		return nil, fmt.Errorf("records times value-size must be at most %d bytes", compute.MaxTxBytes)
	}
	return &workload{Options: o, zipf: newZipf(o.Keys, o.Zipf)}, nil
}

func (w *workload) Spec() bench.Spec {
	return bench.Spec{
		Name:    "micro",
		Dataset: fmt.Sprintf("%d keys with %d-byte values", w.Keys, w.ValueSize),
		Types:   []string{"Read", "Update"},
		Tables:  []bench.Table{{Name: "counters", Handle: &w.counters}},
		Records: int64(w.Keys),
		Bytes:   int64(w.Keys) * int64(8+w.ValueSize),
		Clients: 64,
	}
}

func (w *workload) Load(l *bench.Loader, _ *bench.Rand) {
	var key uint64
	value := make([]byte, w.ValueSize)
	for ; key < uint64(w.Keys) && l.OK(); key++ {
		l.Put(w.counters, bench.Bytes(&key), value)
	}
}

func (w *workload) Check(ctx context.Context, ledger *bench.Ledger) error {
	var sum int64
	err := bench.EachOf(ctx, w.counters, w.Keys, func(_ uint64, counter *[counterSize]byte) error {
		sum += int64(binary.LittleEndian.Uint64(counter[:]))
		return nil
	})
	if err != nil {
		return err
	}
	return ledger.Expect(incrementSum, sum, "the sum of the counters")
}

type client struct {
	*workload
	random bench.Rand
	ids    []uint64
	keys   []compute.Key
	value  []byte
	writes int64
	_      cpu.CacheLinePad
}

func (w *workload) NewClient(seat bench.Seat) bench.Client {
	// The spare capacity keeps other clients' slices off these cache lines.
	c := &client{
		workload: w,
		random:   seat.Rand,
		ids:      make([]uint64, w.Records, w.Records+8),
		keys:     make([]compute.Key, w.Records, w.Records+2),
		value:    make([]byte, w.ValueSize, w.ValueSize+64),
	}
	for i := range c.keys {
		c.keys[i] = bench.Read(w.counters, &c.ids[i])
	}
	return c
}

func (c *client) Next(job *compute.Job) int {
	c.writes = 0
	for i := range c.ids {
		// Drawing again could take for ever at a high skew, so a repeat yields to the next key.
		id := uint64(c.zipf.draw(&c.random))
		for slices.Contains(c.ids[:i], id) {
			id = (id + 1) % uint64(c.Keys)
		}
		c.ids[i] = id
		if c.keys[i].Write = c.Writes == 100 || c.random.Percent(c.Writes); c.keys[i].Write {
			c.writes++
		}
	}
	job.Keys, job.ReadOnly, job.Priority = c.keys, c.writes == 0, c.Priority > 0 && c.random.Percent(c.Priority)
	if job.ReadOnly {
		return read
	}
	return update
}

func (c *client) Run(tx *compute.Tx) error {
	for i := range c.keys {
		key := &c.keys[i]
		value, err := tx.Get(key.Table, key.Key)
		if err == nil && key.Write {
			copy(c.value, value)
			binary.LittleEndian.PutUint64(c.value, binary.LittleEndian.Uint64(c.value)+1)
			err = tx.Put(key.Table, key.Key, c.value)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *client) Tally(sums *bench.Sums) { sums[incrementSum] += c.writes }
