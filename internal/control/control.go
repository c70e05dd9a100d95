// Package control is the channel on which a compute node fences a memory node and gets
// the tokens for its data connections. It also owns the node's TCP port: the handshake
// that proves the cluster's secret, and the hand-over of connections to the tcp fabric.
package control

import (
	"context"
	"errors"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/persist"
	"github.com/hdtx/hdtx/offload"
)

// Errors that keep their identity across the network.
var (
	// ErrStale means that the node has been fenced to a later epoch than the request's.
	ErrStale = errors.New("epoch is stale")
	// ErrDirty means that the node must be fenced first: it is dirty, or has not reached the request's epoch.
	ErrDirty = errors.New("memory node awaits a fence")
	// ErrNoRings means that fewer rings are free than Attach asked for.
	ErrNoRings = errors.New("too many workers")
	// ErrClosed means that the control connection is closed or broken, or that the
	// node has stopped. A request that was under way may have taken effect.
	ErrClosed = errors.New("control connection closed")
	// ErrSecret means that the two sides do not share a secret.
	ErrSecret = errors.New("cluster secret does not match")
	// ErrUnknownRequest means that the node is of a release that lacks the request.
	ErrUnknownRequest = errors.New("unknown method")
)

// Info describes a memory node.
type Info struct {
	// ID is random and made with the region. A node that lost its region has a new one.
	ID     string        `json:"id"`
	Region layout.Region `json:"region"`
	// Fabric is "tcp" or "verbs", or "local" for a node that does not listen.
	Fabric string `json:"fabric"`
	// DataAddr is the address for [fabric.Endpoint.Connect].
	DataAddr   string             `json:"data_addr"`
	Durability persist.Durability `json:"durability"`
	// Epoch is that of the latest fence, or zero.
	Epoch uint64 `json:"epoch"`
	// Dirty is set when the node starts, and when a connection that holds rings of the
	// current epoch ends without Detach. Only a fence to a higher epoch clears it.
	Dirty bool `json:"dirty"`
	// Rings are those in use, attached or not, in ascending order.
	Rings []int `json:"rings"`
	// Chains says who can run release chains on the node.
	Chains offload.Offer `json:"chains"`

	// Restarted is set from a start on existing data until the next fence.
	Restarted bool  `json:"restarted,omitempty"`
	Tally     Tally `json:"tally,omitzero"`
	// Written is set if the node's directory may have changed since Tally.Own was last raised.
	Written bool   `json:"written,omitempty"`
	Roster  Roster `json:"roster,omitzero"`
	// Connected has the member ID of each control connection, which is empty if it was not introduced.
	Connected []string `json:"connected,omitempty"`
	// Live is set only by Fence. For each of Rings, it has the parts that hold the header and the entries.
	Live [][]Span `json:"live,omitempty"`
}

// KeepsTally reports whether a node that gave i over a control connection is later than the first release, which lists no connection.
func (i *Info) KeepsTally() bool { return len(i.Connected) > 0 }

// Span is a part of a ring.
type Span struct {
	Start uint32 `json:"s"`
	End   uint32 `json:"e"`
}

// Tally dates a node's data within an epoch. It is durable, and a fence sets it to zero.
type Tally struct {
	Own uint64 `json:"own"`
	// All has been stored by every node of the epoch. One that later has less is an old copy.
	All uint64 `json:"all"`
}

// MaxMemberID is the most bytes in the ID that Introduce takes.
const MaxMemberID = 64

// Roster says which compute nodes were given rings, and have not detached.
type Roster struct {
	// Since is the first epoch that the node has seen whole since it started, or zero.
	Since uint64 `json:"since"`
	// Epoch is the latest in which it gave out rings, and Members is about that one.
	Epoch uint64 `json:"epoch"`
	// Members has an empty ID for a connection that was not introduced.
	Members []string `json:"members,omitempty"`
}

// Log sums up one worker's ring.
type Log struct {
	Epoch   uint64 `json:"epoch"`
	Session uint64 `json:"session"`
	// Last is the sequence number of the latest entry that the ring has had.
	Last uint32 `json:"last"`
	// Finished has, for each participant, the latest entry still in the ring that the worker committed and finished.
	Finished []Commit `json:"finished,omitempty"`
}

// Commit names a log entry that all its participants have acknowledged.
type Commit struct {
	Sequence     uint32 `json:"s"`
	Participants uint64 `json:"p"`
}

// NoRing is the Ring of a grant that carries none.
const NoRing = -1

// Grant admits one data connection, once.
type Grant struct {
	Token fabric.Token `json:"token"`
	Ring  int          `json:"ring"`
}

// EventKind says what an Event reports.
type EventKind uint8

const (
	// Dirty reports that the node became dirty in Epoch.
	Dirty EventKind = iota + 1
	// Fenced reports that the node was fenced to Epoch, by this connection or another.
	Fenced
	// Broken reports that this control connection broke or fell silent, or that the node stopped.
	Broken
)

// Event is news from a memory node.
type Event struct {
	Kind  EventKind `json:"kind"`
	Epoch uint64    `json:"epoch"`
	// Err is the cause of a Broken event. It wraps ErrClosed.
	Err error `json:"-"`
}

// Node is one compute node's control connection to a memory node. It is safe for concurrent
// use. A request whose context ends may still take effect.
//
// Attach, FreeRings, Zero and RaiseTally need the node's current epoch: they return ErrStale for
// an older one and ErrDirty for a newer one.
type Node interface {
	// Info describes the node as it is now.
	Info(ctx context.Context) (Info, error)
	// Introduce is Info, and names the compute node for the [Roster] and for Connected.
	Introduce(ctx context.Context, member string) (Info, error)
	// Logs sums up the rings in use.
	Logs(ctx context.Context) ([]Log, error)
	// RaiseTally durably raises each number of the node's tally to at least that of to.
	RaiseTally(ctx context.Context, epoch uint64, to Tally) error
	// Fence revokes every connection and token of older epochs, waits until the Sends received
	// from them are durable, zeroes the lock table, stores the epoch durably and clears Dirty.
	// Rings stay in use. For the current epoch it changes nothing; an older one gets ErrStale.
	Fence(ctx context.Context, epoch uint64) (Info, error)
	// Attach grants a free ring and a token for each worker, or with no workers, one token
	// and NoRing. It returns ErrDirty while the node is dirty.
	Attach(ctx context.Context, epoch uint64, workers int) ([]Grant, error)
	// Detach is a clean leave: it revokes this connection's tokens and data connections, and frees
	// their rings. After a later fence it returns ErrStale, and the rings are left to recovery.
	Detach(ctx context.Context, epoch uint64) error
	// FreeRings frees every ring of an older epoch except keep, and durably zeroes their headers.
	FreeRings(ctx context.Context, epoch uint64, keep []int) error
	// Zero durably zeroes part of the pool. The offset counts from the start of the region.
	Zero(ctx context.Context, epoch uint64, offset, length uint64) error
	// Events returns the connection's one channel of news. A slow reader loses the oldest
	// events. The channel is closed after a Broken event, or by Close.
	Events() <-chan Event
	// Close ends the connection and revokes its data connections. If it holds
	// rings of the current epoch, the node becomes dirty.
	Close() error
}
