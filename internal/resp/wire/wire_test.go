package wire

import (
	"bytes"
	"fmt"
	"math"
	"reflect"
	"strconv"
	"strings"
	"testing"
)

// parse feeds a stream to a reader in reads of at most step bytes.
func parse(r *Reader, stream string, step int) (requests [][]string, err error) {
	for len(stream) > 0 {
		n := copy(r.Space(), stream[:min(step, len(stream))])
		r.Fill(n)
		stream = stream[n:]
		for {
			args, err := r.Next(nil)
			if err != nil {
				return requests, err
			}
			if len(args) == 0 {
				break
			}
			var request []string
			for _, arg := range args {
				request = append(request, string(arg))
			}
			requests = append(requests, request)
		}
	}
	return requests, nil
}

var streams = []struct {
	text  string
	guest bool
	want  [][]string
	err   string
}{
	{text: "*2\r\n$3\r\nGET\r\n$0\r\n\r\n*1\r\n$4\r\na\r\nb\r\n", want: [][]string{{"GET", ""}, {"a\r\nb"}}},
	{text: "*0\r\n*-1\r\n\r\n \nPING\n", want: [][]string{{"PING"}}},
	{text: `set  "a b\x41\n\"\xZ" 'c\'\n' x"y z" ""` + "\r\n", want: [][]string{{"set", "a bA\n\"xZ", `c'\n`, "xy z", ""}}},
	{text: "PING\r\n*1\r\n$4\r\nPI", want: [][]string{{"PING"}}},
	{text: "PING\r\nget \"a\r\n", want: [][]string{{"PING"}}, err: "unbalanced quotes in request"},
	{text: "get 'a'b\r\n", err: "unbalanced quotes in request"},
	{text: "*x\r\n", err: "invalid multibulk length"},
	{text: "*262145\r\n", err: "invalid multibulk length"},
	{text: "*1\r\n:1\r\n", err: "expected '$', got ':'"},
	{text: "*1\r\n$-1\r\n", err: "invalid bulk length"},
	{text: "*1\r\n$9223372036854775807\r\n", err: "invalid bulk length"},
	{text: "*1\r\n$33554432\r\n", err: "request is larger than 32 MiB"},
	{text: "*1\r\n$1\r\nab\r\n", err: "expected CRLF after a bulk string"},
	{text: "*11\r\n", guest: true, err: "unauthenticated multibulk length"},
	{text: "*1\r\n$16385\r\n", guest: true, err: "unauthenticated bulk length"},
}

func TestReader(t *testing.T) {
	for _, c := range streams {
		for step := 1; step <= len(c.text); step++ {
			got, err := parse(&Reader{Guest: c.guest}, c.text, step)
			var want error
			if c.err != "" {
				want = ProtocolError(c.err)
			}
			if !reflect.DeepEqual(got, c.want) || err != want { //nolint:errorlint // the very value
				t.Fatalf("%q in reads of %d: got %q, %v; want %q, %v", c.text, step, got, err, c.want, want)
			}
		}
	}
}

func TestEndlessLinesAreRefused(t *testing.T) {
	for prefix, want := range map[string]string{"": "inline request", "*": "mbulk count string", "*1\r\n$": "bulk count string"} {
		_, err := parse(&Reader{}, prefix+strings.Repeat("1", MaxLineSize+1), 1000)
		if err == nil || err.Error() != "Protocol error: too big "+want {
			t.Errorf("after %q: %v", prefix, err)
		}
	}
}

func TestBufferFollowsTheBytesReceived(t *testing.T) {
	var r Reader
	const size = MaxRequestSize - 100
	if _, err := parse(&r, fmt.Sprintf("*1\r\n$%d\r\n", size), 100); err != nil || cap(r.Space()) > minReadSize {
		t.Fatalf("a claimed length gave %d bytes of space, %v", cap(r.Space()), err)
	}
	r.Release()
	got, err := parse(&r, strings.Repeat("x", size)+"\r\n", math.MaxInt)
	if err != nil || len(got) != 1 || len(got[0][0]) != size {
		t.Fatalf("the largest request gave %d requests, %v", len(got), err)
	}
	if r.Release(); cap(r.buf) != 0 {
		t.Fatalf("Release kept %d bytes", cap(r.buf))
	}
}

