package journal

import (
	"errors"
	"fmt"

	"github.com/hdtx/hdtx/internal/layout"
	"github.com/hdtx/hdtx/internal/persist"
)

// The size of the two log files together.
const (
	DefaultLogSize = 64 << 20
	MinLogSize     = 4 * pageSize
)

// Options are the settings of a journal.
type Options struct {
	// Region is the geometry. It may have a larger pool than the manifest's, at the same offset.
	Region layout.Region
	// LogSize bounds a new log, apart from a single message larger than half of it. Zero means DefaultLogSize.
	LogSize int64
	// Manual starts no goroutines: the caller invokes Commit, and Checkpoint if it likes.
	// Append still commits when its buffer is full, and Commit checkpoints when the log is.
	Manual bool
	// OnFailure, if not nil, is called once with the error that ends the journal. It must not block.
	OnFailure func(error)
}

// Open brings a directory that has a manifest to the Live state with disk durability, and reads
// what is durable into memory, which is a zeroed region. The directory must outlast the journal.
func Open(dir *Dir, memory []byte, options Options) (*Journal, error) {
	if dir.manifest.State != Live {
		if err := createFiles(dir, options.LogSize); err != nil {
			return nil, err
		}
	}
	j := &Journal{dir: dir, memory: memory, options: options, pending: newBatch(), spare: newBatch()}
	if err := j.recover(); err != nil {
		return nil, errors.Join(err, j.closeFiles())
	}
	if !options.Manual {
		j.quit = make(chan struct{})
		j.wakeCommitter = j.background(j.Commit)
		j.wakeFolder = j.background(j.foldSealed)
	}
	return j, nil
}

func createFiles(dir *Dir, logSize int64) error {
	if logSize == 0 {
		logSize = DefaultLogSize
	}
	if logSize < MinLogSize {
		return fmt.Errorf("log size %d is below the minimum of %d bytes", logSize, MinLogSize)
	}
	m := dir.manifest
	if m.State == Empty {
		if err := dir.create(imageName, imageMagic.Header(m.ID), m.imageSize(), nil); err != nil {
			return err
		}
	}
	m.State, m.Durability, m.Segment = Live, persist.Disk, roundUp(logSize/2)
	for _, name := range logNames {
		if err := dir.create(name, logMagic.Header(m.ID), m.logSize(), nil); err != nil {
			return err
		}
	}
	return dir.Store(m)
}

// recover checks every file before it changes any, folds the log and loads the image.
func (j *Journal) recover() (err error) {
	if j.image, err = j.dir.openImage(); err != nil {
		return err
	}
	for i, name := range logNames {
		if j.logs[i], err = j.dir.openLog(name); err != nil {
			return err
		}
	}
	m := j.dir.manifest
	generations, err := j.findGenerations(m.Generation)
	if err != nil {
		return err
	}
	// Skipping both numbers keeps the remains of a torn group out of every later generation.
	m.Generation, m.Region = m.Generation+2, j.options.Region
	if err := j.image.Truncate(m.imageSize()); err != nil {
		return err
	}
	if err := j.fold(m, generations...); err != nil {
		return err
	}
	j.generation, j.end = m.Generation, logStart
	j.bufferLimit = int(min(m.Segment/2, maxBuffer))
	return load(j.image, j.memory)
}

// findGenerations finds the ends of the two generations that the image may lack, and makes them durable.
func (j *Journal) findGenerations(first uint64) ([]generation, error) {
	var extents [2]extent
	for i := range extents {
		number := first + uint64(i)
		e, err := j.log(number).scan(number, func([]byte) error { return nil })
		if err == nil {
			err = j.log(number).checkTail(number, e.end)
		}
		if err != nil {
			return nil, err
		}
		extents[i] = e
	}
	if extents[1].end > logStart && extents[1].previousEnd != extents[0].end {
		return nil, j.log(first).damagedAt(extents[0].end)
	}
	var generations []generation
	for i, e := range extents {
		number := first + uint64(i)
		if err := j.log(number).resync(e); err != nil {
			return nil, err
		}
		generations = append(generations, generation{number, e.end})
	}
	return generations, nil
}

// background runs work whenever the returned channel is signalled, until it fails or the journal ends.
func (j *Journal) background(work func() error) chan struct{} {
	wake := make(chan struct{}, 1)
	j.workers.Go(func() {
		for {
			select {
			case <-j.quit:
				return
			case <-wake:
				if work() != nil {
					return
				}
			}
		}
	})
	return wake
}

func signal(wake chan struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}

// Close folds the log into the image, unless the journal has failed, and closes the files.
// Call it or Abandon once.
func (j *Journal) Close() error { return errors.Join(j.Checkpoint(), j.Abandon()) }

// Abandon closes the files as they are, as the death of the process would. Pending messages get ErrClosed.
func (j *Journal) Abandon() error {
	j.setErr(ErrClosed)
	if j.quit != nil {
		close(j.quit)
		j.workers.Wait()
	}
	_ = j.Commit() // It only answers, with the error set above.
	j.foldMu.Lock()
	defer j.foldMu.Unlock()
	return j.closeFiles()
}

func (j *Journal) closeFiles() (err error) {
	if j.image != nil {
		err = j.image.Close()
	}
	for _, log := range j.logs {
		if log != nil {
			err = errors.Join(err, log.Close())
		}
	}
	return err
}
