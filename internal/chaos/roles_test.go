package chaos

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/resp"
	"github.com/hdtx/hdtx/memnode"
)

// specVariable holds a spec, and makes the test binary act as a node.
const specVariable = "HDTX_TEST_CHAOS_NODE"

// A node prints lines that start with these words.
const (
	newsAddr   = "addr"
	newsRegion = "region"
	newsCommit = "commit"
)

type role string

const (
	memoryRole  role = "memory"
	computeRole role = "compute"
	serveRole   role = "serve"
)

// spec tells a process what to be.
type spec struct {
	Role role
	// Run names this run of the process, and is unique in the test.
	Run string
	// Store says how to reach the cluster. A memory node uses only its Etcd.
	Store compute.Options
	// Pace is the longest that a compute node's client rests between transactions.
	Pace time.Duration

	Node   memnode.Options
	Listen memnode.ListenOptions
	// Advertise is the address that a memory node registers, if not its own.
	Advertise string
}

func TestMain(m *testing.M) {
	text := os.Getenv(specVariable)
	if text == "" {
		os.Exit(m.Run())
	}
	var s spec
	check(json.Unmarshal([]byte(text), &s))
	log := must(zap.NewDevelopment(zap.IncreaseLevel(zap.InfoLevel), zap.AddStacktrace(zap.PanicLevel), zap.WithCaller(false))).Named(s.Run)
	s.Store.Logger, s.Node.Logger = log, log
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	run := map[role]func(context.Context) error{memoryRole: s.runMemory, computeRole: s.runCompute, serveRole: s.runServe}[s.Role]
	if err := run(ctx); err != nil && !errors.Is(err, context.Canceled) {
		log.Fatal("failed", zap.Error(err))
	}
}

func (s *spec) runMemory(ctx context.Context) error {
	node := must(memnode.Open(s.Node))
	fmt.Println(newsRegion, node.Info().ID)
	check(node.Listen(s.Listen))
	fmt.Println(newsAddr, node.Addr())
	registration := cluster.Registration{Addr: s.Advertise, Info: node.Info()}
	if s.Advertise == "" {
		registration.Addr = node.Addr()
	}
	ctx, cancel := context.WithCancel(ctx)
	go func() {
		<-node.Done()
		cancel()
	}()
	err := must(cluster.Connect(cluster.Etcd{Endpoints: s.Store.Etcd})).Register(ctx, registration, s.Node.Logger)
	return errors.Join(err, node.Close())
}

// persist repeats what a service manager would, since the cluster may be down.
func persist[T any](ctx context.Context, log *zap.Logger, attempt func() (T, error)) (T, error) {
	for {
		result, err := attempt()
		if err == nil {
			return result, nil
		} else if ctx.Err() != nil {
			return result, ctx.Err()
		}
		log.Warn("cannot start yet", zap.Error(err))
		time.Sleep(100 * time.Millisecond)
	}
}

func (s *spec) open(ctx context.Context) (*compute.DB, error) {
	return persist(ctx, s.Store.Logger, func() (*compute.DB, error) { return compute.Open(ctx, s.Store) })
}

func (s *spec) runCompute(ctx context.Context) error {
	db, err := s.open(ctx)
	if err != nil {
		return err
	}
	table, err := persist(ctx, s.Store.Logger, func() (*compute.Table, error) { return db.CreateTableIfNotExists(ctx, tableName) })
	if err != nil {
		return errors.Join(err, db.Close())
	}
	recorder := createRecorder(".", s.Run)
	var clients sync.WaitGroup
	for i := range clientsPerNode {
		c := goClient{newActor(recorder, fmt.Sprint(s.Run, ".", i)), db, table}
		clients.Go(func() { c.run(ctx, s.Pace, c.transact, func() { fmt.Println(newsCommit) }) })
	}
	<-ctx.Done()
	err = db.Close()
	clients.Wait()
	return errors.Join(err, recorder.Close())
}

func (s *spec) runServe(ctx context.Context) error {
	db, err := s.open(ctx)
	if err != nil {
		return err
	}
	for {
		server, ready := must(resp.Listen(resp.Config{Address: "127.0.0.1:0", Logger: s.Store.Logger})), false
		err := server.Serve(ctx, db, func() {
			ready = true
			fmt.Println(newsAddr, server.Addr())
		})
		server.Close()
		if ready || !errors.Is(err, compute.ErrUnavailable) && !errors.Is(err, compute.ErrUnknownOutcome) {
			return errors.Join(err, db.Close())
		}
		s.Store.Logger.Warn("cannot start yet", zap.Error(err))
		time.Sleep(100 * time.Millisecond)
	}
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
