// Package tatp is the Telecommunication Application Transaction Processing benchmark:
// a home location register that is mostly read.
package tatp

import (
	"context"
	"fmt"
	"math"

	"github.com/hdtx/hdtx/bench"
	"github.com/hdtx/hdtx/compute"
)

const (
	maxSubscribers = 1_000_000_000
	upperCase      = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
	digits         = "0123456789"
)

// number is a subscriber number or a forwarding destination, in decimal with leading zeros.
type number [15]byte

func (n *number) set(value int) {
	copy(n[:], "000000000000000")
	for i, rest := len(n)-1, uint32(value); rest > 0; i, rest = i-1, rest/10 {
		n[i] = '0' + byte(rest%10)
	}
}

type subscriber struct {
	mscLocation, vlrLocation uint32
	bits                     uint16  // bit_1 to bit_10
	hex                      [5]byte // hex_1 to hex_10
	byte2                    [10]byte
	number                   number
}

// accessInfo holds a subscriber's Access_Info rows, by ai_type.
type accessInfo [4]struct {
	present      bool
	data1, data2 byte
	data3        [3]byte
	data4        [5]byte
}

// facilities holds a subscriber's Special_Facility rows, by sf_type.
type facilities [4]struct {
	present, active     bool
	errorControl, dataA byte
	dataB               [5]byte
}

type forwardingKey struct {
	subscriber      uint32
	facility, start uint16
}

type forwarding struct {
	end         byte
	destination number
}

// forwardingSum is the ledger's count of inserts less deletes.
const forwardingSum = 0

type workload struct {
	size int
	// skew is the A of the non-uniform subscriber ids.
	skew int

	subscribers, numbers, access, facilities, forwardings *compute.Table
	// census has one record, under the empty key: the number of Call_Forwarding rows that were loaded.
	census *compute.Table
}

// New returns TATP with the given number of subscribers.
func New(subscribers int) (bench.Workload, error) {
	w := &workload{size: subscribers}
	switch {
	case subscribers < 1 || subscribers > maxSubscribers:
		return nil, fmt.Errorf("scale must be from 1 to %d subscribers, not %d", maxSubscribers, subscribers)
	case subscribers <= 1_000_000:
		w.skew = 65535
	case subscribers <= 10_000_000:
		w.skew = 1048575
	default:
		w.skew = 2097151
	}
	return w, nil
}

func (w *workload) Spec() bench.Spec {
	return bench.Spec{
		Name:    "tatp",
		Dataset: fmt.Sprintf("%d subscribers", w.size),
		Types:   typeNames,
		Tables: []bench.Table{
			{Name: "subscriber", Handle: &w.subscribers},
			{Name: "subscriber_number", Handle: &w.numbers, Sealed: true},
			{Name: "access_info", Handle: &w.access},
			{Name: "special_facility", Handle: &w.facilities},
			{Name: "call_forwarding", Handle: &w.forwardings},
			{Name: "census", Handle: &w.census, Sealed: true},
		},
		Records: int64(w.size) * 31 / 4,
		Bytes:   int64(w.size) * 250,
		Clients: 64,
	}
}

func (w *workload) Load(l *bench.Loader, r *bench.Rand) {
	var forwardings int64
	for id := uint32(1); int(id) <= w.size && l.OK(); id++ {
		key := bench.Bytes(&id)
		s := subscriber{mscLocation: location(r), vlrLocation: location(r), bits: uint16(r.Below(1 << 10))}
		for _, column := range [][]byte{s.hex[:], s.byte2[:]} {
			for i := range column {
				column[i] = byte(r.Below(256))
			}
		}
		s.number.set(int(id))
		l.Put(w.subscribers, key, bench.Bytes(&s))
		l.Put(w.numbers, s.number[:], key)

		var access accessInfo
		for _, kind := range r.Perm(4)[:r.Between(1, 4)] {
			row := &access[kind]
			row.present, row.data1, row.data2 = true, byte(r.Below(256)), byte(r.Below(256))
			r.Fill(row.data3[:], upperCase)
			r.Fill(row.data4[:], upperCase)
		}
		l.Put(w.access, key, bench.Bytes(&access))
		forwardings += w.loadFacilities(l, r, id)
	}
	l.Put(w.census, nil, bench.Bytes(&forwardings))
}

