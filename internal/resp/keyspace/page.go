package keyspace

import (
	"encoding/binary"
	"math/bits"

	"github.com/zeebo/xxh3"
)

// A page is a list of fields, each followed by its value, each of those preceded by its length as a uvarint.

const (
	idSize   = 16
	headSize = idSize + 8 + 8 + 8 + 4
	maxPages = 1 << 30
)

// head describes a hash whose fields are spread over pages by linear hashing.
type head struct {
	id     [idSize]byte // names the pages, so that RENAME need not move them
	seed   uint64       // random, so that clients cannot aim fields at one page
	fields uint64
	size   uint64 // of all pages
	pages  uint32
}

func validHead(b []byte) bool {
	if len(b) != headSize {
		return false
	}
	h := decodeHead(b)
	return h.pages > 0 && h.pages <= maxPages && h.fields > 0 && h.fields <= 1<<62
}

func decodeHead(b []byte) head {
	return head{
		id:     [idSize]byte(b),
		seed:   binary.BigEndian.Uint64(b[idSize:]),
		fields: binary.BigEndian.Uint64(b[idSize+8:]),
		size:   binary.BigEndian.Uint64(b[idSize+16:]),
		pages:  binary.BigEndian.Uint32(b[idSize+24:]),
	}
}

func (h *head) append(b []byte) []byte {
	b = append(b, h.id[:]...)
	b = binary.BigEndian.AppendUint64(b, h.seed)
	b = binary.BigEndian.AppendUint64(b, h.fields)
	b = binary.BigEndian.AppendUint64(b, h.size)
	return binary.BigEndian.AppendUint32(b, h.pages)
}

func (h *head) appendPageKey(b []byte, page uint32) []byte {
	return binary.BigEndian.AppendUint32(append(append(b, reserved, pageMarker), h.id[:]...), page)
}

// pageOf returns the page that a field belongs on.
func (h *head) pageOf(field []byte) uint32 {
	if h.pages == 1 {
		return 0
	}
	mask := uint32(1)<<bits.Len32(h.pages-1) - 1
	page := uint32(xxh3.HashSeed(field, h.seed)) & mask
	if page >= h.pages {
		page &= mask >> 1
	}
	return page
}

// parentOf returns the page whose split makes the given one.
func parentOf(page uint32) uint32 { return page &^ (1 << (bits.Len32(page) - 1)) }

// cutItem takes a field or a value off the front of a page.
func cutItem(page []byte) (item, rest []byte, ok bool) {
	length, n := binary.Uvarint(page)
	if n <= 0 || length > uint64(len(page)-n) {
		return nil, nil, false
	}
	return page[n : n+int(length)], page[n+int(length):], true
}

// cutPair takes a field and its value off the front of a page that countPairs has accepted.
func cutPair(page []byte) (field, value, rest []byte) {
	field, rest, _ = cutItem(page)
	value, rest, _ = cutItem(rest)
	return field, value, rest
}

// skipItem returns where the item that starts at an offset ends, which is past the page if it is malformed.
// Every command walks a page, so short items take a short cut.
func skipItem(page []byte, at int) int {
	if page[at] < 0x80 {
		return at + 1 + int(page[at])
	}
	return skipLongItem(page, at)
}

func skipLongItem(page []byte, at int) int {
	if _, rest, ok := cutItem(page[at:]); ok {
		return len(page) - len(rest)
	}
	return len(page) + 1
}

func countPairs(page []byte) (pairs uint64, wellFormed bool) {
	var items uint64
	at := 0
	for ; at < len(page); items++ {
		at = skipItem(page, at)
	}
	return items / 2, at == len(page) && items%2 == 0
}

// findPair returns a field's value, and where the pair lies. For a missing field, from and to are the page's end.
func findPair(page, field []byte) (value []byte, from, to int) {
	for ; from < len(page); from = to {
		middle := skipItem(page, from)
		to = skipItem(page, middle)
		if middle-from > len(field) && (len(field) == 0 || page[middle-1] == field[len(field)-1]) {
			if name, value, _ := cutPair(page[from:]); string(name) == string(field) {
				return value, from, to
			}
		}
	}
	return nil, len(page), len(page)
}

func appendPair(page, field, value []byte) []byte {
	page = append(binary.AppendUvarint(page, uint64(len(field))), field...)
	return append(binary.AppendUvarint(page, uint64(len(value))), value...)
}
