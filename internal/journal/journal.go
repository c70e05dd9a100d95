// Package journal keeps a memory node's files: the manifest, a sparse image of
// the region, and with disk durability, a write-ahead log.
//
// Append copies bytes of the region to a buffer. Commit writes the buffer to the log as one
// checksummed group, syncs it, and answers. The log is two files that take turns: while one
// takes the groups of a generation, a checkpoint folds the other into the image and then stores
// a manifest that retires it. The image is built from the log and never from the live region,
// which also holds bytes that nobody asked to keep. A crash may tear any page that a checkpoint
// was writing; the next start folds the same generation again, which repairs it.
package journal

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/hdtx/hdtx/internal/persist"
)

// ErrClosed is the answer to a message that came too late.
var ErrClosed = errors.New("journal closed")

// maxAnswers is the count of messages at which a group takes no more.
const maxAnswers = 1 << 16

// Journal makes parts of a region durable. It is safe for concurrent use. The first error
// from a file ends it: nothing is written or acknowledged afterwards.
type Journal struct {
	dir         *Dir
	memory      []byte
	options     Options
	image       File
	logs        [2]*logFile
	bufferLimit int

	quit, wakeCommitter, wakeFolder chan struct{} // nil if Manual
	workers                         sync.WaitGroup

	// The locks are taken in this order.
	commitMu         sync.Mutex
	spare            batch
	generation       uint64
	end, previousEnd int64

	foldMu sync.Mutex // also guards dir and image
	sealed *generation

	mu      sync.Mutex
	pending batch
	err     error

	syncs, bytes, checkpoints atomic.Uint64
}

// batch is a group in the making, with room for its header, and those who wait for it.
type batch struct {
	group   []byte
	answers []func(error)
}

func newBatch() batch { return batch{group: make([]byte, groupHeaderSize, pageSize)} }

func (b *batch) reset() {
	if cap(b.group) > 4*maxBuffer {
		b.group = newBatch().group
	}
	clear(b.answers)
	b.group, b.answers = b.group[:groupHeaderSize], b.answers[:0]
}

// Stats counts a journal's work since it was opened.
type Stats struct {
	Syncs       uint64 // group commits
	Bytes       uint64 // written to the log, padding included
	Checkpoints uint64
}

// Stats returns the counters.
func (j *Journal) Stats() Stats { return Stats{j.syncs.Load(), j.bytes.Load(), j.checkpoints.Load()} }

// Pending returns how many messages wait for the next Commit.
func (j *Journal) Pending() int {
	j.mu.Lock()
	defer j.mu.Unlock()
	return len(j.pending.answers)
}

// Err returns the error that ended the journal, or nil.
func (j *Journal) Err() error {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.err
}

// Append copies what a persist message names, and calls answer when that is durable or cannot be.
// Answers come in order, and must not call the journal. Append blocks while the buffer is full.
func (j *Journal) Append(message []byte, answer func(error)) {
	refusal := j.check(message)
	j.mu.Lock()
	for j.err == nil && (len(j.pending.group) >= j.bufferLimit || len(j.pending.answers) >= maxAnswers) {
		j.mu.Unlock()
		_ = j.Commit() // A failure shows in j.err.
		j.mu.Lock()
	}
	failed := j.err != nil
	if refusal == nil && !failed {
		// Copying under the lock makes the log's order that in which the bytes were read.
		refusal = persist.Each(message, j.memory, j.put)
	}
	if refusal != nil {
		answer = refuse(answer, refusal)
	}
	j.pending.answers = append(j.pending.answers, answer)
	first := len(j.pending.answers) == 1
	j.mu.Unlock()
	if failed {
		_ = j.Commit() // It only answers, with the error.
	} else if first {
		signal(j.wakeCommitter)
	}
}

func refuse(answer func(error), refusal error) func(error) { return func(error) { answer(refusal) } }

func (j *Journal) check(message []byte) error {
	floor := j.options.Region.Ring(0)
	lowest, total := floor, 0
	err := persist.Each(message, j.memory, func(offset uint64, data []byte) {
		lowest, total = min(lowest, offset), total+len(data)
	})
	switch {
	case err != nil:
		return err
	case lowest < floor:
		return fmt.Errorf("persist item at %d is in the region's header or lock table", lowest)
	case total > MaxAppend:
		return fmt.Errorf("persist message names %d bytes, over the limit of %d", total, MaxAppend)
	}
	return nil
}

func (j *Journal) put(offset uint64, data []byte) {
	j.pending.group = append(appendItem(j.pending.group, offset, uint64(len(data))), data...)
}

// Put adds at most a page of the node's own bytes to the next Commit.
func (j *Journal) Put(offset uint64, data []byte) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.put(offset, data)
}

// Zero adds a range of zeros to the next Commit. It becomes a hole in the image.
func (j *Journal) Zero(offset, length uint64) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.pending.group = appendItem(j.pending.group, zeroItem|offset, length)
}

// Commit returns once all that was added before the call is durable and answered.
func (j *Journal) Commit() error {
	j.commitMu.Lock()
	defer j.commitMu.Unlock()
	j.mu.Lock()
	j.pending, j.spare = j.spare, j.pending
	err := j.err
	j.mu.Unlock()
	if err == nil && len(j.spare.group) > groupHeaderSize {
		err = j.write(&j.spare)
	}
	for _, answer := range j.spare.answers {
		answer(err)
	}
	j.spare.reset()
	return err
}

func (j *Journal) write(b *batch) error {
	if j.end+int64(len(b.group)) > logStart+j.log(j.generation).segment {
		if err := j.rotate(); err != nil {
			return err
		}
	}
	log := j.log(j.generation)
	b.group = log.seal(b.group, j.end, j.generation, j.previousEnd)
	if err := log.write(b.group, j.end); err != nil {
		return j.fail(err)
	}
	j.end += int64(len(b.group))
	j.syncs.Add(1)
	j.bytes.Add(uint64(len(b.group)))
	return nil
}

func (j *Journal) log(generation uint64) *logFile { return j.logs[generation%2] }

func (j *Journal) fail(err error) error {
	if j.setErr(err) && j.options.OnFailure != nil {
		j.options.OnFailure(err)
	}
	return err
}

// setErr reports whether err is the first.
func (j *Journal) setErr(err error) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.err != nil {
		return false
	}
	j.err = err
	return true
}
