package tcp

import (
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"
)

// stream reads and writes a net.Conn without ever blocking.
//
// On a bare socket the caller makes the system calls itself. That saves two goroutine
// switches a round trip, and a worker that spins on Poll would starve a reading goroutine:
// the runtime looks at the network only when it has nothing to run. On anything else,
// such as TLS, goroutines do the blocking calls.
type stream struct {
	conn     net.Conn
	socket   *socket // nil unless conn is a bare socket
	wake     func()
	readable atomic.Bool // set before each wake
	closed   chan struct{}
	helpers  sync.WaitGroup

	watch        chan struct{} // asks for a wake when the socket is readable
	filled, free chan []byte   // chunks to and from pump
	chunk        []byte
	chunkRead    int
	readErr      error // set before filled is closed

	mu       sync.Mutex
	backlog  []byte
	draining bool
	kick     chan struct{}
}

// pumpChunks lets pump read one chunk while the caller parses another.
const pumpChunks = 2

// newStream takes over conn. It calls wake when read may have news.
func newStream(conn net.Conn, wake func()) *stream {
	s := &stream{conn: conn, socket: bareSocket(conn), wake: wake, closed: make(chan struct{}), kick: make(chan struct{}, 1)}
	s.helpers.Go(s.drain)
	if s.socket != nil {
		s.watch = make(chan struct{}, 1)
		s.helpers.Go(s.watchSocket)
		return s
	}
	s.filled, s.free = make(chan []byte, pumpChunks), make(chan []byte, pumpChunks)
	for range pumpChunks {
		s.free <- make([]byte, frameTarget)
	}
	s.helpers.Go(s.pump)
	return s
}

func (s *stream) close() {
	close(s.closed)
	hangUp(s.conn)
	s.helpers.Wait()
}

// await reports whether a token came on c before the stream was closed.
func (s *stream) await(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	case <-s.closed:
		return false
	}
}

func (s *stream) announce() {
	s.readable.Store(true)
	s.wake()
}

// write sends p, now or later. A failure shows in read, after the peer's last words.
func (s *stream) write(p []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.socket != nil && !s.draining {
		n, _ := s.socket.try(s.socket.write, p) // After an error, drain meets it again.
		if p = p[n:]; len(p) == 0 {
			return
		}
	}
	s.backlog, s.draining = append(s.backlog, p...), true
	signal(s.kick)
}

func (s *stream) drain() {
	var taken []byte
	for s.await(s.kick) {
		s.mu.Lock()
		taken, s.backlog = s.backlog, taken[:0]
		s.mu.Unlock()
		if _, err := s.conn.Write(taken); err != nil {
			return
		}
		s.mu.Lock()
		s.draining = len(s.backlog) > 0
		s.mu.Unlock()
	}
}

// read returns what has arrived, which may be nothing.
func (s *stream) read(p []byte) (int, error) {
	if s.socket != nil {
		return s.socket.try(s.socket.read, p)
	}
	n := 0
	for n < len(p) {
		if s.chunk == nil {
			select {
			case s.chunk = <-s.filled:
				if s.chunk == nil {
					s.announce() // If bytes came first, the caller must come back for the error.
					return n, s.readErr
				}
			default:
				return n, nil
			}
		}
		copied := copy(p[n:], s.chunk[s.chunkRead:])
		n += copied
		if s.chunkRead += copied; s.chunkRead == len(s.chunk) {
			s.free <- s.chunk
			s.chunk, s.chunkRead = nil, 0
		}
	}
	return n, nil
}

func (s *stream) pump() {
	defer s.announce()
	defer close(s.filled)
	for s.readErr == nil {
		select {
		case chunk := <-s.free:
			var n int
			n, s.readErr = s.conn.Read(chunk[:frameTarget])
			s.filled <- chunk[:n]
			s.announce()
		case <-s.closed:
			return
		}
	}
}

// expect makes sure of a wake when there is something to read.
func (s *stream) expect() { signal(s.watch) }

func (s *stream) watchSocket() {
	var (
		watched [1]unix.PollFd
		waiting bool
	)
	ready := func(fd uintptr) bool {
		if waiting {
			return true
		}
		waiting = true
		// The runtime reports only what arrives from now on.
		watched[0] = unix.PollFd{Fd: int32(fd), Events: unix.POLLIN}
		n, err := unix.Poll(watched[:], 0)
		return n > 0 || err != nil
	}
	for s.await(s.watch) {
		waiting = false
		_ = s.socket.raw.Read(ready) // read reports any error.
		s.announce()
	}
}

// socket makes single non-blocking system calls. Its closures are built once, so that a call allocates nothing.
type socket struct {
	raw         syscall.RawConn
	read, write func(fd uintptr)
	bytes       []byte
	n           int
	err         error
}

func bareSocket(conn net.Conn) *socket {
	bare, ok := conn.(*net.TCPConn)
	if !ok {
		return nil
	}
	raw, err := bare.SyscallConn()
	if err != nil {
		return nil
	}
	s := &socket{raw: raw}
	s.write = func(fd uintptr) { s.n, s.err = unix.Write(int(fd), s.bytes) }
	s.read = func(fd uintptr) {
		if s.n, s.err = unix.Read(int(fd), s.bytes); s.n == 0 && s.err == nil {
			s.err = io.EOF
		}
	}
	return s
}

func (s *socket) try(call func(fd uintptr), p []byte) (int, error) {
	s.bytes = p
	if err := s.raw.Control(call); err != nil {
		return 0, err
	}
	if s.err == unix.EAGAIN || s.err == unix.EINTR {
		return 0, nil
	}
	return max(s.n, 0), s.err
}
