package tpcc

import (
	"bytes"
	"cmp"

	"github.com/hdtx/hdtx/bench"
	"github.com/hdtx/hdtx/compute"
)

// newOrder is the transaction of clause 2.4.
type newOrder struct {
	buyer     rowKey
	lineCount int
	lines     [maxLines]wantedLine

	key                 rowKey
	nextID              uint32
	warehouse, district site
	item                item
	stockInfo           stockInfo
	stock               stock
	total               int64
}

type wantedLine struct {
	stockKey
	quantity uint32
	branded  bool
}

func (n *newOrder) draw(t *terminal, keys []compute.Key) []compute.Key {
	r := t.random
	n.buyer = rowKey{t.anyDistrict(t.home.warehouse), t.anyCustomer()}
	n.lineCount = r.Between(minLines, maxLines)
	keys = append(keys,
		bench.Read(t.warehouseInfo, &n.buyer.warehouse), bench.Read(t.districtInfo, &n.buyer.districtKey),
		bench.Read(t.customerInfo, &n.buyer), bench.Write(t.nextOrder, &n.buyer.districtKey), bench.Write(t.lastOrder, &n.buyer))
	for i := range n.lineCount {
		line := &n.lines[i]
		line.stockKey = stockKey{uint32(t.warehouse(1)), uint32(r.NonUniform(8191, 1, t.Items, itemC))}
		line.quantity = uint32(r.Between(1, 10))
		keys = append(keys, bench.Read(t.item, &line.item), bench.Read(t.stockInfo, &line.stockKey), bench.Write(t.stock, &line.stockKey))
	}
	if r.Percent(1) {
		n.lines[n.lineCount-1].item = uint32(t.Items + 1)
	}
	return keys
}

func (n *newOrder) run(t *terminal, tx *compute.Tx) error {
	n.key.districtKey = n.buyer.districtKey
	if err := cmp.Or(
		bench.Get(tx, t.warehouseInfo, &n.buyer.warehouse, &n.warehouse),
		bench.Get(tx, t.districtInfo, &n.buyer.districtKey, &n.district),
		bench.Get(tx, t.customerInfo, &n.buyer, &t.infoRow),
		bench.Get(tx, t.nextOrder, &n.buyer.districtKey, &n.key.id),
	); err != nil {
		return err
	}
	row := &t.orderRow
	row.customer, row.entered, row.lineCount, row.carrier, row.allLocal = n.buyer.id, t.date, uint8(n.lineCount), 0, true
	var sum int64
	for i := range n.lineCount {
		if err := n.supply(t, tx, &n.lines[i], &row.lines[i]); err != nil {
			return err
		}
		sum += int64(row.lines[i].amount)
		row.allLocal = row.allLocal && row.lines[i].supplier == n.buyer.warehouse
	}
	const one = 10_000
	n.total = (sum*(one-int64(t.infoRow.discount))*(one+int64(n.warehouse.tax+n.district.tax)) + one*one/2) / (one * one)
	n.nextID = n.key.id + 1
	return cmp.Or(
		bench.Put(tx, t.nextOrder, &n.buyer.districtKey, &n.nextID),
		bench.Put(tx, t.lastOrder, &n.buyer, &n.key.id),
		tx.Put(t.order, bench.Bytes(&n.key), row.record()),
		tx.Put(t.newOrder, bench.Bytes(&n.key), nil),
	)
}

// supply takes one line from stock. An unknown item rolls the order back.
func (n *newOrder) supply(t *terminal, tx *compute.Tx, want *wantedLine, line *orderLine) error {
	if err := bench.Get(tx, t.item, &want.item, &n.item); err != nil {
		return bench.RollbackIfAbsent(err)
	}
	if err := cmp.Or(
		bench.Get(tx, t.stockInfo, &want.stockKey, &n.stockInfo),
		bench.Get(tx, t.stock, &want.stockKey, &n.stock),
	); err != nil {
		return err
	}
	if n.stock.quantity < want.quantity+10 {
		n.stock.quantity += 91
	}
	n.stock.quantity -= want.quantity
	n.stock.ytd += want.quantity
	n.stock.orders++
	if want.warehouse != uint32(n.buyer.warehouse) {
		n.stock.remoteOrders++
	}
	want.branded = bytes.Contains(n.item.data[:], original) && bytes.Contains(n.stockInfo.data[:], original)
	*line = orderLine{
		item: want.item, amount: want.quantity * n.item.price,
		supplier: uint16(want.warehouse), quantity: uint16(want.quantity),
		distInfo: n.stockInfo.distInfo[n.buyer.district-1],
	}
	return bench.Put(tx, t.stock, &want.stockKey, &n.stock)
}

func (n *newOrder) tally(sums *bench.Sums) { sums[orderSum]++ }
