package bench

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/dustin/go-humanize"
)

// The verdicts of a check.
const (
	CheckOK     = "ok"
	CheckFailed = "failed"
	// CheckPartial: the tables agree with each other, but a process died with its totals.
	CheckPartial = "partial"
)

// Report is the result of one process's run, warm-up excluded.
type Report struct {
	Workload string `json:"workload"`
	Dataset  string `json:"dataset"`
	Store
	API     API     `json:"api"`
	Clients int     `json:"clients"`
	Seed    uint64  `json:"seed"`
	Seconds float64 `json:"seconds"`
	Rates
	PriorityLatency Latency   `json:"priority_latency_us"`
	PerCommit       PerCommit `json:"per_commit"`
	// NodeCPU is each memory node's processor time, in percent of one core.
	NodeCPU []float64    `json:"memnode_cpu_percent,omitempty"`
	Types   []TypeReport `json:"types"`
	// NewOrdersPerMin counts the commits of the type named NewOrder.
	NewOrdersPerMin float64 `json:"new_orders_per_min,omitempty"`
	Check           string  `json:"check"`
}

// Store describes what was measured. The caller of [Run] fills in what it knows.
type Store struct {
	Protocol   string `json:"protocol,omitempty"`
	Fabric     string `json:"fabric"`
	Durability string `json:"durability,omitempty"`
	Replicas   int    `json:"replicas,omitempty"`
	Nodes      int    `json:"nodes,omitempty"`
	Workers    int    `json:"workers,omitempty"`
}

// Rates describes a set of transactions.
type Rates struct {
	Committed        uint64  `json:"committed"`
	CommittedPerSec  float64 `json:"committed_per_sec"`
	RollbacksPerSec  float64 `json:"rollbacks_per_sec"`
	RetriesPerCommit float64 `json:"retries_per_commit"`
	UnknownOutcomes  uint64  `json:"unknown_outcomes"`
	Latency          Latency `json:"latency_us"`
}

// Latency is in microseconds, from a commit's first submission to its acknowledgement.
type Latency struct {
	Mean float64 `json:"mean"`
	P50  float64 `json:"p50"`
	P99  float64 `json:"p99"`
	P999 float64 `json:"p999"`
	Max  float64 `json:"max"`
}

// PerCommit holds the rounds that commits waited for, and all that the process sent and allocated, divided by commits.
type PerCommit struct {
	Rounds   float64 `json:"rounds"`
	Requests float64 `json:"requests"`
	Atomics  float64 `json:"atomics"`
	Bytes    float64 `json:"bytes"`
	Allocs   float64 `json:"allocs"`
}

// TypeReport describes one type of transaction.
type TypeReport struct {
	Name string `json:"name"`
	Rates
	// Rounds is known only with [JobAPI].
	Rounds float64 `json:"rounds,omitempty"`
}

// NewOrder is the name of the transaction type that TPC-C is rated by.
const NewOrder = "NewOrder"

func ratio[A, B ~int64 | ~uint64 | ~float64](a A, b B) float64 {
	if b == 0 {
		return 0
	}
	return float64(a) / float64(b)
}

func (f *figures) rates(seconds float64) Rates {
	commits := f.outcomes[committed]
	percentile := func(p float64) float64 { return float64(f.latency.ValueAtPercentile(p)) / 1e3 }
	return Rates{
		Committed:        commits,
		CommittedPerSec:  ratio(commits, seconds),
		RollbacksPerSec:  ratio(f.outcomes[rolledBack], seconds),
		RetriesPerCommit: ratio(f.retries, commits),
		UnknownOutcomes:  f.outcomes[unknown],
		Latency:          Latency{ratio(f.totalLatency, commits) / 1e3, percentile(50), percentile(99), percentile(99.9), float64(f.latency.Max()) / 1e3},
	}
}

