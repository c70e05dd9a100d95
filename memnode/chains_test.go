package memnode_test

import (
	"errors"
	"testing"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/persist"
	"github.com/hdtx/hdtx/memnode"
	"github.com/hdtx/hdtx/offload"
)

func TestChainConnectionsAreAdmittedOnceAndFenced(t *testing.T) {
	node, err := memnode.Open(memnode.Options{Durability: persist.Memory, Size: layout.MinData})
	if err != nil {
		t.Fatal(err)
	}
	defer node.Kill()
	control := node.Connect()
	_, fenceErr := control.Fence(t.Context(), 1)
	workers, attachErr := control.Attach(t.Context(), 1, 2)
	ringless, err := control.Attach(t.Context(), 1, 0)
	if err := errors.Join(fenceErr, attachErr, err); err != nil {
		t.Fatal(err)
	}
	chains := func(token fabric.Token) fabric.Token { return offload.Token(token, offload.Emulated) }
	connected := 0
	for _, step := range []struct {
		name     string
		token    fabric.Token
		admitted bool
	}{
		{"an executor that the node lacks", offload.Token(workers[0].Token, offload.NIC), false},
		{"chains", chains(workers[0].Token), true},
		{"chains again", chains(workers[0].Token), false},
		{"their worker", workers[0].Token, true},
		{"another worker", workers[1].Token, true},
		{"chains after their worker", chains(workers[1].Token), false},
		{"chains with no ring", chains(ringless[0].Token), false},
	} {
		if _, err := node.Host().Admit(step.token, func() { connected-- }); (err == nil) != step.admitted {
			t.Errorf("%s: got %v", step.name, err)
		} else if err == nil {
			connected++
		}
	}
	if _, err := control.Fence(t.Context(), 2); err != nil || connected != 0 {
		t.Errorf("%d connections outlived the fence; error %v", connected, err)
	}
}
