// Package etcdtest runs a real etcd on loopback for a test.
package etcdtest

import (
	"context"
	"crypto/tls"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
)

const startTimeout = 30 * time.Second

// Server is a one-member etcd. It is stopped when the test ends.
type Server struct {
	// URL is the endpoint for clients. It stays the same across Stop and Restart.
	URL string

	t       testing.TB
	args    []string
	tls     *tls.Config
	logPath string
	process *exec.Cmd
}

// Start starts etcd and waits until it answers. It skips the test if etcd is not installed.
func Start(t testing.TB) *Server {
	t.Helper()
	return start(t, "http", nil)
}

// StartTLS is Start for a server with the given certificate, which the client configuration trusts.
func StartTLS(t testing.TB, certFile, keyFile string, client *tls.Config) *Server {
	t.Helper()
	return start(t, "https", client, "--cert-file", certFile, "--key-file", keyFile)
}

func start(t testing.TB, scheme string, client *tls.Config, args ...string) *Server {
	t.Helper()
	if _, err := exec.LookPath("etcd"); err != nil {
		t.Skip("etcd is not installed (Debian: etcd-server)")
	}
	dir := t.TempDir()
	addrs := freeAddrs(t, 2)
	url, peer := scheme+"://"+addrs[0], "http://"+addrs[1]
	s := &Server{URL: url, t: t, tls: client, logPath: filepath.Join(dir, "log")}
	// Quick elections shorten the start, and allow leases as short as a second.
	s.args = append(args, "--data-dir", filepath.Join(dir, "data"), "--heartbeat-interval", "20", "--election-timeout", "200",
		"--listen-client-urls", url, "--advertise-client-urls", url,
		"--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer, "--initial-cluster", "default="+peer)
	t.Cleanup(s.Stop)
	s.Restart()
	return s
}

func freeAddrs(t testing.TB, count int) (addrs []string) {
	t.Helper()
	for range count {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		defer func() { _ = listener.Close() }()
		addrs = append(addrs, listener.Addr().String())
	}
	return addrs
}

// Stop kills etcd, if it is running.
func (s *Server) Stop() {
	if s.process != nil {
		_ = s.process.Process.Kill() // It may have exited.
		_ = s.process.Wait()         // It reports the kill.
		s.process = nil
	}
}

// Restart starts etcd again on the same data, and waits until it answers.
func (s *Server) Restart() {
	s.t.Helper()
	s.Stop()
	log, err := os.Create(s.logPath)
	if err != nil {
		s.t.Fatal(err)
	}
	defer func() { _ = log.Close() }()
	process := exec.Command("etcd", s.args...)
	process.Stdout, process.Stderr = log, log
	process.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := process.Start(); err != nil {
		s.t.Fatal(err)
	}
	s.process = process
	for deadline := time.Now().Add(startTimeout); !s.answers(); {
		if time.Now().After(deadline) {
			text, _ := os.ReadFile(s.logPath)
			s.t.Fatalf("etcd did not start:\n%s", text)
		}
	}
}

// answers uses a new client each time, since one that was refused waits a second before it dials again.
func (s *Server) answers() bool {
	ctx, cancel := context.WithTimeout(context.Background(), 250*time.Millisecond)
	defer cancel()
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{s.URL}, TLS: s.tls, Logger: zap.NewNop()})
	if err != nil {
		s.t.Fatal(err)
	}
	defer func() { _ = client.Close() }()
	_, err = client.Get(ctx, "ready")
	return err == nil
}
