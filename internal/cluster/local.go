package cluster

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"
)

// StateFile is the name of the state's file in an embedded store's directory.
const StateFile = "cluster"

// localBackend keeps the keys in this process. Its leases never expire.
type localBackend struct {
	path string // of the file that holds the state, if any

	mu       sync.Mutex
	revision int64
	pairs    map[string]pair
	leased   map[int64]string
	changed  chan struct{} // closed and replaced by each change
}

func newLocalBackend(path string) *localBackend {
	return &localBackend{path: path, pairs: map[string]pair{}, leased: map[int64]string{}, changed: make(chan struct{})}
}

// InMemory returns a cluster that is not formed, and lasts as long as the handle.
func InMemory() *Cluster { return &Cluster{backend: newLocalBackend("")} }

// OpenFile returns a cluster whose state is in a file, which need not exist yet.
// The caller must keep other processes from using it.
func OpenFile(path string) (*Cluster, error) {
	b := newLocalBackend(path)
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return &Cluster{backend: b}, nil
	}
	if err != nil {
		return nil, err
	}
	if _, err := Decode(data); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	b.set(stateKey, data)
	return &Cluster{backend: b}, nil
}

// set writes a key, or deletes it if the value is nil.
func (b *localBackend) set(key string, value []byte) int64 {
	b.revision++
	b.pairs[key] = pair{key, value, b.revision}
	if value == nil {
		delete(b.pairs, key)
	}
	close(b.changed)
	b.changed = make(chan struct{})
	return b.revision
}

func (b *localBackend) snapshot(context.Context) (pairs []pair, _ error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, key := range slices.Sorted(maps.Keys(b.pairs)) {
		pairs = append(pairs, b.pairs[key])
	}
	return pairs, nil
}

func (b *localBackend) get(_ context.Context, key string) ([]byte, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.pairs[key].value, nil
}

func (b *localBackend) put(_ context.Context, key string, value []byte, lease int64) (int64, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if lease != 0 {
		b.leased[lease] = key
	}
	return b.set(key, value), nil
}

func (b *localBackend) swap(_ context.Context, key string, value []byte, old int64) (int64, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.pairs[key].revision != old {
		return 0, ErrConflict
	}
	if key == stateKey && b.path != "" {
		if err := replaceFile(b.path, value); err != nil {
			return 0, err
		}
	}
	return b.set(key, value), nil
}

// replaceFile leaves the old contents or the new after a crash, and the new once it has returned.
func replaceFile(path string, data []byte) error {
	file, err := os.OpenFile(path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	if err := errors.Join(err, file.Sync(), file.Close()); err != nil {
		return err
	}
	if err := os.Rename(file.Name(), path); err != nil {
		return err
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

func (b *localBackend) remove(ctx context.Context, key string) error {
	_, err := b.put(ctx, key, nil, 0)
	return err
}

func (b *localBackend) watch(ctx context.Context, changed func()) {
	for {
		b.mu.Lock()
		next := b.changed
		b.mu.Unlock()
		changed()
		select {
		case <-next:
		case <-ctx.Done():
			return
		}
	}
}

func (b *localBackend) grant(context.Context, time.Duration) (int64, time.Duration, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.revision++
	return b.revision, 0, nil
}

func (b *localBackend) renew(context.Context, int64) (time.Duration, error) { return 0, nil }

func (b *localBackend) revoke(_ context.Context, lease int64) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.set(b.leased[lease], nil)
	delete(b.leased, lease)
	return nil
}

func (b *localBackend) close() error { return nil }
