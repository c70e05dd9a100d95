package chaos

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/history"
	"github.com/hdtx/hdtx/internal/resp/keyspace"
)

// All clients share one table. They replace registers with values that name their writer,
// add keys of their own, and increment counters; which is what [history.CheckLong] can judge.
const (
	tableName      = keyspace.TableName
	stringTag      = "\x10"
	clientsPerNode = 3
	hotRegisters   = 6
	registers      = 400
	counters       = 2
	// unseen stands for the result of an INCR that gave no answer.
	unseen = "?"
)

func createRecorder(dir, name string) *history.Recorder {
	return must(history.Create(filepath.Join(dir, name+".history")))
}

// actor is what clients of both kinds share.
type actor struct {
	recorder *history.Recorder
	name     string
	made     int
}

func newActor(recorder *history.Recorder, name string) *actor {
	return &actor{recorder: recorder, name: name}
}

// run calls transact until ctx ends, and committed whenever that has written something.
func (a *actor) run(ctx context.Context, pace time.Duration, transact func(context.Context) (wrote bool), committed func()) {
	for ctx.Err() == nil {
		if transact(ctx) {
			committed()
		}
		time.Sleep(rand.N(pace + 1))
	}
}

func (a *actor) unique() string {
	a.made++
	return fmt.Sprint(a.name, "-", a.made)
}

// fresh returns a new value. Their sizes vary, so that records move.
func (a *actor) fresh() string {
	padding := 0
	if rand.N(4) == 0 {
		padding = rand.N(1 << rand.N(14))
	}
	return pad(a.unique(), padding)
}

func pad(name string, padding int) string {
	return name + "+" + strconv.Itoa(padding) + "+" + strings.Repeat(name, padding/len(name))
}

// brief is a value as the history has it: without its padding, if that is intact.
func brief(value string) string {
	if parts := strings.Split(value, "+"); len(parts) == 3 && parts[0] != "" {
		if padding, err := strconv.Atoi(parts[1]); err == nil && pad(parts[0], padding) == value {
			return parts[0]
		}
	}
	return value
}

func someRegister() string {
	if rand.N(2) == 0 {
		return fmt.Sprint("r", rand.N(hotRegisters))
	}
	return fmt.Sprint("r", rand.N(registers))
}

func someCounter() string { return fmt.Sprint("c", rand.N(counters)) }

// keysToRead returns from two to four keys, of which the first two are registers.
func keysToRead() []string {
	return []string{someRegister(), someRegister(), someCounter(), someRegister()}[:2+rand.N(3)]
}

type goClient struct {
	*actor
	db    *compute.DB
	table *compute.Table
}

var errChangedMind = errors.New("rolled back by its caller")

// transact runs a random transaction through Update, View or Submit.
func (c goClient) transact(ctx context.Context) (wrote bool) {
	keys, writes := keysToRead(), rand.N(3)
	if writes > 0 && rand.N(4) == 0 {
		keys[0] = "k" + c.unique()
	}
	if rand.N(8) == 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, rand.N(50*time.Millisecond))
		defer cancel()
	}
	var verdict error
	if rand.N(20) == 0 {
		verdict = errChangedMind
	}
	call := func(body func(*compute.Tx) error) error { return c.db.Update(ctx, body) }
	if rand.N(2) == 0 {
		call = func(body func(*compute.Tx) error) error { return c.submit(ctx, keys, writes, body) }
	} else if writes == 0 {
		call = func(body func(*compute.Tx) error) error { return c.db.View(ctx, body) }
	}
	return c.record(call, keys, writes, verdict) == nil && writes > 0
}

func (c goClient) submit(ctx context.Context, keys []string, writes int, body func(*compute.Tx) error) error {
	done := make(chan error, 1)
	job := &compute.Job{ReadOnly: writes == 0, Run: body, Done: func(err error) { done <- err }}
	for i, key := range keys {
		job.Keys = append(job.Keys, compute.Key{Table: c.table, Key: []byte(key), Write: i < writes})
	}
	c.db.Submit(ctx, job)
	return <-done
}

// update reads the keys and replaces the first so many.
func (c goClient) update(ctx context.Context, keys []string, writes int) error {
	return c.record(func(body func(*compute.Tx) error) error { return c.db.Update(ctx, body) }, keys, writes, nil)
}

// record gives each run of the body its own values and its own record, so a repeated run must have left nothing.
func (c goClient) record(call func(func(*compute.Tx) error) error, keys []string, writes int, verdict error) error {
	txn := c.recorder.Begin()
	err := call(func(tx *compute.Tx) error {
		if len(txn.Ops) > 0 {
			invoked := txn.Invoke
			c.recorder.End(txn, history.Aborted)
			txn = c.recorder.Begin()
			txn.Invoke = invoked
		}
		for _, key := range keys {
			value, err := tx.Get(c.table, []byte(key))
			if err != nil && !errors.Is(err, compute.ErrNotFound) {
				return err
			}
			txn.Get("", key, brief(strings.TrimPrefix(string(value), stringTag)), err == nil)
		}
		for _, key := range keys[:writes] {
			value := c.fresh()
			txn.Put("", key, brief(value))
			if err := tx.Put(c.table, []byte(key), []byte(stringTag+value)); err != nil {
				return err
			}
		}
		if writes > 0 {
			c.recorder.Prepare(txn)
		}
		return verdict
	})
	return c.end(txn, err)
}

