package tcp

import (
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/fabric/softnic"
)

const (
	tokenDeadline   = 10 * time.Second // for a client to present its token
	writeDeadline   = time.Minute      // for a client to take what it asked for
	goodbyeDeadline = time.Second      // for a client to take the reason for a failure
)

// Serve runs conn's requests against host until the connection ends, and closes it. It
// returns nil if the client hung up or the host revoked the connection.
//
// A client has 10 seconds to present its token, and a minute to read each reply.
// One connection holds a few MiB at most.
func Serve(conn net.Conn, host fabric.Host) error {
	defer hangUp(conn)
	s := &server{conn: conn, news: make(chan struct{}, 1)}
	s.dog.expire = func() { hangUp(conn) }
	if err := s.admit(host); err != nil {
		return err
	}
	var reporter sync.WaitGroup
	reporter.Go(s.report)
	err := s.runFrames()
	s.port.Break(fmt.Errorf("%w: %w", fabric.ErrBroken, err))
	reporter.Wait()
	for _, ordinary := range []error{softnic.ErrRevoked, io.EOF, syscall.ECONNRESET, syscall.EPIPE} {
		if errors.Is(s.port.Err(), ordinary) {
			return nil
		}
	}
	return s.port.Err()
}

type server struct {
	conn net.Conn
	port *softnic.Port
	news chan struct{} // the port has answers or has failed

	writing sync.Mutex
	dog     watchdog
}

func (s *server) admit(host fabric.Host) error {
	var hello [len(magic) + len(fabric.Token{})]byte
	s.dog.start(tokenDeadline)
	_, err := io.ReadFull(s.conn, hello[:])
	if !s.dog.stop() {
		return fmt.Errorf("the client sent no token in %v", tokenDeadline)
	}
	if err != nil {
		return fmt.Errorf("read the client's token: %w", err)
	}
	if got := hello[:len(magic)]; string(got) != magic {
		err = fmt.Errorf("the client speaks %q, not %q", string(got), magic)
	} else {
		s.port, err = softnic.Admit(host, fabric.Token(hello[len(magic):]), func() { signal(s.news) })
	}
	if err != nil {
		s.goodbye(nil, err)
		return err
	}
	return s.write(appendHeader(nil, kindWelcome, 0))
}

// runFrames replies to all the frames that one read brought with one write.
func (s *server) runFrames() error {
	var (
		in      inbox
		out     []byte
		batch   []fabric.Request
		buffers = make(softnic.Buffers, 2)
		read    = s.conn.Read
	)
	for {
		kind, body, err := in.next()
		if err != nil {
			return err
		}
		if len(out) >= frameTarget || len(out) > 0 && kind == 0 {
			if err := s.write(out); err != nil {
				return err
			}
			out = out[:0]
		}
		if kind == 0 {
			if _, err := in.fill(read); err != nil {
				return err
			}
			continue
		}
		if kind != kindRequests {
			return fmt.Errorf("%w: kind %d", errMalformed, kind)
		}
		var size int
		if batch, size, err = decodeRequests(batch[:0], body); err != nil {
			return err
		}
		out = slices.Grow(appendHeader(out, kindResults, size), size)
		buffers[bodyBuffer], buffers[resultsBuffer] = body, out[len(out):][:size]
		if !s.port.Run(batch, buffers) {
			return s.port.Err()
		}
		out = out[:len(out)+size]
	}
}

// report passes on answers, so that a Session never waits for the network. When the port
// fails it says why and hangs up, which also ends runFrames.
func (s *server) report() {
	defer hangUp(s.conn)
	var frame []byte
	for range s.news {
		failure := s.port.Err()
		frame = le.AppendUint64(appendHeader(frame[:0], kindAnswers, 8), s.port.Answered())
		if failure != nil {
			s.goodbye(frame, failure)
			return
		}
		if err := s.write(frame); err != nil {
			s.port.Break(fmt.Errorf("%w: %w", fabric.ErrBroken, err))
			return
		}
	}
}

// goodbye tries to send frames and the cause. It does not wait long behind a blocked write.
func (s *server) goodbye(frames []byte, cause error) {
	limit := time.AfterFunc(goodbyeDeadline, s.dog.expire)
	defer limit.Stop()
	_ = s.write(appendFailure(frames, cause)) // The connection ends either way.
}

func (s *server) write(frames []byte) error {
	s.writing.Lock()
	defer s.writing.Unlock()
	s.dog.start(writeDeadline)
	_, err := s.conn.Write(frames)
	if !s.dog.stop() {
		return fmt.Errorf("the client read nothing for %v", writeDeadline)
	}
	return err
}

// signal leaves a token in a channel that has room for one.
func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
