package paper

import (
	"fmt"
	"math"
	"slices"
	"time"
)

// claim is a result of the paper: how one system's figure compares with another's.
type claim struct {
	metric      metric
	of, against system
	// at labels a step. Without it the best step counts, as in the paper's "up to".
	at     string
	expect expectation
	ratio  float64
}

type expectation int

const (
	byRatio expectation = iota
	better
	level
)

const (
	// enough is the share of the paper's improvement that counts as reproducing it.
	enough = 0.9
	// noise is the least change that counts as one, and twice that is still level.
	noise = 0.05
	// cpuBound is the share of its rate that a run limited by the processor keeps at twice the round trip.
	// One that is limited by the round trip keeps half.
	cpuBound = 0.75
	// implausible is a share that only a disturbed machine gives.
	implausible = 1.25
)

// The verdicts on a claim.
const (
	Reproduced    = "reproduced"
	Smaller       = "smaller gain"
	NotReproduced = "not reproduced"
	NotMeasured   = "not measured"
)

// Comparison sets a result beside the paper's.
type Comparison struct {
	Experiment string `json:"experiment"`
	Figure     string `json:"figure"`
	At         string `json:"at,omitempty"`
	Paper      string `json:"paper"`
	Here       string `json:"here"`
	// WithScheduler is Here, with hdtx's local scheduler on, as it is by default.
	WithScheduler string  `json:"with_scheduler,omitempty"`
	PaperRatio    float64 `json:"paper_ratio,omitempty"`
	Ratio         float64 `json:"ratio,omitempty"`
	Verdict       string  `json:"verdict"`
	// CPUBound is whether either side was. It is absent if the probes could not tell.
	CPUBound *bool `json:"cpu_bound,omitempty"`
	// Unsteady is set if a side ran faster at a longer round trip.
	Unsteady bool `json:"unsteady,omitempty"`
	// Why is what the counts say about the result.
	Why []string `json:"why,omitempty"`
}

// Caveat says in a word why the verdict may not be about the protocols, if it may not.
func (c Comparison) Caveat() string {
	switch {
	case c.Unsteady:
		return "unsteady"
	case c.CPUBound != nil && *c.CPUBound:
		return "CPU-bound"
	}
	return ""
}

func (s *study) comparisons() (all []Comparison) {
	for _, g := range s.grids {
		all = append(all, g.comparisons()...)
	}
	return all
}

func (g grid) comparisons() (all []Comparison) {
	for _, c := range g.claims {
		all = append(all, g.compare(c))
	}
	return all
}

// stepOf returns the step that a claim is judged at, if it has been measured.
func (g grid) stepOf(c claim) (best step, found bool) {
	most := math.Inf(-1)
	for _, at := range g.steps {
		if gain := c.metric.gain(g.ratio(c.metric, at, c.of, c.against)); gain > most && (c.at == "" || c.at == at.label) {
			best, most, found = at, gain, true
		}
	}
	return best, found
}

func (g grid) compare(c claim) Comparison {
	result := Comparison{
		Experiment: g.name, Figure: fmt.Sprintf("%s, %s against %s", c.metric.name, c.of.name, c.against.name),
		Paper: [...]string{byRatio: c.metric.change(c.ratio), better: "better", level: "level"}[c.expect], PaperRatio: c.ratio,
		Here: missing, Verdict: NotMeasured,
	}
	at, ok := g.stepOf(c)
	if !ok {
		return result
	}
	result.Ratio = g.ratio(c.metric, at, c.of, c.against)
	result.Here, result.Verdict = c.metric.change(result.Ratio), c.judge(result.Ratio)
	if result.At = g.where(at); c.at == "" && len(g.steps) > 1 {
		result.At += ", the best step"
	}
	if c.of == hdtx && slices.Contains(g.systems, scheduled) {
		result.WithScheduler = c.metric.change(g.ratio(c.metric, at, scheduled, c.against))
	}
	if result.Verdict != Reproduced {
		result.Why = g.explain(c, at)
	} else if c.metric.column == throughput.column {
		result.Why = []string{g.both(rounds, c, at) + ". " + g.both(retries, c, at) + "."}
	}
	if c.metric.column == bytesMoved.column { // A count does not depend on the pace.
		return result
	}
	kept := max(g.rateKept(at, c.of), g.rateKept(at, c.against))
	if result.Unsteady = kept >= implausible; kept < implausible {
		result.CPUBound = new(kept >= cpuBound)
	}
	if result.Verdict != Reproduced || result.Caveat() != "" {
		result.Why = append(result.Why, g.limit(at, c.of), g.limit(at, c.against))
		if workers := g.run(at, c.of).Report.Workers; workers > g.study.Cores {
			result.Why = append(result.Why, fmt.Sprintf("%d workers share %d cores.", workers, g.study.Cores))
		}
	}
	return result
}

