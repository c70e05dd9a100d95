// Package recovery is the one path that a cluster takes after any failure, on a cold
// start, and to move data: the epoch change of docs/protocol.md.
//
// [Begin], [Recoverer.Recover] and [Attach] are plain blocking code. They start no
// goroutine, read no clock and use no randomness, so a simulator can run them and stop
// them anywhere. [Member] decides when to call them, for one compute node.
package recovery

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"math/bits"
	"slices"

	"go.uber.org/zap"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/cluster"
	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/persist"
	"github.com/hdtx/hdtx/internal/placement"
	"github.com/hdtx/hdtx/offload"
)

// recentEpochs is how many active epochs a worker can sleep through and still learn its verdicts.
const recentEpochs = 32

// Store holds the cluster's state. [cluster.Cluster] is one.
type Store interface {
	// Swap stores the state if its Revision is still the stored one, and sets the
	// new revision in it. Otherwise it returns [cluster.ErrConflict].
	Swap(ctx context.Context, state *cluster.State) error
}

// NodeError is the failure of a request to one memory node.
type NodeError struct {
	Node int // index in the configuration
	Addr string
	Err  error
}

func (e *NodeError) Error() string { return fmt.Sprintf("memory node %s: %v", e.Addr, e.Err) }
func (e *NodeError) Unwrap() error { return e.Err }

func nodeError(config *placement.Config, node int, err error) error {
	if err == nil {
		return nil
	}
	return &NodeError{node, config.Nodes[node].Addr, err}
}

// Access is a compute node's way to the memory nodes of one configuration.
type Access struct {
	// Nodes has a control connection at the index of each node that is up.
	Nodes []control.Node
	// Member is the ID under which Attach enters the compute node in each node's roster.
	Member string
	// Each calls fn for 0 to count-1, possibly in parallel, and returns the first
	// error once no call is running. Nil means one after another.
	Each func(count int, fn func(i int) error) error
	// Release is the mode that Attach asks each node for. Logger, if not nil, is told of each choice.
	Release offload.Mode
	Logger  *zap.Logger
}

func (a Access) each(count int, fn func(i int) error) error {
	if a.Each != nil {
		return a.Each(count, fn)
	}
	for i := range count {
		if err := fn(i); err != nil {
			return err
		}
	}
	return nil
}

// eachUp calls fn for every node that is up, and blames that node for its error.
func (a Access) eachUp(config *placement.Config, fn func(node int) error) error {
	up := slices.Collect(nodesOf(config.Up()))
	return a.each(len(up), func(i int) error { return nodeError(config, up[i], fn(up[i])) })
}

// nodesOf yields the node indexes in a mask, in ascending order.
func nodesOf(mask uint64) iter.Seq[int] {
	return func(yield func(int) bool) {
		for rest := mask; rest != 0 && yield(bits.TrailingZeros64(rest)); rest &= rest - 1 {
		}
	}
}

func has(mask uint64, node int) bool { return mask>>node&1 == 1 }

// witnesses returns the nodes that are up and have been members since an epoch. Only their rings count.
func witnesses(config *placement.Config, epoch uint64) (mask uint64) {
	for n := range nodesOf(config.Up()) {
		if config.Nodes[n].Joined <= epoch {
			mask |= 1 << n
		}
	}
	return mask
}

// plan returns the configuration that follows a state's.
func plan(last *cluster.State, change placement.Change) *placement.Config {
	config := *last.Config
	config.Partitions = config.Partitions[:last.Usable]
	if !last.Active {
		change.Filled = nil
	}
	return config.Next(change)
}

// Begin commits the epoch after last's, and returns its state, for [Recoverer.Recover].
// It returns [cluster.ErrConflict] if last is out of date.
func Begin(ctx context.Context, store Store, last *cluster.State, recoverer string, change placement.Change) (*cluster.State, error) {
	next := *last
	next.Config, next.Active, next.Recoverer = plan(last, change), false, recoverer
	next.Attempts++
	next.SetUnsettled(last.Unsettled)
	if err := store.Swap(ctx, &next); err != nil {
		return nil, err
	}
	return &next, nil
}

// Unfenced reports whether an epoch that has begun leaves out a node of the last active
// one. A compute node that has not heard of the change could still read from that node.
func Unfenced(state *cluster.State) bool {
	if state.Active || len(state.History) == 0 {
		return false
	}
	last := state.History[len(state.History)-1]
	return last.Waiting&^witnesses(state.Config, last.Epoch) != 0
}

