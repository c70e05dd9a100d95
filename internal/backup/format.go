package backup

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/zeebo/xxh3"

	"github.com/hdtx/hdtx/compute"
)

// A backup is a header and frames. Numbers are little-endian.
//
//	header   "hdtxback" | version u32
//	frame    kind u8 | payload size u32 | payload | checksum u64
//	table    flags u8 (1 sealed, 2 for blind writes) | name
//	records  (key size uvarint | value size uvarint | key | value)..., of the latest table
//	end      no payload; nothing follows it
//
// A checksum is XXH3 of the rest of its frame, seeded with the checksum before it or with zero,
// so a frame that is missing or out of place is noticed too.
const (
	magic   = "hdtxback"
	version = 1

	tableFrame, recordsFrame, endFrame = 'T', 'R', 'E'

	sealedFlag, blindFlag = 1, 2

	frameHeaderSize = 5
	// frameTarget is the size at which a records frame ends, and maxPayload allows for one more record.
	frameTarget = 1 << 20
	maxPayload  = frameTarget + compute.MaxKeySize + compute.MaxValueSize + 2*binary.MaxVarintLen32
)

// ErrDamaged means that a file is not a whole, intact backup of a version that this program knows.
var ErrDamaged = errors.New("unusable backup")

// encoder writes frames. Its first error sticks.
type encoder struct {
	to       io.Writer
	frame    []byte
	checksum uint64
	written  int64
	err      error
}

func newEncoder(to io.Writer) *encoder {
	e := &encoder{to: to}
	e.write(binary.LittleEndian.AppendUint32([]byte(magic), version))
	return e
}

func (e *encoder) write(b []byte) {
	if e.err == nil {
		_, e.err = e.to.Write(b)
		e.written += int64(len(b))
	}
}

// begin writes the frame in the making, and starts one of the given kind.
func (e *encoder) begin(kind byte) {
	e.flush()
	e.frame = append(e.frame, kind, 0, 0, 0, 0)
}

func (e *encoder) flush() {
	if len(e.frame) > 0 {
		binary.LittleEndian.PutUint32(e.frame[1:], uint32(len(e.frame)-frameHeaderSize))
		e.checksum = xxh3.HashSeed(e.frame, e.checksum)
		e.write(binary.LittleEndian.AppendUint64(e.frame, e.checksum))
		e.frame = e.frame[:0]
	}
}

func (e *encoder) table(t Table) {
	var flags byte
	if t.Sealed {
		flags |= sealedFlag
	}
	if t.BlindWrites {
		flags |= blindFlag
	}
	e.begin(tableFrame)
	e.frame = append(append(e.frame, flags), t.Name...)
}

func (e *encoder) record(key, value []byte) {
	if e.frame[0] != recordsFrame || len(e.frame) >= frameTarget {
		e.begin(recordsFrame)
	}
	e.frame = binary.AppendUvarint(binary.AppendUvarint(e.frame, uint64(len(key))), uint64(len(value)))
	e.frame = append(append(e.frame, key...), value...)
}

func (e *encoder) end() error {
	e.begin(endFrame)
	e.flush()
	return e.err
}

// visitor gets what a backup holds, each frame once it has been verified. Any of its functions may be nil.
type visitor struct {
	table    func(Table) error
	record   func(key, value []byte) error // the bytes last until it returns
	position func(bytes int64)
}

type decoder struct {
	visitor
	from     *bufio.Reader
	frame    []byte
	checksum uint64
	summary  Summary
}

func decode(ctx context.Context, from io.Reader, v visitor) (Summary, error) {
	d := &decoder{visitor: v, from: bufio.NewReader(from)}
	err := d.header()
	for ended := false; err == nil && !ended; {
		if ended, err = d.next(); err == nil {
			err = ctx.Err()
		}
	}
	return d.summary, err
}

func (d *decoder) damaged(cause string) error {
	return fmt.Errorf("%w: %s at byte %d", ErrDamaged, cause, d.summary.Bytes)
}

// fill reads size more bytes of the frame.
func (d *decoder) fill(size int) error {
	at := len(d.frame)
	d.frame = slices.Grow(d.frame, size)[:at+size]
	_, err := io.ReadFull(d.from, d.frame[at:])
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return d.damaged("the file is cut short in the frame")
	}
	return err
}

func (d *decoder) header() error {
	err := d.fill(len(magic) + 4)
	if errors.Is(err, ErrDamaged) || err == nil && string(d.frame[:len(magic)]) != magic {
		return fmt.Errorf("%w: it does not start as an hdtx backup does", ErrDamaged)
	} else if err != nil {
		return err
	}
	if found := binary.LittleEndian.Uint32(d.frame[len(magic):]); found != version {
		return fmt.Errorf("%w: it has format version %d, and this hdtx reads version %d", ErrDamaged, found, version)
	}
	d.summary.Bytes = int64(len(d.frame))
	return nil
}

func (d *decoder) next() (ended bool, err error) {
	d.frame = d.frame[:0]
	if err := d.fill(frameHeaderSize); err != nil {
		return false, err
	}
	size := binary.LittleEndian.Uint32(d.frame[1:])
	if size > maxPayload {
		return false, d.damaged("an oversized frame")
	}
	if err := d.fill(int(size) + 8); err != nil {
		return false, err
	}
	body := d.frame[:frameHeaderSize+size]
	if d.checksum = xxh3.HashSeed(body, d.checksum); d.checksum != binary.LittleEndian.Uint64(d.frame[len(body):]) {
		return false, d.damaged("a wrong checksum in the frame")
	}
	switch kind, payload := body[0], body[frameHeaderSize:]; {
	case kind == tableFrame:
		err = d.tableFrame(payload)
	case kind == recordsFrame && len(d.summary.Tables) > 0:
		err = d.recordsFrame(payload)
	case kind == endFrame && size == 0:
		if _, err = d.from.ReadByte(); err == nil {
			err = d.damaged("more bytes after the last frame")
		} else if errors.Is(err, io.EOF) {
			ended, err = true, nil
		}
	default:
		err = d.damaged("an unexpected frame")
	}
	if d.summary.Bytes += int64(len(d.frame)); d.position != nil {
		d.position(d.summary.Bytes)
	}
	return ended, err
}

func (d *decoder) tableFrame(payload []byte) error {
	if len(payload) < 2 || len(payload) > 1+compute.MaxNameSize || payload[0] > sealedFlag|blindFlag {
		return d.damaged("a malformed table")
	}
	t, before := Table{Name: string(payload[1:]), Sealed: payload[0]&sealedFlag != 0, BlindWrites: payload[0]&blindFlag != 0}, d.summary.Tables
	if len(before) > 0 && t.Name <= before[len(before)-1].Name {
		return d.damaged("a table out of order")
	}
	if d.summary.Tables = append(before, t); d.table != nil {
		return d.table(t)
	}
	return nil
}

func (d *decoder) recordsFrame(payload []byte) error {
	for len(payload) > 0 {
		keySize, n := binary.Uvarint(payload)
		valueSize, m := binary.Uvarint(payload[max(n, 0):])
		if n <= 0 || m <= 0 || keySize > compute.MaxKeySize || valueSize > compute.MaxValueSize || keySize+valueSize > uint64(len(payload)-n-m) {
			return d.damaged("a malformed record in the frame")
		}
		payload = payload[n+m:]
		if d.summary.Records++; d.record != nil {
			if err := d.record(payload[:keySize], payload[keySize:keySize+valueSize]); err != nil {
				return err
			}
		}
		payload = payload[keySize+valueSize:]
	}
	return nil
}
