package main

import (
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hdtx/hdtx/internal/cluster/etcdtest"
)

// startMemnode returns a memory node once it is ready, and its address.
func startMemnode(t *testing.T, env []string, args ...string) (*process, string) {
	t.Helper()
	p := startHdtx(t, env, append([]string{"memnode", "--listen", "127.0.0.1:0", "--size", "96MiB"}, args...)...)
	line, err := p.stdout.ReadString('\n')
	if err != nil {
		t.Fatalf("memnode: %v\n%s", err, p.errors())
	}
	return p, strings.TrimSpace(strings.TrimPrefix(line, listeningPrefix))
}

func TestMemnodeTalksToSystemdAndStopsCleanly(t *testing.T) {
	path := filepath.Join(t.TempDir(), "n")
	systemd, err := net.ListenPacket("unixgram", path)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = systemd.Close() })
	if err := systemd.SetDeadline(time.Now().Add(time.Minute)); err != nil {
		t.Fatal(err)
	}
	next := func() string {
		message := make([]byte, 64)
		n, _, err := systemd.ReadFrom(message)
		if err != nil {
			t.Fatal(err)
		}
		return string(message[:n])
	}
	const secret = "a secret that no log may hold"
	node, _ := startMemnode(t, []string{"NOTIFY_SOCKET=" + path, "WATCHDOG_USEC=100000"},
		"--dir", filepath.Join(t.TempDir(), "node"), "--secret-file", writeFile(t, "secret", secret), "--log-level", "debug")
	if first, second := next(), next(); first != "READY=1" || second != "WATCHDOG=1" {
		t.Fatalf("got %s, then %s", first, second)
	}
	node.signal(syscall.SIGTERM)
	for next() != "STOPPING=1" {
	}
	if node.wait(exitOK); strings.Contains(node.errors(), secret) {
		t.Error("the log holds the secret")
	}
}

func TestMemnodeKeepsItsDirectorysDurability(t *testing.T) {
	dir := "--dir=" + filepath.Join(t.TempDir(), "node")
	for _, flags := range [][]string{{"--durability=memory"}, nil, {"--durability=memory"}} {
		node, _ := startMemnode(t, nil, append(flags, dir, "--size=8MiB")...)
		node.signal(syscall.SIGTERM)
		node.wait(exitOK)
	}
	expectRun(t, exitUsage, "cannot change", "memnode", dir, "--listen=127.0.0.1:0", "--durability=disk")
}

func TestInitFormsAClusterOnce(t *testing.T) {
	etcd := "--etcd=" + etcdtest.Start(t).URL
	expect := func(code int, want string, args ...string) {
		t.Helper()
		if got, stdout, stderr := runHere(t, append(args, etcd)...); got != code || !strings.Contains(stdout+stderr, want) {
			t.Fatalf("%v: exit code %d, want %d and %q in\n%s%s", args, got, code, want, stdout, stderr)
		}
	}
	expect(exitFailure, "hdtx init", "bench", "smallbank")
	startMemnode(t, nil, etcd, "--durability=memory")
	expect(exitFailure, "replicas", "init")
	_, addr := startMemnode(t, nil, etcd, "--durability=memory")
	expect(exitOK, addr, "init")
	expect(exitFailure, "already formed", "init")
	expect(exitUsage, "the cluster's is tcp", "bench", "smallbank", "--fabric=verbs")
	expect(exitFailure, "nobody", "drain", "nobody")
	expect(exitFailure, "durability", "memnode", "--listen=127.0.0.1:0", "--size=8MiB", "--dir", filepath.Join(t.TempDir(), "node"))
}

func TestDrainLeavesTheDataOnTheOtherNodes(t *testing.T) {
	bed := tcpBed()
	bed.failureTimeout = "3s" // It also paces the steps of a drain.
	flags, nodes, addrs := bed.cluster(t, 3)
	bed.bench(t, "smallbank", flags...).report(t)
	running := bed.bench(t, "smallbank", append(flags, "--duration=1h")...)
	if out := startHdtx(t, nil, "drain", flags[0], addrs[0]).wait(exitOK); !strings.Contains(out, "has left") {
		t.Fatal(out)
	}
	nodes[0].signal(syscall.SIGTERM)
	nodes[0].wait(exitOK)
	running.signal(os.Interrupt)
	running.wait(exitInterrupted)
	if report := bed.bench(t, "smallbank", flags...).report(t); report.Nodes != 2 {
		t.Errorf("%d nodes are left", report.Nodes)
	}
}
