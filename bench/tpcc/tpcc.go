// Package tpcc is the whole logic of TPC-C's five transactions, without keying or think times.
// Clause numbers refer to revision 5.11 of the specification.
package tpcc

import (
	"fmt"

	"github.com/hdtx/hdtx/bench"
	"github.com/hdtx/hdtx/compute"
)

const maxWarehouses = 10_000

// The constants of NURand. Those for last names differ by an amount that clause 2.1.6.1 allows.
const (
	lastNameLoadC = 157
	lastNameRunC  = 223
	customerC     = 259
	itemC         = 7911
)

// The ledger's sums.
const (
	orderSum = iota
	paymentSum
	paidSum
	deliverySum
)

// Size is the cardinality of the tables.
type Size struct {
	Warehouses int
	// Customers is the number in each district, and so of its first orders.
	Customers int
	Items     int
}

// Full is the size that the specification sets.
func Full(warehouses int) Size { return Size{warehouses, 3000, 100_000} }

// Small is a tenth of it.
func Small(warehouses int) Size { return Size{warehouses, 300, 10_000} }

func (s Size) lastNames() int { return s.Customers / 3 }

// delivered is how many of a district's first orders are loaded as delivered.
func (s Size) delivered() int { return s.Customers * 7 / 10 }

// The tables are cut by column, so that what never changes is sealed and
// Payment's totals do not contend with New-Order's counter.
type tables struct {
	// Sealed.
	warehouseInfo *compute.Table // uint16: site
	districtInfo  *compute.Table // districtKey: site
	customerInfo  *compute.Table // rowKey: customerInfo
	customerData  *compute.Table // rowKey: C_DATA, with good credit
	customerName  *compute.Table // rowKey of a last name's number: customer ids, in order of first name
	item          *compute.Table // uint32: item
	stockInfo     *compute.Table // stockKey: stockInfo

	warehouseYTD *compute.Table // uint16: int64
	districtYTD  *compute.Table // districtKey: int64
	nextOrder    *compute.Table // districtKey: D_NEXT_O_ID
	nextDelivery *compute.Table // districtKey: the least id that a NEW-ORDER row can have
	customer     *compute.Table // rowKey: customer
	lastOrder    *compute.Table // rowKey of a customer: the id of the latest order
	history      *compute.Table // historyKey: history
	order        *compute.Table // rowKey: order
	newOrder     *compute.Table // rowKey of an order: nothing
	stock        *compute.Table // stockKey: stock
}

type workload struct {
	Size
	tables
}

// New returns TPC-C at a size.
func New(size Size) (bench.Workload, error) {
	switch {
	case size.Warehouses < 1 || size.Warehouses > maxWarehouses:
		return nil, fmt.Errorf("scale must be from 1 to %d warehouses, not %d", maxWarehouses, size.Warehouses)
	case size.Customers < 30 || size.Customers > 3000 || size.Items < 1 || size.Items > 100_000:
		return nil, fmt.Errorf("want 30 to 3000 customers and 1 to 100000 items, not %d and %d", size.Customers, size.Items)
	}
	return &workload{Size: size}, nil
}

func (w *workload) Spec() bench.Spec {
	customers, stocks := int64(w.Warehouses*districts*w.Customers), int64(w.Warehouses*w.Items)
	return bench.Spec{
		Name:    "tpcc",
		Dataset: fmt.Sprintf("%d warehouses, %d customers a district, %d items", w.Warehouses, w.Customers, w.Items),
		Types:   []string{bench.NewOrder, "Payment", "OrderStatus", "Delivery", "StockLevel"},
		Tables: []bench.Table{
			{Name: "warehouse_info", Handle: &w.warehouseInfo, Sealed: true},
			{Name: "district_info", Handle: &w.districtInfo, Sealed: true},
			{Name: "customer_info", Handle: &w.customerInfo, Sealed: true},
			{Name: "customer_data", Handle: &w.customerData, Sealed: true},
			{Name: "customer_name", Handle: &w.customerName, Sealed: true},
			{Name: "item", Handle: &w.item, Sealed: true},
			{Name: "stock_info", Handle: &w.stockInfo, Sealed: true},
			{Name: "warehouse_ytd", Handle: &w.warehouseYTD},
			{Name: "district_ytd", Handle: &w.districtYTD},
			{Name: "next_order", Handle: &w.nextOrder},
			{Name: "next_delivery", Handle: &w.nextDelivery},
			{Name: "customer", Handle: &w.customer},
			{Name: "last_order", Handle: &w.lastOrder},
			{Name: "history", Handle: &w.history},
			{Name: "order", Handle: &w.order},
			{Name: "new_order", Handle: &w.newOrder},
			{Name: "stock", Handle: &w.stock},
		},
		Records: customers*13/2 + 2*stocks + int64(w.Items),
		Bytes:   customers*1200 + stocks*330 + int64(w.Items)*90,
		Growth:  64 << 20,
		Clients: 8,
	}
}
