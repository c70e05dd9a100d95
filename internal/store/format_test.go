package store

import (
	"slices"
	"testing"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/layout"
)

// Stored refs and descriptors name classes by number, and stored buckets are found by hash.
func TestClassesAndHashesAreThoseOfTheFormat(t *testing.T) {
	want := []int{
		256, 288, 320, 360, 400, 448, 504, 568, 640, 728, 816, 920, 1040, 1168, 1336, 1520, 1720, 1984,
		2256, 2616, 2976, 3448, 4096, 4680, 5456, 6552, 8192, 9360, 10920, 13104, 16384,
	}
	if !slices.Equal(slotSizes[slices.Index(slotSizes, 256):], want) || classFor(1) != 2 || classFor(256) != 26 {
		t.Errorf("the classes are %v", slotSizes)
	}
	if got := position(hashKey(1, 2, []byte("key"))); got != 0x567ff00b03 {
		t.Errorf("the key is at %#x", got)
	}
}

func TestEveryRecordFitsItsClass(t *testing.T) {
	for _, keySize := range []int{0, 9, MaxKeySize} {
		for valueSize := 0; valueSize <= MaxValueSize; valueSize += 1 + valueSize/300 {
			size, extents := shapeOf(1<<31, keySize, valueSize)
			if size > classFor(size).size() || extents*extentCapacity+size < layout.HeaderSize+keySize+valueSize {
				t.Fatalf("a key of %d and a value of %d get %d bytes and %d extents", keySize, valueSize, size, extents)
			}
		}
	}
}

func TestAFullBucketForgetsItsOldestDelete(t *testing.T) {
	b, fits := newBucket(make([]byte, maxBucketPayload), 5), true
	for bits := uint32(0); fits; bits++ {
		b, fits = b.add(bits, newRef(layout.Addr(bits)*64, 2))
	}
	b.replace(newRef(3*64, 2), b.nextDelete())
	b.replace(newRef(1*64, 2), b.nextDelete())
	if b.lastDelete(3) != 1 || b.lastDelete(1) != 2 || b.lastDelete(99) != 0 {
		t.Fatal("deletes are not told apart")
	}
	if b, fits = b.add(99, newRef(6400, 2)); !fits || b.lastDelete(3) != 1 || b.lastDelete(1) != 2 || b.lastDelete(77) != 1 {
		t.Fatal("a forgotten delete must count for every key")
	}
}

// The parsers see only images whose checksum holds, but even those must not crash them.
func FuzzParsers(f *testing.F) {
	f.Add(kindRecord.tag(1), []byte{2, 5, 'k', 'v'})
	f.Add(kindLarge.tag(1), []byte{2, 0x85, 1, 'k', 1, 0, 1, 2, 3, 4, 5, 6})
	f.Add(kindBucket.tag(0), append([]byte(newBucket(make([]byte, 12), 5)), "0123456789"...))
	f.Add(kindSegment.tag(1), []byte(newHeader(5, 1)))
	f.Fuzz(func(t *testing.T, tag uint16, payload []byte) {
		image := layout.Object(append(make([]byte, layout.HeaderSize), payload[:min(len(payload), 16_000)]...))
		layout.Seed(1).Seal(64, image, 1, tag)
		o := &fcp.Object{Addr: 64, Image: image, Live: true}
		var r record
		if r.parse(o) && len(r.key)+len(r.extents)+len(r.tail) > len(payload) {
			t.Fatal("the record is longer than its payload")
		}
		if b, _, ok := parseBucket(o, 5); ok {
			b.lastDelete(0)
		}
		if h, ok := parseHeader(o, 5); ok && h.depth() > 0 {
			h.child(h.depth() - 1)
		}
		parseExtent(image)
		tableOf(image)
	})
}
