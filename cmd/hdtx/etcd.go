package main

import (
	"context"
	"crypto/tls"
	"errors"
	"strings"

	"github.com/spf13/pflag"
	"go.etcd.io/etcd/client/pkg/v3/transport"

	"github.com/hdtx/hdtx/internal/cluster"
)

// etcdFlags say how to reach a cluster's etcd.
type etcdFlags struct {
	endpoints                 []string
	prefix                    string
	caFile, certFile, keyFile string
	user, passwordFile        string
}

func addEtcdFlags(flags *pflag.FlagSet) *etcdFlags {
	f := &etcdFlags{}
	listFlag(flags, &f.endpoints, "etcd", "`URLs` of the cluster's etcd, separated by commas")
	flags.StringVar(&f.prefix, "etcd-prefix", cluster.DefaultPrefix, "`prefix` of the cluster's keys in etcd")
	flags.StringVar(&f.caFile, "etcd-ca", "", "PEM `file` of the authority that signed etcd's certificate")
	flags.StringVar(&f.certFile, "etcd-cert", "", "PEM `file` of a client certificate for etcd")
	flags.StringVar(&f.keyFile, "etcd-key", "", "PEM `file` of that certificate's key")
	flags.StringVar(&f.user, "etcd-user", "", "user `name` for etcd")
	flags.StringVar(&f.passwordFile, "etcd-password-file", "", "`file` that holds that user's password")
	return f
}

func (f *etcdFlags) given() bool { return len(f.endpoints) > 0 }

// config reads the files that the flags name. Without --etcd it is empty.
func (f *etcdFlags) config() (cluster.Etcd, error) {
	switch {
	case !f.given() && (f.prefix != cluster.DefaultPrefix || f.caFile+f.certFile+f.keyFile+f.user+f.passwordFile != ""):
		return cluster.Etcd{}, usageErrorf("the --etcd-* settings need --etcd")
	case !f.given():
		return cluster.Etcd{}, nil
	case (f.certFile == "") != (f.keyFile == ""):
		return cluster.Etcd{}, usageErrorf("--etcd-cert and --etcd-key need each other")
	case (f.user == "") != (f.passwordFile == ""):
		return cluster.Etcd{}, usageErrorf("--etcd-user and --etcd-password-file need each other")
	}
	password, err := readSecret("etcd-password-file", f.passwordFile)
	if err != nil {
		return cluster.Etcd{}, err
	}
	config := cluster.Etcd{Endpoints: f.endpoints, Prefix: f.prefix, User: f.user, Password: password}
	if f.caFile != "" || f.certFile != "" {
		for _, endpoint := range f.endpoints {
			if strings.HasPrefix(endpoint, "http://") {
				return cluster.Etcd{}, usageErrorf("--etcd %s would not use the TLS settings: write https://", endpoint)
			}
		}
		files := transport.TLSInfo{TrustedCAFile: f.caFile, CertFile: f.certFile, KeyFile: f.keyFile, MinVersion: tls.VersionTLS12}
		if config.TLS, err = files.ClientConfig(); err != nil {
			return cluster.Etcd{}, usageErrorf("--etcd-ca, --etcd-cert or --etcd-key: %w", err)
		}
	}
	return config, nil
}

func (f *etcdFlags) connect() (*cluster.Cluster, error) {
	if !f.given() {
		return nil, usageErrorf("--etcd is required")
	}
	config, err := f.config()
	if err != nil {
		return nil, err
	}
	return cluster.Connect(config)
}

// view reads a cluster that need not be formed.
func (f *etcdFlags) view(ctx context.Context) (*cluster.View, error) {
	c, err := f.connect()
	if err != nil {
		return nil, err
	}
	view, err := c.View(ctx)
	return view, errors.Join(err, c.Close())
}

// state reads the state of a cluster that has been formed.
func (f *etcdFlags) state(ctx context.Context) (*cluster.State, error) {
	view, err := f.view(ctx)
	if err != nil {
		return nil, err
	}
	if view.State == nil {
		return nil, cluster.ErrNotFormed
	}
	return view.State, nil
}

// formedView reads a cluster that has been formed.
func formedView(ctx context.Context, c *cluster.Cluster) (*cluster.View, error) {
	view, err := c.View(ctx)
	if err == nil && view.State == nil {
		return nil, cluster.ErrNotFormed
	}
	return view, err
}