// FuzzReader checks that the cut of a stream does not matter, and that requests survive encoding.
func FuzzReader(f *testing.F) {
	for _, c := range streams {
		f.Add(c.text, uint8(0), c.guest)
	}
	f.Fuzz(func(t *testing.T, stream string, step uint8, guest bool) {
		whole, wholeErr := parse(&Reader{Guest: guest}, stream, math.MaxInt)
		cut, cutErr := parse(&Reader{Guest: guest}, stream, int(step)+1)
		if !reflect.DeepEqual(whole, cut) || fmt.Sprint(wholeErr) != fmt.Sprint(cutErr) {
			t.Fatalf("whole: %q, %v; cut: %q, %v", whole, wholeErr, cut, cutErr)
		}
		var w Writer
		for _, request := range whole {
			w.Array(len(request))
			for _, arg := range request {
				w.String(arg)
			}
		}
		if again, err := parse(&Reader{}, string(w.Bytes()), math.MaxInt); err != nil || !reflect.DeepEqual(whole, again) {
			t.Fatalf("%q came back as %q, %v", whole, again, err)
		}
	})
}

func FuzzParseInt(f *testing.F) {
	for _, text := range []string{"", "0", "-0", "01", "+1", "-", " 1", "9223372036854775807", "9223372036854775808",
		"-9223372036854775808", "-9223372036854775809", "18446744073709551617"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		want, err := strconv.ParseInt(text, 10, 64)
		canonical := err == nil && strconv.FormatInt(want, 10) == text
		if got, ok := ParseInt([]byte(text)); ok != canonical || ok && got != want {
			t.Fatalf("ParseInt(%q) = %d, %t", text, got, ok)
		}
	})
}

func TestWriter(t *testing.T) {
	const common = "*4\r\n+OK\r\n-ERR a  b\r\n:-12\r\n$2\r\n\r\n\r\n"
	for resp3, want := range map[bool]string{
		false: common + "$-1\r\n*-1\r\n*20\r\n*1\r\n$1\r\nx\r\n",
		true:  common + "_\r\n_\r\n%10\r\n~1\r\n=5\r\ntxt:x\r\n",
	} {
		w := Writer{RESP3: resp3}
		w.Status("OK")
		w.Error("ERR a\r\nb")
		w.Int(-12)
		w.Bulk([]byte("\r\n"))
		w.ArrayAt(0, 4)
		w.Null()
		w.NullArray()
		w.Map(10)
		w.Set(1)
		w.Text("x")
		if string(w.Bytes()) != want {
			t.Errorf("RESP3 %t: got %q, want %q", resp3, w.Bytes(), want)
		}
	}
}

func TestWriterIsBounded(t *testing.T) {
	var w Writer
	value := make([]byte, MaxReplySize/2)
	for range 3 {
		w.Bulk(value)
	}
	if !w.Overflowed() || w.Len() > MaxReplySize {
		t.Fatalf("%d bytes, overflowed: %t", w.Len(), w.Overflowed())
	}
	if w.Truncate(0); w.Overflowed() {
		t.Fatal("Truncate left the writer overflowed")
	}
}

func TestSteadyStateDoesNotAllocate(t *testing.T) {
	stream := bytes.Repeat([]byte("*2\r\n$3\r\nGET\r\n$1\r\nk\r\nGET \"k\"\r\n"), 16)
	var r Reader
	var w Writer
	var args [][]byte
	allocations := testing.AllocsPerRun(100, func() {
		r.Fill(copy(r.Space(), stream))
		for w.Truncate(0); ; {
			if args, _ = r.Next(args[:0]); len(args) == 0 {
				break
			}
			w.Bulk(args[1])
		}
	})
	if allocations != 0 || w.Len() != 32*len("$1\r\nk\r\n") {
		t.Fatalf("%v allocations, %d bytes of replies", allocations, w.Len())
	}
}
