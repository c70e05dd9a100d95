package compute

import (
	"errors"

	"github.com/hdtx/hdtx/fcp"
	"github.com/hdtx/hdtx/internal/engine"
	"github.com/hdtx/hdtx/internal/store"
)

// Limits. Passing one gives [ErrTooLarge], and the transaction writes nothing.
const (
	// MaxKeySize is the most bytes in a key. A key may be empty.
	MaxKeySize = store.MaxKeySize
	// MaxValueSize is the most bytes in a value. A value may be empty.
	MaxValueSize = store.MaxValueSize
	// MaxNameSize is the most bytes in a table's name.
	MaxNameSize = store.MaxNameSize
	// MaxTxRecords is the most keys that one transaction may read or write.
	MaxTxRecords = store.MaxTxRecords
	// MaxTxBytes is the most bytes of keys and values that one transaction may write. It may read twice as many.
	MaxTxBytes = store.MaxTxBytes
)

// Test for these errors with [errors.Is]. After any of them but ErrUnknownOutcome, nothing was written.
var (
	// ErrNotFound means that the table has no such key. It is never wrapped.
	ErrNotFound = store.ErrNotFound
	// ErrTableNotFound means that the table was never created, or has been dropped.
	ErrTableNotFound = store.ErrTableNotFound
	// ErrTableExists means that another table has the name.
	ErrTableExists = store.ErrTableExists
	// ErrReadOnly means that a read-only transaction tried to write, or to lock for writing.
	ErrReadOnly = errors.New("write in a read-only transaction")
	// ErrSealed means that a transaction tried to write, or to lock for writing, in a sealed table.
	ErrSealed = store.ErrSealed
	// ErrTooLarge means that a limit was passed. The message names it.
	ErrTooLarge = fcp.ErrTooLarge
	// ErrFull means that the memory nodes have no room. Reads and deletes still work.
	ErrFull = store.ErrFull
	// ErrUnavailable means that every replica of something that the transaction needs is down,
	// or that the compute node has had no contact with its cluster for 30 seconds.
	ErrUnavailable = fcp.ErrUnavailable
	// ErrCorrupt means that no replica has an intact copy of a record.
	ErrCorrupt = fcp.ErrCorrupt
	// ErrUnknownOutcome means that contact was lost during a commit and the verdict could not be had.
	// Either all of the writes took effect or none did, so running it again may apply them twice.
	ErrUnknownOutcome = fcp.ErrUnknownOutcome
	// ErrClosed means that the DB has been closed.
	ErrClosed = engine.ErrClosed
	// ErrTxDone means that a Tx was used after its callback had returned.
	ErrTxDone = errors.New("transaction has ended")
)

var errForeignTable = errors.New("the table is nil, or belongs to another DB")
