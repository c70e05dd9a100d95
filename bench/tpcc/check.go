package tpcc

import (
	"cmp"
	"context"
	"fmt"

	"github.com/hdtx/hdtx/bench"
)

// audit works out, from the orders and the history, what every other table must hold.
type audit struct {
	*workload
	undelivered map[rowKey]bool
	byDistrict  map[districtKey]districtFacts
	byCustomer  map[rowKey]customerFacts
	byStock     map[stockKey]stock
	found       bench.Sums
}

type districtFacts struct {
	orders, lastOrder       uint32
	waiting, oldest, newest uint32 // of the NEW-ORDER rows
	paid                    int64
	deliveries              uint32
}

type customerFacts struct {
	paid, billed        int64
	payments, lastOrder uint32
}

func violated(condition string, key any, format string, args ...any) error {
	return bench.Inconsistent("%s, at %+v: %s", condition, key, fmt.Sprintf(format, args...))
}

// Check tests the twelve conditions of clause 3.3.2, and also the indexes, the stock's totals and the ledger.
func (w *workload) Check(ctx context.Context, ledger *bench.Ledger) error {
	a := &audit{
		workload: w, undelivered: map[rowKey]bool{}, byDistrict: map[districtKey]districtFacts{},
		byCustomer: map[rowKey]customerFacts{}, byStock: map[stockKey]stock{},
	}
	for _, step := range []func(context.Context) error{
		a.readNewOrders, a.readOrders, a.readHistory, a.checkCustomers, a.checkDistricts, a.checkTotals, a.checkStock,
	} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	loaded := int64(w.Warehouses * districts * w.Customers)
	return cmp.Or(
		ledger.Expect(orderSum, a.found[orderSum]-loaded, "the number of orders"),
		ledger.Expect(paymentSum, a.found[paymentSum]-loaded, "the number of History rows"),
		ledger.Expect(paidSum, a.found[paidSum]-loaded*firstPayment, "the sum of H_AMOUNT in cents"),
		ledger.Expect(deliverySum, a.found[deliverySum], "the number of delivered orders"),
	)
}

func (a *audit) readNewOrders(ctx context.Context) error {
	_, err := bench.Each(ctx, a.newOrder, func(key rowKey, _ *struct{}) error {
		a.undelivered[key] = true
		d := a.byDistrict[key.districtKey]
		d.waiting++
		d.oldest, d.newest = min(cmp.Or(d.oldest, key.id), key.id), max(d.newest, key.id)
		a.byDistrict[key.districtKey] = d
		return nil
	})
	return err
}

func (a *audit) readOrders(ctx context.Context) error {
	count, err := bench.Each(ctx, a.order, func(key rowKey, o *order) error {
		if a.undelivered[key] != (o.carrier == 0) {
			return violated("condition 5", key, "O_CARRIER_ID is %d, and a NEW-ORDER row exists: %t", o.carrier, a.undelivered[key])
		}
		buyer := rowKey{key.districtKey, o.customer}
		c := a.byCustomer[buyer]
		c.lastOrder = max(c.lastOrder, key.id)
		for i, line := range o.lines {
			switch {
			case (line.item != 0) != (i < int(o.lineCount)):
				return violated("conditions 4 and 6", key, "O_OL_CNT is %d, and line %d has item %d", o.lineCount, i+1, line.item)
			case line.item == 0:
				continue
			case (line.delivered == 0) != (o.carrier == 0):
				return violated("condition 7", key, "O_CARRIER_ID is %d and OL_DELIVERY_D is %d", o.carrier, line.delivered)
			case line.delivered != 0:
				c.billed += int64(line.amount)
			}
			if int(key.id) > a.Customers {
				a.addSupply(key.warehouse, &line)
			}
		}
		a.byCustomer[buyer] = c
		d := a.byDistrict[key.districtKey]
		d.orders++
		d.lastOrder = max(d.lastOrder, key.id)
		a.byDistrict[key.districtKey] = d
		return nil
	})
	a.found[orderSum] = int64(count)
	return err
}

func (a *audit) addSupply(home uint16, line *orderLine) {
	key := stockKey{uint32(line.supplier), line.item}
	s := a.byStock[key]
	s.ytd += uint32(line.quantity)
	s.orders++
	if line.supplier != home {
		s.remoteOrders++
	}
	a.byStock[key] = s
}

