package resp

import (
	"context"
	"runtime"
	"sync/atomic"

	"github.com/hdtx/hdtx/compute"
)

// gate submits together the jobs of all the connections that are ready.
//
// A goroutine that wakes a worker hands it the processor, so jobs submitted directly would run one by one,
// each with its own doorbells and syncs. At the gate, the first to arrive lets the other goroutines run,
// and then submits for all. It waits for no timer, and each job keeps its own outcome.
type gate struct {
	waiting atomic.Pointer[gatedJob] // the latest to arrive
}

// gatedJob is a job whose owner waits for its outcome.
type gatedJob struct {
	compute.Job
	done chan error
	next *gatedJob
}

func (j *gatedJob) init(run func(*compute.Tx) error) {
	j.done = make(chan error, 1)
	j.Run, j.Done = run, func(err error) { j.done <- err }
}

// release forgets the last keys, which would keep their request's buffer alive.
func (j *gatedJob) release() { j.Job = compute.Job{Run: j.Run, Done: j.Done} }

// run returns the job's outcome. All callers must give the same ctx and db.
func (g *gate) run(ctx context.Context, db *compute.DB, job *gatedJob) error {
	if g.join(job) {
		runtime.Gosched()
		for rest := g.waiting.Swap(nil); rest != nil; {
			j := rest
			rest, j.next = j.next, nil
			db.Submit(ctx, &j.Job)
		}
	}
	return <-job.done
}

func (g *gate) join(job *gatedJob) (first bool) {
	for {
		latest := g.waiting.Load()
		if job.next = latest; g.waiting.CompareAndSwap(latest, job) {
			return latest == nil
		}
	}
}
