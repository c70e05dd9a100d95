// Package metrics serves Prometheus metrics, a health check and, if asked, pprof over HTTP.
// Every figure is read at scrape time from counters that are kept anyway, so no transaction pays for it.
package metrics

import (
	"context"
	"crypto/subtle"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/pprof"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.uber.org/zap"
)

const (
	// maxConnections bounds the open connections. A new one ends the oldest.
	maxConnections = 64
	maxScrapes     = 4
)

// Config sets up a Server.
type Config struct {
	Address string
	// Token, if set, must come with each request as a bearer token. Any address but loopback needs one.
	Token string
	// Pprof adds /debug/pprof/. It is only for loopback.
	Pprof  bool
	Logger *zap.Logger
}

// Server is an HTTP port.
type Server struct {
	config   Config
	listener net.Listener
	http     http.Server
	serving  sync.WaitGroup

	mu    sync.Mutex
	conns []net.Conn // oldest first
}

// Listen binds the address. Connections wait until Start is called.
func Listen(config Config) (*Server, error) {
	addr, err := net.ResolveTCPAddr("tcp", config.Address)
	switch {
	case err != nil:
		return nil, err
	case !addr.IP.IsLoopback() && config.Token == "":
		return nil, fmt.Errorf("%s is not on loopback, so it needs a token", config.Address)
	case !addr.IP.IsLoopback() && config.Pprof:
		return nil, fmt.Errorf("%s is not on loopback, so it cannot serve pprof", config.Address)
	}
	listener, err := net.ListenTCP("tcp", addr)
	if err != nil {
		return nil, err
	}
	return &Server{config: config, listener: listener}, nil
}

// Addr returns the address that was bound.
func (s *Server) Addr() string { return s.listener.Addr().String() }

// Start serves /metrics from the sources, and /healthz, which answers 503 if healthy returns an error.
func (s *Server) Start(healthy func(context.Context) error, sources ...Source) {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	for _, source := range sources {
		registry.MustRegister(source)
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes}))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), patience)
		defer cancel()
		if err := healthy(ctx); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	if s.config.Pprof {
		mux.HandleFunc("GET /debug/pprof/", pprof.Index)
		mux.HandleFunc("GET /debug/pprof/profile", pprof.Profile)
		mux.HandleFunc("GET /debug/pprof/trace", pprof.Trace)
	}
	s.http = http.Server{
		Handler: s.guard(mux), ConnState: s.track, ErrorLog: zap.NewStdLog(s.config.Logger),
		ReadHeaderTimeout: 5 * time.Second, IdleTimeout: 2 * time.Minute, MaxHeaderBytes: 8 << 10,
	}
	s.serving.Go(func() {
		if err := s.http.Serve(s.listener); !errors.Is(err, http.ErrServerClosed) {
			s.config.Logger.Error("the metrics port has failed", zap.Error(err))
		}
	})
}

func (s *Server) guard(next http.Handler) http.Handler {
	want := []byte("Bearer " + s.config.Token)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if s.config.Token != "" && subtle.ConstantTimeCompare([]byte(r.Header.Get("Authorization")), want) != 1 {
			w.Header().Set("WWW-Authenticate", "Bearer")
			http.Error(w, "a bearer token is required", http.StatusUnauthorized)
			return
		}
		next.ServeHTTP(w, r)
	})
}

func (s *Server) track(conn net.Conn, state http.ConnState) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch state {
	case http.StateClosed:
		s.conns = slices.DeleteFunc(s.conns, func(other net.Conn) bool { return other == conn })
	case http.StateNew:
		if s.conns = append(s.conns, conn); len(s.conns) > maxConnections {
			_ = s.conns[0].Close() // Its handler reports nothing either.
			s.conns = slices.Delete(s.conns, 0, 1)
		}
	}
}

// Close releases the address, and ends every connection.
func (s *Server) Close() {
	// Either may have been closed already.
	_ = s.http.Close()
	_ = s.listener.Close()
	s.serving.Wait()
}
