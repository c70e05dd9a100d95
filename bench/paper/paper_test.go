package paper

import (
	"context"
	"encoding/csv"
	"encoding/json"
	"errors"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/hdtx/hdtx/bench"
	"github.com/hdtx/hdtx/bench/point"
)

func flagOf(p point.Point, name string) string {
	if i := slices.Index(p.Args, name); i >= 0 {
		return p.Args[i+1]
	}
	return ""
}

// model is a store whose commits take so many rounds of the round trip, at no more than a ceiling of commits a second.
func model(p point.Point, rounds, ceiling float64) *bench.Report {
	rtt, _ := time.ParseDuration(flagOf(p, "--rtt"))
	clients, _ := strconv.ParseFloat(flagOf(p, "--clients"), 64)
	r := &bench.Report{Check: bench.CheckOK, PerCommit: bench.PerCommit{Rounds: rounds, Bytes: 100 * rounds}}
	r.CommittedPerSec = min(clients/rounds/rtt.Seconds(), ceiling)
	mean := 1e6 * clients / r.CommittedPerSec
	r.Latency = bench.Latency{Mean: mean, P99: 2 * mean, P999: 3 * mean}
	if !slices.Contains([]string{"", "0"}, flagOf(p, "--priority")) {
		r.PriorityLatency = r.Latency
	}
	return r
}

func byRounds(ceiling float64) func(point.Point) (*bench.Report, error) {
	return func(p point.Point) (*bench.Report, error) {
		return model(p, 2+map[string]float64{"ford": 1, "farm": 3}[flagOf(p, "--protocol")], ceiling), nil
	}
}

type outcome struct {
	results
	html string
	rows [][]string
	err  error
}

func reproduce(ctx context.Context, t *testing.T, measure func(point.Point) (*bench.Report, error), only ...string) (o outcome) {
	t.Helper()
	c := Config{
		Setup: Setup{Fabric: "local", RTT: 100 * time.Microsecond, Cores: 2, Workers: 2, Duration: time.Second, Chains: "emulated"},
		Only:  only, Dir: filepath.Join(t.TempDir(), "out"), Progress: func(string, float64) {},
		Measure: func(_ context.Context, p point.Point) (*bench.Report, error) { return measure(p) },
	}
	_, o.err = Reproduce(ctx, c)
	read := func(name string) string {
		content, err := os.ReadFile(filepath.Join(c.Dir, name))
		if err != nil {
			t.Fatal(err)
		}
		return string(content)
	}
	rows, err := csv.NewReader(strings.NewReader(read(CSVFile))).ReadAll()
	if err = errors.Join(err, json.Unmarshal([]byte(read(JSONFile)), &o.results)); err != nil {
		t.Fatal(err)
	}
	o.html, o.rows = read(HTMLFile), rows[1:]
	return o
}

func wantText(t *testing.T, text string, want bool, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if strings.Contains(text, part) != want {
			t.Errorf("%q is present: %v, in %.2000s", part, !want, text)
		}
	}
}

func TestEveryClaimIsMeasuredAndNoPointTwice(t *testing.T) {
	seen := map[string]bool{}
	o := reproduce(t.Context(), t, func(p point.Point) (*bench.Report, error) {
		if seen[p.String()] {
			t.Errorf("%s ran twice", p)
		}
		seen[p.String()] = true
		return byRounds(math.Inf(1))(p)
	})
	if o.err != nil || o.Pending != 0 || len(o.Runs) != len(seen) {
		t.Errorf("error %v, %d pending, %d runs of %d", o.err, o.Pending, len(o.Runs), len(seen))
	}
	for _, c := range o.Comparisons {
		if c.Verdict == NotMeasured || c.CPUBound == nil && !strings.HasPrefix(c.Figure, bytesMoved.name) || c.Verdict != Reproduced && len(c.Why) == 0 {
			t.Errorf("%+v", c)
		}
	}
	wantText(t, o.html, true, "100µs, modelled", "<circle", "<rect")
	wantText(t, o.html, false, "NaN", "Inf", "ZgotmplZ", "http:", "https:", "<script", "incomplete")
}

func TestVerdictsAndReasonsFollowTheCounts(t *testing.T) {
	o := reproduce(t.Context(), t, byRounds(math.Inf(1)), "tpcc")
	toFord, toFarm := o.Comparisons[0], o.Comparisons[3]
	if toFord.Here != "1.50×" || toFord.Verdict != Smaller || toFarm.Here != "2.50×" || toFarm.Verdict != Reproduced {
		t.Errorf("%+v\n%+v", toFord, toFarm)
	}
	wantText(t, strings.Join(toFord.Why, " "), true, "2.00 against 3.00", "would give 1.50×, which is not", "Not CPU-bound", "keeps 50%")

	o = reproduce(t.Context(), t, byRounds(1000), "tpcc")
	if toFarm = o.Comparisons[3]; toFarm.Verdict != NotReproduced || !*toFarm.CPUBound {
		t.Errorf("%+v", toFarm)
	}
	wantText(t, o.html, true, "would give 2.50×, which is enough", "CPU-bound: at twice the round trip, hdtx keeps 100%")

	ceiling := 1000.0
	o = reproduce(t.Context(), t, func(p point.Point) (*bench.Report, error) { ceiling *= 2; return byRounds(ceiling)(p) }, "tpcc")
	wantText(t, o.html, true, "not steady")
	wantText(t, o.html, false, "The processor, not the round trip")
}

