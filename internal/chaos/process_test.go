package chaos

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// process is a node that runs as a child of the test, and can be started again and again.
type process struct {
	t    testing.TB
	name string
	dir  string // of its log and histories
	spec spec

	runs   int
	cmd    *exec.Cmd
	exited chan struct{} // nil while it is not meant to run
	// pid and addr are those of the latest run. addr is nil until that listens.
	pid  atomic.Int64
	addr atomic.Pointer[string]
	// commits grows while transactions commit through the node.
	commits atomic.Int64
	// regions lists the IDs that a memory node has had. It may be read once the node has exited.
	regions []string
}

// start does nothing if the process runs.
func (p *process) start() {
	if p.exited != nil {
		return
	}
	p.runs++
	p.spec.Run = fmt.Sprintf("%s.%d", p.name, p.runs)
	log := must(os.OpenFile(filepath.Join(p.dir, p.name+".log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600))
	defer log.Close()
	p.cmd = exec.Command(must(os.Executable()))
	p.cmd.Env = append(os.Environ(), specVariable+"="+string(must(json.Marshal(p.spec))), "GORACE=atexit_sleep_ms=0 halt_on_error=1") //nolint:staticcheck // Its TLS settings are nil.
	p.cmd.Dir, p.cmd.Stderr, p.cmd.SysProcAttr = p.dir, log, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	stdout := must(p.cmd.StdoutPipe())
	p.addr.Store(nil)
	check(p.cmd.Start())
	p.pid.Store(int64(p.cmd.Process.Pid))
	p.exited = make(chan struct{})
	go func() {
		defer close(p.exited)
		for lines := bufio.NewScanner(stdout); lines.Scan(); {
			switch news, detail, _ := strings.Cut(lines.Text(), " "); news {
			case newsAddr:
				p.addr.Store(&detail)
			case newsRegion:
				p.regions = append(p.regions, detail)
			case newsCommit:
				p.commits.Add(1)
			}
		}
		_ = p.cmd.Wait() // end looks at the state.
	}()
}

func (p *process) signal(signal syscall.Signal) {
	if p.exited == nil {
		return
	}
	if err := p.cmd.Process.Signal(signal); !errors.Is(err, os.ErrProcessDone) {
		check(err)
	}
}

func (p *process) pause()  { p.signal(syscall.SIGSTOP) }
func (p *process) resume() { p.signal(syscall.SIGCONT) }

// snapshot returns a copy of a memory node's directory at one instant.
func (p *process) snapshot() string {
	p.pause()
	defer p.resume()
	var stopped unix.Siginfo
	for errors.Is(unix.Waitid(unix.P_PID, p.cmd.Process.Pid, &stopped, unix.WSTOPPED, nil), unix.EINTR) {
	}
	copied := p.spec.Node.Dir + ".snapshot"
	check(exec.Command("cp", "-a", "--sparse=always", p.spec.Node.Dir, copied).Run())
	return copied
}

// end sends a signal to the processes that run, and waits for them. One that ends in any other way fails the test.
func end(signal syscall.Signal, processes ...*process) {
	for _, p := range processes {
		p.signal(signal)
	}
	for _, p := range processes {
		if p.exited == nil {
			continue
		}
		<-p.exited
		p.exited = nil
		state := p.cmd.ProcessState
		if state.Sys().(syscall.WaitStatus).Signal() != signal && (signal != syscall.SIGTERM || !state.Success()) {
			p.t.Errorf("%s ended with %v:\n%s", p.spec.Run, state, p.logTail())
		}
	}
}

func kill(processes ...*process) { end(syscall.SIGKILL, processes...) }

func (p *process) crashed() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

func (p *process) logTail() []byte {
	log := must(os.ReadFile(filepath.Join(p.dir, p.name+".log")))
	if crash := strings.Index(string(log), "panic: "); crash >= 0 {
		return log[crash:min(len(log), crash+3000)]
	}
	return log[max(0, len(log)-3000):]
}
