package store

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/layout"
)

// catalog is the table of tables. Its first segment is the first data page of partition 0. It holds:
//
//	'c'       the latest table id; ids are never reused
//	'n' name  the table's id
//	'i' id    the table's status, its kind, its first segment and its name
var catalog = &Table{ID: 1, Name: "(catalog)"}

// The kinds of table. Both have a hash index.
const (
	plainTable = iota
	blindTable
)

var counterKey = []byte{'c'}

func nameKey(name string) []byte { return append([]byte{'n'}, name...) }
func idKey(id uint32) []byte     { return binary.LittleEndian.AppendUint32([]byte{'i'}, id) }

type description struct {
	Table
	status status
	root   layout.Addr
	kind   byte
}

func parseDescription(id uint32, value []byte) (description, error) {
	if len(value) < 10 || value[1] > blindTable {
		return description{}, fmt.Errorf("table %d has a format that this version does not know", id)
	}
	return description{Table{id, string(value[10:])}, status(value[0]), layout.Addr(binary.LittleEndian.Uint64(value[2:])), value[1]}, nil
}

func (d description) put(t *Txn) error {
	value := binary.LittleEndian.AppendUint64([]byte{byte(d.status), d.kind}, uint64(d.root))
	return t.Put(catalog, idKey(d.ID), append(value, d.Name...))
}

// getDescription gives a table that is not in the catalog the status dropped.
func (k *Task) getDescription(t *Txn, id uint32, forUpdate bool) (description, error) {
	value, err := k.get(t, catalog, idKey(id), forUpdate)
	if errors.Is(err, ErrNotFound) {
		return description{Table: Table{ID: id}, status: dropped}, nil
	} else if err != nil {
		return description{}, err
	}
	return parseDescription(id, value)
}

func (k *Task) describe(id uint32) (d description, err error) {
	err = k.update(func(t *Txn) (err error) {
		d, err = k.getDescription(t, id, false)
		return err
	})
	return d, err
}

func (k *Task) getID(t *Txn, key []byte, forUpdate bool) (uint32, error) {
	value, err := k.get(t, catalog, key, forUpdate)
	if err != nil {
		return 0, err
	}
	return binary.LittleEndian.Uint32(value), nil
}

// OpenTable finds a table by name.
func (k *Task) OpenTable(name string) (*Table, error) {
	table := &Table{Name: name}
	err := k.update(func(t *Txn) (err error) {
		table.ID, err = k.getID(t, nameKey(name), false)
		return err
	})
	if errors.Is(err, ErrNotFound) || errors.Is(err, fcp.ErrTooLarge) {
		return nil, table.errorf(ErrTableNotFound)
	} else if err != nil {
		return nil, err
	}
	return table, nil
}

// CreateTable makes an empty table. In one for blind writes, every read takes the record's lock.
func (k *Task) CreateTable(name string, blindWrites bool) (*Table, error) {
	kind := byte(plainTable)
	if blindWrites {
		kind = blindTable
	}
	if name == "" {
		return nil, errors.New("a table needs a name")
	}
	if len(name) > MaxNameSize {
		return nil, fmt.Errorf("%w: the table's name has %d bytes, and the limit is %d", fcp.ErrTooLarge, len(name), MaxNameSize)
	}
	for {
		root, err := k.reserve(segmentClass)
		if err != nil {
			return nil, err
		}
		table, err := k.create(name, kind, root)
		root.settle(err == nil)
		if !errors.Is(err, fcp.ErrInterrupted) {
			return table, err
		}
	}
}

func (k *Task) create(name string, kind byte, root slot) (*Table, error) {
	d := description{Table{Name: name}, open, root.addr(), kind}
	err := k.update(func(t *Txn) error {
		latest, err := k.getID(t, counterKey, true)
		if err != nil && !errors.Is(err, ErrNotFound) {
			return err
		}
		if latest == math.MaxUint32 {
			return fmt.Errorf("%w: the limit is %d tables in a store's life", fcp.ErrTooLarge, latest)
		}
		if _, err := k.getID(t, nameKey(name), true); err == nil {
			return d.errorf(ErrTableExists)
		} else if !errors.Is(err, ErrNotFound) {
			return err
		}
		d.ID = max(latest, catalog.ID) + 1
		t.newRoot, t.newTable = root, d.ID
		id := binary.LittleEndian.AppendUint32(nil, d.ID)
		return errors.Join(t.Put(catalog, counterKey, id), t.Put(catalog, nameKey(name), id), d.put(t))
	})
	if err != nil {
		return nil, err
	}
	return &d.Table, nil
}

// descriptions reads the whole catalog, a batch at a time.
func (k *Task) descriptions() ([]description, error) {
	var all []description
	for at := Cursor(0); at != End; {
		var batch []description
		var next Cursor
		err := k.update(func(t *Txn) error {
			scan := t.Scan(catalog, at, End, bucketsPerSegment)
			k.fetch(t)
			records, to, err := t.Scanned(scan)
			batch, next = nil, to
			for key, value := range records {
				if key[0] == 'i' && err == nil {
					var d description
					d, err = parseDescription(binary.LittleEndian.Uint32(key[1:]), value)
					batch = append(batch, d)
				}
			}
			return err
		})
		if err != nil {
			return nil, err
		}
		all, at = append(all, batch...), next
	}
	return all, nil
}

// Tables returns the names of the tables, sorted.
func (k *Task) Tables() ([]string, error) {
	all, err := k.descriptions()
	var names []string
	for _, d := range all {
		if d.status != dropped {
			names = append(names, d.Name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names), err
}

// Seal makes a table immutable.
func (k *Task) Seal(table *Table) error { return k.change(table, sealing) }

// Drop removes a table and frees its memory.
func (k *Task) Drop(table *Table) error {
	if err := k.change(table, closing); err != nil {
		return err
	}
	return k.reclaim(table.ID)
}

// change moves a table through a passing status, which stops its use, to the one that follows.
func (k *Task) change(table *Table, passing status) error {
	err := k.update(func(t *Txn) error {
		d, err := k.getDescription(t, table.ID, true)
		switch {
		case err != nil:
			return err
		case d.status == dropped:
			return table.errorf(ErrTableNotFound)
		case d.status == closing || d.status == sealed && passing == sealing:
			return nil
		}
		d.status = passing
		return d.put(t)
	})
	if err != nil {
		return err
	}
	return k.settle(table.ID)
}

// settle ends a table's passing status, once no compute node acts on the one before it.
func (k *Task) settle(id uint32) error {
	for {
		before, err := k.describe(id)
		if err != nil || before.status != sealing && before.status != closing {
			return err
		}
		var barrier job
		k.s.hooks.Barrier(barrier.finish)
		if err := k.await(&barrier); err != nil {
			return err
		}
		err = k.update(func(t *Txn) error {
			d, err := k.getDescription(t, id, true)
			if err != nil || d.status != before.status {
				return err
			}
			if d.status++; d.status == dropped {
				err = t.Delete(catalog, nameKey(d.Name))
			}
			return errors.Join(err, d.put(t))
		})
		if err != nil && !retryable(err) {
			return err
		}
	}
}
