package main

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hdtx/hdtx/internal/cluster/etcdtest"
	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/internal/doctor"
)

func TestACloneIsRefusedAndARolledBackEtcdIsShown(t *testing.T) {
	etcd, dir, clone := "--etcd="+etcdtest.Start(t).URL, filepath.Join(t.TempDir(), "node"), filepath.Join(t.TempDir(), "clone")
	_, addr := startMemnode(t, nil, etcd, "--dir", dir)
	expectRun(t, exitOK, addr, "init", etcd, "--replicas=1")
	noError(t, exec.CommandContext(t.Context(), "cp", "-a", "--sparse=always", dir, clone).Run())
	expectRun(t, exitFailure, "is running at "+addr, "memnode", etcd, "--listen=127.0.0.1:0", "--dir", clone)
	expectRun(t, exitOK, addr, "status", etcd)

	node, err := control.Dial(t.Context(), addr, control.Options{})
	noError(t, err)
	_, err = node.Fence(t.Context(), 7)
	noError(t, err)
	noError(t, node.Close())
	expectRun(t, exitUnavailable, "it has seen epoch 7, but etcd is at epoch 0", "status", etcd)
}

func TestStatusDoesNotShowUnreadMemoryAsEmpty(t *testing.T) {
	for state, want := range map[string]string{"up": "0 B of 1.0 GiB touched", "unreachable": "an unknown part of 1.0 GiB touched"} {
		text := statusText(&doctor.Status{PoolBytes: 1 << 30, MemoryNodes: []doctor.MemoryNode{{State: state}}})
		if !strings.Contains(text, want) {
			t.Errorf("want %q in\n%s", want, text)
		}
	}
}
