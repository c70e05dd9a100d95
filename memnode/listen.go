package memnode

import (
	"cmp"
	"errors"
	"fmt"
	"net"

	"go.uber.org/zap"

	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/internal/fabric/tcp"
	"github.com/hdtx/hdtx/internal/persist"
	"github.com/hdtx/hdtx/verbs"
)

// ListenOptions say how other processes reach a node.
type ListenOptions struct {
	// Addr is the TCP address. Empty means a free port on loopback. Any other host needs Secret.
	Addr string
	// Fabric is "tcp", the default, or "verbs", which listens on the same IP.
	Fabric string
	// Secret is the cluster's. With one, everything on the TCP port is TLS 1.3.
	Secret    string
	Heartbeat control.Heartbeat
}

// port is what a node listens on.
type port struct {
	fabric   string
	dataAddr string
	control  *control.Listener
	verbs    *verbs.Listener // nil on tcp
}

// Listen serves the control channel and a fabric in the background, until Close.
func (n *Node) Listen(o ListenOptions) error {
	n.changing.Lock()
	defer n.changing.Unlock()
	n.mu.Lock()
	stopped, listening := n.stopped, n.port != nil
	n.mu.Unlock()
	p := &port{fabric: cmp.Or(o.Fabric, "tcp")}
	switch {
	case stopped != nil:
		return stopped
	case listening:
		return errors.New("the memory node is listening already")
	case p.fabric != "tcp" && p.fabric != "verbs":
		return fmt.Errorf("unknown fabric %q: a memory node serves tcp or verbs", p.fabric)
	case p.fabric != "verbs" && n.storage.durability == persist.Pmem:
		return errPmemFabric
	}
	var err error
	if p.control, err = control.Listen(o.Addr, control.Options{Secret: o.Secret, Heartbeat: o.Heartbeat}); err != nil {
		return err
	}
	service := control.Service{Connect: n.Connect}
	if p.fabric == "tcp" {
		p.dataAddr, service.ServeData = p.control.Addr(), n.serveTCP
		n.UseHugePages()
	} else if err := n.listenVerbs(p); err != nil {
		return errors.Join(err, p.control.Close())
	}
	n.mu.Lock()
	n.port = p
	n.mu.Unlock()
	p.control.Start(service)
	n.logger.Info("listening", zap.String("addr", p.control.Addr()), zap.String("fabric", p.fabric))
	return nil
}

func (n *Node) listenVerbs(p *port) error {
	ip, _, err := net.SplitHostPort(p.control.Addr())
	if err != nil {
		return err
	}
	if p.verbs, err = verbs.Listen(net.JoinHostPort(ip, "0"), n.Host()); err != nil {
		return err
	}
	p.dataAddr = p.verbs.Addr()
	return nil
}

func (n *Node) serveTCP(conn net.Conn) {
	if err := tcp.Serve(conn, n.Host()); err != nil {
		n.logger.Debug("data connection ended", zap.Stringer("peer", conn.RemoteAddr()), zap.Error(err))
	}
}

// Addr returns the TCP address for control.Dial, or "" before Listen.
func (n *Node) Addr() string {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.port == nil {
		return ""
	}
	return n.port.control.Addr()
}

func (p *port) close() error {
	err := p.control.Close()
	if p.verbs != nil {
		err = errors.Join(err, p.verbs.Close())
	}
	return err
}
