//go:build cgo && linux

package verbs

import (
	"context"
	"os"
	"testing"
	"time"
)

// A Connect whose context ends just as it succeeds hands the descriptor on to the connection's watcher.
func TestDescriptorOutlivesAnEndedContext(t *testing.T) {
	reader, writer, err := os.Pipe()
	must(t, err)
	defer writer.Close()
	raw, err := reader.SyscallConn()
	must(t, err)
	d := &descriptor{file: reader, raw: raw}
	defer d.close()

	ctx, cancel := context.WithCancel(t.Context())
	must(t, d.await(ctx, func(uintptr) bool {
		cancel()
		time.Sleep(10 * time.Millisecond)
		return true
	}))
	must(t, d.await(t.Context(), func(uintptr) bool { return true }))
}
