package doctor

import (
	"errors"
	"net"
	"os"
	"strings"

	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/fabric/softnic"
	"github.com/hdtx/hdtx/offload"
	"github.com/hdtx/hdtx/verbs"
)

const chainsCheck = "wait/enable"

// closedHost is a page of scratch memory that admits nobody.
type closedHost []byte

func (h closedHost) Region() []byte { return h }

func (closedHost) Admit(fabric.Token, func()) (fabric.Session, error) {
	return nil, errors.New("this is not a memory node")
}

// tryChains runs the self-test that a memory node at this address would run as it starts.
func tryChains(host string) Finding {
	listener, err := verbs.Listen(net.JoinHostPort(host, "0"), closedHost(softnic.Pages(os.Getpagesize())))
	if err != nil {
		return Finding{chainsCheck, Warning, "it cannot be tried: " + err.Error(), "fix the faults above, and run hdtx doctor again"}
	}
	offer := listener.Offer()
	_ = listener.Close() // It has served nobody.
	return checkChains(chainsCheck, "", offer)
}

// checkChains gives at worst a warning, since workers release by themselves where a card cannot.
func checkChains(name, where string, offer offload.Offer) Finding {
	if offer.NIC {
		return Finding{name, OK, "the card ran release chains, and passed its self-test", ""}
	}
	says := func(text string) bool { return strings.Contains(offer.Obstacle, text) }
	const restart = ", then restart the memory node"
	fix := where + "sudo mstflint -d PCI_ADDRESS -i LATEST_FIRMWARE.bin burn, then reboot into a current kernel"
	switch {
	case says("ibverbs-providers"):
		fix = where + "sudo apt install ibverbs-providers" + restart
	case says("cannot reach itself"):
		fix = where + "ip address add ADDRESS/PREFIX dev INTERFACE" + restart
	case says("ConnectX"), says("persistent memory"):
		fix = "none is needed: the default acts as --release remote. Chains need a ConnectX-4 or later, and no pmem"
	}
	return Finding{name, Warning, offer.Obstacle + "; workers send each value twice instead", fix}
}
