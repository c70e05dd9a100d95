package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/hdtx/hdtx/compute"
)

// soakLoad is a light, paced mix. Its live data is bounded, but many of its keys and connections are new.
type soakLoad struct {
	redis    string
	options  compute.Options
	requests atomic.Int64
}

const soakKeys = 500

func soakKey(r *rand.Rand, kind string) string { return fmt.Sprint(kind, ":", r.IntN(soakKeys)) }

func (l *soakLoad) start(ctx context.Context, t *testing.T, clients *sync.WaitGroup) {
	client := redis.NewClient(&redis.Options{Addr: l.redis, ReadTimeout: time.Minute, MaxRetries: -1, ConnMaxLifetime: 5 * time.Second})
	t.Cleanup(func() { _ = client.Close() })
	var seed uint64
	every := func(interval time.Duration, step func(*rand.Rand) error) {
		seed++
		r := rand.New(rand.NewPCG(seed, 0))
		clients.Go(func() {
			for ticks := time.Tick(interval); ctx.Err() == nil; <-ticks {
				if err := step(r); err != nil && ctx.Err() == nil {
					t.Error(err)
					return
				}
			}
		})
	}
	for range 2 {
		every(50*time.Millisecond, func(r *rand.Rand) error { return l.pipeline(ctx, client, r) })
	}
	every(100*time.Millisecond, func(r *rand.Rand) error { return l.transfer(ctx, client, r) })
	every(100*time.Millisecond, l.leaveAbruptly)
	every(time.Second, func(r *rand.Rand) error { return l.useGoAPI(ctx, r) })
}

func (l *soakLoad) pipeline(ctx context.Context, client *redis.Client, r *rand.Rand) error {
	value := strings.Repeat("v", 1<<r.IntN(11))
	replies, _ := client.Pipelined(ctx, func(p redis.Pipeliner) error { // Each reply has its error.
		for range 5 {
			p.Set(ctx, fmt.Sprint("fresh:", r.Uint64()), value[:min(len(value), 64)], time.Duration(1+r.IntN(2000))*time.Millisecond)
		}
		p.Set(ctx, soakKey(r, "string"), value, 0)
		p.MGet(ctx, soakKey(r, "string"), soakKey(r, "string"), fmt.Sprint("absent:", r.Uint64()))
		p.Del(ctx, soakKey(r, "string"))
		p.Incr(ctx, soakKey(r, "counter"))
		hash := fmt.Sprint("hash:", r.IntN(8))
		p.HSet(ctx, hash, soakKey(r, "field"), value)
		p.ExpireNX(ctx, hash, 10*time.Second)
		p.HGetAll(ctx, hash)
		p.Scan(ctx, 0, "counter:*", 10)
		return nil
	})
	l.requests.Add(int64(len(replies)))
	for _, reply := range replies {
		if reply.Err() != nil {
			return fmt.Errorf("%s: %w", reply.Name(), reply.Err())
		}
	}
	return nil
}

func (l *soakLoad) transfer(ctx context.Context, client *redis.Client, r *rand.Rand) error {
	from, to := soakKey(r, "counter"), soakKey(r, "counter")
	l.requests.Add(1)
	err := client.Watch(ctx, func(tx *redis.Tx) error {
		_, err := tx.TxPipelined(ctx, func(p redis.Pipeliner) error {
			return errors.Join(p.Decr(ctx, from).Err(), p.Incr(ctx, to).Err())
		})
		return err
	}, from, to)
	if errors.Is(err, redis.TxFailedErr) {
		return nil
	}
	return err
}

// leaveAbruptly hangs up with watches, an open MULTI, unread replies and part of a request.
func (l *soakLoad) leaveAbruptly(r *rand.Rand) error {
	conn, err := net.Dial("tcp", l.redis)
	if err != nil {
		return err
	}
	request := fmt.Sprintf("watch %s\r\nget %s\r\nmulti\r\nset k v\r\n*2\r\n$3\r\nget\r\n", soakKey(r, "counter"), soakKey(r, "string"))
	_, err = conn.Write([]byte(request[:r.IntN(len(request)+1)]))
	return errors.Join(err, conn.Close())
}

// useGoAPI joins the cluster, writes the port's own keys for a few seconds, and leaves.
func (l *soakLoad) useGoAPI(ctx context.Context, r *rand.Rand) error {
	db, err := compute.Open(ctx, l.options)
	if err != nil {
		return err
	}
	table, err := db.CreateTableIfNotExists(ctx, "redis")
	for n := 0; n < 200 && err == nil; n++ {
		time.Sleep(50 * time.Millisecond)
		l.requests.Add(1)
		key := []byte(soakKey(r, "string"))
		err = db.Update(ctx, func(tx *compute.Tx) error { return tx.Put(table, key, []byte("\x10from Go")) })
	}
	return errors.Join(err, db.Close())
}
