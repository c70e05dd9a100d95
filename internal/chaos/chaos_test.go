package chaos

import (
	"cmp"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/fabric/fabrictest"
	"github.com/hdtx/hdtx/verbs"
)

var (
	faultCount = flag.Int("faults", 0, "faults with disk durability, and four times those with memory (default: a few)")
	faultSeed  = flag.Uint64("seed", 0, "picks the faults, their victims and their lengths (default: at random)")
	release    = flag.String("release", "", "emulated or remote (default: compute nodes of both kinds share each cluster)")
	faultNames = flag.String("only", "", "use only the faults whose name contains this `text`")
)

func TestChaos(t *testing.T) {
	count := cmp.Or(*faultCount, 8)
	t.Run("disk", func(t *testing.T) { runChaos(t, tcpBed(), count) })
	t.Run("memory", func(t *testing.T) {
		b := tcpBed()
		b.durability = compute.Memory
		runChaos(t, b, max(count/4, 1))
	})
}

// Cutting a link cuts its control connection here. RDMA goes on, so only fencing stops a node that was cut off.
func TestChaosVerbs(t *testing.T) {
	host := fabrictest.DeviceAddress(t, verbs.LocalAddress)
	b := tcpBed()
	b.fabric, b.host, b.size = "verbs", host, 16<<20
	if os.Getenv("HDTX_TEST_SLOW") == "1" {
		b.timeout, b.pace = 3*time.Second, 200*time.Millisecond
	}
	runChaos(t, b, cmp.Or(*faultCount, 3))
}

func runChaos(t *testing.T, b bed, count int) {
	seed := cmp.Or(*faultSeed, rand.Uint64())
	t.Log("-seed", seed)
	n := nemesis{newRig(t, b), rand.New(rand.NewPCG(seed, 0))}
	for range 2 {
		n.addCompute()
		n.addServe()
	}
	n.awaitCommits(n.members()...)
	deck := slices.DeleteFunc(slices.Clone(faults), func(f fault) bool { return !strings.Contains(f.name, *faultNames) })
	if len(deck) == 0 {
		t.Fatalf("no fault has %q in its name", *faultNames)
	}
	for i := 0; i < count && !t.Failed(); i++ {
		if i%len(deck) == 0 {
			n.Shuffle(len(deck), func(i, j int) { deck[i], deck[j] = deck[j], deck[i] })
		}
		f := deck[i%len(deck)]
		t.Logf("%s fault %d: %s", time.Now().Format("15:04:05.000"), i+1, f.name)
		f.inject(n)
		n.heal()
		// Many faults strike while copies are still being rebuilt.
		if n.awaitCommits(n.members()...); n.IntN(4) == 0 {
			n.awaitWhole(len(n.memory))
		}
	}
	if err := n.judge(); err != nil {
		t.Fatal(err)
	}
}

// nemesis picks victims.
type nemesis struct {
	*rig
	*rand.Rand
}

type fault struct {
	name string
	// inject returns when it is time to heal.
	inject func(n nemesis)
}

