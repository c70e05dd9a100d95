package main

import (
	"encoding/json"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"go.uber.org/zap"

	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/cluster/etcdtest"
	"github.com/hdtx/hdtx/internal/doctor"
)

// operated is a cluster of two memory nodes and a Redis port, each with a metrics port.
type operated struct {
	flags    []string // --etcd, then the secret
	patience string   // the flag for the failure timeout
	nodes    []*process
	addrs    []string
	redis    string
	metrics  []string // of the first node, and of the Redis port
}

// logged waits until a process's JSON log has a field, and returns its value.
func logged(t *testing.T, p *process, field string) string {
	var found []string
	eventually(t, field+" is logged", func() bool {
		found = regexp.MustCompile(`"` + field + `":"([^"]+)"`).FindStringSubmatch(p.errors())
		return found != nil
	})
	return found[1]
}

func startOperated(t *testing.T, bed testBed) *operated {
	c := &operated{flags: []string{"--etcd=" + etcdtest.Start(t).URL, "--secret-file=" + writeFile(t, "secret", "the secret of this test's cluster")}}
	c.patience = "--failure-timeout=" + bed.failureTimeout
	server := c.with("--metrics-listen=127.0.0.1:0", "--pprof", "--log-format=json", c.patience)
	for range 2 {
		node, addr := startMemnode(t, nil, slices.Concat(server,
			[]string{"--durability=memory", "--size=8MiB", "--fabric", bed.fabric, "--listen", net.JoinHostPort(bed.host, "0")})...)
		c.nodes, c.addrs = append(c.nodes, node), append(c.addrs, addr)
	}
	expectRun(t, exitOK, "fix: hdtx init", c.with("doctor")...)
	expectRun(t, exitOK, "is not a member", c.with("doctor")...)
	expectRun(t, exitOK, "Formed", "init", c.flags[0])
	serve := startHdtx(t, nil, slices.Concat([]string{"serve", "--listen=127.0.0.1:0", "--workers=1", "--max-clients=100"}, server)...)
	c.redis, c.metrics = logged(t, serve, "listen"), []string{logged(t, c.nodes[0], "metrics"), logged(t, serve, "metrics")}
	return c
}

func (c *operated) with(args ...string) []string { return slices.Concat(args, c.flags) }

func (c *operated) status(t *testing.T) (s doctor.Status) {
	t.Helper()
	noError(t, json.Unmarshal([]byte(expectRun(t, exitOK, "", c.with("status", "--json")...)), &s))
	return s
}

func get(t *testing.T, addr, path string) string {
	t.Helper()
	response, err := (&http.Client{Transport: &http.Transport{DisableKeepAlives: true}}).Get("http://" + addr + path)
	noError(t, err)
	body, err := io.ReadAll(response.Body)
	if noError(t, errors.Join(err, response.Body.Close())); response.StatusCode != http.StatusOK {
		t.Fatalf("%s: %s: %s", path, response.Status, body)
	}
	return string(body)
}

func TestOperating(t *testing.T) {
	c := startOperated(t, tcpBed())
	t.Run("tools", c.testTools)
	t.Run("monitoring", c.testMonitoring)
	t.Run("wrong secret", c.testWrongSecret)
	t.Run("junk and idle connections", c.testStrangers)
	if s := c.status(t); s.Epoch != 1 {
		t.Errorf("the cluster was disturbed: it is at epoch %d", s.Epoch)
	}
	t.Run("lost node", c.testLostNode)
}

func TestVerbsOperating(t *testing.T) { startOperated(t, verbsBed(t)).testTools(t) }

func (c *operated) testTools(t *testing.T) {
	expectRun(t, exitOK, "records 4", c.with("restore", c.patience, releasedBackup)...)
	expectRun(t, exitFailure, "needs the cluster to itself", c.with("restore", "--replace", c.patience, releasedBackup)...)
	expectRun(t, exitOK, "tables 3, records", c.with("check", c.patience)...)
	expectRun(t, exitOK, "read over", c.with("doctor")...)
	expectRun(t, exitOK, c.addrs[1], c.with("status")...)
	s := c.status(t)
	if len(s.MemoryNodes) != 2 || s.MemoryNodes[0].State != "up" || s.MemoryNodes[0].Workers != 1 || len(s.ComputeNodes) != 1 || s.TouchedBytes == 0 {
		t.Errorf("%+v", s)
	}
}

