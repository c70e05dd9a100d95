package fcp

import (
	"encoding/binary"
	"errors"
	"testing"
	"time"

	"github.com/hdtx/hdtx/internal/fabric"
)

func TestANodeWithAStuckOrWildCountFails(t *testing.T) {
	for name, tc := range map[string]struct {
		count  uint64
		looks  int
		after  time.Duration
		broken bool
	}{
		"slow":                {0, 1000, chainDeadline / 2, false},
		"a worker that slept": {0, 1, 2 * chainDeadline, false},
		"stuck":               {0, minChainLooks, chainDeadline, true},
		"ahead":               {2, 1, 0, true},
	} {
		n := &lane{link: &link{}}
		n.copies.Push(chainedCopy{})
		c := &Coordinator{wire: wire{now: tc.after}, chains: &chains{lanes: []*lane{n}}}
		for range tc.looks {
			c.onCount(&event{result: binary.LittleEndian.AppendUint64(nil, tc.count)}, 1)
		}
		if _, err := c.Failure(); errors.Is(err, fabric.ErrBroken) != tc.broken {
			t.Errorf("%s: got %v", name, err)
		}
	}
}
