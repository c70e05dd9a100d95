package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/cluster/etcdtest"
)

var soakTime = flag.Duration("soak", 0, "how long TestSoak runs; the goal is 20m")

// A soak takes this many samples. The first third are its warm-up, and the last third are compared with the second.
const soakSamples = 30

// resource is something that a server must not use more and more of.
type resource struct {
	name, metric string
	slack        float64 // growth that is no sign of a leak
}

const (
	liveHeap = iota
	residentMemory
	goroutines
	descriptors
)

var resources = []resource{
	liveHeap:       {"live heap", "go_memstats_heap_alloc_bytes", 1 << 20}, // A worker takes buffers 512 KiB at a time.
	residentMemory: {"RSS", "process_resident_memory_bytes", 4 << 20},
	goroutines:     {"goroutines", "go_goroutines", 4},
	descriptors:    {"descriptors", "process_open_fds", 4},
}

const soakSecret = "the secret of this test's cluster"

// monitored returns the flags of a server whose footprint can be taken.
func monitored() []string {
	return []string{"--metrics-listen=127.0.0.1:0", "--pprof", "--log-format=json", "--failure-timeout=20s"}
}

// footprint returns a server's use of each resource, just after a garbage collection.
func footprint(t *testing.T, metricsAddr string) (used []float64) {
	t.Helper()
	get(t, metricsAddr, "/debug/pprof/heap?gc=1")
	scraped := get(t, metricsAddr, "/metrics")
	for _, r := range resources {
		value, err := strconv.ParseFloat(regexp.MustCompile(`\n` + r.metric + ` (.*)`).FindStringSubmatch(scraped)[1], 64)
		noError(t, err)
		used = append(used, value)
	}
	return used
}

func describeFootprint(used []float64) string {
	return fmt.Sprintf("heap %.1f MB, RSS %.1f MB, %.0f goroutines, %.0f descriptors",
		used[liveHeap]/1e6, used[residentMemory]/1e6, used[goroutines], used[descriptors])
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

// growth names the resources whose median use in the last third of the samples is well above that in the second.
func growth(samples [][]float64) (grown []string) {
	third := len(samples) / 3
	for i, r := range resources {
		var series []float64
		for _, sample := range samples {
			series = append(series, sample[i])
		}
		if before, after := median(series[third:2*third]), median(series[2*third:]); after > before+r.slack {
			grown = append(grown, fmt.Sprintf("%s from %.0f to %.0f", r.name, before, after))
		}
	}
	return grown
}

// soak loads a cluster of three memory nodes and a Redis port, and returns what grew in each.
func soak(t *testing.T, length time.Duration, serveEnv ...string) map[string][]string {
	etcd := etcdtest.Start(t).URL
	common := append(monitored(), "--etcd="+etcd, "--secret-file="+writeFile(t, "secret", soakSecret))
	names, ports := []string{"node 1", "node 2", "node 3", "serve"}, []string(nil)
	for range 3 {
		node, _ := startMemnode(t, nil, append(common, "--dir="+t.TempDir(), "--size=256MiB")...)
		ports = append(ports, logged(t, node, "metrics"))
	}
	expectRun(t, exitOK, "Formed", "init", "--etcd="+etcd, "--replicas=2")
	serve := startHdtx(t, serveEnv, append([]string{"serve", "--listen=127.0.0.1:0"}, common...)...)
	load := soakLoad{
		redis:   logged(t, serve, "listen"),
		options: compute.Options{Etcd: []string{etcd}, Secret: soakSecret, Workers: 1, FailureTimeout: 20 * time.Second},
	}
	ports = append(ports, logged(t, serve, "metrics"))

	ctx, stop := context.WithCancel(t.Context())
	var clients sync.WaitGroup
	defer clients.Wait()
	defer stop()
	load.start(ctx, t, &clients)
	samples := make([][][]float64, len(ports))
	for n, ticks := 1, time.Tick(length/soakSamples); n <= soakSamples && !t.Failed(); n++ {
		<-ticks
		for i, port := range ports {
			samples[i] = append(samples[i], footprint(t, port))
			t.Logf("%2d/%d %s: %s", n, soakSamples, names[i], describeFootprint(samples[i][n-1]))
		}
	}
	if t.Logf("%d requests", load.requests.Load()); t.Failed() || load.requests.Load() == 0 {
		t.Fatal("the load failed")
	}
	grown := map[string][]string{}
	for i, name := range names {
		grown[name] = growth(samples[i])
	}
	return grown
}

func TestSoak(t *testing.T) {
	if *soakTime == 0 {
		t.Skip("runs for as long as -soak says")
	}
	for name, grown := range soak(t, *soakTime) {
		if len(grown) > 0 {
			t.Errorf("%s grew: %s", name, strings.Join(grown, ", "))
		}
	}
}

// withLeak makes the command leak every resource.
const withLeak = testEnvPrefix + "LEAK"

func init() {
	if os.Getenv(withLeak) == "" {
		return
	}
	go func() {
		for range time.Tick(25 * time.Millisecond) {
			go func() {
				block := slices.Repeat([]byte{1}, 512<<10)
				file, _ := os.Open(os.DevNull) // The test fails if this does.
				time.Sleep(time.Hour)
				_, _ = file.Read(block)
			}()
		}
	}()
}

func TestSoakFindsAPlantedLeak(t *testing.T) {
	if grown := soak(t, 3*time.Second, withLeak+"=1")["serve"]; len(grown) != len(resources) {
		t.Errorf("every resource leaks, but the soak found only %q", grown)
	}
}
