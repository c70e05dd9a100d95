// Package keyspace stores Redis keys as the records of one table, and frees those that expire.
// docs/redis.md gives the encoding, which Go clients may rely on.
package keyspace

import (
	"encoding/binary"

	"github.com/hdtx/hdtx/compute"
)

// TableName names the table that holds every key.
const TableName = "redis"

// MaxStringSize leaves room in a record for the tag and a deadline.
const MaxStringSize = compute.MaxValueSize - 1 - deadlineSize

// A value begins with a tag: the format's version in the high four bits, then a flag and a type.
const (
	tagString    = 0x10
	tagHash      = 0x11
	tagPagedHash = 0x12
	tagExpires   = 0x08 // a deadline follows

	deadlineSize = 8
)

// Record keys that begin with reserved are told apart by their second byte.
const (
	reserved     = 0xff // twice: a Redis key that itself begins with this byte
	pageMarker   = 'p'  // a page of a hash
	orphanMarker = 'o'  // a deleted hash, whose pages are still to be freed
)

// RecordKey returns the key of the record that holds a Redis key.
func RecordKey(key []byte) []byte {
	if len(key) > 0 && key[0] == reserved {
		return append([]byte{reserved}, key...)
	}
	return key
}

// redisKey is the inverse of RecordKey. It reports false for a record that holds no Redis key.
func redisKey(record []byte) ([]byte, bool) {
	if len(record) > 0 && record[0] == reserved {
		return record[1:], len(record) > 1 && record[1] == reserved
	}
	return record, true
}

// Kind is the type of a key's value.
type Kind uint8

// The kinds of value. A Foreign one was written through the Go API, in some other encoding.
const (
	None Kind = iota
	String
	Hash
	Foreign
)

// String returns the name that TYPE gives.
func (k Kind) String() string { return [...]string{"none", "string", "hash", "foreign"}[k] }

// Entry is a key as a transaction found it. A key that has expired is of kind None.
type Entry struct {
	Kind     Kind
	Deadline int64  // Unix milliseconds, or 0
	Value    []byte // read-only; a String's contents

	tag     byte
	expired bool   // the record is still there
	head    []byte // set if the record, expired or not, owns pages
	key     []byte // of the record
}

// Exists reports whether the key has a value.
func (e *Entry) Exists() bool { return e.Kind != None }

// decode fills in an entry that has only its key.
func (e *Entry) decode(value []byte, clock *Clock) {
	e.Kind = Foreign
	if len(value) == 0 {
		return
	}
	tag, body := value[0]&^tagExpires, value[1:]
	var deadline int64
	if value[0]&tagExpires != 0 {
		if len(body) < deadlineSize {
			return
		}
		if deadline, body = int64(binary.BigEndian.Uint64(body)), body[deadlineSize:]; deadline <= 0 {
			return
		}
	}
	switch {
	case tag == tagString:
		e.Kind = String
	case tag == tagHash && len(body) > 0:
		e.Kind = Hash
	case tag == tagPagedHash && validHead(body):
		e.Kind, e.head = Hash, body
	default:
		return
	}
	if clock.Passed(deadline) {
		e.Kind, e.expired = None, true
		return
	}
	e.tag, e.Deadline, e.Value = tag, deadline, body
}

func appendRecord(b []byte, tag byte, deadline int64, body []byte) []byte {
	if deadline == 0 {
		return append(append(b, tag), body...)
	}
	return append(binary.BigEndian.AppendUint64(append(b, tag|tagExpires), uint64(deadline)), body...)
}

// Live returns the Redis key that a record holds and its kind, which is None for any other record.
func Live(record compute.Record, clock *Clock) ([]byte, Kind) {
	key, ok := redisKey(record.Key)
	if !ok {
		return nil, None
	}
	var e Entry
	e.decode(record.Value, clock)
	return key, e.Kind
}
