package tpcc

import (
	"bytes"
	"cmp"
	"strconv"

	"github.com/hdtx/hdtx/bench"
	"github.com/hdtx/hdtx/compute"
)

// payment is the transaction of clause 2.5.
type payment struct {
	payer customerChoice
	key   historyKey
	row   history

	warehouse, district       site
	warehouseYTD, districtYTD int64
}

func (p *payment) draw(t *terminal, keys []compute.Key) []compute.Key {
	at := &p.row.paidAt
	*at = t.anyDistrict(t.home.warehouse)
	if warehouse := t.warehouse(15); warehouse == at.warehouse {
		p.payer.draw(t, *at)
	} else {
		p.payer.draw(t, t.anyDistrict(warehouse))
	}
	p.row.amount, p.row.date = uint32(t.random.Between(1_00, 5_000_00)), t.date
	p.key = historyKey{uint32(t.seat.Run), uint32(t.seat.Index), p.key.sequence + 1}
	if p.payer.byName {
		// The index is sealed and soon cached. Reading it first lets one round take every lock.
		return append(keys, bench.Read(t.customerName, &p.payer.name))
	}
	return p.keys(t, keys)
}

func (p *payment) keys(t *terminal, keys []compute.Key) []compute.Key {
	at := &p.row.paidAt
	return append(keys,
		bench.Read(t.warehouseInfo, &at.warehouse), bench.Write(t.warehouseYTD, &at.warehouse),
		bench.Read(t.districtInfo, at), bench.Write(t.districtYTD, at),
		bench.Read(t.customerInfo, &p.payer.key), bench.Write(t.customer, &p.payer.key),
		bench.Write(t.history, &p.key))
}

func (p *payment) run(t *terminal, tx *compute.Tx) error {
	if p.payer.byName {
		if err := p.payer.resolve(t, tx); err != nil {
			return err
		}
		if err := tx.Fetch(p.keys(t, t.later)...); err != nil {
			return err
		}
	}
	at, payer := &p.row.paidAt, &t.customerRow
	if err := cmp.Or(
		bench.Get(tx, t.warehouseInfo, &at.warehouse, &p.warehouse),
		bench.Get(tx, t.warehouseYTD, &at.warehouse, &p.warehouseYTD),
		bench.Get(tx, t.districtInfo, at, &p.district),
		bench.Get(tx, t.districtYTD, at, &p.districtYTD),
		bench.Get(tx, t.customerInfo, &p.payer.key, &t.infoRow),
		t.getCustomer(tx, &p.payer.key),
	); err != nil {
		return err
	}
	amount := int64(p.row.amount)
	p.warehouseYTD += amount
	p.districtYTD += amount
	payer.balance -= amount
	payer.ytdPayment += amount
	payer.payments++
	p.row.customer = p.payer.key
	if t.infoRow.credit == badCredit {
		p.note(&payer.data)
	}
	data := append(p.row.data[:0], bytes.TrimRight(p.warehouse.name[:], "\x00")...)
	data = append(append(data, "    "...), p.district.name[:]...)
	clear(p.row.data[len(data):])
	return cmp.Or(
		bench.Put(tx, t.warehouseYTD, &at.warehouse, &p.warehouseYTD),
		bench.Put(tx, t.districtYTD, at, &p.districtYTD),
		tx.Put(t.customer, bench.Bytes(&p.payer.key), payer.record()),
		bench.Put(tx, t.history, &p.key, &p.row),
	)
}

// note puts the payment's particulars at the left of C_DATA, and drops what no longer fits.
func (p *payment) note(data *[500]byte) {
	payer, at := p.row.customer, p.row.paidAt
	note := make([]byte, 0, 64)
	for _, field := range [...]uint32{
		payer.id, uint32(payer.district), uint32(payer.warehouse), uint32(at.district), uint32(at.warehouse), p.row.amount,
	} {
		note = append(strconv.AppendUint(note, uint64(field), 10), ' ')
	}
	copy(data[len(note):], data[:])
	copy(data[:], note)
}

func (p *payment) tally(sums *bench.Sums) {
	sums[paymentSum]++
	sums[paidSum] += int64(p.row.amount)
}