func (c claim) judge(ratio float64) string {
	switch gain := c.metric.gain(ratio); {
	case c.expect == level && math.Abs(gain) <= 2*noise,
		c.expect == better && gain > noise,
		c.expect == byRatio && gain >= enough*c.metric.gain(c.ratio):
		return Reproduced
	case c.expect == byRatio && gain > noise:
		return Smaller
	}
	return NotReproduced
}

// rateKept is a run's rate at twice the round trip, over its own.
func (g grid) rateKept(at step, of system) float64 {
	if g.study.RTT == 0 {
		return math.NaN()
	}
	return throughput.value(g.study.find(g.study.point(at, of, 2*g.study.RTT))) / throughput.value(g.run(at, of))
}

// both gives a figure of the two runs behind a claim.
func (g grid) both(m metric, c claim, at step) string {
	return fmt.Sprintf("%s %s: %s against %s", m.name, m.unit, number(m.value(g.run(at, c.of))), number(m.value(g.run(at, c.against))))
}

// explain words the counts of the two runs behind a claim.
func (g grid) explain(c claim, at step) (why []string) {
	ours, theirs := g.run(at, c.of), g.run(at, c.against)
	say := func(format string, args ...any) { why = append(why, fmt.Sprintf(format, args...)) }
	both := func(m metric) string { return g.both(m, c, at) }
	if c.metric.column == bytesMoved.column {
		say("%s. %s.", both(bytesMoved), both(requests))
		return why
	}

	byRounds := rounds.value(ours) / rounds.value(theirs)
	if c.metric.rises {
		byRounds = 1 / byRounds
	}
	switch {
	case c.metric.column != throughput.column && c.metric.column != meanLatency.column:
		say("%s. That is a mean over all transactions, and says little of this figure.", both(rounds))
	case c.judge(byRounds) == Reproduced:
		say("%s. That alone would give %s, which is enough: the difference arises outside the rounds.", both(rounds), c.metric.change(byRounds))
	default:
		say("%s. That alone would give %s, which is not the paper's result.", both(rounds), c.metric.change(byRounds))
	}
	switch {
	case retries.value(theirs) < noise:
		say("%s. The baseline seldom fails, so there is little contention to gain from.", both(retries))
	case retries.value(ours) >= retries.value(theirs):
		say("%s, so nothing is gained from fewer failures.", both(retries))
	default:
		say("%s. The rounds include them.", both(retries))
	}
	if c.of.chains && g.study.Fabric == "local" {
		say("%s. The local fabric has no limit on bandwidth, so fewer bytes save no time.", both(bytesMoved))
	}
	return why
}

// limit says what held a run back.
func (g grid) limit(at step, of system) string {
	run, kept := g.run(at, of), g.rateKept(at, of)
	onWire := 100 * min(rounds.value(run)*float64(g.study.RTT)/float64(time.Microsecond)/meanLatency.value(run), 1)
	switch {
	case math.IsNaN(kept):
		return fmt.Sprintf("Whether the processor limits %s was not measured.", of.name)
	case kept >= implausible:
		return fmt.Sprintf("The timings are not steady: at twice the round trip, %s ran %.1f times as fast. Run again on an idle machine.", of.name, kept)
	case kept >= cpuBound:
		return fmt.Sprintf("CPU-bound: at twice the round trip, %s keeps %.0f%% of its rate, and its rounds take %.0f%% of its mean latency. "+
			"Run again with a longer --rtt.", of.name, 100*kept, onWire)
	}
	return fmt.Sprintf("Not CPU-bound: at twice the round trip, %s keeps %.0f%% of its rate. Its rounds take %.0f%% of its mean latency; "+
		"the rest is spent waiting for locks, for a retry or for the worker.", of.name, 100*kept, onWire)
}
