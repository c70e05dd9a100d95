// Package doctor examines a host and a cluster, and changes neither.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"

	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/control"
)

// Level says how much a finding matters.
type Level string

// The levels. A warning is about something that the given settings do not need, or that only costs speed.
const (
	OK      Level = "ok"
	Warning Level = "warn"
	Failure Level = "FAIL"
)

// Finding is the result of one check.
type Finding struct {
	Check  string `json:"check"`
	Level  Level  `json:"level"`
	Detail string `json:"detail"`
	// Fix is what to run, unless all is well or Detail says it.
	Fix string `json:"fix,omitempty"`
}

// Cluster checks a cluster's state, and the way from this host to each memory node.
func Cluster(ctx context.Context, view *cluster.View, secret string) []Finding {
	nodes := memoryNodes(view)
	findings := make([][]Finding, 1+len(nodes))
	findings[0] = []Finding{checkState(view)}
	var probes sync.WaitGroup
	for i, n := range nodes {
		probes.Go(func() { findings[1+i] = checkNode(ctx, n, secret) })
	}
	probes.Wait()
	return slices.Concat(findings...)
}

const startNode = "systemctl start hdtx-memnode@NAME, and if that fails, journalctl -u 'hdtx-memnode@*'"

func checkState(view *cluster.View) Finding {
	switch {
	case view.State == nil && len(view.Nodes) == 0:
		return Finding{"cluster", Warning, "no memory node has registered", "on each server: " + startNode}
	case view.State == nil:
		return Finding{"cluster", Warning, "not formed yet", "hdtx init"}
	}
	config := view.State.Config
	switch health := config.Health(); {
	case health.Unavailable > 0:
		return Finding{"cluster", Failure, fmt.Sprintf("%d partitions are unavailable", health.Unavailable), "on each server that is down: " + startNode}
	case health.Degraded > 0:
		return Finding{"cluster", Warning, fmt.Sprintf("%d partitions lack a replica", health.Degraded), "hdtx status; copies are rebuilt while a compute node runs"}
	}
	return Finding{"cluster", OK, fmt.Sprintf("epoch %d, fabric %s, replicas %d", config.Epoch, view.State.Fabric, config.Replicas), ""}
}

func checkNode(ctx context.Context, n MemoryNode, secret string) []Finding {
	addr, name := n.Addr, "node "+n.Addr
	p, err := dial(ctx, addr, secret)
	if errors.Is(err, control.ErrSecret) {
		return []Finding{{name, Failure, err.Error(), "copy that server's /etc/hdtx/secret here, and give it as --secret-file"}}
	} else if err != nil {
		_, port, _ := net.SplitHostPort(addr)
		return []Finding{{name, Failure, err.Error(), fmt.Sprintf("on that server: %s; and let TCP port %s through its firewall", startNode, port)}}
	}
	defer p.close()
	findings := []Finding{checkMemory(ctx, name, p, n.Index >= 0)}
	if p.info.Fabric == "verbs" {
		findings = append(findings, checkChains(chainsCheck+" "+addr, "on that server: ", p.info.Chains))
	}
	return findings
}

func checkMemory(ctx context.Context, name string, p *probe, member bool) Finding {
	err := p.attach(ctx)
	if err == nil {
		_, err = p.read(ctx, 0, 8)
	}
	switch outside := errors.Is(err, control.ErrDirty) || errors.Is(err, control.ErrStale); {
	case outside && !member:
		return Finding{name, Warning, "it answers, but is not a member, so its memory cannot be tried",
			"if it was drained, stop it; otherwise hdtx init or a running compute node takes it in"}
	case outside:
		return Finding{name, Warning, "it answers, but its memory cannot be tried until a compute node has begun an epoch", "systemctl start hdtx-serve"}
	case err != nil && p.info.Fabric == "verbs":
		host, _, _ := net.SplitHostPort(p.info.DataAddr)
		return Finding{name, Failure, err.Error(), fmt.Sprintf("run `rping -s` there and `rping -c -C 1 -a %s` here; RoCE needs UDP port 4791 open and the same MTU all the way", host)}
	case err != nil:
		return Finding{name, Failure, err.Error(), "on that server: journalctl -u 'hdtx-memnode@*'"}
	case p.info.Fabric == "verbs": // Connecting has tried an atomic.
		return Finding{name, OK, "read over verbs; atomics work and are little-endian", ""}
	}
	return Finding{name, OK, "read over " + p.info.Fabric, ""}
}
