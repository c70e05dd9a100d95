package cluster

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"math/big"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hdtx/hdtx/internal/cluster/etcdtest"
	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/persist"
)

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func node(id string) Registration {
	return Registration{Addr: id + ":1", Info: control.Info{ID: id, Fabric: "tcp", Durability: persist.Disk, Region: layout.Region{Data: 8 << 20}}}
}

func connect(t *testing.T, config Etcd) *Cluster {
	c := must(Connect(config))
	t.Cleanup(func() { check(c.Close()) })
	return c
}

func expectError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want %q", err, want)
	}
}

func TestBackends(t *testing.T) {
	t.Parallel()
	url, ctx := etcdtest.Start(t).URL, t.Context()
	for _, c := range []*Cluster{InMemory(), connect(t, Etcd{Endpoints: []string{url}}), connect(t, Etcd{Endpoints: []string{url}, Prefix: "/hdtx2"})} {
		_, err := c.Drain(ctx, "a")
		expectError(t, err, "not formed")
		check(c.Announce(ctx, node("a")))
		_, err = c.Init(ctx, 2)
		expectError(t, err, "too few memory nodes")
		check(errors.Join(c.Announce(ctx, node("b")), c.Announce(ctx, node("c"))))
		state := must(c.Init(ctx, 2))
		_, err = c.Init(ctx, 2)
		expectError(t, err, "already formed")

		winner, loser := *state, *state
		check(c.Swap(ctx, &winner))
		if err := c.Swap(ctx, &loser); !errors.Is(err, ErrConflict) {
			t.Errorf("a swap from an old revision: %v", err)
		}

		must(c.Drain(ctx, "a:1"))
		_, err = c.Drain(ctx, "b")
		expectError(t, err, "1 memory nodes would be left")
		_, err = c.Drain(ctx, "z")
		expectError(t, err, "no memory node")

		lease := must(c.Enroll(ctx, "m", time.Minute))
		check(c.Publish(ctx, Member{ID: "m"}))
		old := must(c.View(ctx)).Members[0]
		check(errors.Join(lease.Revoke(ctx), c.Publish(ctx, Member{ID: "m", Floor: 3}), c.Forget(ctx, old)))
		view := must(c.View(ctx))
		if !old.Alive || len(view.Members) != 1 || view.Members[0].Alive || !slices.Equal(view.Draining, []string{"a"}) {
			t.Errorf("%+v, and then %+v", old, view)
		}
	}
}

func TestFormRefusesNodesThatDoNotMatch(t *testing.T) {
	for want, spoil := range map[string]func(*Registration){
		"mixed fabrics":      func(r *Registration) { r.Info.Fabric = "verbs" },
		"mixed durabilities": func(r *Registration) { r.Info.Durability = persist.Memory },
		"has been used":      func(r *Registration) { r.Info.Epoch = 4 },
		"listed twice":       func(r *Registration) { r.Addr = "a:1" },
	} {
		nodes := []Registration{node("a"), node("b")}
		spoil(&nodes[1])
		_, err := NewState(nodes, 2, 1)
		expectError(t, err, want)
	}
}

func TestRegistrationOutlastsAnOutageAndALostLease(t *testing.T) {
	t.Parallel()
	etcd := etcdtest.Start(t)
	c := connect(t, Etcd{Endpoints: []string{etcd.URL}})
	etcd.Stop()
	ctx, cancel := context.WithCancel(t.Context())
	var registering sync.WaitGroup
	registering.Go(func() { check(c.Register(ctx, node("a"), nil)) })
	etcd.Restart()
	client := c.backend.(*etcdBackend).client
	for round := range 2 {
		for view, err := c.View(ctx); err != nil || len(view.Nodes) == 0; view, err = c.View(ctx) {
			time.Sleep(20 * time.Millisecond)
		}
		if round == 0 {
			for _, lease := range must(client.Leases(ctx)).Leases {
				must(client.Revoke(ctx, lease.ID))
			}
		}
	}
	cancel()
	registering.Wait()
	if nodes := must(c.View(t.Context())).Nodes; len(nodes) > 0 {
		t.Errorf("still registered: %+v", nodes)
	}
}

