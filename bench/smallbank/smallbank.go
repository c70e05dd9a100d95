// Package smallbank is the SmallBank workload: six short transactions on savings and checking balances.
package smallbank

import (
	"context"
	"fmt"

	"golang.org/x/sys/cpu"

	"github.com/hdtx/hdtx/bench"
	"github.com/hdtx/hdtx/compute"
)

const maxAccounts = 1_000_000_000

// Amounts, in cents.
const (
	openingBalance   = 1_000_000_000
	depositAmount    = 130
	savingsAmount    = 2020
	paymentAmount    = 500
	checkAmount      = 500
	overdraftPenalty = 100
)

const (
	sendPayment = iota
	amalgamate
	balance
	depositChecking
	transactSavings
	writeCheck
)

var mix = bench.NewMix(25, 15, 15, 15, 15, 15)

// moneySum is the ledger's sum of deposits less withdrawals.
const moneySum = 0

type workload struct {
	accounts, hot     int
	savings, checking *compute.Table
}

// New returns SmallBank with the given number of accounts.
func New(accounts int) (bench.Workload, error) {
	if accounts < 2 || accounts > maxAccounts {
		return nil, fmt.Errorf("scale must be from 2 to %d accounts, not %d", maxAccounts, accounts)
	}
	return &workload{accounts: accounts, hot: max(accounts*4/100, 2)}, nil
}

func (w *workload) Spec() bench.Spec {
	return bench.Spec{
		Name:    "smallbank",
		Dataset: fmt.Sprintf("%d accounts", w.accounts),
		Types:   []string{"SendPayment", "Amalgamate", "Balance", "DepositChecking", "TransactSavings", "WriteCheck"},
		Tables:  []bench.Table{{Name: "savings", Handle: &w.savings}, {Name: "checking", Handle: &w.checking}},
		Records: 2 * int64(w.accounts),
		Bytes:   24 * int64(w.accounts),
		Clients: 64,
	}
}

func (w *workload) Load(l *bench.Loader, _ *bench.Rand) {
	var account uint32
	cents := int64(openingBalance)
	for ; int(account) < w.accounts && l.OK(); account++ {
		l.Put(w.savings, bench.Bytes(&account), bench.Bytes(&cents))
		l.Put(w.checking, bench.Bytes(&account), bench.Bytes(&cents))
	}
}

func (w *workload) Check(ctx context.Context, ledger *bench.Ledger) error {
	var change int64
	for _, table := range []*compute.Table{w.savings, w.checking} {
		err := bench.EachOf(ctx, table, w.accounts, func(_ uint32, cents *int64) error {
			change += *cents - openingBalance
			return nil
		})
		if err != nil {
			return err
		}
	}
	return ledger.Expect(moneySum, change, "the money in cents")
}

type client struct {
	*workload
	random     bench.Rand
	kind       int
	own, other uint32
	// cents[i] is the balance under keys[i].
	keys     [3]compute.Key
	cents    [3]int64
	declared int
	// change is the money that the transaction brings into the bank.
	change int64
	_      cpu.CacheLinePad
}

func (w *workload) NewClient(seat bench.Seat) bench.Client {
	return &client{workload: w, random: seat.Rand}
}

func (c *client) Next(job *compute.Job) int {
	c.kind = mix.Draw(&c.random)
	among := c.accounts
	if c.random.Percent(90) {
		among = c.hot
	}
	c.own = uint32(c.random.Below(among))
	if c.kind == sendPayment || c.kind == amalgamate {
		if c.other = uint32(c.random.Below(among - 1)); c.other >= c.own {
			c.other++
		}
	}
	keys := &c.keys
	switch c.kind {
	case sendPayment:
		keys[0], keys[1], c.declared = bench.Write(c.checking, &c.own), bench.Write(c.checking, &c.other), 2
	case amalgamate:
		keys[0], keys[1] = bench.Write(c.checking, &c.own), bench.Write(c.savings, &c.own)
		keys[2], c.declared = bench.Write(c.checking, &c.other), 3
	case balance:
		keys[0], keys[1], c.declared = bench.Read(c.checking, &c.own), bench.Read(c.savings, &c.own), 2
	case depositChecking:
		keys[0], c.declared = bench.Write(c.checking, &c.own), 1
	case transactSavings:
		keys[0], c.declared = bench.Write(c.savings, &c.own), 1
	case writeCheck:
		keys[0], keys[1], c.declared = bench.Write(c.checking, &c.own), bench.Read(c.savings, &c.own), 2
	}
	job.Keys, job.ReadOnly = keys[:c.declared], c.kind == balance
	return c.kind
}

func (c *client) Run(tx *compute.Tx) error {
	keys, cents := c.keys[:c.declared], &c.cents
	for i := range keys {
		value, err := tx.Get(keys[i].Table, keys[i].Key)
		if err != nil {
			return err
		}
		copy(bench.Bytes(&cents[i]), value)
	}
	c.change = 0
	switch c.kind {
	case sendPayment:
		if cents[0] < paymentAmount {
			return bench.ErrRollback
		}
		cents[0] -= paymentAmount
		cents[1] += paymentAmount
	case amalgamate:
		*cents = [3]int64{0, 0, cents[0] + cents[1] + cents[2]}
	case balance:
		cents[2] = cents[0] + cents[1]
	case depositChecking:
		c.change = depositAmount
	case transactSavings:
		c.change = savingsAmount
	case writeCheck:
		c.change = -checkAmount
		if cents[0]+cents[1] < checkAmount {
			c.change -= overdraftPenalty
		}
	}
	cents[0] += c.change
	for i := range keys {
		if keys[i].Write {
			if err := tx.Put(keys[i].Table, keys[i].Key, bench.Bytes(&cents[i])); err != nil {
				return err
			}
		}
	}
	return nil
}

func (c *client) Tally(sums *bench.Sums) { sums[moneySum] += c.change }
