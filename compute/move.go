package compute

import (
	"slices"

	"github.com/hdtx/hdtx/internal/engine"
)

// sendLeaving passes jobs to the workers of other shards, which also get them when they are submitted again.
// Those for one shard go together, and so are likely to share a run there.
func (w *worker) sendLeaving() {
	for rest := w.leaving; len(rest) > 0; {
		to, count := rest[0].db.pool.workers[rest[0].Shard], 0
		for i, c := range rest {
			if c.Shard == rest[0].Shard {
				c.worker, rest[i], rest[count] = to, rest[count], c
				count++
			}
		}
		if !to.postJobs(rest[:count]) {
			for _, c := range rest[:count] {
				c.Call = engine.Call{Owner: c, Home: c.Home}
				go c.endJob()(c.db.pool.explain(ErrClosed))
			}
		}
		rest = rest[count:]
	}
	w.leaving, w.movedAt = slices.Delete(w.leaving, 0, len(w.leaving)), w.now
}
