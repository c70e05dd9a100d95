package paper

import (
	"fmt"
	"strconv"
	"strings"
)

// experiment measures each system at each step of a sweep.
type experiment struct {
	name, title string
	// note says what is run, and how that differs from the paper.
	note    string
	axis    string
	steps   []step
	systems []system
	plots   []metric
	claims  []claim
	// answer words the result of an experiment that the paper lacks.
	answer func(grid) []string
}

type step struct {
	label string
	// args are a workload and its flags. Steps with equal args share their runs.
	args string
	// workers, unless zero, overrides the configured number.
	workers int
}

type system struct {
	name string
	// color picks one of the report's styles.
	color int
	flags string
	// chains asks for the configured executor of release chains.
	chains bool
}

var (
	// The paper's system has no local scheduler, and neither have the baselines.
	hdtx      = system{name: "hdtx", color: 0, flags: "--scheduler=false --release remote"}
	scheduled = system{name: "hdtx with scheduler", color: 1, flags: "--release remote"}
	chained   = system{name: "hdtx with chains", color: 1, flags: "--scheduler=false", chains: true}
	ford      = system{name: "FORD", color: 2, flags: "--protocol ford"}
	farm      = system{name: "FaRM", color: 3, flags: "--protocol farm"}
	casLock   = system{name: "hdtx under a CAS lock", color: 4, flags: "--protocol cas"}
	faaLock   = system{name: "hdtx under a plain FAA lock", color: 3, flags: "--protocol faa"}

	protocols = []system{hdtx, scheduled, ford, farm}
	overview  = []metric{throughput, meanLatency, p99Latency, rounds}
)

// The paper runs 16 threads of 7 coordinators.
const (
	threadClients = 7
	paperClients  = 16 * threadClients
	nodeClients   = 140
)

func tpcc(warehouses, clients int) step {
	return step{args: fmt.Sprintf("tpcc --small --scale %d --clients %d", warehouses, clients)}
}

func micro(records, writes, priority, valueSize int, zipf float64) step {
	return step{args: fmt.Sprintf("micro --scale 100000 --clients 64 --records %d --writes %d --priority %d --value-size %d --zipf %v",
		records, writes, priority, valueSize, zipf)}
}

func sweep[T int | float64](at func(T) step, values ...T) (steps []step) {
	for _, value := range values {
		s := at(value)
		s.label = fmt.Sprint(value)
		steps = append(steps, s)
	}
	return steps
}

// against returns the paper's ratios of hdtx to a baseline at one step, for throughput, mean and p99, as far as they are given.
func against(baseline system, at string, ratios ...float64) (claims []claim) {
	for i, ratio := range ratios {
		claims = append(claims, claim{metric: overview[i], of: hdtx, against: baseline, at: at, ratio: ratio})
	}
	return claims
}

// inWords is for results that the paper gives no figure for.
func inWords(expect expectation, baseline system, metrics ...metric) (claims []claim) {
	for _, m := range metrics {
		claims = append(claims, claim{metric: m, of: hdtx, against: baseline, expect: expect})
	}
	return claims
}

// less turns "72.1% less" into a ratio.
func less(percent float64) float64 { return 1 - percent/100 }

const (
	skewed        = 0.99
	smallValue    = 40
	paperPriority = 20
)

var writeRatios = []int{25, 50, 75, 100}

