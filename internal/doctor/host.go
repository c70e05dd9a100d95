package doctor

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"

	"github.com/hdtx/hdtx/verbs"
)

// bestMTU is the largest that RDMA has.
const bestMTU = 4096

// RDMA checks this host's libraries, ports, limit on locked memory and Wait/Enable.
// Unless RDMA is needed, nothing is worse than a warning.
func RDMA(needed bool) []Finding {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit); err != nil {
		return []Finding{{"memlock", Failure, err.Error(), ""}}
	}
	devices, err := verbs.Devices()
	findings := append(checkDevices(devices, err), checkMemlock(limit.Cur, mayLockFreely()))
	if host, err := verbs.LocalAddress(); err == nil {
		findings = append(findings, tryChains(host))
	}
	for i := range findings {
		if !needed && findings[i].Level == Failure {
			findings[i].Level = Warning
		}
	}
	return findings
}

// checkDevices needs one usable port. The faults of the others are then only warnings.
func checkDevices(devices []verbs.Device, err error) []Finding {
	if err != nil {
		detail, fix, _ := strings.Cut(err.Error(), "; ")
		return []Finding{{"rdma", Failure, detail, fix}}
	}
	findings := []Finding{{"rdma", OK, "libibverbs and librdmacm are loaded", ""}}
	usable := false
	for _, d := range devices {
		findings = append(findings, checkPort(d))
		usable = usable || findings[len(findings)-1].Level != Failure
	}
	for i := range findings {
		if usable && findings[i].Level == Failure {
			findings[i].Level = Warning
		}
	}
	return findings
}

func checkPort(d verbs.Device) Finding {
	name, ethernet := fmt.Sprintf("port %s/%d", d.Name, d.Port), d.LinkLayer == "Ethernet"
	const which = " (`rdma link` names the interface)"
	routable := func(gid string) bool {
		ip, err := netip.ParseAddr(gid)
		return err == nil && !ip.IsLinkLocalUnicast() && !ip.IsUnspecified()
	}
	switch {
	case d.State != "active" && ethernet:
		return Finding{name, Failure, "it is " + d.State, "check the cable, then ip link set INTERFACE up" + which}
	case d.State != "active":
		return Finding{name, Failure, "it is " + d.State, "check the cable, then start a subnet manager: systemctl start opensm"}
	case d.Atomics == "none":
		return Finding{name, Failure, "the device has no atomics", "use another NIC, or hdtx memnode --fabric tcp"}
	case ethernet && !slices.ContainsFunc(d.GIDs, routable):
		return Finding{name, Failure, "no GID has an IP address", "ip address add ADDRESS/PREFIX dev INTERFACE" + which}
	case ethernet && d.MTU < bestMTU:
		return Finding{name, Warning, fmt.Sprintf("it works, but its MTU is %d, and %d is faster", d.MTU, bestMTU),
			"on every host and switch: ip link set INTERFACE mtu 4200" + which}
	}
	return Finding{name, OK, fmt.Sprintf("active, %s, MTU %d, %s atomics, GIDs %s", d.LinkLayer, d.MTU, d.Atomics, strings.Join(d.GIDs, " ")), ""}
}

func mayLockFreely() bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err == nil && sets[0].Effective>>unix.CAP_IPC_LOCK&1 == 1
}

func checkMemlock(limit uint64, exempt bool) Finding {
	if limit == unix.RLIM_INFINITY || exempt {
		return Finding{"memlock", OK, "unlimited", ""}
	}
	return Finding{"memlock", Failure, "this shell may lock only " + humanize.IBytes(limit) + "; the systemd units have no limit",
		"sudo prlimit --pid $$ --memlock=unlimited"}
}

// Directory checks that a memory node could keep its files in dir, and with pmem, that dir is on DAX.
func Directory(dir string, pmem bool) []Finding {
	file, err := os.CreateTemp(dir, "doctor")
	if err != nil {
		return []Finding{{"directory", Failure, err.Error(), "sudo install -d -m 700 -o USER DIRECTORY, for the user that runs the node"}}
	}
	findings := []Finding{{"directory", OK, dir + " is writable", ""}}
	mapping, err := unix.Mmap(int(file.Fd()), 0, os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED_VALIDATE|unix.MAP_SYNC)
	switch {
	case err == nil:
		findings, err = append(findings, Finding{"dax", OK, "it is on persistent memory", ""}), unix.Munmap(mapping)
	case pmem:
		findings, err = append(findings, Finding{"dax", Failure, "it is not on a DAX file system", "mount -o dax /dev/pmemN DIRECTORY, or use --durability disk"}), nil
	default:
		findings, err = append(findings, Finding{"dax", OK, "none, and only pmem durability needs it", ""}), nil
	}
	if err = errors.Join(err, file.Close(), os.Remove(file.Name())); err != nil {
		findings[0] = Finding{"directory", Failure, err.Error(), ""}
	}
	return findings
}
