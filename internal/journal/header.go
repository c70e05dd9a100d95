package journal

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
)

// Reasons to refuse a file. The error that wraps one names the file.
var (
	// ErrTruncated means that a file is shorter than it was made.
	ErrTruncated = errors.New("truncated")
	// ErrVersion means that a file has a format version that this build does not know.
	ErrVersion = errors.New("unknown format version")
	// ErrDamaged means that a file is missing, foreign, or fails its checks.
	ErrDamaged = errors.New("damaged")
)

const (
	// FormatVersion is the version of every file and of the region.
	FormatVersion = 1
	// HeaderSize is the size of the header that starts every file and the region:
	//
	//	magic 8 bytes | version u32 | 0 u32 | node ID, padded to 32 bytes
	HeaderSize = 48

	idOffset = 16
	pageSize = 4096
)

// Magic is the 8 bytes that say what a file is.
type Magic string

const (
	manifestMagic Magic = "hdtxmnft"
	imageMagic    Magic = "hdtximag"
	logMagic      Magic = "hdtxwlog"
	// RegionMagic starts a region.
	RegionMagic Magic = "hdtxregn"
)

// Header returns the header for the node with the given ID.
func (m Magic) Header(id string) []byte {
	header := make([]byte, HeaderSize)
	copy(header, m)
	binary.LittleEndian.PutUint32(header[len(m):], FormatVersion)
	copy(header[idOffset:], id)
	return header
}

// Check returns an error unless the named file, which starts with b, is of this kind and belongs to the node.
func (m Magic) Check(name string, b []byte, id string) error {
	if err := m.checkFormat(name, b); err != nil {
		return err
	}
	if !bytes.Equal(b[:HeaderSize], m.Header(id)) {
		return fmt.Errorf("%s is %w: it does not belong to node %s", name, ErrDamaged, id)
	}
	return nil
}

func (m Magic) checkFormat(name string, b []byte) error {
	if len(b) < HeaderSize {
		return fmt.Errorf("%s is %w: it has %d bytes", name, ErrTruncated, len(b))
	}
	if Magic(b[:len(m)]) != m {
		return fmt.Errorf("%s is %w: it does not start with %q", name, ErrDamaged, string(m))
	}
	if version := binary.LittleEndian.Uint32(b[len(m):]); version != FormatVersion {
		return fmt.Errorf("%s has %w %d: this build reads version %d", name, ErrVersion, version, FormatVersion)
	}
	return nil
}

// CheckSize returns an error if the named file has fewer than want bytes.
func CheckSize(name string, f File, want int64) error {
	size, err := f.Size()
	if err == nil && size < want {
		return fmt.Errorf("%s is %w: it has %d of %d bytes", name, ErrTruncated, size, want)
	}
	return err
}
