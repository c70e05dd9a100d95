// Package resp serves the Redis protocol on top of package compute.
//
// Each connection has a goroutine. It gathers the commands that have arrived into one job, whose
// replies are built in a buffer and leave only once the job has committed. The jobs of connections
// that are ready at once reach the workers together, through a gate.
package resp

import (
	"context"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/resp/keyspace"
)

// DefaultMaxClients is the limit on connections when Config names none.
const DefaultMaxClients = 10_000

const (
	// stopTimeout is how long a stopping server waits for running commands and for clients to take their replies.
	stopTimeout = 10 * time.Second
	// maxRefusals bounds the connections that are being told that the server is full.
	maxRefusals = 64
	acceptPause = 100 * time.Millisecond
)

// ErrPasswordRequired means that the address is not on loopback and there is no password.
var ErrPasswordRequired = errors.New("a password is required to listen on any address but loopback")

// Config sets up a Server. Only Address is required.
type Config struct {
	Address    string
	Password   string
	TLS        *tls.Config
	MaxClients int
	Version    string // of hdtx, for INFO
	Logger     *zap.Logger
}

// Server is a Redis port.
type Server struct {
	config   Config
	password [sha256.Size]byte
	listener *net.TCPListener
	started  time.Time

	db    *compute.DB
	space *keyspace.Space
	gate  gate

	stopping atomic.Bool
	accepted atomic.Int64
	rejected atomic.Int64
	mu       sync.Mutex
	sockets  map[*socket]struct{}
	clients  int // the sockets that were not refused
}

// Listen binds the address. Connections wait until Serve is called.
func Listen(config Config) (*Server, error) {
	if config.MaxClients == 0 {
		config.MaxClients = DefaultMaxClients
	}
	if config.Logger == nil {
		config.Logger = zap.NewNop()
	}
	address, err := net.ResolveTCPAddr("tcp", config.Address)
	if err != nil {
		return nil, fmt.Errorf("listen on %q: %w", config.Address, err)
	}
	if !address.IP.IsLoopback() && config.Password == "" {
		return nil, fmt.Errorf("listen on %q: %w", config.Address, ErrPasswordRequired)
	}
	listener, err := net.ListenTCP("tcp", address)
	if err != nil {
		return nil, err
	}
	return &Server{
		config:   config,
		password: sha256.Sum256([]byte(config.Password)),
		listener: listener,
		started:  time.Now(),
		sockets:  map[*socket]struct{}{},
	}, nil
}

// Addr returns the address that was bound.
func (s *Server) Addr() *net.TCPAddr { return s.listener.Addr().(*net.TCPAddr) }

// Close releases the address of a server that is not serving.
func (s *Server) Close() { _ = s.listener.Close() }

// Serve opens the table, calls ready, and answers clients until ctx ends. It then finishes the
// commands that it has read, sends their replies, and returns once every connection is closed.
func (s *Server) Serve(ctx context.Context, db *compute.DB, ready func()) error {
	defer s.Close()
	space, err := keyspace.Open(ctx, db)
	if err != nil {
		return err
	}
	s.db, s.space = db, space
	work, abandon := context.WithCancel(context.WithoutCancel(ctx))
	defer abandon()
	defer context.AfterFunc(ctx, s.Close)()

	var running sync.WaitGroup
	running.Go(func() { space.Sweep(ctx, s.config.Logger) })
	ready()
	for ctx.Err() == nil {
		conn, err := s.listener.AcceptTCP()
		if err == nil {
			s.admit(work, conn, &running)
		} else if ctx.Err() == nil {
			s.config.Logger.Warn("could not accept a connection", zap.Error(err))
			time.Sleep(acceptPause)
		}
	}

	s.stopping.Store(true)
	for _, sock := range s.openSockets() {
		_ = sock.SetReadDeadline(time.Now())
	}
	defer time.AfterFunc(stopTimeout, func() {
		abandon()
		for _, sock := range s.openSockets() {
			_ = sock.Close()
		}
	}).Stop()
	running.Wait()
	return nil
}

func (s *Server) admit(ctx context.Context, conn *net.TCPConn, running *sync.WaitGroup) {
	sock, err := newSocket(conn)
	s.mu.Lock()
	defer s.mu.Unlock()
	full := s.clients >= s.config.MaxClients
	if full {
		s.rejected.Add(1)
	}
	if err != nil || full && len(s.sockets)-s.clients >= maxRefusals {
		_ = conn.Close()
		return
	}
	s.sockets[sock] = struct{}{}
	if !full {
		s.clients++
	}
	session := newSession(ctx, s, sock, s.accepted.Add(1))
	running.Go(func() {
		session.serve(full)
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.sockets, sock)
		if !full {
			s.clients--
		}
	})
}

func (s *Server) openSockets() []*socket {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.sockets))
}

// Clients returns the number of open connections.
func (s *Server) Clients() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.clients
}
