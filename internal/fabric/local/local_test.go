package local_test

import (
	"errors"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/fabric/fabrictest"
	"github.com/hdtx/hdtx/internal/fabric/local"
)

func newFabric(rtt time.Duration) fabrictest.Fabric {
	hosts := map[string]fabric.Host{}
	find := func(addr string) (fabric.Host, error) {
		if hosts[addr] == nil {
			return nil, errors.New("no such node")
		}
		return hosts[addr], nil
	}
	return fabrictest.Fabric{
		Serve: func(_ *testing.T, host fabric.Host) string {
			addr := strconv.Itoa(len(hosts))
			hosts[addr] = host
			return addr
		},
		NewEndpoint: func(*testing.T) fabric.Endpoint { return local.NewEndpoint(local.Options{Hosts: find, RTT: rtt}) },
	}
}

func TestConformance(t *testing.T) {
	for _, rtt := range []time.Duration{0, 5 * time.Microsecond} {
		t.Run(rtt.String(), func(t *testing.T) { fabrictest.Run(t, newFabric(rtt)) })
	}
}

// connect returns a connection, and a batch with each one-sided request.
func connect(t *testing.T, rtt time.Duration) (fabric.Endpoint, fabric.Conn, []fabric.Request) {
	f := newFabric(rtt)
	e := f.NewEndpoint(t)
	conn, err := e.Connect(t.Context(), f.Serve(t, fabrictest.NewHost(t, 4096)), fabrictest.Token)
	if err != nil {
		t.Fatal(err)
	}
	b, err := e.Alloc(8)
	if err != nil {
		t.Fatal(err)
	}
	var batch []fabric.Request
	for op := range fabric.Send {
		batch = append(batch, fabric.Request{Op: op, Buffer: b.ID, Length: 8})
	}
	return e, conn, batch
}

func TestRoundTripIsModelled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const rtt = time.Second
		e, conn, batch := connect(t, rtt)
		due := time.Now().Add(rtt)
		conn.Post(batch)
		e.Wait(time.Hour)
		if left := time.Until(due); left <= 0 || left > rtt/100 {
			t.Fatalf("Wait returned %v before the completion", left)
		}
		time.Sleep(time.Until(due) - 1)
		e.Wait(time.Hour) // Too near to sleep.
		if e.Poll(); conn.Progress().Completed != 0 {
			t.Fatal("completed early")
		}
		time.Sleep(time.Nanosecond)
		if e.Poll(); conn.Progress().Completed != 1 {
			t.Fatal("not completed on time")
		}
	})
}

func TestNoAllocation(t *testing.T) {
	for _, rtt := range []time.Duration{0, time.Microsecond} {
		e, conn, batch := connect(t, rtt)
		allocations := testing.AllocsPerRun(100, func() {
			conn.Post(batch)
			for before := conn.Progress(); conn.Progress() == before; e.Poll() {
				e.Wait(time.Second)
			}
		})
		if err := conn.Progress().Err; allocations != 0 || err != nil {
			t.Errorf("RTT %v: %v allocations a batch, error %v", rtt, allocations, err)
		}
	}
}
