package bench

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/hdtx/hdtx/compute"
)

// ErrOtherDataset means that the store holds the workload at another size, and Reload was not set.
var ErrOtherDataset = errors.New("the store holds another data set")

var errEvicted = errors.New("this process stalled for so long that the others went on without it")

const (
	rosterTable  = "bench.runs"
	pollInterval = 100 * time.Millisecond
)

type stage string

const (
	loading  stage = "loading"
	running  stage = "running"
	waiting  stage = "waiting" // its totals are in the ledger
	checking stage = "checking"
)

// roster is the record through which the processes that run one workload take turns: nobody
// runs during a load or a check, and the ledger is whole whenever nobody runs.
type roster struct {
	Dataset string // empty until a load has finished
	Runs    int
	Ledger  Ledger
	Members map[string]*member
}

type member struct {
	Stage stage
	Run   int
	// Beats grows while the process lives.
	Beats uint64
}

func (r *roster) anyone(at stage) bool {
	for _, m := range r.Members {
		if m.Stage == at {
			return true
		}
	}
	return false
}

// remove takes a member off the roster, whatever it was doing.
func (r *roster) remove(id string) {
	if m := r.Members[id]; m != nil && m.Stage == running {
		r.Ledger.Incomplete = true
	}
	delete(r.Members, id)
}

// attendance is one process's place on a roster.
type attendance struct {
	db     *compute.DB
	table  *compute.Table
	spec   Spec
	config *Config
	id     string
	// lastBeats says when each member's beat count was first seen.
	lastBeats map[string]sighting
}

type sighting struct {
	beats uint64
	at    time.Time
}

func attend(ctx context.Context, db *compute.DB, spec Spec, config *Config) (*attendance, error) {
	table, err := db.CreateTableIfNotExists(ctx, rosterTable)
	if err != nil {
		return nil, fmt.Errorf("table %s: %w", rosterTable, err)
	}
	return &attendance{db: db, table: table, spec: spec, config: config, id: rand.Text(), lastBeats: map[string]sighting{}}, nil
}

// change edits the roster in a transaction. edit must be idempotent, as an unknown outcome repeats it.
func (a *attendance) change(ctx context.Context, edit func(*roster) error) error {
	key := []byte(a.spec.Name)
	for {
		err := a.db.Update(ctx, func(tx *compute.Tx) error {
			r := roster{Members: map[string]*member{}}
			value, err := tx.GetForUpdate(a.table, key)
			if err == nil {
				err = json.Unmarshal(value, &r)
			}
			if err != nil && !errors.Is(err, compute.ErrNotFound) {
				return err
			}
			if err := edit(&r); err != nil {
				return err
			}
			if value, err = json.Marshal(&r); err != nil {
				return err
			}
			return tx.Put(a.table, key, value)
		})
		if !errors.Is(err, compute.ErrUnknownOutcome) {
			return err
		}
	}
}

// await repeats an edit until it reports success, and meanwhile removes members that have gone silent.
func (a *attendance) await(ctx context.Context, try func(*roster) (bool, error)) error {
	for {
		var done bool
		err := a.change(ctx, func(r *roster) (err error) {
			for id, m := range r.Members {
				if last, ok := a.lastBeats[id]; !ok || last.beats != m.Beats {
					a.lastBeats[id] = sighting{m.Beats, time.Now()}
				} else if id != a.id && time.Since(last.at) > a.config.Patience {
					r.remove(id)
				}
			}
			done, err = try(r)
			return err
		})
		if done || err != nil {
			return err
		}
		a.config.Progress("waiting for other processes", 0)
		sleep(ctx, pollInterval)
	}
}

// beat shows the others that this process lives, until ctx ends.
func (a *attendance) beat(ctx context.Context) {
	for {
		if sleep(ctx, a.config.Patience/10); ctx.Err() != nil {
			return
		}
		// A store that fails here fails the run too, which reports it.
		_ = a.change(ctx, func(r *roster) error {
			if me := r.Members[a.id]; me != nil {
				me.Beats++
			}
			return nil
		})
	}
}

// join waits for a turn to run or, if the data is missing, to load.
func (a *attendance) join(ctx context.Context) (me member, err error) {
	err = a.await(ctx, func(r *roster) (bool, error) {
		switch {
		case r.Members[a.id] != nil:
		case r.anyone(loading) || r.anyone(checking):
			return false, nil
		case r.Dataset == "" || a.config.Reload:
			if len(r.Members) > 0 {
				return false, nil
			}
			*r = roster{Runs: 1, Members: map[string]*member{a.id: {Stage: loading, Run: 1}}}
		case r.Dataset != a.spec.Dataset:
			return false, fmt.Errorf("%w: %s, not %s", ErrOtherDataset, r.Dataset, a.spec.Dataset)
		default:
			r.Runs++
			r.Members[a.id] = &member{Stage: running, Run: r.Runs}
		}
		me = *r.Members[a.id]
		return true, nil
	})
	return me, err
}

// advance moves this process from one stage to the next, and edits the roster with it, once.
func (a *attendance) advance(ctx context.Context, from, to stage, edit func(*roster)) error {
	return a.change(ctx, func(r *roster) error {
		me := r.Members[a.id]
		if me == nil {
			return errEvicted
		}
		if me.Stage == from {
			me.Stage = to
			edit(r)
		}
		return nil
	})
}

// awaitQuiet waits until nobody runs, keeps newcomers out, and returns everyone's totals.
func (a *attendance) awaitQuiet(ctx context.Context) (ledger Ledger, err error) {
	err = a.await(ctx, func(r *roster) (bool, error) {
		me := r.Members[a.id]
		if me == nil {
			return false, errEvicted
		}
		if r.anyone(running) {
			return false, nil
		}
		me.Stage, ledger = checking, r.Ledger
		return true, nil
	})
	return ledger, err
}

func (a *attendance) leave(ctx context.Context) error {
	return a.change(ctx, func(r *roster) error {
		r.remove(a.id)
		return nil
	})
}
