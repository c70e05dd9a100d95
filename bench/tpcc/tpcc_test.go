package tpcc

import (
	"bytes"
	"errors"
	"math"
	"slices"
	"testing"

	"github.com/hdtx/hdtx/bench"
	"github.com/hdtx/hdtx/bench/internal/benchtest"
	"github.com/hdtx/hdtx/compute"
)

// solo is one terminal alone on a loaded store.
type solo struct {
	*terminal
	t   *testing.T
	db  *compute.DB
	job compute.Job
}

func newTerminal(w bench.Workload) *terminal {
	return w.NewClient(bench.Seat{Run: 1, Clients: 1, Rand: bench.NewRand(1, 1)}).(*terminal)
}

func newSolo(t *testing.T) *solo {
	db, w := benchtest.Open(t), benchtest.Must(New(Size{Warehouses: 1, Customers: 30, Items: 50}))
	benchtest.Load(t, db, w)
	return &solo{terminal: newTerminal(w), t: t, db: db}
}

// do runs one transaction, and reports whether it committed.
func (s *solo) do(kind int) bool {
	s.t.Helper()
	done := make(chan error, 1)
	s.start(kind, &s.job)
	s.job.Run, s.job.Done = s.Run, func(err error) { done <- err }
	s.db.Submit(s.t.Context(), &s.job)
	err := <-done
	if err != nil && !errors.Is(err, bench.ErrRollback) {
		s.t.Fatal(err)
	}
	return err == nil
}

// A first look-up of a key, or a split in the index, adds rounds, so the test takes the 80th percentile once the caches are warm.
func TestUncontendedRounds(t *testing.T) {
	s := newSolo(t)
	if err := s.db.View(t.Context(), func(tx *compute.Tx) error {
		for _, table := range s.Spec().Tables {
			for record, err := range (*table.Handle).All(t.Context()) {
				if err == nil {
					_, err = tx.Get(*table.Handle, record.Key)
				}
				if err != nil {
					return err
				}
			}
		}
		return nil
	}); err != nil {
		t.Fatal(err)
	}
	for _, tc := range []struct{ kind, most int }{{newOrderType, 4}, {paymentType, 3}} {
		var rounds []int
		for len(rounds) < 100 {
			if s.do(tc.kind) && (tc.kind != paymentType || !s.payment.payer.byName) {
				rounds = append(rounds, s.job.Rounds)
			}
		}
		if slices.Sort(rounds); rounds[0] < 2 || rounds[80] > tc.most {
			t.Errorf("%s took %v rounds, want at most %d", s.Spec().Types[tc.kind], rounds, tc.most)
		}
	}
}

func TestDeliveryTakesTheOldestAndSkipsEmptyDistricts(t *testing.T) {
	s := newSolo(t)
	for id := s.delivered() + 1; id <= s.Customers; id++ {
		if s.do(deliveryType); s.delivery.delivered != districts || int(s.delivery.orders[0].id) != id {
			t.Fatalf("delivered %+v, want order %d of each district", s.delivery, id)
		}
	}
	for !s.do(newOrderType) {
	}
	if s.do(deliveryType); s.delivery.delivered != 1 || s.delivery.buyers[0] != s.entry.buyer {
		t.Fatalf("delivered %+v, want only the order of %+v", s.delivery, s.entry.buyer)
	}
	if err := s.Check(t.Context(), &bench.Ledger{Incomplete: true}); err != nil {
		t.Fatal(err)
	}
}

func all[K comparable, R any](t *testing.T, table *compute.Table) map[K]R {
	rows := map[K]R{}
	benchtest.Must(bench.Each(t.Context(), table, func(key K, row *R) error {
		rows[key] = *row
		return nil
	}))
	return rows
}

func TestQueriesAgreeWithAScan(t *testing.T) {
	s := newSolo(t)
	for range 100 {
		s.do(newOrderType)
	}
	orders, infos := all[rowKey, order](t, s.order), all[rowKey, customerInfo](t, s.customerInfo)
	stocks, next := all[stockKey, stock](t, s.stock), all[districtKey, uint32](t, s.nextOrder)
	for range 30 {
		s.do(orderStatusType)
		asker := s.orderStatus.asker
		var latest, before, namesakes uint32
		for key, o := range orders {
			if (rowKey{key.districtKey, o.customer}) == asker.key {
				latest = max(latest, key.id)
			}
		}
		for key, info := range infos {
			if key.districtKey == asker.key.districtKey && info.last == s.infoRow.last {
				if namesakes++; bytes.Compare(info.first[:], s.infoRow.first[:]) < 0 {
					before++
				}
			}
		}
		if s.orderStatus.order.id != latest || asker.byName && before+1 != (namesakes+1)/2 {
			t.Errorf("%+v: latest order is %d; customer is number %d of %d", s.orderStatus, latest, before+1, namesakes)
		}

		s.do(stockLevelType)
		low := map[uint32]bool{}
		for id := next[s.home] - recentOrders; id < next[s.home]; id++ {
			for _, line := range orders[rowKey{s.home, id}].lines {
				if line.item != 0 && stocks[stockKey{1, line.item}].quantity < s.stockLevel.threshold {
					low[line.item] = true
				}
			}
		}
		if s.stockLevel.low != len(low) {
			t.Errorf("%d items are low, not %d", len(low), s.stockLevel.low)
		}
	}
}

func TestInputFollowsTheSpecification(t *testing.T) {
	term := newTerminal(benchtest.Must(New(Full(4))))
	var job compute.Job
	var orders, invalid, lines, remoteLines, payments, remotePayments, byName float64
	count := func(n *float64, when bool) {
		if when {
			*n++
		}
	}
	const draws = 100_000
	for range draws {
		switch term.Next(&job) {
		case newOrderType:
			orders++
			for _, line := range term.entry.lines[:term.entry.lineCount] {
				lines++
				count(&invalid, int(line.item) > term.Items)
				count(&remoteLines, line.warehouse != uint32(term.home.warehouse))
			}
		case paymentType:
			payments++
			payer := term.payment.payer
			count(&byName, payer.byName)
			count(&remotePayments, !payer.byName && payer.key.warehouse != term.home.warehouse)
		}
	}
	for name, pair := range map[string][2]float64{
		"New-Orders": {orders / draws, 0.45}, "Payments": {payments / draws, 0.43}, "lines": {lines / orders, 10},
		"invalid items": {invalid / orders, 0.01}, "remote lines": {remoteLines / lines, 0.01},
		"by name": {byName / payments, 0.6}, "remote payments": {remotePayments / (payments - byName), 0.15},
	} {
		if math.Abs(pair[0]/pair[1]-1) > 0.1 {
			t.Errorf("%s: %v, not %v", name, pair[0], pair[1])
		}
	}
}