func TestRegistrationReturnsAfterACopyOfTheNodeLeaves(t *testing.T) {
	t.Parallel()
	c := connect(t, Etcd{Endpoints: []string{etcdtest.Start(t).URL}})
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	var registering sync.WaitGroup
	defer registering.Wait()
	defer cancel()
	await := func(want Registration) {
		for !slices.ContainsFunc(must(c.View(ctx)).Nodes, func(r Registration) bool { return r.Addr == want.Addr }) {
			time.Sleep(20 * time.Millisecond)
		}
	}
	original, clone := node("a"), node("a")
	clone.Addr = "a:2"
	registering.Go(func() { check(c.Register(ctx, original, nil)) })
	await(original)
	cloneCtx, stopClone := context.WithCancel(ctx)
	registering.Go(func() { check(c.Register(cloneCtx, clone, nil)) })
	await(clone)
	stopClone()
	await(original)
}

func TestTLSAndCredentials(t *testing.T) {
	t.Parallel()
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template := &x509.Certificate{SerialNumber: big.NewInt(1), NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	der := must(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))
	file := filepath.Join(t.TempDir(), "server.pem")
	check(os.WriteFile(file, slices.Concat(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}),
		pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: must(x509.MarshalECPrivateKey(key))})), 0o600))
	config := Etcd{TLS: &tls.Config{RootCAs: x509.NewCertPool()}}
	config.TLS.RootCAs.AddCert(must(x509.ParseCertificate(der)))
	config.Endpoints = []string{etcdtest.StartTLS(t, file, file, config.TLS).URL}

	anonymous, ctx := connect(t, config), t.Context()
	client := anonymous.backend.(*etcdBackend).client
	must(client.UserAdd(ctx, "root", "right"))
	must(client.UserGrantRole(ctx, "root", "root"))
	must(client.AuthEnable(ctx))
	_, err := anonymous.View(ctx)
	expectError(t, err, "user name is empty")
	config.User, config.Password = "root", "wrong"
	_, err = Connect(config)
	expectError(t, err, "authentication failed")
	config.Password = "right"
	must(connect(t, config).Form(ctx, []Registration{node("a")}, 1))
}

func TestFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), StateFile)
	c := must(OpenFile(path))
	state := must(c.Form(t.Context(), []Registration{node("a")}, 1))
	state.SetUnsettled([]Unsettled{{Held: []layout.Addr{64, 192}, Overflow: true}, {Held: []layout.Addr{128}, Pinned: []layout.Addr{256}}})
	check(c.Swap(t.Context(), state))
	config := must(must(OpenFile(path)).View(t.Context())).State.Config
	if config.Seed != state.Config.Seed || !slices.Equal(config.Held, []layout.Addr{64, 128, 192}) || len(config.Pinned) != 1 || !config.OverflowHeld {
		t.Errorf("reopened as %+v", config)
	}
	good := must(os.ReadFile(path))
	for want, data := range map[string][]byte{
		"does not start with":  []byte("something else"),
		"format version 9":     slices.Concat([]byte(magic), []byte{9}, good[len(magic)+1:]),
		"truncated or damaged": good[:len(good)-1],
	} {
		check(os.WriteFile(path, data, 0o600))
		_, err := OpenFile(path)
		expectError(t, err, want)
	}
}

func FuzzDecode(f *testing.F) {
	f.Add(must(must(NewState([]Registration{node("a"), node("b")}, 2, 1)).Encode()))
	f.Fuzz(func(t *testing.T, data []byte) {
		if state, err := Decode(data); err == nil {
			must(Decode(must(state.Encode())))
		} else if !errors.Is(err, ErrFormat) {
			t.Error(err)
		}
	})
}