// attached returns a test for the members that may have attached to the last active epoch. It takes
// a ring on every node, so the roster of any one that has been fenced since is complete and final.
func attached(state *cluster.State, fenced []control.Info) func(member string) bool {
	last := state.History[len(state.History)-1]
	for n := range nodesOf(last.Waiting & witnesses(state.Config, last.Epoch)) {
		if roster := fenced[n].Roster; roster.Since != 0 && roster.Since <= last.Epoch && !slices.Contains(roster.Members, "") {
			return func(member string) bool { return roster.Epoch == last.Epoch && slices.Contains(roster.Members, member) }
		}
	}
	return anyMember
}

func anyMember(string) bool { return true }

// Recoverer takes an epoch that has begun to the point where workers can attach.
type Recoverer struct {
	Store Store
	Access
	// Endpoint is a new one, which the caller closes afterwards.
	Endpoint fabric.Endpoint
	// AwaitStopped is called if the state is [Unfenced]. It returns once no compute node that passes
	// the test can answer from an earlier epoch: each has said so, or has outlived its lease.
	AwaitStopped func(ctx context.Context, state *cluster.State, attached func(member string) bool) error
}

// Recover returns the state with its epoch active. It may be stopped anywhere, and may race with the
// recovery of a later epoch: whatever it writes follows from a stored verdict. After an
// error, the only way on is to begin another epoch. A [NodeError] names a node that failed.
func (r *Recoverer) Recover(ctx context.Context, begun *cluster.State) (*cluster.State, error) {
	state, config := *begun, begun.Config
	w, fenced, err := r.fence(ctx, begun)
	if err != nil {
		return nil, err
	}
	var inUse [][]int
	for n, info := range fenced {
		w.noteRings(n, info)
		inUse = append(inUse, info.Rings)
	}
	logs, err := readLogs(w, begun, inUse)
	if err != nil {
		return nil, err
	}
	if err := logs.decide(w); err != nil {
		return nil, err
	}
	// A verdict must outlive neither the entry that it commits nor the mark that proved it.
	if err := logs.secure(w); err != nil {
		return nil, err
	}
	logs.record(&state)
	if logs.matter() {
		if err := r.store(ctx, &state); err != nil {
			return nil, err
		}
	}
	if err := logs.apply(w); err != nil {
		return nil, err
	}
	// A late entry needs its ring until the store knows that it has been applied.
	if logs.settle(&state) {
		if err := r.store(ctx, &state); err != nil {
			return nil, err
		}
	}
	err = r.eachUp(config, func(n int) error {
		if err := r.Nodes[n].FreeRings(ctx, config.Epoch, logs.kept(&state, n)); err != nil {
			return err
		}
		return zeroNewFrames(ctx, r.Nodes[n], begun, n)
	})
	if err != nil {
		return nil, err
	}
	if Unfenced(&state) {
		if err := r.AwaitStopped(ctx, &state, attached(&state, fenced)); err != nil {
			return nil, err
		}
	}
	activate(&state)
	if err := r.store(ctx, &state); err != nil {
		return nil, err
	}
	return &state, nil
}

// store hands over a copy of the state, which the store may keep.
func (r *Recoverer) store(ctx context.Context, state *cluster.State) error {
	stored := *state
	err := r.Store.Swap(ctx, &stored)
	state.Revision = stored.Revision
	return err
}

// fence fences every node and connects to it. It returns what each said once it was fenced.
func (r *Recoverer) fence(ctx context.Context, state *cluster.State) (*wire, []control.Info, error) {
	config := state.Config
	infos, addrs := make([]control.Info, len(config.Nodes)), make([]string, len(config.Nodes))
	grants := make([][]control.Grant, len(config.Nodes))
	err := r.eachUp(config, func(n int) error {
		info, err := r.Nodes[n].Fence(ctx, config.Epoch)
		if err != nil {
			return err
		}
		infos[n], addrs[n] = info, info.DataAddr
		grants[n], err = r.Nodes[n].Attach(ctx, config.Epoch, 0)
		return err
	})
	if err != nil {
		return nil, nil, err
	}
	links, err := r.connect(ctx, state, r.Endpoint, addrs, grants, 0, nil)
	if err != nil {
		return nil, nil, err
	}
	w, err := newWire(ctx, config, r.Endpoint, links)
	return w, infos, err
}

