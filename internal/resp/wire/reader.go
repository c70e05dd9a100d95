// Package wire reads Redis requests and writes RESP2 and RESP3 replies, within fixed limits.
// It does no I/O, and allocates only to grow its buffers.
package wire

import (
	"bytes"
	"encoding/hex"
	"math"
	"slices"
	"strings"
)

// Limits on one request.
const (
	MaxRequestSize = 32 << 20
	MaxArgs        = 1 << 18
	MaxLineSize    = 64 << 10 // an inline request, or a length

	maxGuestArgs    = 10
	maxGuestArgSize = 16 << 10
)

const minReadSize = 4 << 10

// ProtocolError is a malformed or oversized request. The stream cannot be read past it.
type ProtocolError string

func (e ProtocolError) Error() string { return "Protocol error: " + string(e) }

// Reader parses a stream of requests, however it is cut into reads. The zero value is ready for use.
type Reader struct {
	// Guest applies the much smaller limits of a client that has yet to authenticate.
	Guest bool

	buf     []byte
	start   int    // where the current request begins in buf
	parsed  int    // bytes of it that spans account for
	missing int    // its arguments still to come
	spans   []span // its arguments so far
	filled  bool   // the last read took all the space, so a larger buffer saves system calls
}

type span struct{ from, to int32 }

// Space returns room for the next read. It invalidates the arguments returned so far.
// The buffer grows with the bytes that have arrived, never with a length that a client claims.
func (r *Reader) Space() []byte {
	if r.start > 0 {
		r.buf = r.buf[:copy(r.buf, r.buf[r.start:])]
		r.start = 0
	}
	if cap(r.buf)-len(r.buf) < minReadSize/2 || r.filled && cap(r.buf) < MaxLineSize {
		size := min(max(2*cap(r.buf), minReadSize), MaxRequestSize+2*MaxLineSize)
		r.buf = append(make([]byte, 0, size), r.buf...)
	}
	return r.buf[len(r.buf):cap(r.buf)]
}

// Fill takes in n bytes that were read into Space.
func (r *Reader) Fill(n int) {
	r.buf = r.buf[:len(r.buf)+n]
	r.filled = len(r.buf) == cap(r.buf)
}

// Release frees the buffers, unless they hold part of a request.
func (r *Reader) Release() {
	if r.start == len(r.buf) {
		*r = Reader{Guest: r.Guest}
	}
}

// Next appends the arguments of the next request to args. It appends none if more bytes are needed.
func (r *Reader) Next(args [][]byte) ([][]byte, error) {
	for before := len(args); len(args) == before && r.start < len(r.buf); {
		request := r.buf[r.start:]
		var complete bool
		var err error
		if request[0] == '*' {
			complete, err = r.parseArray(request)
		} else {
			complete, err = r.parseInline(request)
		}
		if !complete {
			return args, err
		}
		args = slices.Grow(args, len(r.spans))
		for _, s := range r.spans {
			args = append(args, request[s.from:s.to:s.to])
		}
		r.start += r.parsed
		r.parsed, r.spans = 0, r.spans[:0]
	}
	return args, nil
}

func (r *Reader) parseArray(request []byte) (complete bool, err error) {
	if r.parsed == 0 {
		count, size, valid := parseLength(request)
		switch {
		case size == 0 && len(request) > MaxLineSize:
			return false, ProtocolError("too big mbulk count string")
		case size == 0:
			return false, nil
		case !valid || count > MaxArgs:
			return false, ProtocolError("invalid multibulk length")
		case r.Guest && count > maxGuestArgs:
			return false, ProtocolError("unauthenticated multibulk length")
		}
		r.parsed, r.missing = size, int(max(count, 0))
	}
	for ; r.missing > 0; r.missing-- {
		rest := request[r.parsed:]
		length, size, valid := parseLength(rest)
		switch {
		case size == 0 && len(rest) > MaxLineSize:
			return false, ProtocolError("too big bulk count string")
		case size == 0:
			return false, nil
		case rest[0] != '$':
			return false, ProtocolError("expected '$', got '" + string(rest[:1]) + "'")
		case !valid || length < 0 || length > MaxRequestSize:
			return false, ProtocolError("invalid bulk length")
		case r.Guest && length > maxGuestArgSize:
			return false, ProtocolError("unauthenticated bulk length")
		}
		from := r.parsed + size
		to := from + int(length)
		switch {
		case to+2 > MaxRequestSize:
			return false, ProtocolError("request is larger than 32 MiB")
		case to+2 > len(request):
			return false, nil
		case request[to] != '\r' || request[to+1] != '\n':
			return false, ProtocolError("expected CRLF after a bulk string")
		}
		r.spans = append(r.spans, span{int32(from), int32(to)})
		r.parsed = to + 2
	}
	return true, nil
}

