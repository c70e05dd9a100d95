package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/hdtx/hdtx/bench"
	"github.com/hdtx/hdtx/bench/paper"
)

func TestPaperKeepsARealPointWhenInterrupted(t *testing.T) {
	dir := t.TempDir()
	p := startHdtx(t, nil, "bench", "paper", "--only", "priority-cost", "--duration", "300ms", "--warmup", "0", "--workers", "1", "--seed", "7", "--out", dir)
	var results struct{ Runs []paper.Run }
	eventually(t, "a point is saved", func() bool {
		content, err := os.ReadFile(filepath.Join(dir, paper.JSONFile))
		return err == nil && json.Unmarshal(content, &results) == nil && len(results.Runs) > 0
	})
	p.signal(syscall.SIGINT)
	report := filepath.Join(dir, paper.HTMLFile)
	if stdout := p.wait(exitInterrupted); !strings.Contains(stdout, report) {
		t.Errorf("the output does not name the report: %s", stdout)
	}
	run := results.Runs[0]
	if run.Report == nil || run.Report.Check != bench.CheckOK || run.Report.Seed != 7 || run.Report.Latency.Mean < 100 {
		t.Errorf("run %+v, report %+v", run, run.Report)
	}
	if page, err := os.ReadFile(report); err != nil || !strings.Contains(string(page), run.Command) {
		t.Errorf("the report lacks %s; error %v", run.Command, err)
	}
}

func TestPaperPrintsTheDefaultConfigurationAndTheCaveat(t *testing.T) {
	var out strings.Builder
	c := paper.Comparison{Experiment: "tpcc", Paper: "1.85×", Here: "2.00×", WithScheduler: "3.00×", Verdict: paper.Reproduced, Unsteady: true}
	err := writeComparisons(&out, []paper.Comparison{c}, "report.html")
	if text := strings.Join(strings.Fields(out.String()), " "); err != nil || !strings.Contains(text, "1.85× 2.00× 3.00× reproduced, unsteady") {
		t.Errorf("error %v, output %s", err, text)
	}
}

func TestPaperNamesABadFlag(t *testing.T) {
	for args, want := range map[string]string{
		"--only tpcc,tpch":            `"tpch"`,
		"--clients 3":                 "--clients does not apply",
		"--duration 0":                "--duration",
		"--fabric tcp --rtt 1ms":      "--rtt",
		"--node-cpus 0":               "--node-cpus",
		"--out " + os.DevNull + "/in": "--out",
	} {
		code, _, stderr := runHere(t, append([]string{"bench", "paper"}, strings.Fields(args)...)...)
		if code != exitUsage || !strings.Contains(stderr, want) {
			t.Errorf("%s: exit code %d, %s", args, code, stderr)
		}
	}
}
