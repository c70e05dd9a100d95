package tatp

import (
	"errors"

	"golang.org/x/sys/cpu"

	"github.com/hdtx/hdtx/bench"
	"github.com/hdtx/hdtx/compute"
)

const (
	getSubscriberData = iota
	getAccessData
	getNewDestination
	updateLocation
	updateSubscriberData
	insertCallForwarding
	deleteCallForwarding
)

var (
	typeNames = []string{
		"GetSubscriberData", "GetAccessData", "GetNewDestination", "UpdateLocation",
		"UpdateSubscriberData", "InsertCallForwarding", "DeleteCallForwarding",
	}
	mix = bench.NewMix(35, 35, 10, 14, 2, 2, 2)
)

type client struct {
	*workload
	random bench.Rand
	kind   int

	// The input. A transaction that is given a number finds the id in the index.
	id         uint32
	number     number
	slot       int // ai_type or sf_type, from 0
	start, end int
	newValue   uint32
	forwardTo  number

	keys           [2]compute.Key
	laterKeys      [3]compute.Key
	subscriberRow  subscriber
	accessRows     accessInfo
	facilityRows   facilities
	forwardingKeys [3]forwardingKey
	forwardingRow  forwarding
	destinations   [3]number
	_              cpu.CacheLinePad
}

func (w *workload) NewClient(seat bench.Seat) bench.Client {
	return &client{workload: w, random: seat.Rand}
}

func (c *client) Next(job *compute.Job) int {
	r := &c.random
	c.kind = mix.Draw(r)
	id := r.NonUniform(c.skew, 1, c.size, 0)
	job.Keys, job.ReadOnly = c.keys[:1], c.kind <= getNewDestination
	switch c.kind {
	case getSubscriberData:
		c.id, c.keys[0] = uint32(id), bench.Read(c.subscribers, &c.id)
	case getAccessData:
		c.id, c.keys[0] = uint32(id), bench.Read(c.access, &c.id)
		c.slot = r.Below(4)
	case getNewDestination:
		c.id, c.keys[0] = uint32(id), bench.Read(c.facilities, &c.id)
		c.slot, c.start, c.end = r.Below(4), 8*r.Below(3), r.Between(1, 24)
	case updateSubscriberData:
		c.id, c.keys[0], c.keys[1] = uint32(id), bench.Write(c.subscribers, &c.id), bench.Write(c.facilities, &c.id)
		c.slot, c.newValue = r.Below(4), uint32(r.Below(1<<9))
		job.Keys = c.keys[:2]
	case updateLocation:
		c.byNumber(id)
		c.newValue = location(r)
	case insertCallForwarding:
		c.byNumber(id)
		c.slot, c.start, c.end = r.Below(4), 8*r.Below(3), r.Between(1, 24)
		c.forwardTo.set(r.Between(1, c.size))
	case deleteCallForwarding:
		c.byNumber(id)
		c.slot, c.start = r.Below(4), 8*r.Below(3)
	}
	return c.kind
}

func (c *client) byNumber(id int) {
	c.number.set(id)
	c.keys[0] = bench.Read(c.numbers, &c.number)
}

func (c *client) Run(tx *compute.Tx) error {
	switch c.kind {
	case getSubscriberData:
		return bench.Get(tx, c.subscribers, &c.id, &c.subscriberRow)
	case getAccessData:
		return c.getAccessData(tx)
	case getNewDestination:
		return c.getNewDestination(tx)
	case updateSubscriberData:
		return c.updateSubscriberData(tx)
	}
	if err := bench.Get(tx, c.numbers, &c.number, &c.id); err != nil {
		return err
	}
	switch c.kind {
	case updateLocation:
		return c.updateLocation(tx)
	case insertCallForwarding:
		return c.insertCallForwarding(tx)
	}
	return c.deleteCallForwarding(tx)
}

func (c *client) Tally(sums *bench.Sums) {
	switch c.kind {
	case insertCallForwarding:
		sums[forwardingSum]++
	case deleteCallForwarding:
		sums[forwardingSum]--
	}
}

func (c *client) getAccessData(tx *compute.Tx) error {
	err := bench.Get(tx, c.access, &c.id, &c.accessRows)
	if err == nil && !c.accessRows[c.slot].present {
		return bench.ErrRollback
	}
	return err
}

// getFacility reads the subscriber's facilities, and rolls back if the one asked for is missing.
func (c *client) getFacility(tx *compute.Tx) error {
	err := bench.Get(tx, c.facilities, &c.id, &c.facilityRows)
	if err == nil && !c.facilityRows[c.slot].present {
		return bench.ErrRollback
	}
	return err
}

func (c *client) forwardingAt(start int) *forwardingKey {
	key := &c.forwardingKeys[start/8]
	*key = forwardingKey{c.id, uint16(c.slot), uint16(start)}
	return key
}

func (c *client) getNewDestination(tx *compute.Tx) error {
	if err := c.getFacility(tx); err != nil {
		return err
	}
	if !c.facilityRows[c.slot].active {
		return bench.ErrRollback
	}
	keys := &c.laterKeys
	count := c.start/8 + 1
	for i := range count {
		keys[i] = bench.Read(c.forwardings, c.forwardingAt(8*i))
	}
	if err := tx.Fetch(keys[:count]...); err != nil {
		return err
	}
	found := 0
	for i := range count {
		err := bench.Get(tx, c.forwardings, &c.forwardingKeys[i], &c.forwardingRow)
		if err != nil && !errors.Is(err, compute.ErrNotFound) {
			return err
		}
		if err == nil && c.end < int(c.forwardingRow.end) {
			c.destinations[found] = c.forwardingRow.destination
			found++
		}
	}
	if found == 0 {
		return bench.ErrRollback
	}
	return nil
}

func (c *client) updateSubscriberData(tx *compute.Tx) error {
	if err := bench.Get(tx, c.subscribers, &c.id, &c.subscriberRow); err != nil {
		return err
	}
	c.subscriberRow.bits = c.subscriberRow.bits&^1 | uint16(c.newValue>>8)
	if err := bench.Put(tx, c.subscribers, &c.id, &c.subscriberRow); err != nil {
		return err
	}
	if err := c.getFacility(tx); err != nil {
		return err
	}
	c.facilityRows[c.slot].dataA = byte(c.newValue)
	return bench.Put(tx, c.facilities, &c.id, &c.facilityRows)
}

func (c *client) updateLocation(tx *compute.Tx) error {
	if err := bench.GetForUpdate(tx, c.subscribers, &c.id, &c.subscriberRow); err != nil {
		return err
	}
	c.subscriberRow.vlrLocation = c.newValue
	return bench.Put(tx, c.subscribers, &c.id, &c.subscriberRow)
}

func (c *client) insertCallForwarding(tx *compute.Tx) error {
	if err := c.getFacility(tx); err != nil {
		return err
	}
	key := c.forwardingAt(c.start)
	_, err := tx.GetForUpdate(c.forwardings, bench.Bytes(key))
	if err == nil {
		return bench.ErrRollback
	}
	if !errors.Is(err, compute.ErrNotFound) {
		return err
	}
	c.forwardingRow = forwarding{byte(c.end), c.forwardTo}
	return bench.Put(tx, c.forwardings, key, &c.forwardingRow)
}

func (c *client) deleteCallForwarding(tx *compute.Tx) error {
	key := bench.Bytes(c.forwardingAt(c.start))
	if _, err := tx.GetForUpdate(c.forwardings, key); err != nil {
		return bench.RollbackIfAbsent(err)
	}
	return tx.Delete(c.forwardings, key)
}
