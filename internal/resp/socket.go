package resp

import (
	"errors"
	"io"
	"net"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// maxBacklog bounds the replies kept for a client that is not reading. Many clients send a whole
	// pipeline before they read, so waiting for the first full socket would deadlock with them.
	maxBacklog      = 32 << 20
	maxGuestBacklog = 64 << 10
	// stallTimeout closes a connection that has taken no reply for this long.
	stallTimeout = time.Minute
	backlogChunk = 64 << 10
	// lingerTimeout is how long a closing connection discards input, lest a reset destroy the last replies.
	lingerTimeout = 250 * time.Millisecond
)

// socket is a TCP connection whose Write waits only once its backlog is full.
type socket struct {
	*net.TCPConn
	raw syscall.RawConn

	unsent  []byte
	sendNow func(fd uintptr) bool // sends what the kernel will take of unsent

	mu      sync.Mutex
	drained sync.Cond
	backlog [][]byte // while it is not empty, a goroutine is sending it
	limit   int      // on its chunks
	err     error
}

func newSocket(conn *net.TCPConn) (*socket, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	s := &socket{TCPConn: conn, raw: raw, limit: maxGuestBacklog}
	s.drained.L = &s.mu
	s.sendNow = func(fd uintptr) bool {
		// A failure leaves the bytes to the backlog, whose write reports it.
		if n, errno := transfer(unix.SYS_SENDTO, fd, s.unsent); errno == 0 {
			s.unsent = s.unsent[n:]
		}
		return true
	}
	return s, nil
}

// transfer calls recvfrom or sendto, which skip the checks that read and write make on files.
// The socket is non-blocking, so the scheduler need not hear of the call.
func transfer(call, fd uintptr, b []byte) (int, syscall.Errno) {
	n, _, errno := unix.RawSyscall6(call, fd, uintptr(unsafe.Pointer(unsafe.SliceData(b))), uintptr(len(b)), unix.MSG_NOSIGNAL, 0, 0)
	return int(n), errno
}

func (s *socket) setBacklogLimit(size int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.limit = size
}

func (s *socket) Write(b []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unsent = b
	if len(s.backlog) == 0 && s.err == nil {
		s.err = s.raw.Write(s.sendNow)
	}
	for len(s.unsent) > 0 && s.err == nil {
		last := len(s.backlog) - 1
		switch {
		case last > 0 && len(s.backlog[last]) < backlogChunk: // the first chunk is being sent
			n := min(len(s.unsent), backlogChunk-len(s.backlog[last]))
			s.backlog[last], s.unsent = append(s.backlog[last], s.unsent[:n]...), s.unsent[n:]
		case len(s.backlog)*backlogChunk >= s.limit:
			s.drained.Wait()
		default:
			n := min(len(s.unsent), backlogChunk)
			s.backlog, s.unsent = append(s.backlog, append([]byte(nil), s.unsent[:n]...)), s.unsent[n:]
			if last < 0 {
				go s.drain()
			}
		}
	}
	n := len(b) - len(s.unsent)
	s.unsent = nil
	return n, s.err
}

func (s *socket) drain() {
	s.mu.Lock()
	var err error
	for len(s.backlog) > 0 {
		chunk := s.backlog[0]
		s.mu.Unlock()
		if err = s.TCPConn.SetWriteDeadline(time.Now().Add(stallTimeout)); err == nil {
			_, err = s.TCPConn.Write(chunk)
		}
		err = errors.Join(err, s.TCPConn.SetWriteDeadline(time.Time{}))
		s.mu.Lock()
		s.backlog[0], s.backlog = nil, s.backlog[1:]
		if err != nil {
			s.backlog, s.err = nil, err
		}
		s.drained.Broadcast()
	}
	s.mu.Unlock()
	// Close ends the session's read and waits for it, so the session must already be free to leave Write.
	if err != nil {
		_ = s.SetLinger(0)
		_ = s.Close()
	}
}

// SetWriteDeadline does nothing: the backlog keeps its own deadline, which TLS must not cut short as it closes.
func (s *socket) SetWriteDeadline(time.Time) error { return nil }

// finish sends the backlog and closes the connection.
func (s *socket) finish() {
	s.mu.Lock()
	for len(s.backlog) > 0 {
		s.drained.Wait()
	}
	s.mu.Unlock()
	if s.CloseWrite() == nil && s.SetReadDeadline(time.Now().Add(lingerTimeout)) == nil {
		_, _ = io.Copy(io.Discard, s.TCPConn)
	}
	_ = s.Close()
}
