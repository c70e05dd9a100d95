package paper

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

// answers is empty for an experiment of the paper's own.
func (g grid) answers() []string {
	if g.answer == nil {
		return nil
	}
	return g.answer(g)
}

// crossover says between which rates of conflict a system loses its lead for good.
func (g grid) crossover(merged, separate system) string {
	lead := func(at step) float64 { return g.ratio(throughput, at, merged, separate) }
	steps := slices.DeleteFunc(slices.Clone(g.steps), func(at step) bool { return math.IsNaN(lead(at)) })
	describe := func(i int) string {
		return fmt.Sprintf("%s the throughput when %.1f%% of its attempts fail (%s)",
			throughput.change(lead(steps[i])), failedAttempts.value(g.run(steps[i], merged)), g.where(steps[i]))
	}
	lastLead := -1
	var gaps []string
	for i, at := range steps {
		if throughput.gain(lead(at)) > noise {
			for _, skipped := range steps[lastLead+1 : i] {
				gaps = append(gaps, fmt.Sprintf("%s (%s)", skipped.label, throughput.change(lead(skipped))))
			}
			lastLead = i
		}
	}
	caveat := ""
	if gaps != nil {
		caveat = fmt.Sprintf(" But it does not pay at the lower skew of %s.", strings.Join(gaps, ", "))
	}
	subject := merged.name + " against " + separate.name
	switch {
	case len(steps) == 0:
		return subject + ": not measured."
	case lastLead < 0:
		return fmt.Sprintf("%s: it pays at no step, and starts with %s.", subject, describe(0))
	case lastLead == len(steps)-1:
		return fmt.Sprintf("%s: it still pays at the highest skew measured, with %s.%s", subject, describe(lastLead), caveat)
	}
	return fmt.Sprintf("%s: it stops paying between %s and %s.%s", subject, describe(lastLead), describe(lastLead+1), caveat)
}

// priorityCost compares the paper's share of priority transactions with none.
func (g grid) priorityCost(of system) string {
	at := slices.IndexFunc(g.steps, func(s step) bool { return s.label == strconv.Itoa(paperPriority) })
	without, with := g.run(g.steps[0], of), g.run(g.steps[at], of)
	change := func(m, before metric) string { return m.change(m.value(with) / before.value(without)) }
	if change(throughput, throughput) == missing {
		return of.name + ": not measured."
	}
	return fmt.Sprintf("%s: giving %d%% of transactions priority changes the mean latency of the normal ones by %s, and their own by %s. "+
		"Over all transactions, p99.9 changes by %s and throughput is %s.", of.name, paperPriority,
		change(normalMean, meanLatency), change(priorityMean, meanLatency), change(p999Latency, p999Latency), change(throughput, throughput))
}