// parseLength reads a line made of a type byte and a number. size is 0 until the line is whole.
func parseLength(b []byte) (n int64, size int, valid bool) {
	for i, c := range b[:min(len(b), MaxLineSize-1)] {
		if c == '\r' && i+1 < len(b) {
			if i > 0 && b[i+1] == '\n' {
				n, valid = ParseInt(b[1:i])
			}
			return n, i + 2, valid
		}
	}
	return 0, 0, false
}

// ParseInt accepts only the shortest decimal form of an int64, as Redis does.
func ParseInt(b []byte) (int64, bool) {
	negative := len(b) > 0 && b[0] == '-'
	if negative {
		b = b[1:]
	}
	if len(b) == 0 || len(b) > 19 || b[0] == '0' && (negative || len(b) > 1) {
		return 0, false
	}
	var n uint64
	for _, c := range b {
		if c-'0' > 9 {
			return 0, false
		}
		n = n*10 + uint64(c-'0')
	}
	if negative {
		return -int64(n), n <= 1<<63
	}
	return int64(n), n <= math.MaxInt64
}

// parseInline splits a line into words, removing quotes and escapes in place.
func (r *Reader) parseInline(request []byte) (complete bool, err error) {
	window := request[:min(len(request), MaxLineSize)]
	end := bytes.IndexByte(window[r.parsed:], '\n')
	if end < 0 {
		if r.parsed = len(window); r.parsed == MaxLineSize {
			return false, ProtocolError("too big inline request")
		}
		return false, nil
	}
	line := request[:r.parsed+end]
	r.parsed = len(line) + 1
	for at := 0; at < len(line); {
		if isSpace(line[at]) {
			at++
			continue
		}
		length, used, balanced := unquoteWord(line[at:])
		if !balanced {
			return false, ProtocolError("unbalanced quotes in request")
		}
		r.spans = append(r.spans, span{int32(at), int32(at + length)})
		at += used
	}
	return true, nil
}

// unquoteWord decodes the word that begins b into b[:length], from b[:used].
func unquoteWord(b []byte) (length, used int, balanced bool) {
	var quote byte
	for used < len(b) {
		c := b[used]
		used++
		switch {
		case quote == 0 && isSpace(c):
			return length, used, true
		case quote == 0 && (c == '"' || c == '\''):
			quote = c
			continue
		case quote != 0 && c == quote:
			return length, used, used == len(b) || isSpace(b[used])
		case c == '\\' && used < len(b) && (quote == '"' || quote == '\'' && b[used] == quote):
			var size int
			c, size = unescape(b[used:])
			used += size
		}
		b[length] = c
		length++
	}
	return length, used, quote == 0
}

// unescape decodes what follows a backslash.
func unescape(b []byte) (c byte, size int) {
	if b[0] == 'x' && len(b) > 2 {
		var decoded [1]byte
		if _, err := hex.Decode(decoded[:], b[1:3]); err == nil {
			return decoded[0], 3
		}
	}
	if i := strings.IndexByte("nrtba", b[0]); i >= 0 {
		return "\n\r\t\b\a"[i], 1
	}
	return b[0], 1
}

func isSpace(c byte) bool { return c == ' ' || '\t' <= c && c <= '\r' }
