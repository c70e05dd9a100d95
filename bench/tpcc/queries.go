package tpcc

import (
	"cmp"

	"github.com/hdtx/hdtx/bench"
	"github.com/hdtx/hdtx/compute"
)

// orderStatus is the transaction of clause 2.6: a customer's balance and latest order.
type orderStatus struct {
	asker customerChoice
	order rowKey
}

func (s *orderStatus) draw(t *terminal, keys []compute.Key) []compute.Key {
	if s.asker.draw(t, t.anyDistrict(t.home.warehouse)); s.asker.byName {
		return append(keys, bench.Read(t.customerName, &s.asker.name))
	}
	return s.keys(t, keys)
}

func (s *orderStatus) keys(t *terminal, keys []compute.Key) []compute.Key {
	key := &s.asker.key
	return append(keys, bench.Read(t.customerInfo, key), bench.Read(t.customer, key), bench.Read(t.lastOrder, key))
}

func (s *orderStatus) run(t *terminal, tx *compute.Tx) error {
	if s.asker.byName {
		if err := s.asker.resolve(t, tx); err != nil {
			return err
		}
		if err := tx.Fetch(s.keys(t, t.later)...); err != nil {
			return err
		}
	}
	key := &s.asker.key
	s.order.districtKey = key.districtKey
	if err := cmp.Or(
		bench.Get(tx, t.customerInfo, key, &t.infoRow),
		t.getCustomer(tx, key),
		bench.Get(tx, t.lastOrder, key, &s.order.id),
	); err != nil {
		return err
	}
	return bench.Get(tx, t.order, &s.order, &t.orderRow)
}

func (*orderStatus) tally(*bench.Sums) {}

const recentOrders = 20

// stockLevel is the transaction of clause 2.8: how many of the items in a district's recent orders are low in stock.
type stockLevel struct {
	threshold uint32

	nextID uint32
	orders [recentOrders]rowKey
	items  [recentOrders * maxLines]stockKey
	// seen is an open-addressed set of those items.
	seen  [512]uint32
	stock stock
	low   int
}

func (s *stockLevel) draw(t *terminal, keys []compute.Key) []compute.Key {
	s.threshold = uint32(t.random.Between(10, 20))
	return append(keys, bench.Read(t.nextOrder, &t.home))
}

func (s *stockLevel) run(t *terminal, tx *compute.Tx) error {
	if err := bench.Get(tx, t.nextOrder, &t.home, &s.nextID); err != nil {
		return err
	}
	keys := t.later
	for i := range s.orders {
		s.orders[i] = rowKey{t.home, s.nextID - recentOrders + uint32(i)}
		keys = append(keys, bench.Read(t.order, &s.orders[i]))
	}
	if err := tx.Fetch(keys...); err != nil {
		return err
	}
	keys = t.later
	clear(s.seen[:])
	for i := range s.orders {
		if err := bench.Get(tx, t.order, &s.orders[i], &t.orderRow); err != nil {
			return err
		}
		for j := range t.orderRow.lineCount {
			if id := t.orderRow.lines[j].item; s.isNew(id) {
				key := &s.items[len(keys)]
				*key = stockKey{uint32(t.home.warehouse), id}
				keys = append(keys, bench.Read(t.stock, key))
			}
		}
	}
	if err := tx.Fetch(keys...); err != nil {
		return err
	}
	s.low = 0
	for i := range keys {
		if err := bench.Get(tx, t.stock, &s.items[i], &s.stock); err != nil {
			return err
		}
		if s.stock.quantity < s.threshold {
			s.low++
		}
	}
	return nil
}

func (s *stockLevel) isNew(item uint32) bool {
	for i := item * 0x9E3779B1 >> 16; ; i++ {
		switch slot := &s.seen[i%uint32(len(s.seen))]; *slot {
		case item:
			return false
		case 0:
			*slot = item
			return true
		}
	}
}

func (*stockLevel) tally(*bench.Sums) {}
