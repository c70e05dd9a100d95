package recovery

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"testing"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/fabric/local"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/persist"
	"github.com/hdtx/hdtx/internal/placement"
	"github.com/hdtx/hdtx/internal/redo"
	"github.com/hdtx/hdtx/memnode"
)

// The rig has four memory nodes and three partitions, with one object in each.
const (
	a layout.Addr = 0<<20 + 64 // on nodes 0 and 1
	b layout.Addr = 1<<20 + 64 // on nodes 1 and 2
	c layout.Addr = 2<<20 + 64 // on nodes 2 and 3

	rigNodes = 4
)

var errKilled = errors.New("the recoverer was killed")

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

// rig runs the epoch change on memory nodes in this process, over rings that a test writes.
type rig struct {
	t        *testing.T
	options  [rigNodes]memnode.Options
	nodes    [rigNodes]*memnode.Node
	store    *cluster.Cluster
	sessions uint64
	fuse     int // the step at which the next recoverer dies; zero is never
	awaited  int
}

func newRig(t *testing.T, durability persist.Durability) *rig {
	r := &rig{t: t, store: cluster.InMemory()}
	config := &placement.Config{Seed: 7, Replicas: 2, PartitionSize: 1 << 20}
	for n := range r.nodes {
		r.options[n] = memnode.Options{Size: layout.MinData, Durability: durability}
		if durability == persist.Disk {
			r.options[n].Dir = t.TempDir()
		}
		r.nodes[n] = must(memnode.Open(r.options[n]))
		t.Cleanup(func() { check(r.nodes[n].Close()) })
		config.Nodes = append(config.Nodes, r.node(n))
	}
	for p := range 3 {
		config.Partitions = append(config.Partitions, placement.Partition{Copies: []placement.Copy{{Node: p, Frame: p}, {Node: p + 1, Frame: p}}})
	}
	check(r.store.Swap(t.Context(), &cluster.State{Fabric: "local", Durability: durability, Config: config, Usable: 3}))
	r.recover(0, 1, 2, 3)
	return r
}

func (r *rig) node(n int) placement.Node {
	info := r.nodes[n].Info()
	return placement.Node{ID: info.ID, Addr: strconv.Itoa(n), Region: info.Region}
}

func (r *rig) state() *cluster.State { return must(r.store.View(r.t.Context())).State }

func (r *rig) endpoint() fabric.Endpoint {
	return local.NewEndpoint(local.Options{Hosts: func(addr string) (fabric.Host, error) {
		return r.nodes[must(strconv.Atoi(addr))].Host(), nil
	}})
}

// restart drops what a disk node has not synced.
func (r *rig) restart(n int) {
	r.nodes[n].Kill()
	r.nodes[n] = must(memnode.Open(r.options[n]))
}

func (r *rig) changeTo(up ...int) (change placement.Change) {
	for _, n := range up {
		change.Up = append(change.Up, r.node(n))
	}
	return change
}

func (r *rig) recover(up ...int) *cluster.State { return must(r.run(r.changeTo(up...))) }

// rebuild gives every partition its missing copies, on the nodes that are up.
func (r *rig) rebuild(up ...int) {
	change := r.changeTo(up...)
	change.Rearrange = true
	config := must(r.run(change)).Config
	change.Rearrange = false
	for index, p := range config.Partitions {
		if of, ok := p.Building(); ok {
			copy(r.frame(config, of), r.frame(config, p.Copies[0]))
			change.Filled = append(change.Filled, index)
		}
	}
	must(r.run(change))
}

func (r *rig) frame(config *placement.Config, of placement.Copy) []byte {
	return r.nodes[of.Node].Host().Region()[config.Offset(of):][:config.PartitionSize]
}

func (r *rig) run(change placement.Change) (*cluster.State, error) {
	begun, err := Begin(r.t.Context(), r.store, r.state(), "rig", change)
	if err != nil {
		return nil, err
	}
	return r.finish(begun)
}

