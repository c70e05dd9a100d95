package chaos

import (
	"encoding/binary"
	"fmt"
	"math"
	"net"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// network carries TCP connections between the nodes, and can cut links. A cut link delivers
// nothing, not even the end of a connection, until it is mended; as with lost packets.
type network struct {
	t      testing.TB
	mu     sync.Mutex
	cuts   []link
	mended *sync.Cond
}

// link is the connections that one process opens to another. A nil from is anyone, and a nil to is etcd.
type link struct{ from, to *process }

func newNetwork(t testing.TB) *network {
	n := &network{t: t}
	n.mended = sync.NewCond(&n.mu)
	t.Cleanup(n.mend)
	return n
}

func (n *network) cut(links ...link) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.cuts = append(n.cuts, links...)
}

func (n *network) mend() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.cuts = nil
	n.mended.Broadcast()
}

// front returns a lasting address that leads to whichever one target gives, if any.
func (n *network) front(to *process, target func() *string) string {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	n.t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go (&route{network: n, client: client, to: to}).carry(target)
		}
	}()
	return listener.Addr().String()
}

// route is one connection. The network's lock guards socket and opener.
type route struct {
	*network
	client net.Conn
	to     *process
	socket string // the other end of client, as /proc names it
	opener map[*process]bool
}

func (r *route) carry(target func() *string) {
	defer r.client.Close()
	r.awaitLink()
	addr := target()
	if addr == nil {
		return
	}
	server, err := net.DialTimeout("tcp", *addr, time.Minute)
	if err != nil {
		return
	}
	go r.pump(server, r.client)
	r.pump(r.client, server)
}

func (r *route) pump(to, from net.Conn) {
	defer to.Close()
	buffer := make([]byte, 64<<10)
	for {
		count, err := from.Read(buffer)
		r.awaitLink()
		if _, writeErr := to.Write(buffer[:count]); err != nil || writeErr != nil {
			return
		}
	}
}

func (r *route) awaitLink() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for slices.ContainsFunc(r.cuts, func(l link) bool { return l.to == r.to && (l.from == nil || r.openedBy(l.from)) }) {
		r.mended.Wait()
	}
}

// openedBy asks the kernel, since all nodes connect from the same host. A socket that is closed belongs to nobody.
func (r *route) openedBy(p *process) bool {
	if opened, known := r.opener[p]; known {
		return opened
	}
	if r.socket == "" {
		if r.socket = peerSocket(r.client); r.socket == "" {
			return false
		}
		r.opener = map[*process]bool{}
	}
	dir := fmt.Sprintf("/proc/%d/fd/", p.pid.Load())
	files, _ := os.ReadDir(dir)
	r.opener[p] = slices.ContainsFunc(files, func(file os.DirEntry) bool {
		name, _ := os.Readlink(dir + file.Name())
		return name == r.socket
	})
	return r.opener[p]
}

// peerSocket asks sock_diag(7) for the other end of a loopback connection. Reading /proc/net/tcp would take too long.
func peerSocket(conn net.Conn) string {
	request := struct {
		unix.NlMsghdr
		Family, Protocol, _, _ uint8
		States                 uint32
		Ports                  [2][2]byte
		Hosts                  [2][16]byte
		Interface              uint32
		Cookie                 uint64
	}{Family: unix.AF_INET, Protocol: unix.IPPROTO_TCP, States: math.MaxUint32, Cookie: math.MaxUint64}
	request.NlMsghdr = unix.NlMsghdr{Len: uint32(binary.Size(request)), Type: unix.SOCK_DIAG_BY_FAMILY, Flags: unix.NLM_F_REQUEST}
	for i, addr := range []*net.TCPAddr{conn.RemoteAddr().(*net.TCPAddr), conn.LocalAddr().(*net.TCPAddr)} {
		binary.BigEndian.PutUint16(request.Ports[i][:], uint16(addr.Port))
		copy(request.Hosts[i][:], addr.IP.To4())
	}
	kernel := os.NewFile(uintptr(must(unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, unix.NETLINK_SOCK_DIAG))), "sock_diag")
	defer kernel.Close()
	check(binary.Write(kernel, binary.NativeEndian, request))
	const typeOffset, inodeOffset = 4, unix.NLMSG_HDRLEN + 68
	reply := make([]byte, 1024)
	if must(kernel.Read(reply)); binary.NativeEndian.Uint16(reply[typeOffset:]) == unix.NLMSG_ERROR {
		return ""
	}
	return fmt.Sprintf("socket:[%d]", binary.NativeEndian.Uint32(reply[inodeOffset:]))
}
