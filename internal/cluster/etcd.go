package cluster

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
)

// DefaultPrefix starts a cluster's keys unless another is given.
const DefaultPrefix = "/hdtx"

// ErrNoAnswer means that a request to etcd timed out.
var ErrNoAnswer = errors.New("does not answer")

const (
	dialTimeout    = 5 * time.Second
	requestTimeout = 5 * time.Second
	maxRedialDelay = time.Second
	rewatchDelay   = 200 * time.Millisecond
	// etcd drops a client that pings more often than every 5s, and gRPC sends none within 10s.
	pingInterval = 10 * time.Second
)

// Etcd says how to reach etcd.
type Etcd struct {
	Endpoints []string
	// Prefix starts the cluster's keys, so that clusters can share an etcd.
	Prefix         string
	TLS            *tls.Config
	User, Password string
}

type etcdBackend struct {
	client    *clientv3.Client
	prefix    string
	endpoints string
}

// Connect returns a handle on a cluster in etcd. It waits for etcd only if there are credentials to check.
func Connect(config Etcd) (*Cluster, error) {
	redial := backoff.DefaultConfig
	redial.BaseDelay, redial.MaxDelay = maxRedialDelay/10, maxRedialDelay
	settings := clientv3.Config{
		Endpoints: config.Endpoints, TLS: config.TLS, Username: config.User, Password: config.Password,
		DialKeepAliveTime: pingInterval, DialKeepAliveTimeout: requestTimeout, Logger: zap.NewNop(),
		DialOptions: []grpc.DialOption{grpc.WithConnectParams(grpc.ConnectParams{Backoff: redial, MinConnectTimeout: dialTimeout})},
	}
	if config.User != "" {
		settings.DialTimeout = dialTimeout
	}
	b := &etcdBackend{prefix: strings.TrimSuffix(cmp.Or(config.Prefix, DefaultPrefix), "/") + "/", endpoints: strings.Join(config.Endpoints, ",")}
	var err error
	if b.client, err = clientv3.New(settings); err != nil {
		return nil, b.named(err)
	}
	return &Cluster{backend: b}, nil
}

func (b *etcdBackend) named(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, rpctypes.ErrLeaseNotFound):
		return ErrLeaseLost
	case errors.Is(err, context.DeadlineExceeded):
		return fmt.Errorf("etcd at %s %w: %w", b.endpoints, ErrNoAnswer, err)
	}
	return fmt.Errorf("etcd at %s: %w", b.endpoints, err)
}

func (b *etcdBackend) do(ctx context.Context, op clientv3.Op) (clientv3.OpResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	response, err := b.client.Do(ctx, op)
	return response, b.named(err)
}

func (b *etcdBackend) snapshot(ctx context.Context) ([]pair, error) {
	response, err := b.do(ctx, clientv3.OpGet(b.prefix, clientv3.WithPrefix()))
	if err != nil {
		return nil, err
	}
	var pairs []pair
	for _, kv := range response.Get().Kvs {
		pairs = append(pairs, pair{string(kv.Key[len(b.prefix):]), kv.Value, kv.ModRevision})
	}
	return pairs, nil
}

func (b *etcdBackend) get(ctx context.Context, key string) ([]byte, error) {
	response, err := b.do(ctx, clientv3.OpGet(b.prefix+key))
	if err != nil || len(response.Get().Kvs) == 0 {
		return nil, err
	}
	return response.Get().Kvs[0].Value, nil
}

func (b *etcdBackend) put(ctx context.Context, key string, value []byte, lease int64) (int64, error) {
	response, err := b.do(ctx, clientv3.OpPut(b.prefix+key, string(value), clientv3.WithLease(clientv3.LeaseID(lease))))
	if err != nil {
		return 0, err
	}
	return response.Put().Header.Revision, nil
}

func (b *etcdBackend) swap(ctx context.Context, key string, value []byte, old int64) (int64, error) {
	key = b.prefix + key
	then := clientv3.OpPut(key, string(value))
	if value == nil {
		then = clientv3.OpDelete(key)
	}
	unchanged := clientv3.Compare(clientv3.ModRevision(key), "=", old)
	response, err := b.do(ctx, clientv3.OpTxn([]clientv3.Cmp{unchanged}, []clientv3.Op{then}, nil))
	if err != nil {
		return 0, err
	}
	if !response.Txn().Succeeded {
		return 0, ErrConflict
	}
	return response.Txn().Header.Revision, nil
}

func (b *etcdBackend) remove(ctx context.Context, key string) error {
	_, err := b.do(ctx, clientv3.OpDelete(b.prefix+key))
	return err
}

func (b *etcdBackend) watch(ctx context.Context, changed func()) {
	for ctx.Err() == nil {
		// The notice of creation stands for whatever changed before the watch began.
		watching, cancel := context.WithCancel(clientv3.WithRequireLeader(ctx))
		for range b.client.Watch(watching, b.prefix, clientv3.WithPrefix(), clientv3.WithCreatedNotify()) {
			changed()
		}
		cancel()
		select {
		case <-time.After(rewatchDelay):
		case <-ctx.Done():
		}
	}
}

func (b *etcdBackend) grant(ctx context.Context, ttl time.Duration) (int64, time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	response, err := b.client.Grant(ctx, int64((ttl+time.Second-1)/time.Second))
	if err != nil {
		return 0, 0, b.named(err)
	}
	return int64(response.ID), time.Duration(response.TTL) * time.Second, nil
}

func (b *etcdBackend) renew(ctx context.Context, lease int64) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	response, err := b.client.KeepAliveOnce(ctx, clientv3.LeaseID(lease))
	if err != nil {
		return 0, b.named(err)
	}
	return time.Duration(response.TTL) * time.Second, nil
}

func (b *etcdBackend) revoke(ctx context.Context, lease int64) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	_, err := b.client.Revoke(ctx, clientv3.LeaseID(lease))
	return b.named(err)
}

func (b *etcdBackend) close() error { return b.client.Close() }
