package journal

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/zeebo/xxh3"
)

// A log file is a header page and then the groups of one generation, each from the start
// of a page. What follows them is left over from older generations. All fields are u64.
//
//	group  generation | previous generation's end | length | checksum of the items | checksum of these and the offset | items
//	item   offset in the region | length | bytes
//	       1<<63 | offset | length                 a range of zeros
const (
	logStart        = pageSize
	groupHeaderSize = 40
	itemHeaderSize  = 16
	zeroItem        = 1 << 63

	// MaxAppend is the most bytes that one persist message may name.
	MaxAppend = 256 << 20
	// maxBuffer is the size at which a group takes no more messages.
	maxBuffer = 4 << 20
	// maxGroup has room for a full buffer, the largest message and its items' headers.
	maxGroup = maxBuffer + MaxAppend + 1<<20
)

// logSize is fixed, so that truncation shows. Only a group larger than a segment reaches past it.
func (m Manifest) logSize() int64 { return logStart + max(m.Segment, maxGroup) }

func roundUp(n int64) int64 { return (n + pageSize - 1) &^ (pageSize - 1) }

func appendItem(b []byte, first, length uint64) []byte {
	return binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(b, first), length)
}

var errMalformed = fmt.Errorf("the log is %w: an item is malformed or outside the region", ErrDamaged)

// eachItem decodes a group's items. data is nil for a range of zeros.
func eachItem(items []byte, regionSize uint64, fn func(offset, length int64, data []byte) error) error {
	for len(items) > 0 {
		if len(items) < itemHeaderSize {
			return errMalformed
		}
		first, length := binary.LittleEndian.Uint64(items), binary.LittleEndian.Uint64(items[8:])
		offset, rest := first&^zeroItem, items[itemHeaderSize:]
		if length > regionSize || offset > regionSize-length {
			return errMalformed
		}
		var data []byte
		if first&zeroItem == 0 {
			if length > uint64(len(rest)) {
				return errMalformed
			}
			data = rest[:length]
		}
		if length > 0 {
			if err := fn(int64(offset), int64(length), data); err != nil {
				return err
			}
		}
		items = rest[len(data):]
	}
	return nil
}

type groupHeader struct {
	generation  uint64
	previousEnd int64
	length      int64
	checksum    uint64
}

type logFile struct {
	File
	name    string
	salt    uint64
	segment int64
	// allocated is how far the file has no hole. A sync of those pages writes no metadata.
	allocated int64
	syncer
}

func (d *Dir) openLog(name string) (*logFile, error) {
	m := d.manifest
	f, err := d.open(name, logMagic, m.logSize())
	if err != nil {
		return nil, err
	}
	_, allocated, err := f.NextData(0)
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return &logFile{File: f, name: d.Path(name), salt: m.Salt, segment: m.Segment, allocated: allocated}, nil
}

func (l *logFile) headerChecksum(header []byte, offset int64) uint64 {
	return xxh3.HashSeed(header[:groupHeaderSize-8], l.salt+uint64(offset))
}

// seal fills in the header of a group, and pads it to whole pages.
func (l *logFile) seal(group []byte, offset int64, generation uint64, previousEnd int64) []byte {
	items := group[groupHeaderSize:]
	binary.LittleEndian.PutUint64(group, generation)
	binary.LittleEndian.PutUint64(group[8:], uint64(previousEnd))
	binary.LittleEndian.PutUint64(group[16:], uint64(len(items)))
	binary.LittleEndian.PutUint64(group[24:], xxh3.Hash(items))
	binary.LittleEndian.PutUint64(group[32:], l.headerChecksum(group, offset))
	return append(group, zeros[:int(roundUp(int64(len(group))))-len(group)]...)
}

func (l *logFile) parseHeader(b []byte, offset int64) (h groupHeader, ok bool) {
	h = groupHeader{
		generation:  binary.LittleEndian.Uint64(b),
		previousEnd: int64(binary.LittleEndian.Uint64(b[8:])),
		length:      int64(binary.LittleEndian.Uint64(b[16:])),
		checksum:    binary.LittleEndian.Uint64(b[24:]),
	}
	return h, h.length > 0 && h.length < maxGroup && binary.LittleEndian.Uint64(b[32:]) == l.headerChecksum(b, offset)
}

// write stores a sealed group durably. On the file's first lap it also writes zeros ahead,
// in growing steps, so that few syncs allocate and a small store stays small.
func (l *logFile) write(group []byte, offset int64) error {
	if _, err := l.WriteAt(group, offset); err != nil {
		return err
	}
	if end := offset + int64(len(group)); end > l.allocated {
		l.allocated = min(end+min(end, int64(len(zeros))), logStart+l.segment)
		if err := writeZeros(l, end, l.allocated); err != nil {
			return err
		}
	}
	return l.sync(l.File)
}

// extent is where a generation's whole groups lie.
type extent struct {
	last, end   int64 // the start of the last group, and its end; both logStart if there is none
	previousEnd int64
}

// scan calls fn, which may keep its argument, with the items of each of a generation's groups.
// It stops at the first that is not whole.
func (l *logFile) scan(generation uint64, fn func(items []byte) error) (extent, error) {
	e := extent{last: logStart, end: logStart}
	header := make([]byte, groupHeaderSize)
	for {
		if _, err := l.ReadAt(header, e.end); err != nil {
			return e, ignoreEOF(err)
		}
		h, ok := l.parseHeader(header, e.end)
		if !ok || h.generation != generation {
			return e, nil
		}
		items := make([]byte, h.length)
		if _, err := l.ReadAt(items, e.end+groupHeaderSize); err != nil || xxh3.Hash(items) != h.checksum {
			return e, ignoreEOF(err)
		}
		if err := fn(items); err != nil {
			return e, err
		}
		e = extent{last: e.end, end: e.end + roundUp(groupHeaderSize+h.length), previousEnd: h.previousEnd}
	}
}

func ignoreEOF(err error) error {
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// checkTail tells a torn tail from damage. A group is written only after the one before
// it is synced, so any later header shows that the group at end was once whole.
func (l *logFile) checkTail(generation uint64, end int64) error {
	chunk := make([]byte, min(l.segment, 256<<10))
	return EachExtent(l, end, logStart+l.segment, func(from, to int64) error {
		for from = roundUp(from); from < to; from += int64(len(chunk)) {
			b := chunk[:min(to-from, int64(len(chunk)))]
			if _, err := l.ReadAt(b, from); err != nil {
				return err
			}
			for i := 0; i+groupHeaderSize <= len(b); i += pageSize {
				offset := from + int64(i)
				if h, ok := l.parseHeader(b[i:], offset); ok && (h.generation > generation || h.generation == generation && offset > end) {
					return l.damagedAt(end)
				}
			}
		}
		return nil
	})
}

func (l *logFile) damagedAt(offset int64) error {
	return fmt.Errorf("%s is %w: the synced group at byte %d is unreadable", l.name, ErrDamaged, offset)
}

// resync makes a generation's last group durable. It writes the group again, because after
// a failed sync the kernel serves pages that it will never write.
func (l *logFile) resync(e extent) error {
	if e.last == e.end {
		return nil
	}
	group := make([]byte, e.end-e.last)
	if _, err := l.ReadAt(group, e.last); err != nil {
		return err
	}
	return l.write(group, e.last)
}
