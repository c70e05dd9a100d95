package resp

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
)

func runTool(t *testing.T, server testServer, input, name string, args ...string) string {
	t.Helper()
	needProgram(t, name)
	args = append([]string{"-h", "127.0.0.1", "-p", strconv.Itoa(server.Addr().Port)}, args...)
	cmd := exec.CommandContext(t.Context(), name, args...)
	cmd.Stdin = strings.NewReader(input)
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s %v: %v\n%s", name, args, err, output)
	}
	return string(output)
}

func TestRedisCLI(t *testing.T) {
	server := startServer(t, Config{})
	for _, c := range []struct{ input, args, want string }{
		{"", "set k 1", "OK\n"},
		{"multi\nincr k\nexec\n", "", "OK\nQUEUED\n2\n"},
		{"", "--scan", "k\n"},
		{"hset h f v\nhgetall h\n", "-3", "1\nf v\n"},
		{"incr k\r\nincr k\r\n", "--pipe", "errors: 0, replies: 2\n"},
	} {
		if got := runTool(t, server, c.input, "redis-cli", strings.Fields(c.args)...); !strings.HasSuffix(got, c.want) {
			t.Errorf("%q with %q: got %q, want %q", c.args, c.input, got, c.want)
		}
	}
}

func TestRedisBenchmark(t *testing.T) {
	server := startServer(t, Config{})
	output := runTool(t, server, "", "redis-benchmark", "-q", "-n", "500", "-t", "set,get,incr,hset,mset,ping")
	if strings.Count(output, "requests per second") != 7 || strings.Contains(output, "WARNING") || strings.Contains(output, "ERR") {
		t.Fatal(output)
	}
	dial(t, server.address).check("get counter:__rand_int__;hlen myhash", "$500", ":1")
}

func TestIoredis(t *testing.T) {
	needProgram(t, "node")
	modules := filepath.Join(must(os.UserCacheDir()), "hdtx", "ioredis", "node_modules")
	if _, err := os.Stat(modules); err != nil {
		t.Skip("ioredis is not installed: run scripts/install-ioredis")
	}
	cmd := exec.CommandContext(t.Context(), "node", "testdata/ioredis.js", strconv.Itoa(startServer(t, Config{}).Addr().Port))
	cmd.Env = append(os.Environ(), "NODE_PATH="+modules)
	if output, err := cmd.CombinedOutput(); err != nil || string(output) != "ok\n" {
		t.Fatalf("%v\n%s", err, output)
	}
}

func TestGoRedis(t *testing.T) {
	ctx := t.Context()
	client := redis.NewClient(&redis.Options{Addr: startServer(t, Config{Password: "secret"}).address, Password: "secret"})
	defer func() { _ = client.Close() }()
	must(client.Pipelined(ctx, func(p redis.Pipeliner) error {
		p.Set(ctx, "n", 0, time.Hour)
		p.HSet(ctx, "h", "f", "v")
		return nil
	}))
	if got := must(client.HGetAll(ctx, "h").Result()); got["f"] != "v" {
		t.Errorf("HGETALL gave %v", got)
	}
	if got := must(client.Command(ctx).Result())["mset"]; got.StepCount != 2 {
		t.Errorf("COMMAND gave %+v", got)
	}
	if got := must(client.ClientInfo(ctx).Result()); got.Resp != 3 || !strings.HasPrefix(got.LibName, "go-redis") {
		t.Errorf("CLIENT INFO gave %+v", got)
	}

	const clients, increments = 4, 25
	increment := func(tx *redis.Tx) error {
		n, err := tx.Get(ctx, "n").Int()
		if err == nil {
			_, err = tx.TxPipelined(ctx, func(p redis.Pipeliner) error { return p.Set(ctx, "n", n+1, redis.KeepTTL).Err() })
		}
		return err
	}
	var group sync.WaitGroup
	for range clients {
		group.Go(func() {
			for done := 0; done < increments; {
				if err := client.Watch(ctx, increment, "n"); err == nil {
					done++
				} else if !errors.Is(err, redis.TxFailedErr) {
					t.Error(err)
					return
				}
			}
		})
	}
	group.Wait()
	if n, ttl := must(client.Get(ctx, "n").Int()), must(client.TTL(ctx, "n").Result()); n != clients*increments || ttl <= 0 {
		t.Errorf("n is %d, with %v to live", n, ttl)
	}
}
