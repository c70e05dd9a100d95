package tpcc

import (
	"unsafe"

	"github.com/hdtx/hdtx/bench"
)

// Money is in cents, rates are in ten-thousandths, and dates are Unix seconds, zero for null.
// Text shorter than its column ends in zeros. Ids start at 1.

const (
	districts = 10
	minLines  = 5
	maxLines  = 15
)

type districtKey struct{ warehouse, district uint16 }

// rowKey names a customer, an order or a last name within a district.
type rowKey struct {
	districtKey
	id uint32
}

type stockKey struct{ warehouse, item uint32 }

// historyKey is unique without a shared counter: it names the client and its count of payments.
// Loaded rows belong to run 0.
type historyKey struct {
	run, client uint32
	sequence    uint64
}

type address struct {
	street1, street2, city [20]byte
	state                  [2]byte
	zip                    [9]byte
}

// site holds the columns of a warehouse or a district that never change.
type site struct {
	tax     uint16
	name    [10]byte
	address address
}

type customerInfo struct {
	creditLimit int64
	since       uint32
	discount    uint16
	credit      [2]byte
	first, last [16]byte
	middle      [2]byte
	phone       [16]byte
	address     address
}

var goodCredit, badCredit = [2]byte{'G', 'C'}, [2]byte{'B', 'C'}

// customer holds the columns that change. C_DATA does so only with bad credit;
// other customers' records end before it, and theirs is in a sealed table.
type customer struct {
	balance, ytdPayment  int64
	payments, deliveries uint32
	data                 [500]byte
}

// record returns the stored form.
func (c *customer) record() []byte {
	if c.data[0] == 0 {
		return bench.Bytes(c)[:unsafe.Offsetof(c.data)]
	}
	return bench.Bytes(c)
}

type history struct {
	customer rowKey
	paidAt   districtKey
	date     uint32
	amount   uint32
	data     [24]byte
}

// order holds an order and its lines.
type order struct {
	customer, entered uint32
	lineCount         uint8
	carrier           uint8
	allLocal          bool
	lines             [maxLines]orderLine
}

type orderLine struct {
	item, amount, delivered uint32
	supplier, quantity      uint16
	distInfo                [24]byte
}

// record returns the stored form, which ends after the last line.
func (o *order) record() []byte {
	return bench.Bytes(o)[:unsafe.Offsetof(o.lines)+uintptr(o.lineCount)*unsafe.Sizeof(o.lines[0])]
}

type item struct {
	image, price uint32
	name         [24]byte
	data         [50]byte
}

type stockInfo struct {
	distInfo [districts][24]byte
	data     [50]byte
}

type stock struct{ quantity, ytd, orders, remoteOrders uint32 }
