package journal

import (
	"errors"
	"os"
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestOnlyAQuickDiskKeepsTheOnlyProcessor(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	for _, processors := range []int{1, 2} {
		runtime.GOMAXPROCS(processors)
		for latest, quick := range map[time.Duration]bool{0: false, briefSync / 2: true, briefSync: false} {
			if got := (&syncer{latest}).keepsProcessor(); got != (quick && processors == 1) {
				t.Errorf("with %d processors, after a sync of %v: %t", processors, latest, got)
			}
		}
	}
}

func TestEitherWayOfSyncingReportsFailure(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	pipe, other, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer pipe.Close()
	defer other.Close()
	for _, latest := range []time.Duration{briefSync / 2, briefSync} {
		if err := (&syncer{latest}).sync(OSFile{pipe}); !errors.Is(err, unix.EINVAL) {
			t.Errorf("after a sync of %v, syncing a pipe gave %v", latest, err)
		}
	}
}
