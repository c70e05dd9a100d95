package main

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/spf13/cobra"

	"github.com/hdtx/hdtx/bench"
	"github.com/hdtx/hdtx/bench/tpcc"
	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/cluster/etcdtest"
	"github.com/hdtx/hdtx/internal/fabric/fabrictest"
	"github.com/hdtx/hdtx/verbs"
)

var smallScales = map[string][]string{
	"smallbank": {"--scale=500"},
	"tatp":      {"--scale=300"},
	"tpcc":      {"--scale=1", "--small"},
	"micro":     {"--scale=500", "--priority=20"},
}

func slowMachine() bool { return os.Getenv(testEnvPrefix+"SLOW") == "1" }

// shrinkTPCC gives the command a warehouse that an emulated machine loads in seconds. Even --small takes it minutes.
func shrinkTPCC() {
	for i, command := range workloads {
		if cmd, _ := command(); cmd.Name() == "tpcc" {
			workloads[i] = func() (*cobra.Command, newWorkload) {
				return cmd, func() (bench.Workload, error) { return tpcc.New(tpcc.Size{Warehouses: 1, Customers: 30, Items: 200}) }
			}
		}
	}
}

// testBed is a fabric, and the settings that suit the machine.
type testBed struct{ fabric, host, duration, failureTimeout string }

func newBed(fabric, host string) testBed {
	if slowMachine() {
		return testBed{fabric, host, "1s", "2m"}
	}
	return testBed{fabric, host, "300ms", "20s"}
}

// size is that of a memory node's pool. Registering it takes an emulated machine long.
func (b testBed) size() string {
	if slowMachine() {
		return "32MiB"
	}
	return "96MiB"
}

func tcpBed() testBed { return newBed("tcp", "127.0.0.1") }

func verbsBed(t *testing.T) testBed {
	return newBed("verbs", fabrictest.DeviceAddress(t, verbs.LocalAddress))
}

type benchProcess struct{ *process }

func (b testBed) bench(t *testing.T, workload string, flags ...string) benchProcess {
	t.Helper()
	return benchProcess{startHdtx(t, nil, slices.Concat([]string{
		"bench", workload, "--json", "--fabric", b.fabric, "--workers=1", "--clients=4", "--warmup=0",
		"--duration", b.duration, "--failure-timeout", b.failureTimeout,
	}, smallScales[workload], flags)...)}
}

// report waits for a run that passes its check.
func (p benchProcess) report(t *testing.T) (report bench.Report) {
	t.Helper()
	out := p.wait(exitOK)
	if err := json.Unmarshal([]byte(out), &report); err != nil || report.Check != bench.CheckOK || report.Committed == 0 {
		t.Fatalf("report %s, error %v", out, err)
	}
	return report
}

// cluster forms one on a real etcd, and returns the flags that join it, starting with --etcd.
func (b testBed) cluster(t *testing.T, size int) (flags []string, nodes []*process, addrs []string) {
	flags = []string{"--etcd=" + etcdtest.Start(t).URL, "--secret-file=" + writeFile(t, "secret", "the secret of this test's cluster\n")}
	for range size {
		node, addr := startMemnode(t, nil, append(flags, "--durability=memory", "--fabric", b.fabric, "--size", b.size(),
			"--listen", net.JoinHostPort(b.host, "0"), "--failure-timeout", b.failureTimeout)...)
		nodes, addrs = append(nodes, node), append(addrs, addr)
	}
	startHdtx(t, nil, "init", flags[0]).wait(exitOK)
	return flags, nodes, addrs
}

func (b testBed) testOwnNodes(t *testing.T) {
	for workload := range smallScales {
		t.Run(workload, func(t *testing.T) {
			report := b.bench(t, workload, "--size", b.size()).report(t)
			children := 2
			if b.fabric == "local" {
				children = 0
			}
			if report.Workload != workload || report.Fabric != b.fabric || report.Replicas != 2 || len(report.NodeCPU) != children {
				t.Errorf("report %+v", report)
			}
		})
	}
}

func (b testBed) testTwoProcesses(t *testing.T) {
	flags, _, _ := b.cluster(t, 2)
	for workload := range smallScales {
		t.Run(workload, func(t *testing.T) {
			first, second := b.bench(t, workload, flags...), b.bench(t, workload, append(flags, "--api=update")...)
			first.report(t)
			second.report(t)
		})
	}
	b.bench(t, "smallbank", flags...).report(t)
}

func (b testBed) testBaselines(t *testing.T) {
	for _, protocol := range []string{"ford", "farm", "cas"} {
		report := b.bench(t, "smallbank", "--size", b.size(), "--workers=2", "--protocol", protocol).report(t)
		if report.Protocol != protocol || report.Latency.Max < report.Latency.P999 {
			t.Errorf("report %+v", report)
		}
	}
}

func TestBenchBaselinesTCP(t *testing.T)   { tcpBed().testBaselines(t) }
func TestBenchBaselinesVerbs(t *testing.T) { verbsBed(t).testBaselines(t) }

