package compute

import (
	"context"
	"testing"
	"time"

	"github.com/hdtx/hdtx/internal/layout"
)

// receding has a deadline that is always as far away.
type receding struct {
	context.Context
	left time.Duration
}

func (r receding) Deadline() (time.Time, bool) { return time.Now().Add(r.left), true }

func TestOnlyANearDeadlineGivesPriority(t *testing.T) {
	db, err := Open(t.Context(), Options{Durability: Memory, Size: layout.MinData})
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	for left, want := range map[time.Duration]bool{5 * time.Millisecond: true, time.Hour: false} {
		ctx, done := receding{t.Context(), left}, make(chan error, 2)
		run := func(tx *Tx) error {
			if tx.call.Priority != want {
				t.Errorf("with %v left, priority is %t", left, !want)
			}
			return nil
		}
		done <- db.Update(ctx, run)
		db.Submit(ctx, &Job{Run: run, Done: func(err error) { done <- err }})
		for range 2 {
			if err := <-done; err != nil {
				t.Error(err)
			}
		}
	}
}
