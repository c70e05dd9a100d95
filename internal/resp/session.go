package resp

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"os"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/hdtx/hdtx/internal/resp/keyspace"
	"github.com/hdtx/hdtx/internal/resp/wire"
)

const (
	handshakeTimeout = 10 * time.Second
	// idleTimeout is how long a quiet connection keeps its buffers.
	idleTimeout = time.Second
	// busyPeriods is for how many of those a busy one does, lest it keep for ever what its largest request needed.
	busyPeriods = 3
	// flushSize is the size of replies at which they are sent, though more commands are waiting.
	flushSize = 256 << 10
)

// session is a connection. Its goroutine owns it, and lends it to a worker while a job runs.
type session struct {
	ctx    context.Context
	server *Server
	sock   *socket
	stream io.ReadWriter // sock, or TLS over it
	id     int64
	in     wire.Reader
	out    wire.Writer
	client client
	multi  multi
	batch  batch

	keys    keyspace.Tx
	scratch []byte

	active  bool // bytes have arrived since the read deadline was set
	asleep  bool // there is no read deadline
	closing bool
}

// client is what a client has set on its connection.
type client struct {
	authenticated          bool
	name, library, release string
}

func newSession(ctx context.Context, server *Server, sock *socket, id int64) *session {
	s := &session{ctx: ctx, server: server, sock: sock, stream: sock, id: id}
	s.batch.job.init(s.attempt)
	s.setAuthenticated(server.config.Password == "")
	return s
}

func (s *session) setAuthenticated(authenticated bool) {
	s.client.authenticated, s.in.Guest = authenticated, !authenticated
	if authenticated {
		s.sock.setBacklogLimit(maxBacklog)
	}
}

// serve runs the connection to its end.
func (s *session) serve(full bool) {
	defer s.sock.finish()
	read := s.readPlain
	if config := s.server.config.TLS; config != nil {
		secure := tls.Server(s.sock, config)
		if !s.setReadDeadline(time.Now().Add(handshakeTimeout)) {
			return
		}
		if err := secure.Handshake(); err != nil {
			s.server.config.Logger.Debug("TLS handshake failed", zap.Stringer("client", s.sock.RemoteAddr()), zap.Error(err))
			return
		}
		defer func() { _ = secure.CloseWrite() }()
		s.stream, read = secure, s.readSecure
	}
	if full {
		s.out.Error("ERR max number of clients reached")
		s.flush()
		return
	}
	s.active = true
	for period := 1; !s.closing; period++ {
		var deadline time.Time
		if s.asleep = !s.active; !s.asleep {
			deadline = time.Now().Add(idleTimeout)
		}
		if s.asleep || period%busyPeriods == 0 {
			s.release()
		}
		s.active = false
		if !s.setReadDeadline(deadline) {
			return
		}
		if err := read(); err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			return
		}
	}
}

// setReadDeadline reports false if the session must end. A stopping server sets its flag and then
// the deadline, so looking at the flag afterwards cannot miss both.
func (s *session) setReadDeadline(deadline time.Time) bool {
	return s.sock.SetReadDeadline(deadline) == nil && !s.server.stopping.Load()
}

// readPlain answers requests until the deadline, or until it wakes from sleep.
//
// net.Conn.Read would cost each batch a second system call, which finds nothing. Staying inside one
// RawConn.Read keeps the poller's readiness from being reset, so after a short read it is safe to wait.
// Only an end of stream that came with the last bytes goes unseen, until the deadline brings a new read.
func (s *session) readPlain() error {
	return s.sock.raw.Read(func(fd uintptr) (done bool) {
		for {
			space := s.in.Space()
			n, errno := transfer(unix.SYS_RECVFROM, fd, space)
			switch {
			case errno == unix.EINTR:
				continue
			case errno == unix.EAGAIN:
				if s.asleep {
					s.in.Release()
				}
				return false
			case errno != 0 || n == 0:
				s.closing = true
				return true
			}
			s.receive(n)
			if s.closing || s.asleep || s.server.stopping.Load() {
				return true
			}
			if n < len(space) {
				return false
			}
		}
	})
}

// readSecure is readPlain for TLS.
func (s *session) readSecure() error {
	for {
		n, err := s.stream.Read(s.in.Space())
		if n > 0 {
			s.receive(n)
		}
		if err != nil || s.closing || s.asleep {
			return err
		}
	}
}

// receive answers every request that n more bytes complete.
func (s *session) receive(n int) {
	s.active = true
	s.in.Fill(n)
	for b := &s.batch; !s.closing; {
		if len(b.calls) == 0 {
			b.args = b.args[:0]
		}
		before := len(b.args)
		var err error
		if b.args, err = s.in.Next(b.args); err != nil {
			s.runBatch()
			s.out.Error("ERR " + err.Error())
			s.closing = true
		}
		if len(b.args) == before {
			break
		}
		s.dispatch(b.args[before:])
		s.flushIfLarge()
	}
	s.runBatch()
	s.flush()
}

func (s *session) flushIfLarge() {
	if s.out.Len() >= flushSize {
		s.flush()
	}
}

func (s *session) flush() {
	if s.out.Len() == 0 {
		return
	}
	if _, err := s.stream.Write(s.out.Bytes()); err != nil {
		s.closing = true
	}
	s.out.Truncate(0)
}

// release frees the buffers of a connection that is between requests.
func (s *session) release() {
	s.in.Release()
	s.out.Release()
	s.keys, s.scratch = keyspace.Tx{}, nil
	s.batch.args, s.batch.calls, s.batch.running = nil, nil, nil
	s.batch.job.release()
	if !s.multi.open {
		s.multi.queue = queue{}
	}
}