func (r *rig) finish(begun *cluster.State) (*cluster.State, error) {
	f := &fuse{left: r.fuse}
	r.fuse = 0
	recoverer := Recoverer{
		Store: fusedStore{r.store, f}, Endpoint: fusedEndpoint{r.endpoint(), f},
		AwaitStopped: func(context.Context, *cluster.State, func(string) bool) error { r.awaited++; return nil },
	}
	for _, node := range r.nodes {
		conn := node.Connect()
		defer func() { check(conn.Close()) }()
		recoverer.Nodes = append(recoverer.Nodes, fusedNode{conn, f})
	}
	defer func() { check(recoverer.Endpoint.Close()) }()
	return recoverer.Recover(r.t.Context(), begun)
}

// fuse lets so many steps through, and then none.
type fuse struct {
	left  int
	blown bool
}

func (f *fuse) step() error {
	f.left--
	if f.blown = f.blown || f.left == 0; f.blown {
		return errKilled
	}
	return nil
}

type fusedStore struct {
	Store
	*fuse
}

func (s fusedStore) Swap(ctx context.Context, state *cluster.State) error {
	if err := s.step(); err != nil {
		return err
	}
	return s.Store.Swap(ctx, state)
}

type fusedNode struct {
	control.Node
	*fuse
}

func (n fusedNode) Fence(ctx context.Context, epoch uint64) (control.Info, error) {
	if err := n.step(); err != nil {
		return control.Info{}, err
	}
	return n.Node.Fence(ctx, epoch)
}

func (n fusedNode) FreeRings(ctx context.Context, epoch uint64, keep []int) error {
	if err := n.step(); err != nil {
		return err
	}
	return n.Node.FreeRings(ctx, epoch, keep)
}

type fusedEndpoint struct {
	fabric.Endpoint
	*fuse
}

func (e fusedEndpoint) Connect(ctx context.Context, addr string, token fabric.Token) (fabric.Conn, error) {
	conn, err := e.Endpoint.Connect(ctx, addr, token)
	return fusedConn{conn, e.fuse}, err
}

type fusedConn struct {
	fabric.Conn
	*fuse
}

// Post counts each Write and Send as a step.
func (c fusedConn) Post(batch []fabric.Request) {
	for i, request := range batch {
		if c.blown || request.Op != fabric.Read && c.step() != nil {
			batch = batch[:i]
			break
		}
	}
	if len(batch) > 0 {
		c.Conn.Post(batch)
	}
}

func (c fusedConn) Progress() fabric.Progress {
	if c.blown {
		return fabric.Progress{Err: errKilled}
	}
	return c.Conn.Progress()
}

// stamps maps objects to their stamps.
type stamps map[layout.Addr]uint64

func (r *rig) image(at layout.Addr, stamp uint64) layout.Object {
	image := make(layout.Object, layout.HeaderSize+8)
	layout.Seed(7).Seal(at, image, stamp, 0)
	return image
}

// expect checks every current copy that is up.
func (r *rig) expect(want stamps) {
	r.t.Helper()
	config := r.state().Config
	for at, stamp := range want {
		partition, offset := config.PartitionOf(at)
		if !config.Available(partition) {
			r.t.Errorf("object %#x is unavailable", at)
			continue
		}
		for _, of := range config.Partitions[partition].Copies {
			if got := layout.Object(r.frame(config, of)[offset:]).Version().Stamp(); got != stamp {
				r.t.Errorf("object %#x on node %d has stamp %d, want %d", at, of.Node, got, stamp)
			}
		}
	}
}

func (r *rig) expectSettled() {
	r.t.Helper()
	state := r.state()
	if len(state.Unsettled)+len(state.Config.Held)+len(state.Config.Pinned) > 0 || state.Config.OverflowHeld {
		r.t.Errorf("still unsettled: %+v", state.Unsettled)
	}
	for n := range nodesOf(state.Config.Up()) {
		if rings := r.nodes[n].Info().Rings; len(rings) > 0 {
			r.t.Errorf("node %d keeps rings %v", n, rings)
		}
	}
}

// worker writes rings as a real one would, and can stop anywhere.
type worker struct {
	*rig
	fcp.Attachment
	wire     *wire
	heads    [rigNodes]redo.Position
	sequence uint32
}

