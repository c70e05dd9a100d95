package bench_test

import (
	"net"
	"os"
	"testing"
	"time"

	"github.com/hdtx/hdtx/bench"
	"github.com/hdtx/hdtx/bench/internal/benchtest"
	"github.com/hdtx/hdtx/bench/micro"
	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/fabric/fabrictest"
	"github.com/hdtx/hdtx/memnode"
	"github.com/hdtx/hdtx/verbs"
)

// openOn returns a throw-away store with two replicas.
func openOn(t *testing.T, fabric string, release compute.Release) *compute.DB {
	t.Helper()
	const size = 64 << 20
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	listen := memnode.ListenOptions{Fabric: fabric}
	if fabric == "verbs" {
		ip := fabrictest.DeviceAddress(t, verbs.LocalAddress)
		listen.Addr, listen.Secret = net.JoinHostPort(ip, "0"), "0123456789abcdef0123456789abcdef"
	}
	listen.Heartbeat.Timeout = 20 * time.Second
	options := compute.Options{
		Durability: compute.Memory, Replicas: 2, Workers: 1, Release: release, Secret: listen.Secret, FailureTimeout: listen.Heartbeat.Timeout,
	}
	for fabric != "local" && len(options.Addrs) < options.Replicas {
		node := benchtest.Must(memnode.Open(memnode.Options{Durability: compute.Memory, Size: size}))
		t.Cleanup(func() { check(node.Close()) })
		check(node.Listen(listen))
		options.Addrs = append(options.Addrs, node.Addr())
	}
	db, err := compute.Open(t.Context(), options)
	check(err)
	t.Cleanup(func() { check(db.Close()) })
	return db
}

// largeValues has images that are worth a chain. Some transactions only read, since runAll waits for each type.
func largeValues() bench.Workload {
	return must(micro.New(micro.Options{Keys: 500, Records: 4, Writes: 50, Priority: 20, ValueSize: 1024}))
}

// cutShort says to run the least, since an emulated guest takes milliseconds for each chain.
func cutShort() bool {
	return os.Getenv("HDTX_TEST_SLOW") == "1" && os.Getenv("HDTX_TEST_LONG") != "1"
}

func runEach(t *testing.T, fabric string, release compute.Release) {
	all := []bench.Workload{largeValues()}
	for _, tc := range workloads {
		if !cutShort() {
			all = append(all, tc.make())
		}
	}
	for _, w := range all {
		t.Run(w.Spec().Name, func(t *testing.T) {
			db := openOn(t, fabric, release)
			if report, err := runAll(t.Context(), db, w, bench.Config{}); err != nil || report.Check != bench.CheckOK {
				t.Fatalf("report %+v, error %v", report, err)
			}
			if found, err := db.Check(t.Context()); err != nil || len(found.Problems)+len(found.Repaired) > 0 {
				t.Errorf("the store's check found %+v, error %v", found, err)
			}
		})
	}
}

func TestEachWorkloadPassesWithChainsOnLocal(t *testing.T) {
	runEach(t, "local", compute.ReleaseEmulated)
}
func TestEachWorkloadPassesWithChainsOnTCP(t *testing.T) { runEach(t, "tcp", compute.ReleaseEmulated) }
func TestVerbsEachWorkloadPassesWithChains(t *testing.T) {
	runEach(t, "verbs", compute.ReleaseEmulated)
}
func TestVerbsEachWorkloadPassesWithoutChains(t *testing.T) {
	runEach(t, "verbs", compute.ReleaseRemote)
}
