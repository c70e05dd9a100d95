package wire

import (
	"slices"
	"strconv"
)

// MaxReplySize bounds a Writer's buffer.
const MaxReplySize = 64 << 20

// Writer builds replies in a buffer. The zero value writes RESP2.
type Writer struct {
	RESP3 bool

	buf     []byte
	dropped bool
}

// Bytes returns the replies so far.
func (w *Writer) Bytes() []byte { return w.buf }

// Len returns the size of the replies so far.
func (w *Writer) Len() int { return len(w.buf) }

// Overflowed reports whether the replies have passed MaxReplySize. They are then unusable until Truncate.
func (w *Writer) Overflowed() bool { return w.dropped || len(w.buf) > MaxReplySize }

// Truncate drops all that was written since Len returned n.
func (w *Writer) Truncate(n int) { w.buf, w.dropped = w.buf[:n], false }

// Release frees the buffer.
func (w *Writer) Release() { *w = Writer{RESP3: w.RESP3} }

// Status writes a simple string, which must be one line.
func (w *Writer) Status(s string) {
	w.buf = append(append(append(w.buf, '+'), s...), '\r', '\n')
}

// Error writes an error that begins with its code. Line breaks become spaces, so it may quote a client.
func (w *Writer) Error(s string) {
	w.buf = append(w.buf, '-')
	for _, c := range []byte(s) {
		if c == '\r' || c == '\n' {
			c = ' '
		}
		w.buf = append(w.buf, c)
	}
	w.buf = append(w.buf, '\r', '\n')
}

// Int writes an integer.
func (w *Writer) Int(n int64) { w.buf = appendHeader(w.buf, ':', n) }

// Flag writes 1 or 0.
func (w *Writer) Flag(set bool) {
	if set {
		w.Int(1)
	} else {
		w.Int(0)
	}
}

// Bulk writes a binary string.
func (w *Writer) Bulk(b []byte) { writeBlob(w, '$', b) }

// String is Bulk for a string.
func (w *Writer) String(s string) { writeBlob(w, '$', s) }

// Text writes a string that is meant to be shown as it is.
func (w *Writer) Text(s string) {
	if w.RESP3 {
		writeBlob(w, '=', "txt:"+s)
	} else {
		w.String(s)
	}
}

// Null writes a missing string.
func (w *Writer) Null() { w.null('$') }

// NullArray writes a missing array.
func (w *Writer) NullArray() { w.null('*') }

// Array begins an array of n replies.
func (w *Writer) Array(n int) { w.buf = appendHeader(w.buf, '*', int64(n)) }

// ArrayAt makes an array of the n replies written since Len returned at.
func (w *Writer) ArrayAt(at, n int) {
	var header [24]byte
	w.buf = slices.Insert(w.buf, at, appendHeader(header[:0], '*', int64(n))...)
}

// Map begins a map of n pairs.
func (w *Writer) Map(n int) {
	if w.RESP3 {
		w.buf = appendHeader(w.buf, '%', int64(n))
	} else {
		w.Array(2 * n)
	}
}

// Set begins a set of n replies.
func (w *Writer) Set(n int) {
	if w.RESP3 {
		w.buf = appendHeader(w.buf, '~', int64(n))
	} else {
		w.Array(n)
	}
}

func (w *Writer) null(resp2Type byte) {
	if w.RESP3 {
		w.buf = append(w.buf, "_\r\n"...)
	} else {
		w.buf = appendHeader(w.buf, resp2Type, -1)
	}
}

func writeBlob[T string | []byte](w *Writer, kind byte, b T) {
	if len(w.buf)+len(b) > MaxReplySize {
		w.dropped = true
		return
	}
	w.buf = append(append(appendHeader(w.buf, kind, int64(len(b))), b...), '\r', '\n')
}

func appendHeader(b []byte, kind byte, n int64) []byte {
	if 0 <= n && n <= 9 {
		return append(b, kind, '0'+byte(n), '\r', '\n')
	}
	return append(strconv.AppendInt(append(b, kind), n, 10), '\r', '\n')
}
