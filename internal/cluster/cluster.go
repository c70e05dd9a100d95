package cluster

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/hdtx/hdtx/internal/control"
)

// The keys, under the prefix. Those of live members and registered nodes are leased.
const (
	stateKey    = "state"
	barrierKey  = "barrier"
	membersKey  = "members/"
	aliveKey    = "alive/"
	nodesKey    = "nodes/"
	drainingKey = "draining/"
)

// pair is a key, its value, and the revision of its last change.
type pair struct {
	key      string
	value    []byte
	revision int64
}

// backend is a linearizable key-value store with leases. Lease zero is none.
type backend interface {
	// snapshot returns every pair, in key order.
	snapshot(ctx context.Context) ([]pair, error)
	// get returns nil for a key that is missing.
	get(ctx context.Context, key string) ([]byte, error)
	put(ctx context.Context, key string, value []byte, lease int64) (revision int64, err error)
	// swap writes a key, or with a nil value deletes it, unless its revision differs: then it returns ErrConflict.
	swap(ctx context.Context, key string, value []byte, old int64) (revision int64, err error)
	remove(ctx context.Context, key string) error
	// watch calls changed soon after every change from the call on, until ctx ends.
	watch(ctx context.Context, changed func())
	// grant and renew return the lease's time to live, zero if it has no limit.
	grant(ctx context.Context, ttl time.Duration) (lease int64, granted time.Duration, err error)
	renew(ctx context.Context, lease int64) (time.Duration, error)
	revoke(ctx context.Context, lease int64) error
	close() error
}

// Cluster is a handle on a cluster's state and membership. It is safe for concurrent use.
type Cluster struct {
	backend backend
	latest  atomic.Pointer[State] // saves decoding a state twice
}

// View is everything that is stored about a cluster, at one instant.
type View struct {
	// State is nil until the cluster is formed.
	State *State
	// Members are the compute nodes, in order of ID.
	Members []Member
	// Nodes are the memory nodes that are registered now, members of the cluster or not, in order of ID.
	Nodes []Registration
	// Draining lists the IDs of the memory nodes that are leaving or have left.
	Draining []string
	// Barrier grows each time that a member asks all to refresh.
	Barrier int64
}

// Registration announces a running memory node.
type Registration struct {
	// Addr is the address of its control port.
	Addr string `json:"addr"`
	// Info is the node's description as of its start.
	Info control.Info `json:"info"`
}

// Member is what a compute node says of itself.
type Member struct {
	ID      string `json:"id"`
	Host    string `json:"host"`
	PID     int    `json:"pid"`
	Workers int    `json:"workers"`
	// Floor promises that the member will never again answer from an epoch below it.
	Floor uint64 `json:"floor,omitempty"`
	// Refreshed is the latest barrier that the member has passed.
	Refreshed int64 `json:"refreshed,omitempty"`
	// Unreachable lists the IDs of the memory nodes that it cannot use.
	Unreachable []string `json:"unreachable,omitempty"`
	// Newcomer is set until it has first been attached.
	Newcomer bool `json:"newcomer,omitempty"`

	// Alive is set while its lease lasts. A member that is not alive answers nothing, but may not be fenced yet.
	Alive bool `json:"-"`
	// Revision is the store's version of this record.
	Revision int64 `json:"-"`
}

// View reads the state and the membership. The caller must not change the state.
func (c *Cluster) View(ctx context.Context) (*View, error) {
	pairs, err := c.backend.snapshot(ctx)
	if err != nil {
		return nil, fmt.Errorf("read cluster state: %w", err)
	}
	view := new(View)
	var alive []string
	for _, p := range pairs {
		kind, id, _ := strings.Cut(p.key, "/")
		switch {
		case p.key == stateKey:
			if view.State, err = c.decode(p); err != nil {
				return nil, err
			}
		case p.key == barrierKey:
			view.Barrier = p.revision
		case kind+"/" == aliveKey:
			alive = append(alive, id)
		case kind+"/" == drainingKey:
			view.Draining = append(view.Draining, id)
		case kind+"/" == membersKey:
			view.Members = append(view.Members, Member{Revision: p.revision})
			err = json.Unmarshal(p.value, &view.Members[len(view.Members)-1])
		case kind+"/" == nodesKey:
			view.Nodes = append(view.Nodes, Registration{})
			err = json.Unmarshal(p.value, &view.Nodes[len(view.Nodes)-1])
		}
		if err != nil {
			return nil, fmt.Errorf("%w: key %q: %w", ErrFormat, p.key, err)
		}
	}
	for i := range view.Members {
		view.Members[i].Alive = slices.Contains(alive, view.Members[i].ID)
	}
	return view, nil
}

func (c *Cluster) decode(p pair) (*State, error) {
	if s := c.latest.Load(); s != nil && s.Revision == p.revision {
		return s, nil
	}
	s, err := Decode(p.value)
	if err != nil {
		return nil, err
	}
	s.Revision = p.revision
	c.latest.Store(s)
	return s, nil
}

// Swap stores s if the stored state still has s.Revision, and sets the new revision in s.
// Otherwise it returns ErrConflict. After any other error, s may have been stored.
func (c *Cluster) Swap(ctx context.Context, s *State) error {
	data, err := s.Encode()
	if err != nil {
		return err
	}
	revision, err := c.backend.swap(ctx, stateKey, data, s.Revision)
	if err != nil {
		return fmt.Errorf("store cluster state: %w", err)
	}
	s.Revision = revision
	return nil
}

// Watch calls changed, which must not block, soon after each change. It returns when ctx ends.
func (c *Cluster) Watch(ctx context.Context, changed func()) { c.backend.watch(ctx, changed) }

// Close releases the handle.
func (c *Cluster) Close() error { return c.backend.close() }
