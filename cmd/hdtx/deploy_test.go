package main

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hdtx/hdtx/bench"
)

func needs(t *testing.T, programs ...string) {
	for _, program := range programs {
		if _, err := exec.LookPath(program); err != nil {
			t.Skip("needs", program)
		}
	}
}

func TestUnitsVerify(t *testing.T) {
	needs(t, "systemd-analyze")
	self, err := os.Executable()
	noError(t, err)
	for _, name := range []string{"hdtx-memnode@.service", "hdtx-serve.service"} {
		text, err := os.ReadFile(filepath.Join("../../deploy/systemd", name))
		noError(t, err)
		unit := strings.ReplaceAll(string(text), "/usr/bin/hdtx", self)
		// Most mistakes are only warnings, so any mention of the unit counts.
		complaints := func(unit string) string {
			out, err := exec.Command("systemd-analyze", "verify", "--man=no", writeFile(t, name, unit)).CombinedOutput()
			if err == nil && !strings.Contains(string(out), "hdtx-") {
				return ""
			}
			return fmt.Sprint(string(out), err)
		}
		if got := complaints(unit); got != "" {
			t.Error(got)
		}
		if complaints(strings.Replace(unit, "LimitMEMLOCK", "LimitMEMLOK", 1)) == "" {
			t.Errorf("a misspelt key in %s went unnoticed", name)
		}
	}
}

func TestExampleSettingsApply(t *testing.T) {
	for name, want := range map[string]string{"memnode": "127.0.0.1:7400", "serve": "127.0.0.1:6379"} {
		cmd, _, err := newApp().root.Find([]string{name})
		noError(t, err)
		noError(t, applySettings(cmd, "../../deploy/hdtx.yaml"))
		if listen := cmd.Flags().Lookup("listen"); !listen.Changed || listen.Value.String() != want {
			t.Errorf("%s listens on %s", name, listen.Value)
		}
	}
}

// freePorts returns a port that is free, as is the next.
func freePorts(t *testing.T) int {
	for {
		first, err := net.Listen("tcp", "127.0.0.1:0")
		noError(t, err)
		port := first.Addr().(*net.TCPAddr).Port
		second, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port+1))
		if noError(t, first.Close()); err == nil {
			noError(t, second.Close())
			return port
		}
	}
}

func TestScriptsRunABenchmarkOnALocalCluster(t *testing.T) {
	needs(t, "etcd", "jq")
	self, err := os.Executable()
	noError(t, err)
	dir := filepath.Join(t.TempDir(), "it's a $cluster")
	// Like ssh, the stand-in drops the host and gives the rest to a shell.
	ssh := "sh " + writeFile(t, "ssh", `[ "$1" != down ] && shift && exec sh -c "$*"`)
	env := append(os.Environ(), asCommand+"=1", "GORACE=atexit_sleep_ms=0", "HDTX="+self, "SSH="+ssh, "NODES=2", "SIZE=32MiB", fmt.Sprint("PORT=", freePorts(t)))
	script := func(name string, args ...string) ([]byte, error) {
		var stderr strings.Builder
		cmd := exec.Command("../../scripts/"+name, args...)
		cmd.Env, cmd.Stderr = env, &stderr
		out, err := cmd.Output()
		if err != nil {
			err = fmt.Errorf("%s: %w: %s", name, err, &stderr)
		}
		return out, err
	}
	cluster := func(action string) {
		t.Helper()
		_, err := script("local-cluster", action, dir)
		noError(t, err)
	}
	cluster("start")
	defer cluster("stop")
	config := "--config=" + filepath.Join(dir, "hdtx.yaml")
	run := []string{"smallbank", config, "--scale=200", "--duration=300ms", "--warmup=0", "--workers=1", "--clients=2", "--failure-timeout=20s"}
	out, err := script("bench-hosts", append([]string{"a,b"}, run...)...)
	noError(t, err)
	var merged struct {
		bench.Report
		Hosts []bench.Report
	}
	noError(t, json.Unmarshal(out, &merged))
	if h := merged.Hosts; len(h) != 2 || merged.Clients != 4 || merged.Check != bench.CheckOK || merged.Committed != h[0].Committed+h[1].Committed {
		t.Errorf("%s", out)
	}
	if _, err := script("bench-hosts", append([]string{"a,down"}, run...)...); err == nil || !strings.Contains(err.Error(), "failed on down") {
		t.Errorf("with a host that is down: %v", err)
	}
	cluster("stop")
	cluster("start")
	expectRun(t, exitOK, "problems 0", "check", config, "--failure-timeout=20s")
}

func TestSettingsExtensionMayBeInCapitals(t *testing.T) {
	expectRun(t, exitOK, "hdtx", "version", "--config", writeFile(t, "HDTX.TOML", `log-level = "warn"`))
}
