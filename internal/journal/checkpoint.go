package journal

// generation is a part of the log that takes no more groups.
type generation struct {
	number uint64
	end    int64
}

// Checkpoint commits what is pending and folds the whole log into the image.
func (j *Journal) Checkpoint() error {
	if err := j.Commit(); err != nil {
		return err
	}
	j.commitMu.Lock()
	err := j.rotate()
	j.commitMu.Unlock()
	if err != nil {
		return err
	}
	return j.foldSealed()
}

// rotate seals the current generation and starts the next in the other file. It waits until that
// file's last generation is in the image, which bounds the log. The caller holds commitMu.
func (j *Journal) rotate() error {
	if j.end == logStart {
		return nil
	}
	if err := j.foldSealed(); err != nil {
		return err
	}
	j.foldMu.Lock()
	j.sealed = &generation{j.generation, j.end}
	j.foldMu.Unlock()
	j.generation, j.previousEnd, j.end = j.generation+1, j.end, logStart
	signal(j.wakeFolder)
	return nil
}

// foldSealed folds the sealed generation, if there is one.
func (j *Journal) foldSealed() error {
	j.foldMu.Lock()
	defer j.foldMu.Unlock()
	if err := j.Err(); err != nil || j.sealed == nil {
		return err
	}
	m := j.dir.manifest
	m.Generation = j.sealed.number + 1
	if err := j.fold(m, *j.sealed); err != nil {
		return j.fail(err)
	}
	j.sealed = nil
	j.checkpoints.Add(1)
	return nil
}

// fold applies generations to the image, syncs it, and only then stores the manifest that retires them.
func (j *Journal) fold(next Manifest, generations ...generation) error {
	f := folder{image: j.image, regionSize: next.Region.Size()}
	for _, g := range generations {
		log := j.log(g.number)
		e, err := log.scan(g.number, f.addGroup)
		if err != nil {
			return err
		}
		if e.end != g.end {
			return log.damagedAt(e.end)
		}
	}
	if err := f.flush(); err != nil {
		return err
	}
	if err := j.image.Sync(); err != nil {
		return err
	}
	if err := j.dir.Store(next); err != nil {
		return err
	}
	for _, g := range generations {
		if limit := logStart + next.Segment; g.end > limit {
			if err := j.log(g.number).Punch(limit, g.end-limit); err != nil {
				return err
			}
		}
	}
	return nil
}
