package paper

import (
	"fmt"
	"math"
	"strconv"

	"github.com/dustin/go-humanize"
)

// metric is a figure of a run. It is NaN where the run has none.
type metric struct {
	name, unit string
	// column is its name in the CSV file.
	column string
	rises  bool // more is better
	of     func(*Run) float64
}

var (
	throughput     = metric{"Throughput", "commits/s", "committed_per_sec", true, func(r *Run) float64 { return r.Report.CommittedPerSec }}
	meanLatency    = latency("Mean latency", "mean_us", func(r *Run) float64 { return r.Report.Latency.Mean })
	p99Latency     = latency("p99 latency", "p99_us", func(r *Run) float64 { return r.Report.Latency.P99 })
	p999Latency    = latency("p99.9 latency", "p999_us", func(r *Run) float64 { return r.Report.Latency.P999 })
	maxLatency     = latency("Longest latency", "max_us", func(r *Run) float64 { return r.Report.Latency.Max })
	priorityMean   = latency("Priority mean latency", "priority_mean_us", func(r *Run) float64 { return r.Report.PriorityLatency.Mean })
	priorityP99    = latency("Priority p99 latency", "priority_p99_us", func(r *Run) float64 { return r.Report.PriorityLatency.P99 })
	normalMean     = latency("Normal mean latency", "normal_mean_us", meanWithoutPriority)
	rounds         = count("Rounds", "rounds", func(r *Run) float64 { return r.Report.PerCommit.Rounds })
	retries        = count("Retries", "retries", func(r *Run) float64 { return r.Report.RetriesPerCommit })
	requests       = count("Requests", "requests", func(r *Run) float64 { return r.Report.PerCommit.Requests })
	atomics        = count("Atomics", "atomics", func(r *Run) float64 { return r.Report.PerCommit.Atomics })
	bytesMoved     = count("Bytes", "bytes", func(r *Run) float64 { return r.Report.PerCommit.Bytes })
	failedAttempts = metric{"Failed attempts", "%", "failed_attempts_percent", false, func(r *Run) float64 {
		return 100 * r.Report.RetriesPerCommit / (1 + r.Report.RetriesPerCommit)
	}}

	allMetrics = []metric{
		throughput, meanLatency, p99Latency, p999Latency, maxLatency, priorityMean, priorityP99, normalMean,
		rounds, retries, failedAttempts, requests, atomics, bytesMoved,
	}
)

func count(name, column string, of func(*Run) float64) metric {
	return metric{name, "a commit", column + "_per_commit", false, of}
}

// latency is zero in a report when no transaction of the class committed.
func latency(name, column string, of func(*Run) float64) metric {
	return metric{name, "µs", column, false, func(r *Run) float64 {
		if value := of(r); value > 0 {
			return value
		}
		return math.NaN()
	}}
}

// meanWithoutPriority takes the priority class out of the mean. Every transaction is retried until it
// commits, so the class has the share of the commits that the command asked for.
func meanWithoutPriority(r *Run) float64 {
	share := 0.0
	for i, arg := range r.point.Args {
		if arg == "--priority" {
			percent, _ := strconv.Atoi(r.point.Args[i+1])
			share = float64(percent) / 100
		}
	}
	return (r.Report.Latency.Mean - share*r.Report.PriorityLatency.Mean) / (1 - share)
}

// value is NaN for a run that failed or has not been made.
func (m metric) value(r *Run) float64 {
	if r == nil || r.Report == nil {
		return math.NaN()
	}
	return m.of(r)
}

// gain is the fraction by which a ratio to a baseline is an improvement.
func (m metric) gain(ratio float64) float64 {
	if m.rises {
		return ratio - 1
	}
	return 1 - ratio
}

// change words a ratio as the paper does.
func (m metric) change(ratio float64) string {
	switch {
	case math.IsNaN(ratio):
		return missing
	case m.rises:
		return fmt.Sprintf("%.2f×", ratio)
	}
	return fmt.Sprintf("%+.1f%%", 100*(ratio-1))
}

const missing = "–"

func number(value float64) string {
	switch {
	case math.IsNaN(value):
		return missing
	case value >= 100:
		return humanize.Comma(int64(math.Round(value)))
	}
	return strconv.FormatFloat(value, 'f', 2, 64)
}
