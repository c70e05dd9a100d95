package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/pflag"
	"go.uber.org/zap"

	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/metrics"
)

// monitor is the optional HTTP port of a server, with its flags.
type monitor struct {
	config    metrics.Config
	tokenFile string

	server  *metrics.Server
	cluster *cluster.Cluster
}

func addMetricsFlags(flags *pflag.FlagSet) *monitor {
	m := &monitor{}
	flags.StringVar(&m.config.Address, "metrics-listen", "", "`address` for /metrics and /healthz; any but loopback needs --metrics-token-file")
	flags.StringVar(&m.tokenFile, "metrics-token-file", "", "`file` that holds a bearer token for that address")
	flags.BoolVar(&m.config.Pprof, "pprof", false, "serve /debug/pprof/ there too; only on loopback")
	return m
}

// listen binds the port, if there is one. Unless it fails, close must follow.
func (m *monitor) listen(etcd *etcdFlags, log *zap.Logger) (err error) {
	if m.config.Address == "" {
		if m.config.Pprof || m.tokenFile != "" {
			return usageErrorf("--pprof and --metrics-token-file need --metrics-listen")
		}
		return nil
	}
	m.config.Logger = log
	if m.config.Token, err = readSecret("metrics-token-file", m.tokenFile); err != nil {
		return err
	}
	var bind *os.SyscallError // The address may be free, or be there, after a restart.
	if m.server, err = metrics.Listen(m.config); errors.As(err, &bind) {
		return fmt.Errorf("--metrics-listen: %w", err)
	} else if err != nil {
		return usageErrorf("--metrics-listen: %w", err)
	}
	if etcd.given() {
		if m.cluster, err = etcd.connect(); err != nil {
			m.close()
		}
	}
	return err
}

func (m *monitor) start(healthy func(context.Context) error, sources ...metrics.Source) {
	if m.server == nil {
		return
	}
	if m.cluster != nil {
		sources = append(sources, metrics.Cluster(m.cluster))
	}
	m.server.Start(healthy, sources...)
	m.config.Logger.Info("serving metrics", zap.String("metrics", m.server.Addr()))
}

func (m *monitor) close() {
	if m.server != nil {
		m.server.Close()
	}
	if m.cluster != nil {
		_ = m.cluster.Close() // It was only read.
	}
}