func newReport(spec *Spec, config *Config, m *measurement) *Report {
	r := &Report{
		Workload: spec.Name, Dataset: spec.Dataset,
		API: config.API, Clients: config.Clients, Seed: config.Seed, Seconds: m.elapsed.Seconds(),
	}
	all := newFigures()
	for i, name := range spec.Types {
		f := &m.types[i]
		all.add(f)
		rates := f.rates(r.Seconds)
		r.Types = append(r.Types, TypeReport{name, rates, ratio(f.rounds, rates.Committed)})
		if name == NewOrder {
			r.NewOrdersPerMin = rates.CommittedPerSec * 60
		}
	}
	r.Rates = all.rates(r.Seconds)
	r.PriorityLatency = m.priority.rates(r.Seconds).Latency
	if config.API == UpdateAPI {
		all.rounds = m.after.Rounds - m.before.Rounds
	}
	r.PerCommit = PerCommit{
		Rounds:   ratio(all.rounds, r.Committed),
		Requests: ratio(m.after.Requests-m.before.Requests, r.Committed),
		Atomics:  ratio(m.after.Atomics-m.before.Atomics, r.Committed),
		Bytes:    ratio(m.after.Bytes-m.before.Bytes, r.Committed),
		Allocs:   ratio(m.allocs, r.Committed),
	}
	for _, used := range m.nodeCPU {
		r.NodeCPU = append(r.NodeCPU, 100*ratio(used, m.elapsed))
	}
	return r
}

// WriteText writes the report for a person to read.
func (r *Report) WriteText(to io.Writer) error {
	var text strings.Builder
	line := func(label, format string, args ...any) {
		text.WriteString(fmt.Sprintf("%-14s", label) + fmt.Sprintf(format, args...) + "\n")
	}
	line("Workload", "%s, %s; %d clients for %.1f s", r.Workload, r.Dataset, r.Clients, r.Seconds)
	line("Store", "%s", r.describe())
	line("Commits", "%s a second; %s rollbacks a second; %.3f retries a commit",
		whole(r.CommittedPerSec), whole(r.RollbacksPerSec), r.RetriesPerCommit)
	if r.NewOrdersPerMin > 0 {
		line("New-Orders", "%s a minute", whole(r.NewOrdersPerMin))
	}
	if r.UnknownOutcomes > 0 {
		line("Unknown", "%d commits whose outcome is not known", r.UnknownOutcomes)
	}
	line("Latency", "%s", r.Latency.describe())
	if r.PriorityLatency.Mean > 0 {
		line("  priority", "%s", r.PriorityLatency.describe())
	}
	each := r.PerCommit
	line("Each commit", "%.2f rounds, %.2f requests, %.2f atomics, %s bytes, %.2f allocations",
		each.Rounds, each.Requests, each.Atomics, whole(each.Bytes), each.Allocs)
	if len(r.NodeCPU) > 0 {
		line("Memory nodes", "%.1f percent of a core", r.NodeCPU)
	}
	line("Check", "%s", r.Check)
	if r.Check == CheckPartial {
		line("", "a process died before recording its totals, so only the tables' own consistency was checked")
	}

	rows := "\ntype\tcommits/s\trollbacks/s\tretries\trounds\tp50 µs\tp99 µs\t\n"
	for _, t := range r.Types {
		rounds := "-"
		if r.API == JobAPI {
			rounds = fmt.Sprintf("%.2f", t.Rounds)
		}
		rows += fmt.Sprintf("%s\t%s\t%s\t%.3f\t%s\t%.1f\t%.1f\t\n", t.Name, whole(t.CommittedPerSec),
			whole(t.RollbacksPerSec), t.RetriesPerCommit, rounds, t.Latency.P50, t.Latency.P99)
	}
	table := tabwriter.NewWriter(to, 0, 0, 2, ' ', tabwriter.AlignRight)
	if _, err := io.WriteString(table, text.String()+rows); err != nil {
		return err
	}
	return table.Flush()
}

func whole(n float64) string { return humanize.Comma(int64(n + 0.5)) }

func (l Latency) describe() string {
	return fmt.Sprintf("mean %.1f µs, p50 %.1f, p99 %.1f, p99.9 %.1f, max %.1f", l.Mean, l.P50, l.P99, l.P999, l.Max)
}

func (s Store) describe() string {
	text := "fabric " + s.Fabric
	if s.Durability != "" {
		text += ", durability " + s.Durability
	}
	if s.Nodes > 0 {
		text += fmt.Sprintf(", replicas %d, memory nodes %d", s.Replicas, s.Nodes)
	}
	if s.Workers > 0 {
		text += fmt.Sprintf(", workers %d", s.Workers)
	}
	if s.Protocol != "" {
		text += ", protocol " + s.Protocol
	}
	return text
}
