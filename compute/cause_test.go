package compute

import (
	"errors"
	"testing"

	"github.com/hdtx/hdtx/internal/journal/journaltest"
	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/memnode"
)

func TestAStoreThatClosedItselfSaysWhy(t *testing.T) {
	db, err := Open(t.Context(), Options{Durability: Memory, Size: layout.MinData})
	if err != nil {
		t.Fatal(err)
	}
	disk := journaltest.New(1)
	node, err := memnode.Open(memnode.Options{Dir: "node", FS: disk, Size: layout.MinData})
	if err != nil {
		t.Fatal(err)
	}
	defer node.Kill()
	closeAfterFailures(db, []*memnode.Node{node}, 1)
	disk.FailSyncs(true)
	if _, err := node.Connect().Fence(t.Context(), 1); err == nil {
		t.Fatal("the disk did not fail")
	}
	<-db.Done()
	_, tableErr := db.CreateTable(t.Context(), "t")
	jobErr := make(chan error)
	db.Submit(t.Context(), &Job{Run: func(*Tx) error { return nil }, Done: func(err error) { jobErr <- err }})
	for _, err := range []error{tableErr, <-jobErr, db.Update(t.Context(), func(*Tx) error { return nil })} {
		if !errors.Is(err, ErrClosed) || !errors.Is(err, node.Err()) {
			t.Errorf("got %v, want ErrClosed because of: %v", err, node.Err())
		}
	}
}
