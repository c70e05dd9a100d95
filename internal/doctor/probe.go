package doctor

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/fabric/tcp"
	"github.com/hdtx/hdtx/verbs"
)

// patience is how long a memory node may take over one step.
const patience = 5 * time.Second

// probe looks at one memory node. It holds no ring and only reads, so the node does not miss it
// when it goes, even abruptly, and no epoch changes on its account.
type probe struct {
	control  control.Node
	info     control.Info
	secret   string
	endpoint fabric.Endpoint
	conn     fabric.Conn
	buffer   fabric.Buffer
	posted   uint64
}

func dial(ctx context.Context, addr, secret string) (*probe, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	node, err := control.Dial(ctx, addr, control.Options{Secret: secret, Heartbeat: control.Heartbeat{Timeout: patience}})
	if err != nil {
		return nil, err
	}
	info, err := node.Info(ctx)
	if err != nil {
		return nil, errors.Join(err, node.Close())
	}
	return &probe{control: node, info: info, secret: secret}, nil
}

// attach opens a data connection in the node's own epoch.
func (p *probe) attach(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 3*patience)
	defer cancel()
	grants, err := p.control.Attach(ctx, p.info.Epoch, 0)
	if err != nil {
		return err
	}
	switch p.info.Fabric {
	case "tcp":
		p.endpoint = tcp.NewEndpoint(tcp.Options{Dial: control.DataDialer(p.secret), Deadline: patience})
	case "verbs":
		p.endpoint, err = verbs.NewEndpoint(verbs.Options{Deadline: patience})
	default:
		err = fmt.Errorf("this build does not know the fabric %q", p.info.Fabric)
	}
	if err != nil {
		return err
	}
	if p.conn, err = p.endpoint.Connect(ctx, p.info.DataAddr, grants[0].Token); err != nil {
		return err
	}
	p.buffer, err = p.endpoint.Alloc(fabric.MaxTransfer)
	return err
}

// read returns bytes of the node's region.
func (p *probe) read(ctx context.Context, offset uint64, size int) ([]byte, error) {
	bytes := make([]byte, 0, size)
	for len(bytes) < size {
		length := min(size-len(bytes), fabric.MaxTransfer)
		p.conn.Post([]fabric.Request{{Op: fabric.Read, Remote: offset + uint64(len(bytes)), Buffer: p.buffer.ID, Length: uint32(length)}})
		for p.posted++; ; p.endpoint.Wait(50 * time.Millisecond) {
			p.endpoint.Poll()
			progress := p.conn.Progress()
			if err := errors.Join(progress.Err, ctx.Err()); err != nil {
				return nil, err
			}
			if progress.Completed == p.posted {
				break
			}
		}
		bytes = append(bytes, p.buffer.Bytes[:length]...)
	}
	return bytes, nil
}

// close cannot fail in a way that matters: the node keeps nothing for a probe.
func (p *probe) close() {
	if p.endpoint != nil {
		_ = p.endpoint.Close()
	}
	_ = p.control.Close()
}
