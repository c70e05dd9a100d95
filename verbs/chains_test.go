//go:build cgo && linux

package verbs

import (
	"bytes"
	"encoding/binary"
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/fabric/fabrictest"
	"github.com/hdtx/hdtx/offload"
)

// chainHost admits only chain connections, which count in the region's first word.
type chainHost struct {
	*fabrictest.Host
	executor offload.Mode
}

func (h chainHost) Chains() (offload.Mode, uint64) { return h.executor, 0 }

func (h chainHost) Admit(token fabric.Token, revoke func()) (fabric.Session, error) {
	_, err := h.Host.Admit(token, revoke)
	return h, err
}

// eachExecutor runs a test on a connection to each executor that the device has.
func eachExecutor(t *testing.T, options Options, test func(*testing.T, chainHost, *client)) {
	for _, executor := range []offload.Mode{offload.Emulated, offload.NIC} {
		t.Run(string(executor), func(t *testing.T) {
			host := chainHost{fabrictest.NewHost(t, regionSize), executor}
			l := serve(t, host, standard)
			if executor == offload.NIC && !l.Offer().NIC {
				t.Skip(l.Offer().Obstacle)
			}
			test(t, host, dial(t, l.Addr(), options))
		})
	}
}

const chainSources, chainTargets = 1 << 16, 2 << 16

// patches returns Sends that each copy one more word.
func (c *client) patches(count int) (batch []fabric.Request) {
	region := c.conn.Region()
	for i := range uint32(count) {
		at := 8 + i*offload.PatchSize
		region.Patch(c.buffer.Bytes[at:], uint64(chainTargets+8*i), uint64(chainSources+8*i), 8)
		batch = append(batch, fabric.Request{Op: fabric.Send, Buffer: c.buffer.ID, Local: at, Length: offload.PatchSize})
	}
	return batch
}

func (c *client) awaitCount(want uint64) {
	c.t.Helper()
	for start := time.Now(); ; time.Sleep(100 * time.Microsecond) {
		c.do(c.repeat(fabric.Read, 1)...)
		if got := binary.LittleEndian.Uint64(c.buffer.Bytes); got == want {
			return
		} else if got > want || time.Since(start) > patience {
			c.t.Fatalf("the count is %d, want %d", got, want)
		}
	}
}

// longRun wraps the queues' indexes. On an emulated machine it wraps only the queues, except under "test-verbs --long".
func longRun() uint64 {
	if os.Getenv("HDTX_TEST_SLOW") == "1" && os.Getenv("HDTX_TEST_LONG") != "1" {
		return 2 * offload.Depth
	}
	return selfTestChains
}

func TestVerbsChainsRunPastTheIndexWrap(t *testing.T) {
	const burst = 300 // more than are posted, so that Sends must wait for credit
	eachExecutor(t, Options{Deadline: patience}, func(t *testing.T, host chainHost, c *client) {
		sources, targets := host.Region()[chainSources:][:8*burst], host.Region()[chainTargets:][:8*burst]
		for sent := uint64(burst); sent < longRun()+burst; sent += burst {
			for i := range uint64(burst) {
				binary.LittleEndian.PutUint64(sources[8*i:], sent+i)
			}
			c.do(c.patches(burst)...)
			if c.awaitCount(sent); !bytes.Equal(sources, targets) {
				t.Fatalf("%d chains were counted, but not all have copied", sent)
			}
		}
		t.Logf("%d chains ran on one connection", binary.LittleEndian.Uint64(c.buffer.Bytes))
	})
}

func TestVerbsRevocationStopsChains(t *testing.T) {
	eachExecutor(t, Options{}, func(t *testing.T, host chainHost, c *client) {
		copy(host.Region()[chainSources:], bytes.Repeat([]byte{1}, 8000))
		c.do(c.patches(1)...)
		c.awaitCount(1)
		c.conn.Post(c.patches(1000))
		host.Revoke(0)
		before := bytes.Clone(host.Region())
		if err := c.await(1 << 62); !errors.Is(err, fabric.ErrBroken) {
			t.Errorf("got %v", err)
		}
		if time.Sleep(20 * time.Millisecond); !bytes.Equal(before, host.Region()) {
			t.Error("a chain ran after the revocation")
		}
	})
}

func TestVerbsAPatchOutsideTheRegionBreaksTheConnection(t *testing.T) {
	eachExecutor(t, Options{}, func(t *testing.T, host chainHost, c *client) {
		batch, region := c.patches(window), c.conn.Region()
		region.Patch(c.buffer.Bytes[batch[0].Local:], regionSize-8, chainSources, 16)
		c.conn.Post(batch)
		if err := c.await(1 << 62); !errors.Is(err, fabric.ErrBroken) || host.Region()[0] != 0 {
			t.Errorf("error %v, count %d", err, host.Region()[0])
		}
	})
}

func TestVerbsTheSelfTestPassesOnTheEmulator(t *testing.T) {
	must(t, serve(t, fabrictest.NewHost(t, regionSize), standard).site.selfTest(offload.Emulated, longRun()))
}

func TestVerbsTheSelfTestCatchesBrokenChains(t *testing.T) {
	site := serve(t, fabrictest.NewHost(t, regionSize), standard).site
	for want, plant := range map[string]func(*trial){
		"did not wait": func(tr *trial) { tr.memory.bytes[0] = 1 },
		"without its copy": func(tr *trial) {
			e := tr.set.executor.(*emulator)
			e.Emulator = offload.NewEmulator(&tr.set.Chains, tr.site.region, copyless{e})
		},
	} {
		err := site.withTrial(offload.Emulated, func(tr *trial) error {
			plant(tr)
			return tr.run(1)
		})
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

type copyless struct{ offload.Bus }

func (copyless) Copy(_, _ uint64, _ uint32) error { return nil }

func TestVerbsACardThatCannotRunChainsIsNamed(t *testing.T) {
	l := serve(t, chainHost{fabrictest.NewHost(t, regionSize), offload.NIC}, standard)
	if l.Offer().NIC {
		t.Skip("this device runs chains")
	}
	_, err := newEndpoint(t, Options{}).Connect(t.Context(), l.Addr(), fabrictest.Token)
	if err == nil || !strings.Contains(err.Error(), l.domain.name()+" cannot run chains") {
		t.Errorf("got %v", err)
	}
}