func (a *audit) readHistory(ctx context.Context) error {
	count, err := bench.Each(ctx, a.history, func(_ historyKey, h *history) error {
		c, d := a.byCustomer[h.customer], a.byDistrict[h.paidAt]
		c.payments++
		c.paid += int64(h.amount)
		d.paid += int64(h.amount)
		a.byCustomer[h.customer], a.byDistrict[h.paidAt] = c, d
		a.found[paidSum] += int64(h.amount)
		return nil
	})
	a.found[paymentSum] = int64(count)
	return err
}

func (a *audit) checkCustomers(ctx context.Context) error {
	count := a.Warehouses * districts * a.Customers
	err := bench.EachOf(ctx, a.customer, count, func(key rowKey, c *customer) error {
		switch facts := a.byCustomer[key]; {
		case c.balance != facts.billed-facts.paid:
			return violated("condition 10", key, "C_BALANCE is %d after deliveries of %d and payments of %d", c.balance, facts.billed, facts.paid)
		case c.balance+c.ytdPayment != facts.billed:
			return violated("condition 12", key, "C_BALANCE is %d and C_YTD_PAYMENT %d after deliveries of %d", c.balance, c.ytdPayment, facts.billed)
		case c.payments != facts.payments:
			return violated("payment count", key, "C_PAYMENT_CNT is %d with %d History rows", c.payments, facts.payments)
		}
		d := a.byDistrict[key.districtKey]
		d.deliveries += c.deliveries
		a.byDistrict[key.districtKey] = d
		a.found[deliverySum] += int64(c.deliveries)
		return nil
	})
	if err != nil {
		return err
	}
	return bench.EachOf(ctx, a.lastOrder, count, func(key rowKey, id *uint32) error {
		if want := a.byCustomer[key].lastOrder; *id != want {
			return violated("index of latest orders", key, "it names order %d, not %d", *id, want)
		}
		return nil
	})
}

func (a *audit) checkDistricts(ctx context.Context) error {
	err := bench.EachOf(ctx, a.nextOrder, a.Warehouses*districts, func(key districtKey, next *uint32) error {
		switch d := a.byDistrict[key]; {
		case *next-1 != d.lastOrder || d.waiting > 0 && d.newest != d.lastOrder:
			return violated("condition 2", key, "D_NEXT_O_ID is %d, max(O_ID) %d and max(NO_O_ID) %d", *next, d.lastOrder, d.newest)
		case d.waiting > 0 && d.newest-d.oldest+1 != d.waiting:
			return violated("condition 3", key, "%d NEW-ORDER rows have ids from %d to %d", d.waiting, d.oldest, d.newest)
		case d.orders-d.waiting != uint32(a.delivered())+d.deliveries:
			// The specification states this one for the loaded tables; each delivery since adds one.
			return violated("condition 11", key, "%d orders, %d NEW-ORDER rows and %d deliveries", d.orders, d.waiting, d.deliveries)
		}
		return nil
	})
	if err != nil {
		return err
	}
	return bench.EachOf(ctx, a.nextDelivery, a.Warehouses*districts, func(key districtKey, id *uint32) error {
		d := a.byDistrict[key]
		if want := cmp.Or(d.oldest, d.lastOrder+1); *id != want {
			return violated("index of oldest orders", key, "it names order %d, not %d", *id, want)
		}
		return nil
	})
}

// checkTotals tests conditions 9 and 1, from which 8 follows.
func (a *audit) checkTotals(ctx context.Context) error {
	sums := map[uint16]int64{}
	err := bench.EachOf(ctx, a.districtYTD, a.Warehouses*districts, func(key districtKey, ytd *int64) error {
		if paid := a.byDistrict[key].paid; *ytd != paid {
			return violated("condition 9", key, "D_YTD is %d and sum(H_AMOUNT) %d", *ytd, paid)
		}
		sums[key.warehouse] += *ytd
		return nil
	})
	if err != nil {
		return err
	}
	return bench.EachOf(ctx, a.warehouseYTD, a.Warehouses, func(id uint16, ytd *int64) error {
		if *ytd != sums[id] {
			return violated("conditions 1 and 8", id, "W_YTD is %d and sum(D_YTD) %d", *ytd, sums[id])
		}
		return nil
	})
}

func (a *audit) checkStock(ctx context.Context) error {
	return bench.EachOf(ctx, a.stock, a.Warehouses*a.Items, func(key stockKey, s *stock) error {
		want := a.byStock[key]
		want.quantity = min(max(s.quantity, 10), 100)
		if *s != want {
			return violated("stock", key, "it is %+v, and the order lines give %+v", *s, want)
		}
		return nil
	})
}
