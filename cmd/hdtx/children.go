package main

import (
	"bufio"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/verbs"
)

// childNodes are throw-away memory nodes in processes that end with this one.
type childNodes struct {
	nodes []*childNode
	// dir holds their files, with disk durability.
	dir string
}

type childNode struct {
	cmd    *exec.Cmd
	stdout *bufio.Reader
	exited chan struct{}
}

// startChildNodes starts the nodes that the options would embed, and points the options at them instead.
func startChildNodes(ctx context.Context, fabric string, o *compute.Options, cpus cpuList, stderr io.Writer) (_ *childNodes, err error) {
	host := "127.0.0.1"
	if fabric == "verbs" {
		if host, err = verbs.LocalAddress(); err != nil {
			return nil, err
		}
	}
	c := &childNodes{}
	defer func() {
		if err != nil {
			err = errors.Join(err, c.stop())
		}
	}()
	if o.Durability == compute.Disk {
		if c.dir, err = os.MkdirTemp("", "hdtx-bench-"); err != nil {
			return nil, err
		}
	}
	o.Secret = rand.Text()
	for i := range o.Nodes {
		args := []string{
			"memnode", "--fabric", fabric, "--listen", net.JoinHostPort(host, "0"), "--durability", string(o.Durability),
			"--size", strconv.FormatInt(o.Size, 10), "--secret-file", "/dev/stdin", "--log-level", "error",
			"--failure-timeout", cmp.Or(o.FailureTimeout, time.Second).String(),
		}
		if c.dir != "" {
			args = append(args, "--dir", filepath.Join(c.dir, strconv.Itoa(i)))
		}
		node, err := startChildNode(args, o.Secret, cpus, stderr)
		if err != nil {
			return nil, fmt.Errorf("start a memory node: %w", err)
		}
		c.nodes = append(c.nodes, node)
	}
	for _, node := range c.nodes {
		// An interrupt need not wait for a large region to be registered.
		keep := context.AfterFunc(ctx, node.kill)
		line, err := node.stdout.ReadString('\n')
		keep()
		addr, ok := strings.CutPrefix(strings.TrimSpace(line), listeningPrefix)
		if err != nil || !ok {
			return nil, errors.New("a memory node ended before it listened")
		}
		o.Addrs = append(o.Addrs, addr)
	}
	o.Size, o.Nodes = 0, 0
	return c, nil
}

func startChildNode(args []string, secret string, cpus cpuList, stderr io.Writer) (*childNode, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(self, args...)
	// This process's settings, and its place under systemd, are not the child's.
	cmd.Env = slices.DeleteFunc(os.Environ(), func(variable string) bool {
		return isSetting(variable) || strings.HasPrefix(variable, "NOTIFY_SOCKET=")
	})
	cmd.Stdin, cmd.Stderr = strings.NewReader(secret), stderr
	// In a group of its own, it outlasts a Ctrl-C until the transactions in flight are done.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	node := &childNode{cmd: cmd, stdout: bufio.NewReader(stdout), exited: make(chan struct{})}
	started := make(chan error)
	go func() {
		// The child takes its CPUs from the thread that starts it, and dies when that thread
		// does. So the thread stays locked: it runs nothing else, and ends with this goroutine.
		runtime.LockOSThread()
		defer close(node.exited)
		err := pinThread(cpus)
		if err == nil {
			err = cmd.Start()
		}
		if started <- err; err == nil {
			_ = cmd.Wait() // It is killed in the end, and reports any earlier failure itself.
		}
	}()
	return node, <-started
}

func pinThread(cpus cpuList) error {
	if len(cpus) == 0 {
		return nil
	}
	var set unix.CPUSet
	for _, cpu := range cpus {
		set.Set(cpu)
	}
	if err := unix.SchedSetaffinity(0, &set); err != nil {
		return usageErrorf("--node-cpus %s: none of them can be used: %w", &cpus, err)
	}
	return nil
}

func (n *childNode) kill() {
	_ = n.cmd.Process.Kill() // It fails only if the child has ended.
	<-n.exited
}

// cpuTimes returns the processor time of each node, or zero for one that has ended.
func (c *childNodes) cpuTimes() []time.Duration {
	times := make([]time.Duration, len(c.nodes))
	for i, node := range c.nodes {
		// This is clock_getcpuclockid(3), which Linux computes without a system call.
		const schedulerClock = 2
		var used unix.Timespec
		if unix.ClockGettime(int32(^node.cmd.Process.Pid<<3|schedulerClock), &used) == nil {
			times[i] = time.Duration(used.Nano())
		}
	}
	return times
}

func (c *childNodes) stop() error {
	for _, node := range c.nodes {
		node.kill()
	}
	return os.RemoveAll(c.dir)
}
