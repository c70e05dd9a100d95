package tpcc

import (
	"cmp"
	"errors"

	"github.com/hdtx/hdtx/bench"
	"github.com/hdtx/hdtx/compute"
)

// delivery is the transaction of clause 2.7: the oldest undelivered order of each district, all in one commit.
type delivery struct {
	carrier uint8
	orders  [districts]rowKey

	nextID    uint32
	delivered int
	buyers    [districts]rowKey
	amounts   [districts]int64
}

func (d *delivery) draw(t *terminal, keys []compute.Key) []compute.Key {
	d.carrier = uint8(t.random.Between(1, 10))
	for i := range d.orders {
		d.orders[i].districtKey = districtKey{t.home.warehouse, uint16(i + 1)}
		keys = append(keys, bench.Write(t.nextDelivery, &d.orders[i].districtKey))
	}
	return keys
}

func (d *delivery) run(t *terminal, tx *compute.Tx) error {
	keys := t.later
	for i := range d.orders {
		key := &d.orders[i]
		if err := bench.Get(tx, t.nextDelivery, &key.districtKey, &key.id); err != nil {
			return err
		}
		keys = append(keys, bench.Write(t.newOrder, key), bench.Write(t.order, key))
	}
	if err := tx.Fetch(keys...); err != nil {
		return err
	}
	d.delivered = 0
	for i := range d.orders {
		_, err := tx.Get(t.newOrder, bench.Bytes(&d.orders[i]))
		if errors.Is(err, compute.ErrNotFound) {
			continue // The district has no order outstanding.
		}
		if err == nil {
			err = d.deliver(t, tx, &d.orders[i])
		}
		if err != nil {
			return err
		}
	}
	return d.charge(t, tx)
}

func (d *delivery) deliver(t *terminal, tx *compute.Tx, key *rowKey) error {
	row := &t.orderRow
	if err := bench.Get(tx, t.order, key, row); err != nil {
		return err
	}
	row.carrier = d.carrier
	var amount int64
	for i := range row.lineCount {
		row.lines[i].delivered = t.date
		amount += int64(row.lines[i].amount)
	}
	d.buyers[d.delivered], d.amounts[d.delivered] = rowKey{key.districtKey, row.customer}, amount
	d.delivered++
	d.nextID = key.id + 1
	return cmp.Or(
		tx.Delete(t.newOrder, bench.Bytes(key)),
		tx.Put(t.order, bench.Bytes(key), row.record()),
		bench.Put(tx, t.nextDelivery, &key.districtKey, &d.nextID),
	)
}

func (d *delivery) charge(t *terminal, tx *compute.Tx) error {
	keys := t.later
	for i := range d.delivered {
		keys = append(keys, bench.Write(t.customer, &d.buyers[i]))
	}
	if err := tx.Fetch(keys...); err != nil {
		return err
	}
	for i := range d.delivered {
		if err := t.getCustomer(tx, &d.buyers[i]); err != nil {
			return err
		}
		t.customerRow.balance += d.amounts[i]
		t.customerRow.deliveries++
		if err := tx.Put(t.customer, bench.Bytes(&d.buyers[i]), t.customerRow.record()); err != nil {
			return err
		}
	}
	return nil
}

func (d *delivery) tally(sums *bench.Sums) { sums[deliverySum] += int64(d.delivered) }
