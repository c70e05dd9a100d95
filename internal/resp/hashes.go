package resp

import (
	"github.com/hdtx/hdtx/internal/resp/keyspace"
)

func (s *session) loadHash(key []byte) (*keyspace.HashValue, error) {
	e, err := s.load(key, keyspace.Hash)
	if err != nil {
		return nil, err
	}
	return s.keys.Hash(&e), nil
}

// onHash opens the command's hash for fn, which gets the arguments after the key, and then saves it.
func onHash(fn func(s *session, h *keyspace.HashValue, args [][]byte)) handler {
	return func(s *session, args [][]byte) error {
		h, err := s.loadHash(args[1])
		if err != nil {
			return err
		}
		fn(s, h, args[2:])
		return h.Save()
	}
}

func (s *session) hset(args [][]byte) error {
	added, err := s.setFields("hset", args)
	s.out.Int(added)
	return err
}

func (s *session) hmset(args [][]byte) error {
	_, err := s.setFields("hmset", args)
	s.out.Status("OK")
	return err
}

func (s *session) setFields(name string, args [][]byte) (added int64, err error) {
	if len(args)%2 != 0 {
		return 0, errArity(name)
	}
	h, err := s.loadHash(args[1])
	if err != nil {
		return 0, err
	}
	h.Prefetch(args[2:], 2)
	for pairs := args[2:]; len(pairs) > 0; pairs = pairs[2:] {
		if h.Set(pairs[0], pairs[1]) {
			added++
		}
	}
	return added, h.Save()
}

func (s *session) hsetnx(h *keyspace.HashValue, args [][]byte) {
	_, found := h.Get(args[0])
	s.out.Flag(!found && h.Set(args[0], args[1]))
}

func (s *session) hget(h *keyspace.HashValue, args [][]byte) { s.bulkOrNull(h.Get(args[0])) }

func (s *session) hmget(h *keyspace.HashValue, fields [][]byte) {
	h.Prefetch(fields, 1)
	s.out.Array(len(fields))
	for _, field := range fields {
		s.bulkOrNull(h.Get(field))
	}
}

func (s *session) hdel(h *keyspace.HashValue, fields [][]byte) {
	h.Prefetch(fields, 1)
	before := h.Len()
	for _, field := range fields {
		h.Remove(field)
	}
	s.out.Int(int64(before - h.Len()))
}

func (s *session) hlen(h *keyspace.HashValue, _ [][]byte) { s.out.Int(int64(h.Len())) }

func (s *session) hstrlen(h *keyspace.HashValue, args [][]byte) {
	value, _ := h.Get(args[0])
	s.out.Int(int64(len(value)))
}

func (s *session) hexists(h *keyspace.HashValue, args [][]byte) {
	_, found := h.Get(args[0])
	s.out.Flag(found)
}

func (s *session) hkeys(h *keyspace.HashValue, _ [][]byte) {
	s.out.Array(h.Len())
	h.All(func(field, _ []byte) { s.out.Bulk(field) })
}

func (s *session) hvals(h *keyspace.HashValue, _ [][]byte) {
	s.out.Array(h.Len())
	h.All(func(_, value []byte) { s.out.Bulk(value) })
}

func (s *session) hgetall(h *keyspace.HashValue, _ [][]byte) {
	s.out.Map(h.Len())
	h.All(func(field, value []byte) {
		s.out.Bulk(field)
		s.out.Bulk(value)
	})
}

func (s *session) hscan(args [][]byte) error {
	cursor, err := parseCursor(args[2])
	if err != nil {
		return err
	}
	h, err := s.loadHash(args[1])
	if err != nil {
		return err
	}
	o := scanOptions{}
	if h.Len() > 0 { // Redis does not look at the options of a missing key
		if o, err = parseScanOptions(args[3:], false); err != nil {
			return err
		}
	}
	var found [][]byte
	cursor = h.Scan(cursor, o.count, func(field, value []byte) {
		if o.matches(field) {
			found = append(found, field, value)
		}
	})
	s.scanReply(cursor, found)
	return h.Err()
}