func TestAGainIsDoubtedWhenOnlyTheBaselineIsHeldBack(t *testing.T) {
	withFord := func(ceiling func(rtt string) float64) outcome {
		return reproduce(t.Context(), t, func(p point.Point) (*bench.Report, error) {
			if flagOf(p, "--protocol") == "ford" {
				return byRounds(ceiling(flagOf(p, "--rtt")))(p)
			}
			return byRounds(math.Inf(1))(p)
		}, "tpcc")
	}
	o := withFord(func(string) float64 { return 1000 })
	if toFord, toFarm := o.Comparisons[0], o.Comparisons[3]; toFord.Caveat() != "CPU-bound" || toFarm.Caveat() != "" {
		t.Errorf("%+v\n%+v", toFord, toFarm)
	}
	wantText(t, o.html, true, "FORD keeps 100%", "2.00 against 3.00")

	o = withFord(func(rtt string) float64 { return map[string]float64{"100us": 1000, "200us": 3000}[rtt] })
	if toFord := o.Comparisons[0]; toFord.Caveat() != "unsteady" {
		t.Errorf("%+v", toFord)
	}
	wantText(t, o.html, true, "FORD ran 3.0 times as fast")
}

func TestChainsAreNotJudgedOnValuesTooSmallForThem(t *testing.T) {
	o := reproduce(t.Context(), t, func(p point.Point) (*bench.Report, error) {
		if flagOf(p, "--release") == "emulated" && flagOf(p, "--value-size") != "64" {
			return model(p, 4, math.Inf(1)), nil
		}
		return model(p, 2, math.Inf(1)), nil
	}, "offload")
	if rate := o.Comparisons[1]; rate.Here != "0.50×" {
		t.Errorf("%+v", rate)
	}
}

func TestTheCrossoverIsWhereTheLeadEnds(t *testing.T) {
	o := reproduce(t.Context(), t, func(p point.Point) (*bench.Report, error) {
		zipf, _ := strconv.ParseFloat(flagOf(p, "--zipf"), 64)
		r := model(p, map[string]float64{"ford": 3, "cas": 2 + 0.9*zipf, "": 2}[flagOf(p, "--protocol")], math.Inf(1))
		if r.RetriesPerCommit = zipf; zipf == 0 {
			r.CommittedPerSec = 1000
		}
		return r, nil
	}, "crossover")
	wantText(t, o.Answers["crossover"][0], true, "stops paying between", "44.4% of its attempts fail (Zipf exponent: 0.8) and 1.04×", "49.7%")
	wantText(t, o.Answers["crossover"][1], true, "still pays", "1.50×", "71.4%", "not pay at the lower skew of 0 (1.00×).")
}

func TestTheCostOfPrioritiesLeavesTheirOwnLatencyOut(t *testing.T) {
	o := reproduce(t.Context(), t, func(p point.Point) (*bench.Report, error) {
		r := model(p, 2, math.Inf(1))
		r.PriorityLatency.Mean /= 5
		return r, nil
	}, "priority-cost")
	wantText(t, o.Answers["priority-cost"][0], true, "normal ones by +20.0%", "their own by -80.0%")
}

func TestAFailedPointLosesNoOtherAndItsErrorStaysText(t *testing.T) {
	planted := errors.New("=1+1 <script>")
	o := reproduce(t.Context(), t, func(p point.Point) (*bench.Report, error) {
		if flagOf(p, "--protocol") == "ford" {
			return nil, planted
		}
		return byRounds(math.Inf(1))(p)
	}, "tpcc")
	if !errors.Is(o.err, planted) || o.Comparisons[0].Verdict != NotMeasured || o.Comparisons[3].Verdict != Reproduced {
		t.Errorf("error %v, comparisons %+v", o.err, o.Comparisons)
	}
	if len(o.rows) != len(protocols) || !slices.Contains(o.rows[2], "failed: =1+1 <script>") {
		t.Errorf("rows %q", o.rows)
	}
	wantText(t, o.html, true, "These runs failed", "&lt;script&gt;")
	wantText(t, o.html, false, "<script>", "NaN")
}

func TestAnInterruptKeepsTheFinishedPoints(t *testing.T) {
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	runs := 0
	o := reproduce(ctx, t, func(p point.Point) (*bench.Report, error) {
		if runs++; runs == 4 {
			interrupt()
			return nil, ctx.Err()
		}
		return byRounds(math.Inf(1))(p)
	})
	if !errors.Is(o.err, context.Canceled) || runs != 4 || len(o.Runs) != 3 || o.Comparisons[0].Verdict != Smaller {
		t.Errorf("error %v after %d runs, of which %d are kept", o.err, runs, len(o.Runs))
	}
	wantText(t, o.html, true, "incomplete")
	wantText(t, o.html, false, "NaN")
}

func TestAScaleHoldsItsValues(t *testing.T) {
	for least := 0.003; least < 1e7; least *= 1.7 {
		for _, spread := range []float64{1, 3, logSpread, 1e4} {
			s := newScale(least, least*spread, true)
			if low, high := s.y(least), s.y(least*spread); !(plotTop <= high && high <= low && low <= plotBottom) || len(s.ticks) > 7 {
				t.Fatalf("%v to %v is drawn from %v to %v, with ticks %v", least, least*spread, low, high, s.ticks)
			}
		}
	}
}
