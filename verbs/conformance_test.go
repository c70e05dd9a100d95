//go:build cgo && linux

package verbs

import (
	"net"
	"testing"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/fabric/fabrictest"
)

func localAddress(t testing.TB) string {
	t.Helper()
	return fabrictest.DeviceAddress(t, LocalAddress)
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

var standard = tuning{pieceShift: maxPieceShift}

func serve(t testing.TB, host fabric.Host, tuning tuning) *Listener {
	t.Helper()
	l, err := listen(net.JoinHostPort(localAddress(t), "0"), host, tuning)
	must(t, err)
	t.Cleanup(func() { must(t, l.Close()) })
	return l
}

func runConformance(t *testing.T, tuning tuning) {
	localAddress(t)
	fabrictest.Run(t, fabrictest.Fabric{
		Serve: func(t *testing.T, host fabric.Host) string { return serve(t, host, tuning).Addr() },
		NewEndpoint: func(t *testing.T) fabric.Endpoint {
			e, err := NewEndpoint(Options{})
			must(t, err)
			return e
		},
	})
}

func TestVerbsConformance(t *testing.T) { runConformance(t, standard) }

// With the smallest pieces, long requests are split as they are at each GiB of a large region.
func TestVerbsConformanceInPiecesWithFences(t *testing.T) {
	runConformance(t, tuning{pieceShift: minPieceShift, pciAtomics: true})
}
