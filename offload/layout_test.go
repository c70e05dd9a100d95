package offload

import (
	"encoding/hex"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// sample returns what testdata/chain.c describes: a chain whose indexes have wrapped, and a patch.
func sample() (write, add, wait, enable, receive, patch []byte) {
	const k = 40001
	region := Region{Base: 0x7e0000000000, Size: 1 << 20, PieceShift: 30, Keys: []uint32{0x6677}}
	c := Chains{
		Memory: make([]byte, MemorySize), Address: 0x7f0000100000, Key: 0x4455,
		Numbers: Numbers{Control: 0x111, Work: 0x222, Arrivals: 0x333}, Count: region.Segment(24, 8),
	}
	c.Refill(k)
	block := func(queue int, index uint64) []byte { return c.Memory[blockAt(queue, index):][:blockSize] }
	patch = make([]byte, PatchSize)
	region.Patch(patch, 0x9000, 0x1000, 0x420)
	return block(WorkAt, 2*k), block(WorkAt, 2*k+1), block(ControlAt, 2*k), block(ControlAt, 2*k+1), c.receive(k)[:receiveSize], patch
}

func hexes(parts ...[]byte) (texts []string) {
	for _, part := range parts {
		texts = append(texts, hex.EncodeToString(part))
	}
	return texts
}

func TestEntriesAgreeWithTheHeadersOfRDMACore(t *testing.T) {
	if _, err := os.Stat("/usr/include/infiniband/mlx5dv.h"); err != nil {
		t.Skipf("libibverbs-dev is not installed: %v", err)
	}
	program := filepath.Join(t.TempDir(), "chain")
	if output, err := exec.CommandContext(t.Context(), "cc", "-o", program, "testdata/chain.c").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	output, err := exec.CommandContext(t.Context(), program).Output()
	must(t, err)
	write, add, wait, enable, receive, patch := sample()
	got, want := hexes(write[:48], add, wait[:16], enable[:16], receive, patch), strings.Fields(string(output))
	if !slices.Equal(got, want) {
		t.Errorf("got  %q\nwant %q", got, want)
	}
}

// words lists the 32-bit words that are not zero.
func words(b []byte) string {
	var list []string
	for at := 0; at < len(b); at += 4 {
		if word := be.Uint32(b[at:]); word != 0 {
			list = append(list, fmt.Sprintf("%x:%08x", at, word))
		}
	}
	return strings.Join(list, " ")
}

func TestGoldenBytes(t *testing.T) {
	write, add, wait, enable, _, _ := sample()
	forced := make([]byte, CapabilitySize)
	forced[0x10], forced[0x13] = 0x02, 0x01
	infiniBand := Card{Path: Path{Port: 1, MTU: 5, LID: 0x77}, Domain: 0x21}
	ethernet := Card{
		Path: Path{Port: 1, MTU: 3, Ethernet: true, GIDIndex: 3, GID: [16]byte{10: 0xff, 0xff, 192, 0, 2, 1}, MAC: [6]byte{2, 3, 4, 5, 6, 7}},
		RoCE: make([]byte, CapabilitySize), Domain: 0x21,
	}
	looped := ethernet
	looped.RoCE = forced
	q := QueuePair{CQ: 0x31, Page: 0x41, Queue: 0x51, Records: 0x61}
	managed := q
	managed.Managed, managed.RecordAt = true, 0x40

	for _, tc := range []struct {
		name  string
		bytes []byte
		want  string
	}{
		{"WRITE", write, "0:00388208 4:00022203 10:00007f00 14:00112000 18:00004455 20:00000008 24:00004455 28:00007f00 2c:00112008"},
		{"FETCH_ADD", add, "0:00388312 4:00022204 8:00000008 10:00007e00 14:00000018 18:00006677 30:00000008 34:00004455 38:00007f00 3c:00112010"},
		{"WAIT", wait, "0:0038820f 4:00011102 18:00009c41 1c:00000333"},
		{"SEND_EN", enable, "0:00388317 4:00011102 18:00003884 1c:00000222"},
		{"general capabilities", QueryGeneral(), "0:01000000 4:00000001"},
		{"RoCE capabilities", QueryRoCE(), "0:01000000 4:00000009"},
		{"create", infiniBand.Create(q),
			"0:05000000 18:00001800 1c:00000021 20:00004800 24:00000041 94:00000031 a8:00000001 b4:00000031 c4:03000000 e8:10000000 fc:00000061 108:00000051 10c:80000000"},
		{"create managed", looped.Create(managed),
			"0:05000000 18:00001800 1c:00000021 20:00004840 24:00000041 94:00000031 a8:00000003 b4:00000031 bc:00000040 c4:03000000 e8:10000000 fc:00000061 108:00000051 10c:80000000"},
		{"to init", infiniBand.Connect(0x99)[0], "0:05020000 8:00000099 18:00001800 54:00010000 a8:0001e000"},
		{"to receiving, by LID", infiniBand.Connect(0x99)[1], "0:05030000 8:00000099 10:0000000e 20:be000000 2c:00000099 34:00000077 54:00010000 a8:0081e000"},
		{"to receiving, forced", looped.Connect(0x99)[1], "0:05030000 8:00000099 10:0000000e 20:7e000000 2c:00000099 30:80000000 54:00010000 a8:0081e000"},
		{"to receiving, by GID", ethernet.Connect(0x99)[1],
			"0:05030000 8:00000099 10:0000000e 20:7e000000 2c:00000099 38:00030001 48:0000ffff 4c:c0000201 50:0000c000 54:00010203 58:04050607 a8:0081e000"},
		{"to ready", infiniBand.Connect(0x99)[2], "0:05040000 8:00000099 38:80000000 88:00860000"},
	} {
		if got := words(tc.bytes); got != tc.want {
			t.Errorf("%s:\ngot  %s\nwant %s", tc.name, got, tc.want)
		}
	}
	general := make([]byte, CapabilitySize)
	if HasCrossChannel(general) {
		t.Error("a card with no capability has WAIT")
	}
	if general[0x55] = 0x08; !HasCrossChannel(general) {
		t.Error("the cross-channel capability was missed")
	}
}