// end records the outcome that an error stands for, and returns the error.
func (c goClient) end(txn *history.Txn, err error) error {
	switch {
	case err == nil:
		c.recorder.End(txn, history.Committed)
	case errors.Is(err, compute.ErrUnknownOutcome):
		c.recorder.End(txn, history.Unknown)
	case oneOf(err, errChangedMind, compute.ErrUnavailable, compute.ErrClosed, context.Canceled, context.DeadlineExceeded):
		c.recorder.End(txn, history.Aborted)
	default:
		panic(fmt.Errorf("no failure explains this error: %w", err))
	}
	return err
}

func oneOf(err error, targets ...error) bool {
	for _, target := range targets {
		if errors.Is(err, target) {
			return true
		}
	}
	return false
}

type redisClient struct {
	*actor
	conns *redis.Client
}

type silence struct{}

func (silence) Printf(context.Context, string, ...any) {}

func init() { redis.SetLogger(silence{}) }

// dialRedis returns a client that follows a serve node across restarts, and never sends a command twice.
func dialRedis(node *process, timeout time.Duration) *redis.Client {
	return redis.NewClient(&redis.Options{
		MaxRetries: -1, DialerRetries: 1, ReadTimeout: timeout, PoolSize: 1 << 16,
		Dialer: func(ctx context.Context, network, _ string) (net.Conn, error) {
			addr := node.addr.Load()
			if addr == nil {
				return nil, errors.New("the node is not serving")
			}
			return new(net.Dialer).DialContext(ctx, network, *addr)
		},
	})
}

func (c redisClient) transact(ctx context.Context) (wrote bool) {
	if c.conns.Ping(ctx).Err() != nil { // It spares the history the commands that cannot be sent.
		return false
	}
	txn := c.recorder.Begin()
	commands := []func(context.Context, *history.Txn) error{c.readMany, c.increment, c.readAndIncrement, c.watchAndReplace}
	choice := rand.N(len(commands))
	err := commands[choice](ctx, txn)
	outcome := history.Unknown
	var reply redis.Error
	switch {
	case err == nil:
		outcome = history.Committed
	case errors.Is(err, redis.TxFailedErr), redis.HasErrorPrefix(err, "UNAVAILABLE"):
		outcome = history.Aborted
	case errors.As(err, &reply) && !redis.HasErrorPrefix(err, "UNKNOWNOUTCOME"):
		panic(fmt.Errorf("no failure explains this reply: %w", err))
	}
	c.recorder.End(txn, outcome)
	return err == nil && choice > 0
}

func noteValues(txn *history.Txn, keys []string, reply *redis.SliceCmd) error {
	for i, item := range reply.Val() {
		value, found := item.(string)
		txn.Get("", keys[i], brief(value), found)
	}
	return reply.Err()
}

func noteIncrement(txn *history.Txn, key string, reply *redis.IntCmd) error {
	if reply.Err() != nil || reply.Val() == 0 {
		txn.Put("", key, unseen)
	} else {
		noteCount(txn, key, reply.Val())
	}
	return reply.Err()
}

func noteCount(txn *history.Txn, key string, count int64) {
	txn.Get("", key, strconv.FormatInt(count-1, 10), count > 1)
	txn.Put("", key, strconv.FormatInt(count, 10))
}

func (c redisClient) readMany(ctx context.Context, txn *history.Txn) error {
	keys := keysToRead()
	return noteValues(txn, keys, c.conns.MGet(ctx, keys...))
}

func (c redisClient) increment(ctx context.Context, txn *history.Txn) error {
	key := someCounter()
	return noteIncrement(txn, key, c.conns.Incr(ctx, key))
}

func (c redisClient) readAndIncrement(ctx context.Context, txn *history.Txn) error {
	keys, key := keysToRead()[:2], someCounter()
	multi := c.conns.TxPipeline()
	values, count := multi.MGet(ctx, keys...), multi.Incr(ctx, key)
	if _, err := multi.Exec(ctx); err != nil {
		txn.Put("", key, unseen)
		return err
	}
	return errors.Join(noteValues(txn, keys, values), noteIncrement(txn, key, count))
}

func (c redisClient) watchAndReplace(ctx context.Context, txn *history.Txn) error {
	keys := keysToRead()
	return c.conns.Watch(ctx, func(watch *redis.Tx) error {
		if err := noteValues(txn, keys, watch.MGet(ctx, keys...)); err != nil {
			return err
		}
		var pairs []any
		for _, key := range keys[:2] {
			value := c.fresh()
			txn.Put("", key, brief(value))
			pairs = append(pairs, key, value)
		}
		_, err := watch.TxPipelined(ctx, func(multi redis.Pipeliner) error { return multi.MSet(ctx, pairs...).Err() })
		return err
	}, keys...)
}
