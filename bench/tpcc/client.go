package tpcc

import (
	"time"

	"golang.org/x/sys/cpu"

	"github.com/hdtx/hdtx/bench"
	"github.com/hdtx/hdtx/compute"
)

const (
	newOrderType = iota
	paymentType
	orderStatusType
	deliveryType
	stockLevelType
)

var mix = bench.NewMix(45, 43, 4, 4, 4)

// transaction is one of the five profiles. It holds its input, and what the terminal would display.
type transaction interface {
	// draw draws the input, and appends the keys that follow from it.
	draw(t *terminal, keys []compute.Key) []compute.Key
	run(t *terminal, tx *compute.Tx) error
	tally(sums *bench.Sums)
}

// terminal is a client, with the scratch space that its transactions share.
type terminal struct {
	*workload
	seat   bench.Seat
	random *bench.Rand
	// home is the terminal's warehouse, and the district that its Stock-Level looks at.
	home districtKey
	turn int
	date uint32

	current     transaction
	declared    [5 + 3*maxLines]compute.Key
	later       []compute.Key
	infoRow     customerInfo
	customerRow customer
	orderRow    order

	entry       newOrder
	payment     payment
	orderStatus orderStatus
	delivery    delivery
	stockLevel  stockLevel
	_           cpu.CacheLinePad
}

func (w *workload) NewClient(seat bench.Seat) bench.Client {
	t := &terminal{workload: w, seat: seat, later: make([]compute.Key, 0, recentOrders*maxLines)}
	t.random = &t.seat.Rand
	t.sit(seat.Index + (seat.Run-1)*seat.Clients)
	return t
}

func (t *terminal) sit(place int) {
	t.home = districtKey{uint16(place%t.Warehouses + 1), uint16(place/t.Warehouses%districts + 1)}
}

func (t *terminal) Next(job *compute.Job) int {
	kind := mix.Draw(t.random)
	t.start(kind, job)
	return kind
}

func (t *terminal) start(kind int, job *compute.Job) {
	// With fewer clients than warehouses, each serves several terminals in turn, so that none stands idle.
	if t.seat.Clients < t.Warehouses {
		t.sit(t.seat.Index + t.turn*t.seat.Clients)
	}
	// Dates are in seconds, so the clock need not be read for every transaction.
	if t.turn%64 == 0 {
		t.date = uint32(time.Now().Unix())
	}
	t.turn++
	t.current = [...]transaction{&t.entry, &t.payment, &t.orderStatus, &t.delivery, &t.stockLevel}[kind]
	job.Keys = t.current.draw(t, t.declared[:0])
	job.ReadOnly = kind == orderStatusType || kind == stockLevelType
}

func (t *terminal) Run(tx *compute.Tx) error { return t.current.run(t, tx) }

func (t *terminal) Tally(sums *bench.Sums) { t.current.tally(sums) }

func (t *terminal) anyDistrict(warehouse uint16) districtKey {
	return districtKey{warehouse, uint16(t.random.Between(1, districts))}
}

func (t *terminal) anyCustomer() uint32 {
	return uint32(t.random.NonUniform(1023, 1, t.Customers, customerC))
}

// warehouse returns another warehouse so many times in a hundred, if there is one, and else the home.
func (t *terminal) warehouse(remotePercent int) uint16 {
	if t.Warehouses == 1 || !t.random.Percent(remotePercent) {
		return t.home.warehouse
	}
	other := uint16(t.random.Between(1, t.Warehouses-1))
	if other >= t.home.warehouse {
		other++
	}
	return other
}

// getCustomer reads into customerRow, which may hold another customer's data.
func (t *terminal) getCustomer(tx *compute.Tx, key *rowKey) error {
	t.customerRow.data[0] = 0
	return bench.Get(tx, t.customer, key, &t.customerRow)
}

// customerChoice picks a customer: by last name 60 times in a hundred, and else by id.
type customerChoice struct {
	byName    bool
	name, key rowKey
}

func (c *customerChoice) draw(t *terminal, district districtKey) {
	if c.byName = t.random.Percent(60); c.byName {
		c.name = rowKey{district, uint32(t.random.NonUniform(255, 0, t.lastNames()-1, lastNameRunC))}
	} else {
		c.key = rowKey{district, t.anyCustomer()}
	}
}

// resolve sets the key to that of the middle customer, by first name, of those with the last name.
func (c *customerChoice) resolve(t *terminal, tx *compute.Tx) error {
	ids, err := tx.Get(t.customerName, bench.Bytes(&c.name))
	if err != nil {
		return err
	}
	const idSize = 4
	c.key.districtKey = c.name.districtKey
	copy(bench.Bytes(&c.key.id), ids[(len(ids)/idSize-1)/2*idSize:])
	return nil
}
