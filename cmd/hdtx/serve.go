package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"os"
	"sync"

	"github.com/spf13/cobra"
	"go.uber.org/zap"

	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/metrics"
	"github.com/hdtx/hdtx/internal/resp"
)

func init() { register(newServeCommand) }

type serveFlags struct {
	store                           *storeFlags
	monitor                         *monitor
	listen, passwordFile            string
	certFile, keyFile, clientCAFile string
	maxClients                      int
}

func newServeCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run a compute node that speaks the Redis protocol",
		Long: `Run a compute node that speaks the Redis protocol: strings, counters, hashes, expiry,
MULTI and WATCH. It keeps no data of its own, so a cluster may have any number of them.`,
		Example: `  hdtx serve --dir data
  hdtx serve --etcd http://127.0.0.1:2379 --listen 10.0.0.5:6379 --password-file password`,
		Args: cobra.NoArgs,
	}
	flags := cmd.Flags()
	f := &serveFlags{store: addStoreFlags(flags), monitor: addMetricsFlags(flags)}
	flags.StringVar(&f.listen, "listen", "127.0.0.1:6379", "`address` for clients; any but loopback needs --password-file")
	flags.StringVar(&f.passwordFile, "password-file", "", "`file` that holds the password for AUTH")
	flags.StringVar(&f.certFile, "tls-cert", "", "PEM `file` of the server's certificate, which turns TLS on")
	flags.StringVar(&f.keyFile, "tls-key", "", "PEM `file` of that certificate's key")
	flags.StringVar(&f.clientCAFile, "tls-client-ca", "", "PEM `file` of an authority that must have signed each client's certificate")
	rangeFlag(flags, &f.maxClients, "max-clients", resp.DefaultMaxClients, 1, 1_000_000, "most connections at once")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error { return f.serve(cmd.Context(), a.log) }
	return cmd
}

func (f *serveFlags) serve(ctx context.Context, log *zap.Logger) error {
	options, err := f.store.options(log)
	if err != nil {
		return err
	}
	config := resp.Config{Address: f.listen, MaxClients: f.maxClients, Version: version(), Logger: log}
	if config.Password, err = readSecret("password-file", f.passwordFile); err != nil {
		return err
	}
	if config.TLS, err = f.tlsConfig(); err != nil {
		return err
	}
	// Binding comes first, so that a bad address creates no store and starts no epoch.
	server, err := resp.Listen(config)
	if errors.Is(err, resp.ErrPasswordRequired) {
		return usageErrorf("%w: give --password-file", err)
	} else if err != nil {
		return err
	}
	defer server.Close()
	if err := f.monitor.listen(f.store.etcd, log); err != nil {
		return err
	}
	defer f.monitor.close()
	db, err := compute.Open(ctx, options)
	if err != nil {
		return err
	}
	// A store that closes itself ends the server too, and its Close gives the cause.
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	go func() {
		<-db.Done()
		stop()
	}()
	var reporter sync.WaitGroup
	err = server.Serve(ctx, db, func() {
		f.monitor.start(func(ctx context.Context) error {
			_, err := db.Tables(ctx) // A transaction, which needs an epoch and the catalog.
			return err
		}, metrics.ComputeNode(db), metrics.Clients(server.Clients, f.maxClients))
		log.Info("serving the Redis protocol", zap.Stringer("listen", server.Addr()), zap.Bool("tls", config.TLS != nil))
		// A server that cannot admit clients is stuck in the count too, and stops feeding the watchdog.
		stopping := notifyReady(log, func() { server.Clients() })
		reporter.Go(func() {
			<-ctx.Done()
			stopping()
		})
	})
	reporter.Wait()
	return errors.Join(err, db.Close())
}

// tlsConfig returns nil if TLS is off.
func (f *serveFlags) tlsConfig() (*tls.Config, error) {
	if f.certFile+f.keyFile+f.clientCAFile == "" {
		return nil, nil
	}
	if f.certFile == "" || f.keyFile == "" {
		return nil, usageErrorf("TLS needs both --tls-cert and --tls-key")
	}
	certificate, err := tls.LoadX509KeyPair(f.certFile, f.keyFile)
	if err != nil {
		return nil, usageErrorf("--tls-cert or --tls-key: %w", err)
	}
	config := &tls.Config{Certificates: []tls.Certificate{certificate}, MinVersion: tls.VersionTLS12}
	if f.clientCAFile != "" {
		text, err := os.ReadFile(f.clientCAFile)
		if err != nil {
			return nil, usageErrorf("--tls-client-ca: %w", err)
		}
		config.ClientAuth, config.ClientCAs = tls.RequireAndVerifyClientCert, x509.NewCertPool()
		if !config.ClientCAs.AppendCertsFromPEM(text) {
			return nil, usageErrorf("--tls-client-ca: %s holds no certificate", f.clientCAFile)
		}
	}
	return config, nil
}
