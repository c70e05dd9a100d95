package main

import (
	"net"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sys/unix"

	"github.com/hdtx/hdtx/internal/cluster/etcdtest"
)

func TestServeExitsWhenItsStorageFails(t *testing.T) {
	const limit = 64 << 10
	serve := startHdtx(t, nil, "serve", "--dir", filepath.Join(t.TempDir(), "data"), "--size=8MiB", "--listen=127.0.0.1:0", "--log-format=json")
	addr := logged(t, serve, "listen")
	noError(t, unix.Prlimit(serve.cmd.Process.Pid, unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: limit, Max: limit}, nil))
	if _, err := redisDo(t, redis.Options{Addr: addr}, "set", "k", strings.Repeat("v", 2*limit)); err == nil {
		t.Fatal("a write that could not be stored was acknowledged")
	}
	serve.wait(exitFailure)
	if _, message, _ := strings.Cut(serve.errors(), "\nhdtx: "); !strings.Contains(message, syscall.EFBIG.Error()) {
		t.Errorf("the cause is not named:\n%s", serve.errors())
	}
}

// The units restart after any exit code but that of a bad setting.
func TestBusyMetricsPortIsNotABadSetting(t *testing.T) {
	busy, err := net.Listen("tcp", "127.0.0.1:0")
	noError(t, err)
	defer busy.Close()
	for _, command := range []string{"memnode", "serve"} {
		args := []string{command, "--durability=memory", "--listen=127.0.0.1:0", "--metrics-listen"}
		expectRun(t, exitFailure, "--metrics-listen", append(args, busy.Addr().String())...)
		expectRun(t, exitUsage, "--metrics-listen", append(args, "127.0.0.1")...)
	}
}

func TestSilentEtcdCountsAsUnavailable(t *testing.T) {
	etcd := etcdtest.Start(t)
	etcd.Stop()
	var commands []*process
	for _, args := range [][]string{{"status"}, {"init"}, {"drain", "node"}, {"check"}} {
		commands = append(commands, startHdtx(t, nil, append(args, "--etcd="+etcd.URL)...))
	}
	for _, command := range commands {
		command.wait(exitUnavailable)
	}
}

func TestCheckTellsUnavailableFromDamaged(t *testing.T) {
	etcd := "--etcd=" + etcdtest.Start(t).URL
	nodes := map[string]*process{}
	for range 2 {
		node, addr := startMemnode(t, nil, etcd, "--durability=memory", "--size=8MiB")
		nodes[addr] = node
	}
	expectRun(t, exitOK, "Formed", "init", etcd, "--replicas=1")
	expectRun(t, exitOK, "records 4", "restore", etcd, releasedBackup)
	s := (&operated{flags: []string{etcd}}).status(t)
	lost := nodes[s.MemoryNodes[1-s.Placement[0].Copies[0].Node].Addr]
	lost.signal(syscall.SIGTERM)
	lost.wait(exitOK)
	expectRun(t, exitUnavailable, "restart their memory nodes", "check", etcd)
}
