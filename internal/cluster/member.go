package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"time"
)

// ErrLeaseLost means that a lease has run out. The holder must take a new one.
var ErrLeaseLost = errors.New("etcd lease has expired")

// Lease keeps a key stored for as long as it is renewed.
type Lease struct {
	backend backend
	id      int64
	// Until is when the lease may end, or zero if it does not.
	Until time.Time
}

// lease stores a key under a new lease.
func (c *Cluster) lease(ctx context.Context, key string, value []byte, ttl time.Duration) (*Lease, error) {
	asked := time.Now()
	id, granted, err := c.backend.grant(ctx, ttl)
	if err != nil {
		return nil, err
	}
	if _, err := c.backend.put(ctx, key, value, id); err != nil {
		return nil, err
	}
	l := &Lease{backend: c.backend, id: id}
	l.extend(asked, granted)
	return l, nil
}

// extend counts from before the request was sent, and gives up a twentieth for clocks that run at different rates.
func (l *Lease) extend(asked time.Time, ttl time.Duration) {
	if ttl > 0 {
		l.Until = asked.Add(ttl - ttl/20)
	}
}

// Renew moves Until on, or returns ErrLeaseLost or a passing error.
func (l *Lease) Renew(ctx context.Context) error {
	asked := time.Now()
	ttl, err := l.backend.renew(ctx, l.id)
	if err == nil {
		l.extend(asked, ttl)
	}
	return err
}

// Revoke ends the lease now.
func (l *Lease) Revoke(ctx context.Context) error { return l.backend.revoke(ctx, l.id) }

// Enroll makes a member alive. Its record must be published afterwards, since it may have been forgotten.
func (c *Cluster) Enroll(ctx context.Context, id string, ttl time.Duration) (*Lease, error) {
	return c.lease(ctx, aliveKey+id, []byte{}, ttl)
}

// Publish stores a member's record.
func (c *Cluster) Publish(ctx context.Context, m Member) error {
	data, err := json.Marshal(m)
	if err != nil {
		return err
	}
	_, err = c.backend.put(ctx, membersKey+m.ID, data, 0)
	return err
}

// Withdraw removes the record of a member that has detached.
func (c *Cluster) Withdraw(ctx context.Context, id string) error {
	return c.backend.remove(ctx, membersKey+id)
}

// Forget removes the record of a member that has been fenced past its lease, unless it has published another since.
func (c *Cluster) Forget(ctx context.Context, m Member) error {
	if _, err := c.backend.swap(ctx, membersKey+m.ID, nil, m.Revision); !errors.Is(err, ErrConflict) {
		return err
	}
	return nil
}

// RaiseBarrier asks every member to refresh, and returns the number that they will report.
func (c *Cluster) RaiseBarrier(ctx context.Context) (int64, error) {
	return c.backend.put(ctx, barrierKey, []byte{}, 0)
}
