package control

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"
)

// A frame is a little-endian u32 length and that much JSON.
const (
	maxRequest = 8 << 10 // room to name every ring
	maxReply   = 2 << 20 // room for a Log of every ring
	// maxInFlight bounds the requests that a client may have unanswered.
	maxInFlight = 64
)

// A frame is a ping, an event, a request, or the reply with the request's ID.
type frame struct {
	Ping  time.Duration `json:"ping,omitempty"` // how often the sender wants one
	Event *Event        `json:"event,omitempty"`
	ID    uint64        `json:"id,omitempty"`

	Method  string `json:"method,omitempty"`
	Epoch   uint64 `json:"epoch,omitempty"`
	Workers int    `json:"workers,omitempty"`
	Keep    []int  `json:"keep,omitempty"`
	Offset  uint64 `json:"offset,omitempty"`
	Length  uint64 `json:"length,omitempty"`
	Member  string `json:"member,omitempty"`
	Tally   Tally  `json:"tally,omitzero"`

	Info   Info         `json:"info,omitzero"`
	Grants []Grant      `json:"grants,omitempty"`
	Logs   []Log        `json:"logs,omitempty"`
	Error  *remoteError `json:"error,omitempty"`
}

func (f *frame) encode() ([]byte, error) {
	body, err := json.Marshal(f)
	return append(binary.LittleEndian.AppendUint32(nil, uint32(len(body))), body...), err
}

func readFrame(r io.Reader, limit uint32) (*frame, error) {
	var header [4]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return nil, err
	}
	size := binary.LittleEndian.Uint32(header[:])
	if size > limit {
		return nil, fmt.Errorf("frame of %d bytes is over the limit of %d", size, limit)
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(r, body); err != nil {
		return nil, err
	}
	f := new(frame)
	return f, json.Unmarshal(body, f)
}

var sentinels = map[string]error{"stale": ErrStale, "dirty": ErrDirty, "rings": ErrNoRings, "closed": ErrClosed}

type remoteError struct {
	Text string `json:"text"`
	Code string `json:"code,omitempty"`
}

func newRemoteError(err error) *remoteError {
	if err == nil {
		return nil
	}
	remote := &remoteError{Text: err.Error()}
	for code, sentinel := range sentinels {
		if errors.Is(err, sentinel) {
			remote.Code = code
		}
	}
	return remote
}

func (e *remoteError) Error() string { return e.Text }

func (e *remoteError) Unwrap() error {
	if strings.HasPrefix(e.Text, ErrUnknownRequest.Error()) { // The first release gives it no code.
		return ErrUnknownRequest
	}
	return sentinels[e.Code]
}
