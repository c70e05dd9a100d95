// Package point runs one "hdtx bench" in a process of its own, so that no measurement inherits another's heap, caches or data.
package point

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/hdtx/hdtx/bench"
)

const (
	// patience is how much longer than its warm-up and duration a point may take, to load and check.
	patience = 5 * time.Minute
	// grace is how long a process has to clean up once it is told to stop.
	grace = 10 * time.Second
)

// Point is one measurement.
type Point struct {
	// Args follow "hdtx bench": a workload and its flags.
	Args             []string
	Warmup, Duration time.Duration
}

func (p Point) args() []string {
	return slices.Concat([]string{"bench"}, p.Args, []string{"--warmup", p.Warmup.String(), "--duration", p.Duration.String(), "--json"})
}

// String returns the command that repeats the measurement.
func (p Point) String() string { return "hdtx " + strings.Join(p.args(), " ") }

// Program is the path of hdtx, after any commands that wrap it.
type Program []string

// Measure runs a point. A failed check is an error that wraps [bench.ErrInconsistent], and a run with no commit is an error too.
func (program Program) Measure(ctx context.Context, p Point) (*bench.Report, error) {
	limit := p.Warmup + p.Duration + patience
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("no result after %v", limit))
	defer cancel()
	output, err := program.Output(ctx, p.args()...)
	report := &bench.Report{}
	malformed := json.Unmarshal(output, report)
	switch {
	case report.Check == bench.CheckFailed:
		return nil, fmt.Errorf("%w: %v", bench.ErrInconsistent, err)
	case err != nil:
		return nil, err
	case malformed != nil:
		return nil, fmt.Errorf("unreadable report: %w", malformed)
	case report.Committed == 0:
		return nil, fmt.Errorf("nothing committed in %v", p.Duration)
	}
	return report, nil
}

// Output runs the program without this process's HDTX_ settings, and returns its standard output.
// An error quotes the start of its standard error.
func (program Program) Output(ctx context.Context, args ...string) ([]byte, error) {
	cmd := exec.CommandContext(ctx, program[0], slices.Concat(program[1:], args)...)
	cmd.Env = slices.DeleteFunc(os.Environ(), func(variable string) bool {
		return strings.HasPrefix(variable, "HDTX_") && !strings.HasPrefix(variable, "HDTX_TEST_")
	})
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	// In a group of its own, the child hears of a Ctrl-C only once: a second signal would skip its clean-up.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGTERM}
	cmd.Cancel, cmd.WaitDelay = func() error { return cmd.Process.Signal(syscall.SIGTERM) }, grace
	runtime.LockOSThread() // Pdeathsig is sent when the starting thread ends.
	defer runtime.UnlockOSThread()
	output, err := cmd.Output()
	switch {
	case err == nil:
		return output, nil
	case ctx.Err() != nil:
		return output, context.Cause(ctx)
	}
	return output, fmt.Errorf("%w: %.500s", err, strings.Join(strings.Fields(stderr.String()), " "))
}
