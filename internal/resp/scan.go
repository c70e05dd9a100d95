package resp

import (
	"strconv"

	"github.com/hdtx/hdtx/compute"
	"github.com/hdtx/hdtx/internal/resp/keyspace"
	"github.com/hdtx/hdtx/internal/resp/wire"
)

const (
	defaultScanCount = 10
	maxScanCount     = 10_000
)

type scanOptions struct {
	count         int
	pattern, kind []byte // nil if not given
}

func parseScanOptions(args [][]byte, allowType bool) (scanOptions, error) {
	o := scanOptions{count: defaultScanCount}
	for ; len(args) > 0; args = args[2:] {
		switch {
		case len(args) < 2:
			return o, errSyntax
		case equalFold(args[0], "count"):
			n, ok := wire.ParseInt(args[1])
			if !ok {
				return o, errNotInteger
			}
			if n < 1 {
				return o, errSyntax
			}
			o.count = int(min(n, maxScanCount))
		case equalFold(args[0], "match"):
			o.pattern = args[1]
			if err := checkPattern(o.pattern); err != nil {
				return o, err
			}
		case allowType && equalFold(args[0], "type"):
			o.kind = args[1]
		default:
			return o, errSyntax
		}
	}
	return o, nil
}

func (o *scanOptions) matches(name []byte) bool {
	return o.pattern == nil || matchGlob(o.pattern, name)
}

func parseCursor(arg []byte) (uint64, error) {
	cursor, err := strconv.ParseUint(string(arg), 10, 64)
	if err != nil {
		return 0, replyError("ERR invalid cursor")
	}
	return cursor, nil
}

func (s *session) scanReply(cursor uint64, found [][]byte) {
	s.out.Array(2)
	s.out.String(strconv.FormatUint(cursor, 10))
	s.out.Array(len(found))
	for _, item := range found {
		s.out.Bulk(item)
	}
}

func (s *session) scan(args [][]byte) error {
	cursor, err := parseCursor(args[1])
	if err != nil {
		return err
	}
	o, err := parseScanOptions(args[2:], true)
	if err != nil {
		return err
	}
	var found [][]byte
	visit := func(key []byte, kind keyspace.Kind) {
		if o.matches(key) && (o.kind == nil || equalFold(o.kind, kind.String())) {
			found = append(found, key)
		}
	}
	if s.batch.exec {
		// A transaction has no cursors. Returning every key at once keeps SCAN's promises.
		cursor, err = 0, s.keys.Keys(visit)
	} else {
		err = s.server.space.WithTable(s.ctx, func(table *compute.Table) error {
			records, next, err := table.Scan(s.ctx, compute.Cursor(cursor), o.count)
			if err != nil {
				return err
			}
			var clock keyspace.Clock
			for _, record := range records {
				if key, kind := keyspace.Live(record, &clock); kind != keyspace.None {
					visit(key, kind)
				}
			}
			cursor = uint64(next)
			return nil
		})
	}
	s.scanReply(cursor, found)
	return err
}

// countAllKeys returns how many keys accept takes. Outside EXEC it sees each key at a different
// moment, and so holds up no writer. Replies that accept writes are dropped if the pass starts over.
func (s *session) countAllKeys(accept func(key []byte) bool) (count int, err error) {
	visit := func(key []byte, kind keyspace.Kind) {
		if kind != keyspace.None && accept(key) {
			count++
		}
	}
	if s.batch.exec {
		err = s.keys.Keys(visit)
		return count, err
	}
	mark := s.out.Len()
	err = s.server.space.WithTable(s.ctx, func(table *compute.Table) error {
		count = 0
		s.out.Truncate(mark)
		var clock keyspace.Clock
		for record, err := range table.All(s.ctx) {
			if err != nil {
				return err
			}
			if visit(keyspace.Live(record, &clock)); s.out.Overflowed() {
				return errReplyTooLarge
			}
		}
		return nil
	})
	return count, err
}

func (s *session) listKeys(args [][]byte) error {
	if err := checkPattern(args[1]); err != nil {
		return err
	}
	mark := s.out.Len()
	count, err := s.countAllKeys(func(key []byte) bool {
		matches := matchGlob(args[1], key)
		if matches {
			s.out.Bulk(key)
		}
		return matches
	})
	s.out.ArrayAt(mark, count)
	return err
}

func (s *session) dbsize([][]byte) error {
	count, err := s.countAllKeys(func([]byte) bool { return true })
	s.out.Int(int64(count))
	return err
}

func (s *session) flushAll(args [][]byte) error {
	if len(args) > 2 || len(args) == 2 && !equalFold(args[1], "sync") && !equalFold(args[1], "async") {
		return errSyntax
	}
	s.out.Status("OK")
	if s.batch.exec {
		return s.keys.Clear(compute.MaxTxRecords)
	}
	return s.server.space.Flush(s.ctx)
}
