package tpcc

import (
	"bytes"
	"slices"
	"time"

	"github.com/hdtx/hdtx/bench"
)

const (
	letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
	digits  = "0123456789"

	// firstPayment is what each customer is loaded as having paid.
	firstPayment = 10_00
)

var (
	syllables = [10]string{"BAR", "OUGHT", "ABLE", "PRI", "PRES", "ESE", "ANTI", "CALLY", "ATION", "EING"}
	original  = []byte("ORIGINAL")
)

// population fills the tables as clause 4.3.3.1 says.
type population struct {
	*workload
	*bench.Loader
	random *bench.Rand
	now    uint32
}

func (w *workload) Load(l *bench.Loader, r *bench.Rand) {
	p := population{w, l, r, uint32(time.Now().Unix())}
	for id := uint32(1); int(id) <= w.Items; id++ {
		row := item{image: uint32(r.Between(1, 10_000)), price: uint32(r.Between(1_00, 100_00))}
		p.text(row.name[:], 14)
		p.brand(row.data[:])
		l.Put(w.item, bench.Bytes(&id), bench.Bytes(&row))
	}
	for id := uint16(1); int(id) <= w.Warehouses && l.OK(); id++ {
		p.loadWarehouse(id)
	}
}

// text fills a column with at least so many random characters, and returns how many.
func (p *population) text(column []byte, least int) int {
	length := p.random.Between(least, len(column))
	p.random.Fill(column[:length], letters+digits)
	clear(column[length:])
	return length
}

func (p *population) brand(data []byte) {
	if length := p.text(data, 26); p.random.Percent(10) {
		copy(data[p.random.Between(0, length-len(original)):], original)
	}
}

func (p *population) address() (a address) {
	p.text(a.street1[:], 10)
	p.text(a.street2[:], 10)
	p.text(a.city[:], 10)
	p.random.Fill(a.state[:], letters)
	p.random.Fill(a.zip[:4], digits)
	copy(a.zip[4:], "11111")
	return a
}

func (p *population) site() []byte {
	row := site{tax: uint16(p.random.Between(0, 2000)), address: p.address()}
	p.text(row.name[:], 6)
	return bench.Bytes(&row)
}

func (p *population) loadWarehouse(id uint16) {
	districtYTD := int64(p.Customers * firstPayment)
	ytd := districts * districtYTD
	p.Put(p.warehouseInfo, bench.Bytes(&id), p.site())
	p.Put(p.warehouseYTD, bench.Bytes(&id), bench.Bytes(&ytd))
	var info stockInfo
	for key := (stockKey{uint32(id), 1}); int(key.item) <= p.Items; key.item++ {
		for i := range info.distInfo {
			p.text(info.distInfo[i][:], 24)
		}
		p.brand(info.data[:])
		p.Put(p.stockInfo, bench.Bytes(&key), bench.Bytes(&info))
		p.Put(p.stock, bench.Bytes(&key), bench.Bytes(&stock{quantity: uint32(p.random.Between(10, 100))}))
	}
	nextOrder, nextDelivery := uint32(p.Customers+1), uint32(p.delivered()+1)
	for key := (districtKey{id, 1}); key.district <= districts; key.district++ {
		p.Put(p.districtInfo, bench.Bytes(&key), p.site())
		p.Put(p.districtYTD, bench.Bytes(&key), bench.Bytes(&districtYTD))
		p.Put(p.nextOrder, bench.Bytes(&key), bench.Bytes(&nextOrder))
		p.Put(p.nextDelivery, bench.Bytes(&key), bench.Bytes(&nextDelivery))
		p.loadCustomers(key)
		p.loadOrders(key)
	}
}

type namesake struct {
	first [16]byte
	id    uint32
}

func (p *population) loadCustomers(district districtKey) {
	r := p.random
	byLastName := make([][]namesake, p.lastNames())
	for key := (rowKey{district, 1}); int(key.id) <= p.Customers; key.id++ {
		name := int(key.id) - 1
		if name >= len(byLastName) {
			name = r.NonUniform(255, 0, len(byLastName)-1, lastNameLoadC)
		}
		info := customerInfo{
			creditLimit: 50_000_00, since: p.now, discount: uint16(r.Between(0, 5000)),
			credit: goodCredit, middle: [2]byte{'O', 'E'}, address: p.address(),
		}
		p.text(info.first[:], 8)
		copy(info.last[:], syllables[name/100]+syllables[name/10%10]+syllables[name%10])
		r.Fill(info.phone[:], digits)
		byLastName[name] = append(byLastName[name], namesake{info.first, key.id})

		row := customer{balance: -firstPayment, ytdPayment: firstPayment, payments: 1}
		if length := p.text(row.data[:], 300); r.Percent(10) {
			info.credit = badCredit
		} else {
			p.Put(p.customerData, bench.Bytes(&key), row.data[:length])
			clear(row.data[:])
		}
		p.Put(p.customerInfo, bench.Bytes(&key), bench.Bytes(&info))
		p.Put(p.customer, bench.Bytes(&key), row.record())

		paid := history{customer: key, paidAt: district, date: p.now, amount: firstPayment}
		p.text(paid.data[:], 12)
		paidKey := historyKey{client: uint32(district.warehouse)<<16 | uint32(district.district), sequence: uint64(key.id)}
		p.Put(p.history, bench.Bytes(&paidKey), bench.Bytes(&paid))
	}
	for name, customers := range byLastName {
		slices.SortFunc(customers, func(a, b namesake) int { return bytes.Compare(a.first[:], b.first[:]) })
		var ids []byte
		for _, c := range customers {
			ids = append(ids, bench.Bytes(&c.id)...)
		}
		p.Put(p.customerName, bench.Bytes(&rowKey{district, uint32(name)}), ids)
	}
}

func (p *population) loadOrders(district districtKey) {
	r := p.random
	for i, buyer := range r.Perm(p.Customers) {
		key := rowKey{district, uint32(i + 1)}
		row := order{customer: uint32(buyer + 1), entered: p.now, lineCount: uint8(r.Between(minLines, maxLines)), allLocal: true}
		delivered := i < p.delivered()
		if delivered {
			row.carrier = uint8(r.Between(1, 10))
		} else {
			p.Put(p.newOrder, bench.Bytes(&key), nil)
		}
		for j := range row.lineCount {
			line := &row.lines[j]
			*line = orderLine{item: uint32(r.Between(1, p.Items)), supplier: district.warehouse, quantity: 5}
			p.text(line.distInfo[:], 24)
			if delivered {
				line.delivered = p.now
			} else {
				line.amount = uint32(r.Between(1, 9_999_99))
			}
		}
		p.Put(p.order, bench.Bytes(&key), row.record())
		p.Put(p.lastOrder, bench.Bytes(&rowKey{district, row.customer}), bench.Bytes(&key.id))
	}
}