func TestBenchLocal(t *testing.T)             { newBed("local", "").testOwnNodes(t) }
func TestBenchTCP(t *testing.T)               { tcpBed().testOwnNodes(t) }
func TestBenchVerbs(t *testing.T)             { verbsBed(t).testOwnNodes(t) }
func TestBenchTwoProcessesTCP(t *testing.T)   { tcpBed().testTwoProcesses(t) }
func TestBenchTwoProcessesVerbs(t *testing.T) { verbsBed(t).testTwoProcesses(t) }

func TestBenchRefusesWhatCannotWork(t *testing.T) {
	expectRun(t, exitUsage, "no recovery", "bench", "smallbank", "--protocol=ford", "--dir", t.TempDir())
}

func TestBenchDescribesAStoreInADirectory(t *testing.T) {
	args := []string{"bench", "smallbank", "--dir", filepath.Join(t.TempDir(), "store"), "--scale=10", "--duration=0"}
	for _, creating := range [][]string{{"--replicas=2"}, nil} {
		const want = "fabric local, durability disk, replicas 2, memory nodes 2"
		if code, stdout, stderr := runHere(t, append(args, creating...)...); code != exitOK || !strings.Contains(stdout, want) {
			t.Fatalf("exit code %d\n%s%s", code, stdout, stderr)
		}
	}
}

func TestAFailedCheckFailsTheCommand(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "store")
	args := []string{"bench", "smallbank", "--dir", dir, "--scale=10", "--duration=0"}
	if code, stdout, stderr := runHere(t, args...); code != exitOK || !strings.Contains(stdout, "SendPayment") {
		t.Fatalf("exit code %d\n%s%s", code, stdout, stderr)
	}
	db, err := compute.Open(t.Context(), compute.Options{Dir: dir})
	if err != nil {
		t.Fatal(err)
	}
	savings, err := db.Table(t.Context(), "bench.smallbank.savings")
	if err == nil {
		err = db.Update(t.Context(), func(tx *compute.Tx) error { return tx.Put(savings, make([]byte, 4), make([]byte, 8)) })
	}
	if closeErr := db.Close(); err != nil || closeErr != nil {
		t.Fatal(err, closeErr)
	}
	if code, stdout, stderr := runHere(t, append(args, "--json")...); code != exitCheckFailed || !strings.Contains(stdout, `"check":"failed"`) {
		t.Fatalf("exit code %d\n%s%s", code, stdout, stderr)
	}
}

func TestMemoryNodesArePinnedAndDieWithBench(t *testing.T) {
	status := func(pid string) string {
		text, _ := os.ReadFile("/proc/" + pid + "/status") // It is empty once the process is gone.
		return string(text)
	}
	_, allowed, _ := strings.Cut(status("self"), "Cpus_allowed_list:")
	var cpu int
	if _, err := fmt.Sscanf(allowed, "%d", &cpu); err != nil {
		t.Fatal(err)
	}
	p := tcpBed().bench(t, "smallbank", "--duration=1h", fmt.Sprint("--node-cpus=", cpu))
	var children []string
	eventually(t, "two children run", func() bool {
		paths, _ := filepath.Glob("/proc/[0-9]*") // The pattern is valid.
		children = nil
		for _, path := range paths {
			command, _ := os.ReadFile(path + "/cmdline")
			if pid := filepath.Base(path); strings.Contains(string(command), "memnode") &&
				strings.Contains(status(pid), fmt.Sprintf("PPid:\t%d\n", p.cmd.Process.Pid)) {
				children = append(children, pid)
			}
		}
		return len(children) == 2
	})
	for _, pid := range children {
		if text := status(pid); !strings.Contains(text, fmt.Sprintf("Cpus_allowed_list:\t%d\n", cpu)) {
			t.Errorf("a memory node is not on CPU %d alone:\n%s", cpu, text)
		}
	}
	p.signal(syscall.SIGKILL)
	eventually(t, "the children are dead", func() bool {
		return !slices.ContainsFunc(children, func(pid string) bool {
			text := status(pid)
			return text != "" && !strings.Contains(text, "(zombie)")
		})
	})
}

func TestTheCheckHoldsAcrossALostMemoryNode(t *testing.T) {
	bed := tcpBed()
	bed.failureTimeout = "3s"
	flags, nodes, _ := bed.cluster(t, 3)
	bed.bench(t, "smallbank", flags...).report(t)
	running := bed.bench(t, "smallbank", append(flags, "--duration=1h", "--log-level=info")...)
	attached := func(times int) func() bool {
		return func() bool { return strings.Count(running.errors(), "attached") >= times }
	}
	eventually(t, "bench is attached", attached(1))
	time.Sleep(200 * time.Millisecond) // Lets it put commits in flight.
	nodes[0].signal(syscall.SIGKILL)
	eventually(t, "bench is attached again", attached(2))
	running.signal(os.Interrupt)
	running.wait(exitInterrupted)
	bed.bench(t, "smallbank", flags...).report(t)
}