// zeroNewFrames zeroes a node's building copies, and its copies of new partitions.
func zeroNewFrames(ctx context.Context, node control.Node, state *cluster.State, n int) error {
	config := state.Config
	var offsets []uint64
	for index, p := range config.Partitions {
		if of, ok := p.On(n); ok && (of.Building || index >= state.Usable) {
			offsets = append(offsets, config.Offset(of))
		}
	}
	slices.Sort(offsets)
	for len(offsets) > 0 {
		adjacent := 1
		for adjacent < len(offsets) && offsets[adjacent] == offsets[adjacent-1]+config.PartitionSize {
			adjacent++
		}
		if err := node.Zero(ctx, config.Epoch, offsets[0], uint64(adjacent)*config.PartitionSize); err != nil {
			return err
		}
		offsets = offsets[adjacent:]
	}
	return nil
}

// activate opens the epoch's record, and drops the old records that nothing can ask for.
func activate(state *cluster.State) {
	config := state.Config
	var mayReplay uint64 // nodes that are down with the last copy of a partition
	for n, held := range config.Copies() {
		if held > 0 && config.Nodes[n].Down {
			mayReplay |= 1 << n
		}
	}
	var history []cluster.Record
	for i, record := range state.History {
		unsettled := slices.ContainsFunc(state.Unsettled, func(u cluster.Unsettled) bool { return u.Epoch == record.Epoch })
		if record.Waiting != 0 || unsettled || len(state.History)-i <= recentEpochs {
			record.Waiting &= mayReplay // Workers can still ask about what this change decided.
			history = append(history, record)
		}
	}
	state.History = append(history, cluster.Record{Epoch: config.Epoch, Waiting: config.Up()})
	state.Active, state.Attempts, state.Usable = true, 0, len(config.Partitions)
}

// Attach connects one worker for each endpoint to an active epoch. newSession returns a random number
// other than zero. After an error nothing stays attached, and the caller closes the endpoints.
func Attach(ctx context.Context, state *cluster.State, access Access, endpoints []fabric.Endpoint, newSession func() uint64) ([]fcp.Attachment, error) {
	config := state.Config
	addrs, grants := make([]string, len(config.Nodes)), make([][]control.Grant, len(config.Nodes))
	modes := make([]offload.Mode, len(config.Nodes))
	attachments := make([]fcp.Attachment, len(endpoints))
	for i, endpoint := range endpoints {
		attachments[i] = fcp.Attachment{Config: config, Endpoint: endpoint, Session: newSession()}
	}
	err := access.eachUp(config, func(n int) error {
		info, err := access.Nodes[n].Introduce(ctx, access.Member)
		if err != nil {
			return err
		}
		addrs[n] = info.DataAddr
		if modes[n], err = access.chooseRelease(config.Nodes[n].Addr, info.Chains); err != nil {
			return err
		}
		grants[n], err = access.Nodes[n].Attach(ctx, config.Epoch, len(endpoints))
		return err
	})
	if err == nil {
		err = access.each(len(endpoints), func(i int) (err error) {
			attachments[i].Links, err = access.connect(ctx, state, endpoints[i], addrs, grants, i, modes)
			return err
		})
	}
	if err != nil {
		for n := range nodesOf(config.Up()) {
			if grants[n] != nil {
				_ = access.Nodes[n].Detach(ctx, config.Epoch) // Failing that, the next epoch change frees the rings.
			}
		}
		return nil, err
	}
	return attachments, nil
}

// connect links an endpoint to every node that is up, with that node's grant of the given index.
// With nil modes it opens no chain connection.
func (a Access) connect(ctx context.Context, state *cluster.State, endpoint fabric.Endpoint, addrs []string, grants [][]control.Grant, index int, modes []offload.Mode) ([]fcp.Link, error) {
	if _, ok := endpoint.(interface{ ConnectsInParallel() }); !ok {
		a.Each = nil
	}
	links := make([]fcp.Link, len(addrs))
	return links, a.eachUp(state.Config, func(n int) (err error) {
		if index >= len(grants[n]) {
			return fmt.Errorf("it granted only %d connections", len(grants[n]))
		}
		// A node that does not listen has no data address of its own.
		addr, grant := cmp.Or(addrs[n], state.Config.Nodes[n].Addr), grants[n][index]
		links[n] = fcp.Link{Ring: grant.Ring, Sync: state.Durability == persist.Disk}
		if modes != nil && modes[n] != offload.Remote {
			if links[n].Chains, err = endpoint.Connect(ctx, addr, offload.Token(grant.Token, modes[n])); err != nil {
				return err
			}
		}
		links[n].Conn, err = endpoint.Connect(ctx, addr, grant.Token)
		return err
	})
}

// locate returns the partition that holds size bytes at a, and their offset in it.
func locate(config *placement.Config, a layout.Addr, size int) (partition int, offset uint64, ok bool) {
	partition, offset = config.PartitionOf(a)
	return partition, offset, partition < len(config.Partitions) && offset+uint64(size) <= config.PartitionSize
}
