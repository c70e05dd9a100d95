package fabrictest_test

import (
	"context"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/fabric/fabrictest"
	"github.com/hdtx/hdtx/internal/fabric/local"
)

// faults alter each batch on its way to a correct fabric, by the part of the suite that must notice.
var faults = map[string]func([]fabric.Request) []fabric.Request{
	"Order": func(batch []fabric.Request) []fabric.Request {
		slices.Reverse(batch)
		return batch
	},
	"HugeBatch": func(batch []fabric.Request) []fabric.Request { return batch[:min(len(batch), 1<<14)] },
	"BadRequests": func(batch []fabric.Request) []fabric.Request {
		batch[0].Remote = uint64(uint32(batch[0].Remote))
		return batch
	},
	"Atomics": func(batch []fabric.Request) []fabric.Request {
		batch[0].Operand = uint64(uint32(batch[0].Operand))
		return batch
	},
	"Sends": func(batch []fabric.Request) []fabric.Request {
		slices.SortStableFunc(batch, func(a, b fabric.Request) int { return int(b.Op) - int(a.Op) })
		return batch
	},
}

type faultyEndpoint struct {
	fabric.Endpoint
	alter func([]fabric.Request) []fabric.Request
}

type faultyConn struct {
	fabric.Conn
	alter func([]fabric.Request) []fabric.Request
}

func (e faultyEndpoint) Connect(ctx context.Context, addr string, token fabric.Token) (fabric.Conn, error) {
	conn, err := e.Endpoint.Connect(ctx, addr, token)
	return faultyConn{conn, e.alter}, err
}

func (c faultyConn) Post(batch []fabric.Request) { c.Conn.Post(c.alter(batch)) }

// The suite has to fail, so it runs in a child process.
func TestSuiteCatchesPlantedFaults(t *testing.T) {
	const variable = "HDTX_TEST_FABRIC_FAULT"
	if alter := faults[os.Getenv(variable)]; alter != nil {
		var served fabric.Host
		options := local.Options{Hosts: func(string) (fabric.Host, error) { return served, nil }}
		fabrictest.Run(t, fabrictest.Fabric{
			Serve:       func(_ *testing.T, host fabric.Host) string { served = host; return "node" },
			NewEndpoint: func(*testing.T) fabric.Endpoint { return faultyEndpoint{local.NewEndpoint(options), alter} },
		})
		return
	}
	for part := range faults {
		name := t.Name() + "/" + part
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.run", name+"$")
		child.Env = append(os.Environ(), variable+"="+part)
		if output, err := child.CombinedOutput(); err == nil || !strings.Contains(string(output), "--- FAIL: "+name) {
			t.Errorf("%s missed its fault: %v\n%s", part, err, output)
		}
	}
}