func (w *workload) loadFacilities(l *bench.Loader, r *bench.Rand, id uint32) (forwardings int64) {
	var all facilities
	for _, kind := range r.Perm(4)[:r.Between(1, 4)] {
		row := &all[kind]
		row.present, row.active = true, r.Percent(85)
		row.errorControl, row.dataA = byte(r.Below(256)), byte(r.Below(256))
		r.Fill(row.dataB[:], upperCase)
		for _, shift := range r.Perm(3)[:r.Between(0, 3)] {
			key := forwardingKey{id, uint16(kind), uint16(8 * shift)}
			value := forwarding{end: byte(8*shift + r.Between(1, 8))}
			r.Fill(value.destination[:], digits)
			l.Put(w.forwardings, bench.Bytes(&key), bench.Bytes(&value))
			forwardings++
		}
	}
	l.Put(w.facilities, bench.Bytes(&id), bench.Bytes(&all))
	return forwardings
}

func location(r *bench.Rand) uint32 { return uint32(1 + r.Uint64()%math.MaxUint32) }

func (w *workload) Check(ctx context.Context, ledger *bench.Ledger) error {
	err := bench.EachOf(ctx, w.subscribers, w.size, func(id uint32, s *subscriber) error {
		var want number
		if want.set(int(id)); s.number != want {
			return bench.Inconsistent("subscriber %d has the number %q", id, s.number)
		}
		return nil
	})
	if err != nil {
		return err
	}
	present := make(map[uint32][4]bool, w.size)
	err = bench.EachOf(ctx, w.facilities, w.size, func(id uint32, f *facilities) error {
		present[id] = [4]bool{f[0].present, f[1].present, f[2].present, f[3].present}
		return nil
	})
	if err != nil {
		return err
	}
	rows, err := bench.Each(ctx, w.forwardings, func(key forwardingKey, _ *forwarding) error {
		if key.facility >= 4 || !present[key.subscriber][key.facility] {
			return bench.Inconsistent("call forwarding %+v has no special facility", key)
		}
		return nil
	})
	if err != nil {
		return err
	}
	err = bench.EachOf(ctx, w.census, 1, func(_ struct{}, loaded *int64) error {
		return ledger.Expect(forwardingSum, int64(rows)-*loaded, "the number of Call_Forwarding rows")
	})
	if err != nil {
		return err
	}
	return w.checkRates(ledger)
}

// successRates are the least and the most of each type that should commit.
//
// For GetNewDestination the specification quotes 23.9%, which its rules do not give: they give 14.8%
// on the loaded rows, rising to 20.4% as inserts, whose end times are drawn differently, replace them.
var successRates = [][2]float64{
	getSubscriberData:    {1, 1},
	getAccessData:        {0.625, 0.625},
	getNewDestination:    {0.148, 0.204},
	updateLocation:       {1, 1},
	updateSubscriberData: {0.625, 0.625},
	insertCallForwarding: {0.3125, 0.3125},
	deleteCallForwarding: {0.3125, 0.3125},
}

// checkRates allows five standard deviations for the luck of the draws and of the load.
func (w *workload) checkRates(ledger *bench.Ledger) error {
	// Each bit of an id is set three times in four, so it spreads the draws by a factor of 1.6, not 2.
	subscribers := math.Pow(1.6, math.Log2(float64(min(w.size, w.skew))))
	for kind, want := range successRates {
		tries := float64(ledger.Commits[kind] + ledger.Rollbacks[kind])
		if tries == 0 {
			continue
		}
		margin := 5 * math.Sqrt(0.25/tries+0.08/subscribers)
		if want[0] == 1 {
			margin = 0
		}
		if rate := float64(ledger.Commits[kind]) / tries; rate < want[0]-margin || rate > want[1]+margin {
			return bench.Inconsistent("%.1f%% of %s succeeded, not %.1f%% to %.1f%%",
				100*rate, typeNames[kind], 100*(want[0]-margin), 100*(want[1]+margin))
		}
	}
	return nil
}
