//go:build cgo && linux

package verbs

import (
	"encoding/binary"
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/hdtx/hdtx/internal/fabric"
)

// The private data that the connection manager allows.
const maxHello, maxWelcome = 56, 196

func TestHandshakeDescribesAHugeRegion(t *testing.T) {
	want := welcome{Base: 1 << 46, Size: 64<<40 + 1, Directory: 4096, DirectoryKey: 7, PieceShift: maxPieceShift, PCIAtomics: true}
	data := want.encode()
	if got, err := decodeWelcome(data); got != want || err != nil || len(data) > maxWelcome {
		t.Fatalf("%d bytes decode to %+v, %v", len(data), got, err)
	}
	if want.pieces() != 64<<10+1 {
		t.Fatalf("%d pieces", want.pieces())
	}
	if size := len(encodeHello(fabric.Token{})); size > maxHello {
		t.Fatalf("a hello has %d bytes", size)
	}
}

func TestDirectoryShowsTheByteOrderOfAtomics(t *testing.T) {
	want := []uint32{3, 1, 4}
	fetched := encodeDirectory(want)[:probeSize]
	swapped := binary.BigEndian.AppendUint64(nil, probeValue)
	afterAdding := func(byteIndex int) []byte {
		directory := encodeDirectory(want)
		directory[byteIndex]++
		return directory
	}
	if got, err := decodeDirectory(fetched, afterAdding(0)); err != nil || !slices.Equal(got, want) {
		t.Fatalf("got %v, %v", got, err)
	}
	if _, err := decodeDirectory(swapped, afterAdding(0)); err == nil {
		t.Error("a big-endian result went unnoticed")
	}
	if _, err := decodeDirectory(fetched, afterAdding(probeSize-1)); err == nil {
		t.Error("a big-endian addition went unnoticed")
	}
}

func TestRejectionIsShortAndQuoted(t *testing.T) {
	data := encodeRejection(errors.New("no\n\x1b" + strings.Repeat("x", 300)))
	if text := decodeRejection(data, 0).Error(); len(data) > maxRejection || !strings.Contains(text, `"no\n\x1bxx`) {
		t.Fatalf("%d bytes decode to %s", len(data), text)
	}
}

func FuzzPrivateData(f *testing.F) {
	f.Add(encodeHello(fabric.Token{1}))
	f.Add(welcome{Size: 1 << 40, PieceShift: maxPieceShift}.encode())
	f.Add(welcome{Size: 1 << 40, PieceShift: minPieceShift}.encode())
	f.Add(welcome{PieceShift: maxPieceShift}.encode())
	f.Add([]byte(magic))
	f.Fuzz(func(t *testing.T, data []byte) {
		if token, err := decodeHello(data); err == nil && !strings.HasPrefix(string(data), string(encodeHello(token))) {
			t.Fatalf("token %x is not in the hello", token)
		}
		w, err := decodeWelcome(data)
		if size := w.directorySize(); err == nil && (size <= probeSize || size > fabric.MaxTransfer) {
			t.Fatalf("%+v was accepted with a directory of %d bytes", w, size)
		}
	})
}