var faults = []fault{
	{"kill a compute node", func(n nemesis) { n.killAndOutlast(n.pick(n.compute)) }},
	{"kill a serve node", func(n nemesis) { n.killAndOutlast(n.pick(n.serve)) }},
	{"kill a memory node", func(n nemesis) { kill(n.pick(n.memory)); n.linger() }},
	{"kill a memory node for long", func(n nemesis) {
		n.awaitWhole(len(n.memory))
		n.killAndOutlast(n.pick(n.memory))
		n.awaitWhole(len(n.memory) - 1)
	}},
	{"kill a memory node and a member", func(n nemesis) { kill(n.pick(n.memory), n.pick(n.members())); n.linger() }},
	{"kill one node after another, during recovery", func(n nemesis) {
		for _, p := range n.some(n.all(), 3) {
			kill(p)
			time.Sleep(n.upTo(n.timeout / 10))
		}
		n.linger()
	}},
	{"kill every replica of a partition", func(n nemesis) { kill(n.some(n.memory, replicas)...); n.linger(); n.linger() }},
	{"kill every memory node", func(n nemesis) { kill(n.memory...); n.linger() }},
	{"kill every member", func(n nemesis) { kill(n.members()...) }},
	{"kill everything", func(n nemesis) { kill(n.all()...); n.etcd.Restart() }},
	{"kill a memory node and empty its directory", func(n nemesis) {
		n.awaitWhole(len(n.memory))
		p := n.pick(n.memory)
		n.killAndOutlast(p)
		check(os.RemoveAll(p.spec.Node.Dir))
	}},
	{"kill every member, and restore a snapshot of a memory node", func(n nemesis) {
		n.awaitWhole(len(n.memory))
		p := n.pick(n.memory)
		snapshot := p.snapshot()
		n.awaitCommits(n.members()...)
		n.awaitWhole(len(n.memory))
		kill(append(n.members(), p)...)
		check(os.RemoveAll(p.spec.Node.Dir))
		check(os.Rename(snapshot, p.spec.Node.Dir))
	}},
	{"restart a memory node cleanly", func(n nemesis) { end(syscall.SIGTERM, n.pick(n.memory)) }},
	{"restart a member cleanly", func(n nemesis) { end(syscall.SIGTERM, n.pick(n.members())) }},
	{"pause a member", func(n nemesis) { n.pick(n.members()).pause(); n.linger() }},
	{"pause a member until the others go on", func(n nemesis) {
		p := n.pick(n.members())
		p.pause()
		n.outlast(p)
	}},
	{"pause a memory node", func(n nemesis) { n.pick(n.memory).pause(); n.linger() }},
	{"pause a memory node and a member", func(n nemesis) {
		n.pick(n.memory).pause()
		n.pick(n.members()).pause()
		n.linger()
		n.linger()
	}},
	{"cut a member off", func(n nemesis) {
		p := n.pick(n.members())
		n.cutFromMemory(p)
		n.network.cut(link{from: p})
		n.outlast(p)
	}},
	{"cut a member from the memory nodes", func(n nemesis) { n.cutFromMemory(n.pick(n.members())); n.linger() }},
	{"cut a member from etcd", func(n nemesis) {
		p := n.pick(n.members())
		n.network.cut(link{from: p})
		time.Sleep(5 * n.timeout)
		n.outlast(p)
	}},
	{"cut a member from etcd, and kill a memory node", func(n nemesis) {
		n.network.cut(link{from: n.pick(n.members())})
		kill(n.pick(n.memory))
		n.linger()
		n.linger()
	}},
	{"cut a memory node off", func(n nemesis) {
		p := n.pick(n.memory)
		n.network.cut(link{to: p}, link{from: p})
		n.linger()
	}},
	{"cut some links", func(n nemesis) {
		for range 1 + n.IntN(4) {
			n.network.cut(link{n.pick(n.members()), n.pick(n.memory)})
		}
		n.linger()
	}},
	{"etcd is down", func(n nemesis) { n.etcd.Stop(); n.linger(); n.linger(); n.etcd.Restart() }},
	{"etcd is down, and a node is killed", func(n nemesis) {
		n.etcd.Stop()
		kill(n.pick(n.all()))
		n.linger()
		n.etcd.Restart()
	}},
}

func (n nemesis) pick(from []*process) *process { return n.some(from, 1)[0] }

func (n nemesis) some(from []*process, count int) (picked []*process) {
	for _, i := range n.Perm(len(from))[:count] {
		picked = append(picked, from[i])
	}
	n.t.Log("\t", fmt.Sprint(picked))
	return picked
}

func (p *process) String() string { return p.name }

func (n nemesis) upTo(limit time.Duration) time.Duration {
	return time.Duration(n.Int64N(int64(limit)))
}

// linger lets a fault last for a time that may or may not be enough for it to be noticed.
func (n nemesis) linger() { time.Sleep(n.upTo(4 * n.timeout)) }

func (r *rig) killAndOutlast(victim *process) {
	kill(victim)
	r.outlast(victim)
}

// outlast gives a fault the time to be noticed, and returns once the other members commit in spite of it.
func (r *rig) outlast(victim *process) {
	r.t.Helper()
	time.Sleep(r.timeout * 3 / 2)
	r.awaitCommits(slices.DeleteFunc(r.members(), func(p *process) bool { return p == victim })...)
}

func (r *rig) cutFromMemory(member *process) {
	for _, p := range r.memory {
		r.network.cut(link{member, p})
	}
}

// heal ends every fault.
func (r *rig) heal() {
	r.network.mend()
	for _, p := range r.all() {
		p.resume()
		p.start()
	}
}
