package resp

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	"go.uber.org/zap"

	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/cluster/etcdtest"
	"github.com/hdtx/hdtx/internal/history"
	"github.com/hdtx/hdtx/internal/resp/keyspace"
	"github.com/hdtx/hdtx/memnode"
)

// startCluster forms a cluster of two replicas on the tcp fabric, and returns the options that join it.
func startCluster(t *testing.T) compute.Options {
	endpoints := []string{etcdtest.Start(t).URL}
	c := must(cluster.Connect(cluster.Etcd{Endpoints: endpoints, Prefix: cluster.DefaultPrefix}))
	ctx, cancel := context.WithCancel(context.Background())
	var registered sync.WaitGroup
	for range 2 {
		node := must(memnode.Open(memnode.Options{Durability: compute.Memory, Size: 128 << 20}))
		t.Cleanup(func() { _ = node.Close() })
		if err := node.Listen(memnode.ListenOptions{}); err != nil {
			t.Fatal(err)
		}
		registered.Go(func() { _ = c.Register(ctx, cluster.Registration{Addr: node.Addr(), Info: node.Info()}, zap.NewNop()) })
	}
	t.Cleanup(func() {
		cancel()
		registered.Wait()
		_ = c.Close()
	})
	eventually(t, "the cluster forms", func() bool {
		_, err := c.Init(ctx, 2)
		return err == nil
	})
	return compute.Options{Etcd: endpoints, FailureTimeout: patience / 4}
}

// actor makes random transactions on three keys, and records them.
type actor struct {
	*rand.Rand
	recorder *history.Recorder
	keys     [3]string
	values   *atomic.Int64
}

// draw returns two different keys, and a value that no increment of an earlier one reaches.
func (a *actor) draw() (x, y, value string) {
	order := a.Perm(len(a.keys))
	return a.keys[order[0]], a.keys[order[1]], strconv.FormatInt(a.values.Add(1_000_000), 10)
}

func noteGet(txn *history.Txn, key string, r reply) {
	if r.text == "(nil)" {
		txn.Get("", key, "", false)
	} else {
		txn.Get("", key, r.text, true)
	}
}

func noteIncr(txn *history.Txn, key string, r reply) {
	before := reply{text: "(nil)"}
	if n := must(strconv.Atoi(r.text)); n > 1 {
		before.text = strconv.Itoa(n - 1)
	}
	noteGet(txn, key, before)
	txn.Put("", key, r.text)
}

func (a *actor) overRedis(c *conn) {
	x, y, value := a.draw()
	txn, outcome := a.recorder.Begin(), history.Committed
	switch a.IntN(6) {
	case 0:
		for i, r := range c.do("mget", a.keys[0], a.keys[1], a.keys[2]).items {
			noteGet(txn, a.keys[i], r)
		}
	case 1:
		c.check(fmt.Sprintf("mset %s %s %s %[2]s", x, value, y), "+OK")
		txn.Put("", x, value)
		txn.Put("", y, value)
	case 2:
		noteIncr(txn, x, c.do("incr", x))
	case 3: // a pipeline: two transactions
		second := a.recorder.Begin()
		c.check("incr " + x + ";get " + y)
		noteIncr(txn, x, c.read())
		noteGet(second, y, c.read())
		a.recorder.End(second, history.Committed)
	case 4:
		c.check("multi;get "+x+";incr "+y+";del "+x+";exec", "+OK", "+QUEUED", "+QUEUED", "+QUEUED")
		replies := c.read().items
		noteGet(txn, x, replies[0])
		noteIncr(txn, y, replies[1])
		txn.Delete("", x)
	case 5:
		c.check("watch "+x+";get "+x, "+OK")
		noteGet(txn, x, c.read())
		c.check("multi;set "+y+" "+value+";exec", "+OK", "+QUEUED")
		txn.Put("", y, value)
		if got := c.read().String(); got == "*-1" {
			outcome = history.Aborted
		} else if got != "*1[+OK]" {
			c.t.Errorf("EXEC gave %s", got)
		}
	}
	a.recorder.End(txn, outcome)
}

func (a *actor) overGo(t *testing.T, db *compute.DB, table *compute.Table) {
	x, y, value := a.draw()
	txn := a.recorder.Begin()
	err := db.Update(t.Context(), func(tx *compute.Tx) error {
		txn.Ops = nil
		switch stored, err := tx.Get(table, []byte(x)); {
		case err == nil:
			txn.Get("", x, string(stored[1:]), true)
		case errors.Is(err, compute.ErrNotFound):
			txn.Get("", x, "", false)
		default:
			return err
		}
		txn.Put("", y, value)
		return tx.Put(table, []byte(y), []byte("\x10"+value))
	})
	if err != nil {
		t.Error(err)
	}
	a.recorder.End(txn, history.Committed)
}

// recordHistory runs two Redis clients and a Go client on each server's compute node.
func recordHistory(t *testing.T, servers []testServer, seed uint64) []history.Txn {
	var clock, values atomic.Int64
	recorder := history.NewRecorder(func() int64 { return clock.Add(1) })
	keys := [3]string{fmt.Sprint("a", seed), fmt.Sprint("b", seed), fmt.Sprint("c", seed)}
	var clients sync.WaitGroup
	for i := range 3 * len(servers) {
		a := actor{rand.New(rand.NewPCG(seed, uint64(i))), recorder, keys, &values}
		server := servers[i/3]
		c, table := dial(t, server.address), must(server.db.Table(t.Context(), keyspace.TableName))
		clients.Go(func() {
			for range 40 {
				if i%3 == 0 {
					a.overGo(t, server.db, table)
				} else {
					a.overRedis(c)
				}
			}
		})
	}
	clients.Wait()
	return recorder.History()
}

func TestTwoServersAreStrictlySerializable(t *testing.T) {
	options := startCluster(t)
	servers := []testServer{serveDB(t, openDB(t, options), Config{}), serveDB(t, openDB(t, options), Config{})}
	for seed := range uint64(5) {
		if err := history.Check(recordHistory(t, servers, seed)); err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
	}

	a, b := dial(t, servers[0].address), dial(t, servers[1].address)
	b.check("watch absent", "+OK")
	a.check("set absent 1", "+OK")
	a.check("del absent", ":1")
	b.check("multi;exec", "+OK", "*-1")

	fill(a, "mset", "k", 1500)
	b.check("exists k1", ":1")
	a.check("flushall", "+OK")
	b.check("exists k1;set new 1", ":0", "+OK")
	a.check("keys *", "*1[$new]")
}

func TestServersThatShareNothingFailTheCheck(t *testing.T) {
	servers := []testServer{startServer(t, Config{}), startServer(t, Config{})}
	if err := history.Check(recordHistory(t, servers, 0)); !errors.Is(err, history.ErrViolation) {
		t.Fatalf("got %v, want a violation", err)
	}
}