func (r *rig) worker() *worker {
	var access Access
	for _, node := range r.nodes {
		access.Nodes = append(access.Nodes, node.Connect())
	}
	endpoint := r.endpoint()
	r.t.Cleanup(func() { check(endpoint.Close()) })
	w := &worker{rig: r}
	w.Attachment = must(Attach(r.t.Context(), r.state(), access, []fabric.Endpoint{endpoint}, func() uint64 { r.sessions++; return r.sessions }))[0]
	w.wire = must(newWire(r.t.Context(), w.Config, endpoint, w.Links))
	header := make([]byte, redo.RingHeaderSize)
	redo.Header{Epoch: w.Config.Epoch, Session: w.Session}.Put(header)
	for n := range nodesOf(w.Config.Up()) {
		w.put(n, w.ring(n), header)
	}
	return w
}

// stopSyncing makes later writes visible but not durable.
func (w *worker) stopSyncing() {
	for n := range w.wire.lanes {
		w.wire.lanes[n].Sync = false
	}
}

func (w *worker) ring(n int) uint64 { return w.Config.Nodes[n].Region.Ring(w.Links[n].Ring) }

func (w *worker) put(n int, offset uint64, data []byte) {
	w.wire.write(n, offset, data)
	check(w.wire.flush())
}

// logged is an entry that a worker has written.
type logged struct {
	*worker
	redo.Entry
	positions [rigNodes]redo.Position
}

// log writes an entry to its participants, except the given ones.
func (w *worker) log(reads, writes stamps, except ...int) *logged {
	return w.logAs(false, reads, writes, except...)
}

func (w *worker) logAs(overflow bool, reads, writes stamps, except ...int) *logged {
	w.sequence++
	e := &logged{worker: w, Entry: redo.Entry{Sequence: w.sequence, ReadCount: len(reads), Overflow: overflow}}
	for at, stamp := range reads {
		e.Body = redo.AppendRead(e.Body, at, stamp)
		e.involve(at)
	}
	for at, stamp := range writes {
		e.Body = redo.AppendWrite(e.Body, at, w.image(at, stamp))
		e.involve(at)
	}
	e.BodySize = len(e.Body)
	for n := range nodesOf(e.Participants) {
		if slices.Contains(except, n) {
			continue
		}
		if offset, _ := w.Config.Nodes[n].Region.Overflow(); overflow {
			w.put(n, offset, e.Body)
		}
		e.Position, e.positions[n] = w.heads[n], w.heads[n]
		w.heads[n] += redo.Position(e.Size())
		encoded := make([]byte, e.Size())
		e.Put(encoded, e.Digest(w.Session))
		w.put(n, w.ring(n)+e.Position.Offset(), encoded)
	}
	return e
}

func (e *logged) involve(at layout.Addr) {
	partition, _ := e.Config.PartitionOf(at)
	for _, of := range e.Config.Partitions[partition].Copies {
		e.Participants |= 1 << of.Node
	}
}

// finish applies the entry on the given nodes, or on all, and marks it finished there.
func (e *logged) finish(nodes ...int) *logged {
	if len(nodes) == 0 {
		nodes = slices.Collect(nodesOf(e.Participants))
	}
	for _, n := range nodes {
		for at, image := range e.Writes() {
			partition, offset := e.Config.PartitionOf(at)
			if of, ok := e.Config.Partitions[partition].On(n); ok {
				e.put(n, e.Config.Offset(of)+offset, image)
			}
		}
		header := make([]byte, redo.RingHeaderSize)
		redo.Header{Epoch: e.Config.Epoch, Session: e.Session, Mark: redo.Mark{Finished: e.Sequence}}.Put(header)
		e.put(n, e.ring(n), header)
	}
	return e
}

func (e *logged) void(n int) *logged {
	e.put(n, e.ring(n)+e.positions[n].Offset(), []byte{byte(redo.Void)})
	return e
}

// has checks the verdict that the entry's worker would learn.
func (e *logged) has(want fcp.Verdict) {
	e.t.Helper()
	if got := e.verdict(); got != want {
		names := []string{"unknown", "committed", "aborted"}
		e.t.Errorf("%s is %s, want %s", fmt.Sprintf("entry %d of session %d", e.Sequence, e.Session), names[got], names[want])
	}
}

func (e *logged) verdict() fcp.Verdict {
	return Verdicts(e.state())(e.Config.Epoch, e.Session, e.Sequence, e.Participants)
}
