package memnode

import (
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"

	"golang.org/x/sys/unix"

	"github.com/hdtx/hdtx/internal/control"
	"github.com/hdtx/hdtx/internal/journal"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/persist"
)

// storage is a region and what makes it durable.
type storage struct {
	*mapping
	id         string
	geometry   layout.Region
	durability persist.Durability
	dir        *journal.Dir     // nil for a throw-away node
	journal    *journal.Journal // only with disk durability
}

func openStorage(o Options, onFailure func(error)) (*storage, error) {
	s := &storage{durability: o.Durability}
	if err := s.open(o, onFailure); err != nil {
		return nil, errors.Join(err, s.close(false))
	}
	return s, nil
}

func (s *storage) open(o Options, onFailure func(error)) (err error) {
	var m journal.Manifest
	if o.Dir != "" {
		if s.dir, err = journal.OpenDir(o.FS, o.Dir); err != nil {
			return err
		}
		m = s.dir.Manifest()
	}
	if s.geometry, err = o.geometry(m); err != nil {
		return err
	}
	if s.id = m.ID; m.State == journal.Empty {
		if err := s.startAfresh(o); err != nil {
			return err
		}
	}
	switch {
	case s.dir != nil && s.durability == persist.Memory:
		return s.openShared(o)
	case s.durability == persist.Pmem:
		return s.openPmem()
	}
	if s.mapping, err = mapAnonymous(s.geometry.Size()); err != nil {
		return err
	}
	if s.durability == persist.Disk {
		s.journal, err = journal.Open(s.dir, s.bytes, journal.Options{Region: s.geometry, LogSize: o.LogSize, Manual: o.Manual, OnFailure: onFailure})
	}
	s.stamp()
	return err
}

// startAfresh gives the node a new identity and no data.
func (s *storage) startAfresh(o Options) error {
	var random [24]byte
	if _, err := io.ReadFull(o.Rand, random[:]); err != nil {
		return fmt.Errorf("make the node's ID: %w", err)
	}
	s.id = hex.EncodeToString(random[8:])
	if s.dir == nil {
		return nil
	}
	return s.dir.Store(journal.Manifest{ID: s.id, Region: s.geometry, Durability: s.durability, Salt: binary.LittleEndian.Uint64(random[:])})
}

func (s *storage) stamp() { copy(s.bytes, journal.RegionMagic.Header(s.id)) }

// markLive records that the region itself holds the current data.
func (s *storage) markLive() error {
	m := s.dir.Manifest()
	m.State, m.Region = journal.Live, s.geometry
	return s.dir.Store(m)
}

// epoch returns the epoch and its tally. A tally names its epoch, since the first release leaves it behind at a fence.
func (s *storage) epoch() (uint64, control.Tally) {
	word := func(i int) uint64 { return binary.LittleEndian.Uint64(s.bytes[epochOffset+8*i:]) }
	if word(3) != word(0) {
		return word(0), control.Tally{}
	}
	return word(0), control.Tally{Own: word(1), All: word(2)}
}

// setEpoch is durable after the next sync.
func (s *storage) setEpoch(epoch uint64, tally control.Tally) error {
	words := s.bytes[epochOffset:][:4*8]
	for i, word := range []uint64{epoch, tally.Own, tally.All, epoch} {
		binary.LittleEndian.PutUint64(words[8*i:], word)
	}
	if s.journal != nil {
		s.journal.Put(epochOffset, words)
	}
	return s.flush(epochOffset, uint64(len(words)))
}

// erase zeroes a range, which is durable after the next sync.
func (s *storage) erase(offset, length uint64) error {
	if err := s.zero(offset, length); err != nil {
		return err
	}
	if s.journal != nil {
		s.journal.Zero(offset, length)
	}
	return s.flush(offset, length)
}

// flush writes the CPU's own stores back to persistent memory, if that is where the region is.
func (s *storage) flush(offset, length uint64) error {
	if s.durability != persist.Pmem {
		return nil
	}
	return unix.Msync(s.bytes[offset&^(layout.PageSize-1):offset+length], unix.MS_SYNC)
}

// sync returns once every message received and every change made so far is durable.
func (s *storage) sync() error {
	if s.journal == nil {
		return nil
	}
	return s.journal.Commit()
}

func (s *storage) receive(message []byte, answer func(error)) {
	if s.journal != nil {
		s.journal.Append(message, answer)
		return
	}
	answer(persist.Each(message, s.bytes, func(uint64, []byte) {}))
}

// close releases whatever is open. Unless clean, it writes nothing.
func (s *storage) close(clean bool) (err error) {
	switch {
	case s.journal != nil && clean:
		err = s.journal.Close()
	case s.journal != nil:
		err = s.journal.Abandon()
	case s.dir != nil && s.durability == persist.Memory && clean:
		err = s.saveShared()
	}
	if s.mapping != nil {
		err = errors.Join(err, s.mapping.close())
	}
	if s.dir != nil {
		err = errors.Join(err, s.dir.Close())
	}
	return err
}
