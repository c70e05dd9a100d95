package main

import (
	"io"
	"net"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/hdtx/hdtx/internal/cluster/etcdtest"
	"github.com/hdtx/hdtx/internal/resp"
)

func TestTenThousandIdleConnections(t *testing.T) {
	const idle = resp.DefaultMaxClients
	var files syscall.Rlimit
	if noError(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files)); files.Cur < idle+1000 {
		t.Skipf("this process may open only %d files", files.Cur)
	}
	cluster := []string{"--etcd=" + etcdtest.Start(t).URL, "--secret-file=" + writeFile(t, "secret", soakSecret)}
	common := append(monitored(), cluster...)
	node, nodeAddr := startMemnode(t, nil, append(common, "--durability=memory")...)
	expectRun(t, exitOK, "Formed", "init", cluster[0], "--replicas=1")
	serve := startHdtx(t, nil, append([]string{"serve", "--listen=127.0.0.1:0"}, common...)...)
	redisAddr, serveMetrics := logged(t, serve, "listen"), logged(t, serve, "metrics")
	client := redis.NewClient(&redis.Options{Addr: redisAddr, ReadTimeout: time.Minute, MaxRetries: -1})
	defer client.Close()
	noError(t, client.Incr(t.Context(), "n").Err())

	for _, port := range []struct {
		name, addr, metrics string
		kept                float64 // connections
		heapEach            float64
	}{
		{"memory node", nodeAddr, logged(t, node, "metrics"), 512, 16 << 10},
		{"metrics", serveMetrics, serveMetrics, 64, 64 << 10},
		{"Redis", redisAddr, serveMetrics, idle, 4 << 10},
	} {
		t.Run(port.name, func(t *testing.T) {
			before := footprint(t, port.metrics)
			var last net.Conn
			for range idle {
				conn, err := net.Dial("tcp", port.addr)
				noError(t, err)
				noError(t, conn.(*net.TCPConn).SetLinger(0)) // No port is left waiting.
				t.Cleanup(func() { _ = conn.Close() })
				last = conn
			}
			if port.addr == redisAddr { // The working client has the first place.
				noError(t, last.SetDeadline(time.Now().Add(time.Minute)))
				if refusal, err := io.ReadAll(last); !strings.Contains(string(refusal), "max number of clients") {
					t.Errorf("the client beyond the limit got %q, %v", refusal, err)
				}
			}
			noError(t, client.Incr(t.Context(), "n").Err())
			expectRun(t, exitOK, "read over", append([]string{"doctor"}, cluster...)...)
			var after []float64
			eventually(t, "memory and descriptors are within their bounds", func() bool {
				after = footprint(t, port.metrics)
				return after[liveHeap]-before[liveHeap] < port.kept*port.heapEach && after[descriptors]-before[descriptors] < port.kept+10
			})
			t.Logf("from %s to %s", describeFootprint(before), describeFootprint(after))
		})
	}
}
