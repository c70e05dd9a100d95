package journal

import (
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"fmt"

	"github.com/zeebo/xxh3"

	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/persist"
)

// State says where a directory's current data is.
type State string

const (
	// Empty directories hold no data: they are new, or their creation was cut short.
	Empty State = ""
	// Live data is in the image and the log with disk durability, and in the region otherwise.
	Live State = "live"
	// Saved data is in the image alone.
	Saved State = "saved"
)

// Manifest describes a directory. Its file is a header, then length u64 | checksum u64 | JSON.
type Manifest struct {
	// ID is at most 32 hexadecimal digits.
	ID         string             `json:"id"`
	Region     layout.Region      `json:"region"`
	Durability persist.Durability `json:"durability"`
	State      State              `json:"state"`
	// Segment is how many bytes a log file takes before the other one starts.
	Segment int64 `json:"segment"`
	// Salt keys the log's checksums, so that stored data cannot pass for a group's header.
	Salt uint64 `json:"salt"`
	// Generation is the first one of the log that the image may lack.
	Generation uint64 `json:"generation"`
}

const manifestBody = HeaderSize + 16

func (m Manifest) encode() ([]byte, error) {
	body, err := json.Marshal(m)
	b := binary.LittleEndian.AppendUint64(manifestMagic.Header(m.ID), uint64(len(body)))
	return append(binary.LittleEndian.AppendUint64(b, xxh3.Hash(body)), body...), err
}

func parseManifest(name string, b []byte) (m Manifest, err error) {
	if err := manifestMagic.checkFormat(name, b); err != nil {
		return m, err
	}
	if len(b) < manifestBody || uint64(len(b)-manifestBody) < binary.LittleEndian.Uint64(b[HeaderSize:]) {
		return m, fmt.Errorf("%s is %w: it has %d bytes", name, ErrTruncated, len(b))
	}
	body := b[manifestBody:]
	if xxh3.Hash(body) != binary.LittleEndian.Uint64(b[HeaderSize+8:]) || json.Unmarshal(body, &m) != nil {
		return m, fmt.Errorf("%s is %w: its checksum does not match", name, ErrDamaged)
	}
	_, err = hex.DecodeString(m.ID)
	if err != nil || m.Region.Data < layout.MinData || m.Region.Data > uint64(layout.MaxAddr) || m.Segment < 0 {
		return m, fmt.Errorf("%s is %w: it describes no possible node", name, ErrDamaged)
	}
	return m, manifestMagic.Check(name, b, m.ID)
}