func (c *operated) testMonitoring(t *testing.T) {
	var scraped string
	for _, addr := range c.metrics {
		scraped += get(t, addr, "/metrics")
		get(t, addr, "/healthz")
		get(t, addr, "/debug/pprof/goroutine")
	}
	for _, file := range []string{"deploy/monitoring/alerts.yaml", "deploy/monitoring/grafana.json", "docs/operations.md"} {
		text, err := os.ReadFile(filepath.Join("../..", file))
		noError(t, err)
		names := regexp.MustCompile(`\bhdtx_[a-z_]*[a-z]\b`).FindAllString(string(text), -1)
		if len(names) == 0 || filepath.Ext(file) == ".json" && !json.Valid(text) {
			t.Errorf("%s is malformed, or names no metric", file)
		}
		for _, name := range names {
			if !strings.Contains(scraped, "\n"+name+" ") {
				t.Errorf("%s names %s, which is not exported", file, name)
			}
		}
	}
}

func (c *operated) testWrongSecret(t *testing.T) {
	for _, secret := range []string{"--secret-file=" + writeFile(t, "secret", "the secret of another cluster"), "--secret-file="} {
		expectRun(t, exitCheckFailed, "secret does not match", "doctor", c.flags[0], secret)
		for range 15 { // It depends on which node refuses first whether a stranger could vote one out.
			expectRun(t, exitFailure, "secret does not match", "check", c.flags[0], secret, c.patience)
		}
		if out := expectRun(t, exitUnavailable, "secret does not match", "status", c.flags[0], secret); !strings.Contains(out, "an unknown part of") {
			t.Errorf("memory was read without the secret:\n%s", out)
		}
	}
}

func (c *operated) testStrangers(t *testing.T) {
	const idle, mostDescriptors = 2500, 800
	dial := func(addr string) net.Conn {
		conn, err := net.Dial("tcp", addr)
		noError(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		return conn
	}
	client := redis.NewClient(&redis.Options{Addr: c.redis, ReadTimeout: time.Minute, MaxRetries: -1})
	defer client.Close()
	noError(t, client.Incr(t.Context(), "n").Err())

	junk := make([]byte, 1<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(junk) // It never fails.
	for _, addr := range []string{c.addrs[0], c.redis, c.metrics[0], c.metrics[1]} {
		for _, start := range []string{"", "hdtx", "\x16\x03\x01", "*1\r\n$99999999999\r\n", "GET /" + strings.Repeat("a", 1<<20)} {
			conn := dial(addr)
			noError(t, conn.SetDeadline(time.Now().Add(time.Minute)))
			_, _ = conn.Write(append([]byte(start), junk...)) // The server may hang up first.
			if _, err := io.Copy(io.Discard, conn); errors.Is(err, os.ErrDeadlineExceeded) {
				t.Errorf("%s kept a connection that sent %.20q and junk", addr, start)
			}
		}
		for range idle {
			dial(addr)
		}
	}
	if n, err := client.Incr(t.Context(), "n").Result(); n != 2 {
		t.Errorf("INCR gave %d, %v", n, err)
	}
	expectRun(t, exitOK, "read over", c.with("doctor")...)
	for _, addr := range c.metrics {
		eventually(t, "descriptors are bounded", func() bool {
			var open float64
			noError(t, json.Unmarshal([]byte(regexp.MustCompile(`\nprocess_open_fds (.*)`).FindStringSubmatch(get(t, addr, "/metrics"))[1]), &open))
			return open < mostDescriptors
		})
	}
}

func (c *operated) testLostNode(t *testing.T) {
	f := addStoreFlags(newApp().root.Flags())
	f.etcd.endpoints, f.secretFile = []string{strings.TrimPrefix(c.flags[0], "--etcd=")}, strings.TrimPrefix(c.flags[1], "--secret-file=")
	f.set.FailureTimeout = 5 * time.Second
	watch := startHdtx(t, nil, c.with("status", "--watch", "--json", "--interval=200ms")...)
	noError(t, f.use(t.Context(), zap.NewNop(), false, func(db *compute.DB) error {
		killed := false
		err := db.Snapshot(t.Context(), func(compute.SnapshotPart) error {
			if !killed {
				if s := c.status(t); s.MemoryNodes[0].HeldLocks == 0 {
					t.Error("status shows none of a snapshot's locks")
				}
				c.nodes[1].signal(syscall.SIGKILL)
				for reports, s := json.NewDecoder(watch.stdout), (doctor.Status{}); s.Degraded == 0 || !s.Active; {
					noError(t, reports.Decode(&s))
				}
			}
			killed = true
			return nil
		})
		if !errors.Is(err, compute.ErrSnapshotLost) {
			t.Errorf("a snapshot across an epoch change gave %v", err)
		}
		return nil
	}))
	watch.signal(os.Interrupt)
	watch.wait(exitOK)
	expectRun(t, exitCheckFailed, "systemctl start", c.with("doctor")...)
	expectRun(t, exitOK, "tables 3", c.with("backup", c.patience, filepath.Join(t.TempDir(), "backup"))...)
}