var experiments = []experiment{
	{
		name: "tpcc", title: "TPC-C",
		note:  "20 warehouses and 112 clients, with 300 customers a district and 10,000 items.",
		steps: []step{tpcc(20, paperClients)}, systems: protocols, plots: overview,
		claims: append(against(ford, "", 1.85, less(72.1), less(60.9)), against(farm, "", 2.08, less(88.3), less(82.7))...),
	},
	{
		name: "smallbank", title: "SmallBank", note: "100,000 accounts and 112 clients.",
		steps: []step{{args: "smallbank --clients " + strconv.Itoa(paperClients)}}, systems: protocols, plots: overview,
		claims: append(inWords(better, ford, overview[:3]...), inWords(better, farm, overview[:3]...)...),
	},
	{
		name: "tatp", title: "TATP", note: "100,000 subscribers and 112 clients. Four transactions in five only read.",
		steps: []step{{args: "tatp --clients " + strconv.Itoa(paperClients)}}, systems: protocols, plots: overview,
		claims: inWords(level, ford, throughput),
	},
	{
		name: "warehouses", title: "TPC-C by warehouses", note: "112 clients. Fewer warehouses mean more conflicts.",
		axis: "Warehouses", steps: sweep(func(n int) step { return tpcc(n, paperClients) }, 8, 14, 20),
		systems: protocols, plots: []metric{throughput, meanLatency, failedAttempts},
		claims: append(against(ford, "8", 1.83, less(61.8)), against(farm, "8", 2.3, less(83.4))...),
	},
	{
		name: "threads", title: "TPC-C by threads",
		note: "A stand-in: each of the paper's threads is 7 more clients on the same workers, so concurrency grows and processor time does not.",
		axis: "Threads", steps: sweep(func(n int) step { return tpcc(20, n*threadClients) }, 4, 8, 16),
		systems: protocols, plots: overview[:3],
		claims: append(against(ford, "16", 1.727, less(56.7)), against(farm, "16", 1.98, less(78.1))...),
	},
	{
		name: "compute-nodes", title: "TPC-C by compute nodes",
		note: "A stand-in: each compute node is one worker with 140 clients, in one process. Workers have their own connections " +
			"and logs, and contend for locks on the memory nodes as separate machines would. They share this machine's cores.",
		axis: "Compute nodes", systems: protocols, plots: overview[:3],
		steps:  sweep(func(n int) step { return step{args: tpcc(20, n*nodeClients).args, workers: n} }, 1, 2, 3),
		claims: append(against(ford, "3", 1.82, less(64.1)), against(farm, "3", 2.06, less(79.9))...),
	},
	{
		name: "fast-commit", title: "Fast commit, skewed keys",
		note: "64 clients, 2 of 100,000 records, Zipf 0.99. hdtx has no switch for its merged validation and commit, so \"off\" is " +
			"FORD's commit and \"on\" is hdtx's under a CAS lock. On a held lock the first aborts and the second waits, which counts too.",
		axis: "Writes, %", steps: sweep(func(n int) step { return micro(2, n, 0, smallValue, skewed) }, writeRatios...),
		systems: []system{hdtx, casLock, ford}, plots: []metric{meanLatency, throughput, rounds},
		claims: []claim{{metric: meanLatency, of: casLock, against: ford, ratio: less(67.7)}},
	},
	{
		name: "fast-commit-uniform", title: "Fast commit, uniform keys", note: "64 clients, 2 of 100,000 records. The paper's text gives no figure.",
		axis: "Writes, %", steps: sweep(func(n int) step { return micro(2, n, 0, smallValue, 0) }, writeRatios...),
		systems: []system{casLock, ford}, plots: []metric{meanLatency, throughput, rounds},
	},
	{
		name: "offload", title: "Offloaded release",
		note: "64 clients write 4 of 100,000 records, chosen uniformly. The paper loads the link with background traffic; here there is none. " +
			"Values of 64 bytes are too small for a chain, so the verdicts are on the largest. An emulated chain is run by the processor.",
		axis: "Bytes a value", steps: sweep(func(n int) step { return micro(4, 100, 0, n, 0) }, 64, 256, 512, 1024),
		systems: []system{hdtx, chained}, plots: []metric{bytesMoved, throughput},
		claims: []claim{
			{metric: bytesMoved, of: chained, against: hdtx, at: "1024", ratio: less(19.1)},
			{metric: throughput, of: chained, against: hdtx, at: "1024", ratio: 1.185},
		},
	},
	{
		name: "priority", title: "Priority lock",
		note: "64 clients, 2 of 100,000 records, Zipf 0.99. One transaction in five has priority, which the other locks ignore. " +
			"The longest latency is of either class. A transaction that outlasts the run is not in it.",
		axis: "Writes, %", steps: sweep(func(n int) step { return micro(2, n, paperPriority, smallValue, skewed) }, writeRatios...),
		systems: []system{hdtx, casLock, faaLock}, plots: []metric{priorityMean, priorityP99, maxLatency, throughput},
		claims: []claim{
			{metric: priorityMean, of: hdtx, against: casLock, at: "50", ratio: less(57.1)},
			{metric: priorityP99, of: hdtx, against: casLock, at: "50", ratio: less(50.2)},
			{metric: priorityMean, of: hdtx, against: faaLock, at: "50", ratio: less(52.8)},
			{metric: priorityP99, of: hdtx, against: faaLock, at: "50", ratio: less(63.3)},
		},
	},
	{
		name: "crossover", title: "When the merged commit stops paying",
		note: "Not in the paper. A merged commit that fails validation has sent its log entry for nothing. 64 clients take 4 of " +
			"100,000 records and write half, at a growing skew. FORD validates apart from its commit, and aborts on a held lock, where hdtx waits.",
		axis: "Zipf exponent", steps: sweep(func(zipf float64) step { return micro(4, 50, 0, smallValue, zipf) }, 0, 0.8, skewed, 1.2, 1.5, 2.5),
		systems: []system{hdtx, casLock, ford}, plots: []metric{throughput, failedAttempts, bytesMoved},
		answer: func(g grid) []string { return []string{g.crossover(casLock, ford), g.crossover(hdtx, ford)} },
	},
	{
		name: "priority-cost", title: "What priorities cost normal transactions",
		note: "Not in the paper. 64 clients, 2 of 100,000 records, half of them written, Zipf 0.99.",
		axis: "With priority, %", steps: sweep(func(n int) step { return micro(2, 50, n, smallValue, skewed) }, 0, 5, paperPriority, 50),
		systems: []system{hdtx, scheduled}, plots: []metric{normalMean, priorityMean, p999Latency, throughput},
		answer: func(g grid) []string { return []string{g.priorityCost(hdtx), g.priorityCost(scheduled)} },
	},
}

// Names lists the experiments, in the order in which they run.
func Names() (names []string) {
	for _, e := range experiments {
		names = append(names, e.name)
	}
	return names
}

// where names a step in a sentence.
func (e *experiment) where(s step) string {
	if e.axis == "" {
		return ""
	}
	name, unit, _ := strings.Cut(e.axis, ", ")
	return name + ": " + s.label + unit
}
