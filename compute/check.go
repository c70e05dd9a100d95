package compute

import (
	"context"

	"github.com/hdtx/hdtx/internal/store"
)

// CheckReport is what [DB.Check] found.
type CheckReport struct {
	Tables  int `json:"tables"`
	Records int `json:"records"`
	// PoolBytes is the size of one replica of the pool, and UsedBytes that of its pages that hold anything.
	PoolBytes uint64 `json:"pool_bytes"`
	UsedBytes uint64 `json:"used_bytes"`
	// Repaired lists what was wrong and has been put right from another replica.
	Repaired []string `json:"repaired"`
	// Problems lists what is still wrong. Each list has at most 1,000 findings.
	Problems []string `json:"problems"`
}

// Check verifies every checksum, every index, the allocator, and that replicas agree. It rewrites
// a corrupt object from a good replica. It locks a little at a time, so transactions can go on.
// The error is about the check itself; what it found is in the report.
func (db *DB) Check(ctx context.Context) (CheckReport, error) {
	report, err := result(ctx, db, (*store.Task).Check)
	return CheckReport(report), err
}

// Usage is how much of the pool has been used, for one replica.
type Usage struct {
	PoolBytes uint64 `json:"pool_bytes"`
	// TouchedBytes has been taken into use at some time. What is freed within it is reused.
	TouchedBytes uint64 `json:"touched_bytes"`
}

// Usage is quick, and takes no locks.
func (db *DB) Usage(ctx context.Context) (Usage, error) {
	return result(ctx, db, func(k *store.Task) (u Usage, err error) {
		u.PoolBytes, u.TouchedBytes, err = k.Usage()
		return u, err
	})
}
