// Package verbs is the RDMA fabric: reliable connections made by librdmacm and
// driven through libibverbs.
//
// The libraries are loaded on first use, so a program starts without them. A
// build without cgo or without their headers has the same API, and every call
// returns what to install.
package verbs

import (
	"errors"
	"time"
)

// ErrUnavailable is wrapped by the errors that mean this program cannot use
// RDMA on this host: the build, the libraries or the device is missing.
var ErrUnavailable = errors.New("RDMA is unavailable")

// Options configures an endpoint.
type Options struct {
	// Deadline is how long a connection with work in flight may go without a
	// completion before it is broken. Zero means 5 seconds.
	Deadline time.Duration
}

// Device describes one port of an RDMA device.
type Device struct {
	Name      string   `json:"name"`
	Port      int      `json:"port"`
	State     string   `json:"state"`      // "active" when usable; else "down", "init", "armed" or "unknown"
	LinkLayer string   `json:"link_layer"` // "Ethernet" or "InfiniBand"
	MTU       int      `json:"mtu"`
	GIDs      []string `json:"gids"`    // written as IP addresses
	Atomics   string   `json:"atomics"` // "none", "device" or "global"
}
