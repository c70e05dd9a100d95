package compute_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"strconv"
	"sync"

	"github.com/hdtx/hdtx/compute"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func Example() {
	ctx := context.Background()
	// Options{Dir: "data"} keeps the store on disk, and Options{Etcd: ...} joins a cluster.
	db := must(compute.Open(ctx, compute.Options{Durability: compute.Memory}))
	defer db.Close()
	colours := must(db.CreateTableIfNotExists(ctx, "colours"))

	err := db.Update(ctx, func(tx *compute.Tx) error {
		return tx.Put(colours, []byte("sky"), []byte("blue"))
	})
	if err != nil {
		log.Print(err)
	}

	var sky string
	err = db.View(ctx, func(tx *compute.Tx) error {
		value, err := tx.Get(colours, []byte("sky"))
		sky = string(value) // The bytes last only until the callback returns.
		return err
	})
	fmt.Println(sky, err)
	// Output: blue <nil>
}

// Fetch locks and reads both accounts in one round trip, and the commit takes one more.
func ExampleTx_Fetch() {
	ctx := context.Background()
	db := must(compute.Open(ctx, compute.Options{Durability: compute.Memory}))
	defer db.Close()
	accounts, from, to := must(db.CreateTable(ctx, "accounts")), []byte("a"), []byte("b")
	loader := accounts.NewLoader(ctx)
	fmt.Println(errors.Join(loader.Put(from, []byte{10}), loader.Put(to, []byte{0}), loader.Close()))

	transfer := func(tx *compute.Tx) error {
		err := tx.Fetch(compute.Key{Table: accounts, Key: from, Write: true}, compute.Key{Table: accounts, Key: to, Write: true})
		source, err1 := tx.Get(accounts, from)
		target, err2 := tx.Get(accounts, to)
		if err := errors.Join(err, err1, err2); err != nil {
			return err
		}
		if source[0] < 7 {
			return errors.New("not enough money")
		}
		return errors.Join(tx.Put(accounts, from, []byte{source[0] - 7}), tx.Put(accounts, to, []byte{target[0] + 7}))
	}
	fmt.Println(db.Update(ctx, transfer))
	fmt.Println(db.Update(ctx, transfer, compute.Priority))
	// Output:
	// <nil>
	// <nil>
	// not enough money
}

// Jobs on one key are committed together, so a hot counter does not cost round trips for each.
func ExampleDB_Submit() {
	ctx := context.Background()
	db := must(compute.Open(ctx, compute.Options{Durability: compute.Memory}))
	defer db.Close()
	counters, key := must(db.CreateTable(ctx, "counters")), []byte("visits")

	var pending sync.WaitGroup
	for range 1000 {
		pending.Add(1)
		db.Submit(ctx, &compute.Job{
			Keys: []compute.Key{{Table: counters, Key: key, Write: true}},
			Run: func(tx *compute.Tx) error {
				value, err := tx.Get(counters, key)
				if err != nil && !errors.Is(err, compute.ErrNotFound) {
					return err
				}
				visits, _ := strconv.Atoi(string(value))
				return tx.Put(counters, key, []byte(strconv.Itoa(visits+1)))
			},
			Done: func(err error) {
				if err != nil {
					log.Print(err)
				}
				pending.Done()
			},
		})
	}
	pending.Wait()
	for record, err := range counters.All(ctx) {
		fmt.Printf("%s %s %v\n", record.Key, record.Value, err)
	}
	// Output: visits 1000 <nil>
}
