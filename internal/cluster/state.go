// Package cluster keeps a cluster's state and membership: in etcd, or for an
// embedded store, in this process and a file. It decides nothing; package recovery does.
package cluster

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/persist"
	"github.com/hdtx/hdtx/internal/placement"
)

var (
	// ErrConflict means that the state changed after it was read. Nothing was written.
	ErrConflict = errors.New("cluster state changed")
	// ErrNotFormed means that there is no state yet.
	ErrNotFormed = errors.New("cluster is not formed: run hdtx init")
	// ErrFormed means that there is a state already.
	ErrFormed = errors.New("cluster is already formed")
	// ErrFormat means that the stored state is damaged, or of an unknown format version.
	ErrFormat = errors.New("unusable cluster state")
)

// State is the one record that every epoch change rewrites. A value that has been shared is not changed.
type State struct {
	// Revision is the store's version of the record, zero if it has never been stored.
	Revision int64 `json:"-"`

	Fabric     string             `json:"fabric"`
	Durability persist.Durability `json:"durability"`
	Config     *placement.Config  `json:"config"`

	// Active is set once the epoch has been recovered, so that workers may attach.
	Active bool `json:"active"`
	// Recoverer is the member that began the epoch. It also fills the epoch's building copies.
	Recoverer string `json:"recoverer,omitempty"`
	// Attempts counts the epochs begun since the last active one.
	Attempts int `json:"attempts,omitempty"`
	// Usable counts the partitions that an active epoch has had. Later ones may not have been zeroed.
	Usable int `json:"usable"`

	// History has a record for recent active epochs, and for older ones whose logs still matter, oldest first.
	History []Record `json:"history,omitempty"`
	// Unsettled lists the entries that have no verdict, or that got it late and are not applied everywhere.
	Unsettled []Unsettled `json:"unsettled,omitempty"`
}

// Record is what recovery knows of the log entries of one epoch. Masks have a bit for each node index.
type Record struct {
	Epoch uint64 `json:"epoch"`
	// Waiting nodes took part in the epoch, and in no active epoch since.
	Waiting uint64 `json:"waiting"`
	// Read nodes have had their rings read: each entry found is committed, unsettled or aborted.
	Read      uint64 `json:"read"`
	Committed []Run  `json:"committed,omitempty"`
	// Tally has been stored by every node of the epoch.
	Tally uint64 `json:"tally,omitempty"`
}

// Run names the entries of a session with sequence numbers from First to Last.
type Run struct {
	Session uint64 `json:"session"`
	First   uint32 `json:"first"`
	Last    uint32 `json:"last"`
}

// EntryID names a log entry.
type EntryID struct {
	Epoch    uint64 `json:"epoch"`
	Session  uint64 `json:"session"`
	Sequence uint32 `json:"sequence"`
}

// Unsettled is an entry that keeps objects out of use.
type Unsettled struct {
	EntryID
	Participants uint64 `json:"participants"`
	Overflow     bool   `json:"overflow,omitempty"`
	// Held objects still await the entry's write, and Pinned ones were read by it. Both are sorted.
	Held   []layout.Addr `json:"held,omitempty"`
	Pinned []layout.Addr `json:"pinned,omitempty"`
}

// SetUnsettled replaces the unsettled entries, and the configuration with one that holds their objects.
func (s *State) SetUnsettled(entries []Unsettled) {
	config := *s.Config
	config.Held, config.Pinned, config.OverflowHeld = nil, nil, false
	for _, entry := range entries {
		config.Held = append(config.Held, entry.Held...)
		config.Pinned = append(config.Pinned, entry.Pinned...)
		config.OverflowHeld = config.OverflowHeld || entry.Overflow
	}
	slices.Sort(config.Held)
	slices.Sort(config.Pinned)
	config.Held, config.Pinned = slices.Compact(config.Held), slices.Compact(config.Pinned)
	s.Config, s.Unsettled = &config, entries
}

// The stored form is the magic, a version byte, and gzipped JSON, whose checksum covers it.
const (
	magic         = "hdtx-cluster"
	formatVersion = 1
	// maxStateSize is under the 1.5 MiB that etcd accepts in a request by default.
	maxStateSize   = 1400 << 10
	maxDecodedSize = 64 << 20
)

// A new gzip writer takes a megabyte, and an epoch change stores the state three times.
var zippers = sync.Pool{New: func() any {
	zip, _ := gzip.NewWriterLevel(nil, gzip.BestSpeed) // Only a bad level fails.
	return zip
}}

// Encode returns the stored form of s.
func (s *State) Encode() ([]byte, error) {
	stored := *s
	stored.SetUnsettled(nil) // The configuration's lists follow from the entries.
	stored.Unsettled = s.Unsettled
	out := bytes.NewBuffer(append([]byte(magic), formatVersion))
	zip := zippers.Get().(*gzip.Writer)
	defer zippers.Put(zip)
	zip.Reset(out)
	if err := errors.Join(json.NewEncoder(zip).Encode(&stored), zip.Close()); err != nil {
		return nil, err
	}
	if out.Len() > maxStateSize {
		return nil, fmt.Errorf("cluster state takes %d bytes and the limit is %d: %d objects await a memory node that is down",
			out.Len(), maxStateSize, len(s.Config.Held)+len(s.Config.Pinned))
	}
	return out.Bytes(), nil
}

// Decode parses and checks a stored state. Its errors wrap ErrFormat.
func Decode(data []byte) (*State, error) {
	rest, ok := bytes.CutPrefix(data, []byte(magic))
	if !ok || len(rest) == 0 {
		return nil, fmt.Errorf("%w: it does not start with %q", ErrFormat, magic)
	}
	if rest[0] != formatVersion {
		return nil, fmt.Errorf("%w: it has format version %d, and this build knows version %d", ErrFormat, rest[0], formatVersion)
	}
	s, err := decodeBody(rest[1:])
	if err != nil {
		return nil, fmt.Errorf("%w: it is truncated or damaged: %w", ErrFormat, err)
	}
	return s, nil
}

func decodeBody(data []byte) (*State, error) {
	zip, err := gzip.NewReader(bytes.NewReader(data))
	if err != nil {
		return nil, err
	}
	text, err := io.ReadAll(io.LimitReader(zip, maxDecodedSize))
	if err != nil {
		return nil, err
	}
	s := new(State)
	if err := json.Unmarshal(text, s); err != nil {
		return nil, err
	}
	if s.Config == nil || s.Usable < 1 || s.Usable > len(s.Config.Partitions) {
		return nil, errors.New("it has no usable partition")
	}
	s.SetUnsettled(s.Unsettled)
	return s, s.Config.Validate()
}
