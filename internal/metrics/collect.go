package metrics

import (
	"context"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/memnode"
)

const (
	// patience bounds what a scrape asks of etcd or of the memory nodes.
	patience = 2 * time.Second
	// usageInterval is how long a measure of the pool is kept, since taking one reads a thousandth of it.
	usageInterval = time.Minute
)

// Source adds its metrics to a scrape.
type Source func(*Scrape)

// Scrape takes the values of one scrape. Names get the prefix hdtx_.
type Scrape struct{ to chan<- prometheus.Metric }

func (s *Scrape) add(kind prometheus.ValueType, name, help string, value float64) {
	s.to <- prometheus.MustNewConstMetric(prometheus.NewDesc("hdtx_"+name, help, nil, nil), kind, value)
}

// total is a count that only grows.
type total struct {
	name, help string
	value      uint64
}

func (s *Scrape) counters(prefix string, totals []total) {
	for _, t := range totals {
		s.add(prometheus.CounterValue, prefix+t.name+"_total", t.help, float64(t.value))
	}
}

func (s *Scrape) gauge(name, help string, value float64) {
	s.add(prometheus.GaugeValue, name, help, value)
}

func (s *Scrape) flag(name, help string, set bool) {
	if set {
		s.gauge(name, help, 1)
	} else {
		s.gauge(name, help, 0)
	}
}

// Describe describes nothing, because a source leaves out what it cannot find out.
func (Source) Describe(chan<- *prometheus.Desc) {}

// Collect implements [prometheus.Collector].
func (source Source) Collect(to chan<- prometheus.Metric) { source(&Scrape{to}) }

// MemoryNode is the source for a memory node. It cannot count one-sided requests, which bypass it.
func MemoryNode(node *memnode.Node) Source {
	return func(s *Scrape) {
		info, stats := node.Info(), node.Stats()
		s.gauge("memnode_epoch", "The epoch of the node's latest fence.", float64(info.Epoch))
		s.flag("memnode_awaiting_fence", "1 while the node admits no worker until the next epoch.", info.Dirty)
		s.gauge("memnode_pool_bytes", "The size of the node's pool.", float64(info.Region.Data))
		s.gauge("memnode_rings_used", "Workers that have a log on the node.", float64(len(info.Rings)))
		s.gauge("memnode_rings", "The most workers that the node admits.", float64(info.Region.Rings()))
		s.gauge("memnode_control_connections", "Open control connections.", float64(stats.ControlConnections))
		s.gauge("memnode_data_connections", "Admitted data connections.", float64(stats.DataConnections))
		s.counters("memnode_", []total{
			{"refused_connections", "Connections that did not pass the handshake.", stats.Refused},
			{"fences", "Fences.", stats.Fences},
		})
		s.journal(stats)
	}
}

// journal adds what a memory node has done to make commits durable.
func (s *Scrape) journal(stats memnode.Stats) {
	s.counters("memnode_", []total{
		{"messages", "Requests to make bytes durable.", stats.Messages},
		{"syncs", "Group commits.", stats.Syncs},
		{"log_bytes", "Bytes written to the write-ahead log.", stats.LogBytes},
		{"checkpoints", "Checkpoints.", stats.Checkpoints},
	})
}

// ComputeNode is the source for a DB.
func ComputeNode(db *compute.DB) Source {
	var mu sync.Mutex
	var usage compute.Usage
	var measured time.Time
	return func(s *Scrape) {
		stats := db.Stats()
		s.counters("", []total{
			{"commits", "Transactions that committed.", stats.Commits},
			{"rollbacks", "Transactions that ended with an error.", stats.Rollbacks},
			{"retries", "Attempts that lost a race.", stats.Retries},
			{"rounds", "Round trips that committed transactions waited for.", stats.Rounds},
			{"requests", "Requests sent to memory nodes.", stats.Requests},
			{"atomics", "Atomics among those requests.", stats.Atomics},
			{"request_bytes", "Payload of those requests.", stats.Bytes},
			{"repairs", "Corrupt objects rewritten from a good replica.", stats.Repairs},
		})

		mu.Lock()
		defer mu.Unlock()
		if time.Since(measured) > usageInterval {
			ctx, cancel := context.WithTimeout(context.Background(), patience)
			defer cancel()
			var err error
			if usage, err = db.Usage(ctx); err != nil {
				return
			}
			measured = time.Now()
		}
		s.gauge("pool_bytes", "The size of one replica of the pool.", float64(usage.PoolBytes))
		s.gauge("pool_touched_bytes", "How much of it has ever been taken into use.", float64(usage.TouchedBytes))
	}
}

// Clients is the source for the connections of a Redis port.
func Clients(open func() int, limit int) Source {
	return func(s *Scrape) {
		s.gauge("redis_clients", "Open client connections.", float64(open()))
		s.gauge("redis_max_clients", "The most client connections.", float64(limit))
	}
}

// Cluster is the source for what etcd knows.
func Cluster(c *cluster.Cluster) Source {
	return func(s *Scrape) {
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		view, err := c.View(ctx)
		if s.flag("etcd_up", "1 if the cluster's state could be read.", err == nil); err != nil || view.State == nil {
			return
		}
		config, alive, down := view.State.Config, 0, 0
		for _, m := range view.Members {
			if m.Alive {
				alive++
			}
		}
		for _, n := range config.Nodes {
			if n.ID != "" && n.Down {
				down++
			}
		}
		health := config.Health()
		s.gauge("cluster_epoch", "The cluster's epoch.", float64(config.Epoch))
		s.flag("cluster_active", "1 once that epoch has been recovered.", view.State.Active)
		s.gauge("cluster_compute_nodes", "Compute nodes that are alive.", float64(alive))
		s.gauge("cluster_memory_nodes_down", "Memory nodes left out of the epoch.", float64(down))
		s.gauge("cluster_partitions_unavailable", "Partitions with no current copy that is up.", float64(health.Unavailable))
		s.gauge("cluster_partitions_degraded", "Partitions with fewer current copies than replicas.", float64(health.Degraded))
		s.gauge("cluster_partitions_building", "Partitions with a copy that is being filled.", float64(health.Building))
	}
}
