//go:build !race

package clustersim

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"
)

// mutantSeeds bounds the search for one planted fault.
const mutantSeeds = 3000

// A mutant takes one rule out of the product, when PLANTED is true in its replacement text.
type mutant struct {
	name, suite    string
	file, old, new string
	finding        string // a pattern for what the simulator must report
}

const (
	anomaly     = "not strictly serializable"
	damage      = anomaly + "|replicas differ|data corrupt|table not found"
	chainDamage = damage + "|damaged on copy|damaged value"
)

var mutants = []mutant{
	{"write skew", "Healthy", "fcp/word.go",
		"w.pinSpoiled = true", "w.pinSpoiled = !PLANTED", anomaly},
	{"reordered backup", "Healthy", "fcp/commit.go",
		"t.claims[o.claim].writes = true, true", "t.claims[o.claim].writes = true, !PLANTED", "replicas differ|damaged on copy"},
	{"torn read", "Healthy", "internal/layout/object.go",
		"!= xxh3.Hash(o[16:size]) {", "!= xxh3.Hash(o[16:size]) && !PLANTED {", "damaged value|" + anomaly},
	{"no pins", "Failures", "fcp/word.go",
		"w.seen.Pins() == 0 ||", "w.seen.Pins() == 0 || PLANTED ||", damage},
	{"early unpinning", "Failures", "fcp/commit.go",
		"	c.finishing.Push(t)\n", "	c.finishing.Push(t)\n	if PLANTED { t.unpinAll() }\n", damage},
	{"no voiding", "Failures", "fcp/commit.go",
		"uint64(redo.Void), true)", "uint64(map[bool]redo.Status{false: redo.Void}[PLANTED]), true)", damage},
	{"no fencing", "Failures", "memnode/connection.go",
		"fence(epoch uint64) error {\n	n.revoke(nil)\n", "fence(epoch uint64) error {\n	if !PLANTED { n.revoke(nil) }\n", damage + "|lock word|no progress"},
	{"early tail", "Failures", "fcp/commit.go",
		"		l.mark.Finished = e.Sequence\n", "		l.mark.Finished = e.Sequence\n		if PLANTED { l.mark.Tail = t.positions[i] + redo.Position(e.Size()) }\n", damage},
	{"no wait for leases", "Failures", "recovery/epoch.go",
		"if Unfenced(&state) {", "if Unfenced(&state) && !PLANTED {", anomaly},
	{"no wait for the disk", "Failures", "fcp/wire.go",
		"answers && p.Answered < n.answered", "answers && p.Answered < n.answered && !PLANTED", damage},
	{"leaked ticket", "Healthy", "fcp/word.go",
		"	case w.states[0] == queued ||", "	case PLANTED && w.states == [2]ticketState{queued} && !w.hasWaiters() && w.remotePins+w.pinLooks == 0:\n		c.words.remove(w)\n	case w.states[0] == queued ||", "no progress|lock word"},
	{"entry let go before its chain has run", "Healthy", "fcp/chains.go",
		"n.copies.At(0).txn == t {", "n.copies.At(0).txn == t && !PLANTED {", chainDamage},
	// A ring seldom comes round within one chain's time, so this overwrites the entry at once.
	{"entry reused before its chain has run", "Healthy", "fcp/chains.go",
		"	n.copies.Push(job)\n", "	n.copies.Push(job)\n	if PLANTED { c.writeValue(n.link, from+job.length-8, 8, 0xBAD, false) }\n", chainDamage},
	{"chained copy not synced", "Failures", "fcp/chains.go",
		"n.copies.Pop(); l.Sync {", "n.copies.Pop(); l.Sync && !PLANTED {", chainDamage},
	// To commit while the claim still waits would only corrupt the worker, so this locks the next object instead.
	{"blind write with no lock", "Healthy", "fcp/blind.go",
		"	t.Lock(a)\n", "	if PLANTED { t.Lock(a ^ layout.Granule) } else { t.Lock(a) }\n", damage},
	{"blind write read with no lock", "Healthy", "internal/store/lookup.go",
		"locked := ts.blind ||", "locked := ts.blind && !PLANTED ||", anomaly},
	{"blind entry judged with no rivals", "Failures", "recovery/verdict.go",
		"taken[key]&e.pending == 0 &&", "(PLANTED || taken[key]&e.pending == 0) &&", damage},
	{"leaked memory", "Healthy", "internal/store/write.go",
		"t.free(old.at(i))", "if !PLANTED { t.free(old.at(i)) }", "no index leads to it"},
}

// buildMutants compiles this package's tests once, with every mutant in place. $MUTANT says which acts.
func buildMutants(t *testing.T) (binary string) {
	root, err := filepath.Abs("../../..")
	if err != nil {
		t.Fatal(err)
	}
	sources := map[string]string{}
	for _, m := range mutants {
		path := filepath.Join(root, m.file)
		if sources[path] == "" {
			source, err := os.ReadFile(path)
			if err != nil {
				t.Fatal(err)
			}
			sources[path] = string(source)
		}
		if n := strings.Count(sources[path], m.old); n != 1 {
			t.Fatalf("mutant %q: %s has the text %q %d times", m.name, m.file, m.old, n)
		}
		sources[path] = strings.Replace(sources[path], m.old, strings.ReplaceAll(m.new, "PLANTED", fmt.Sprintf("(mutant == %q)", m.name)), 1)
		dir := filepath.Dir(path)
		sources[filepath.Join(dir, "mutant.go")] = fmt.Sprintf("package %s\nimport \"os\"\nvar mutant = os.Getenv(\"MUTANT\")\n", filepath.Base(dir))
	}
	scratch, replace := t.TempDir(), map[string]string{}
	write := func(name, content string) string {
		path := filepath.Join(scratch, name)
		if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		return path
	}
	for path, source := range sources {
		replace[path] = write(fmt.Sprint(len(replace), ".go"), source)
	}
	overlay, err := json.Marshal(map[string]any{"Replace": replace})
	if err != nil {
		t.Fatal(err)
	}
	binary = filepath.Join(scratch, "mutants")
	build := exec.CommandContext(t.Context(), "go", "test", "-c", "-vet=off", "-o", binary, "-overlay", write("overlay.json", string(overlay)))
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("building the mutants: %v\n%s", err, output)
	}
	return binary
}

func TestPlantedFaultsAreFound(t *testing.T) {
	binary := buildMutants(t)
	for _, m := range mutants {
		t.Run(m.name, func(t *testing.T) {
			t.Parallel()
			run := exec.CommandContext(t.Context(), binary, "-test.failfast", "-test.run", "^Test"+m.suite+"$", "-seeds", fmt.Sprint(mutantSeeds))
			if deadline, ok := t.Deadline(); ok { // A mutant that spins must not outlive this test.
				run.Args = append(run.Args, "-test.timeout", (time.Until(deadline) * 9 / 10).String())
			}
			run.Env = append(os.Environ(), "MUTANT="+m.name)
			output, err := run.CombinedOutput()
			report := regexp.MustCompile(`seed (\d+): .*(` + m.finding + `).*`).FindStringSubmatch(string(output))
			if err == nil || report == nil {
				t.Fatalf("want a report of %q within %d seeds, got:\n%s", m.finding, mutantSeeds, output)
			}
			t.Log(report[0])
			control := exec.CommandContext(t.Context(), binary, "-test.run", "^Test"+m.suite+"$", "-seed", report[1], "-seeds", "1")
			if output, err := control.CombinedOutput(); err != nil {
				t.Fatalf("the seed fails with the rule in place too: %v\n%s", err, output)
			}
		})
	}
}
