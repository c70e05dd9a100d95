//go:build !cgo || !linux

package verbs

import (
	"fmt"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/offload"
)

var errBuild = fmt.Errorf("%w: this program was built without cgo or not for Linux; "+
	"on Linux, install gcc, libibverbs-dev and librdmacm-dev and build it with CGO_ENABLED=1", ErrUnavailable)

// Available reports that this build has no RDMA.
func Available() error { return errBuild }

// Devices reports that this build has no RDMA.
func Devices() ([]Device, error) { return nil, errBuild }

// LocalAddress reports that this build has no RDMA.
func LocalAddress() (string, error) { return "", errBuild }

// NewEndpoint reports that this build has no RDMA.
func NewEndpoint(Options) (fabric.Endpoint, error) { return nil, errBuild }

// Listener cannot be made in this build.
type Listener struct{}

// Listen reports that this build has no RDMA.
func Listen(string, fabric.Host) (*Listener, error) { return nil, errBuild }

// Addr returns the empty string.
func (*Listener) Addr() string { return "" }

// Offer has no executor.
func (*Listener) Offer() offload.Offer { return offload.Offer{Obstacle: errBuild.Error()} }

// Close does nothing.
func (*Listener) Close() error { return nil }
