package persist

import (
	"fmt"
	"testing"
)

func TestARangeIsReadFromTheRegionAndAValueFromTheMessage(t *testing.T) {
	got := ""
	err := Each(AppendValue(AppendRange(nil, 2, 3), 7, 1, 'x'), []byte("abcdefgh"), func(offset uint64, data []byte) {
		got += fmt.Sprint(offset, string(data))
	})
	if err != nil || got != "2cde7x" {
		t.Fatal(got, err)
	}
}

func FuzzEach(f *testing.F) {
	f.Add(AppendValue(AppendRange(nil, 60, 4), 56, 8, 1))
	f.Add(AppendRange(nil, 1, 1<<64-1))
	f.Add(AppendValue(nil, 60, 8, 1))
	f.Fuzz(func(t *testing.T, message []byte) {
		_ = Each(message, make([]byte, 64), func(offset uint64, data []byte) {
			if offset+uint64(len(data)) > 64 {
				t.Fatalf("%d bytes at %d are outside the region", len(data), offset)
			}
		})
	})
}
