package fcp

import "github.com/hdtx/hdtx/internal/scratch"

const (
	minChains     = 1024
	maxSpareWords = 8192
)

// wordTable finds the words in which the worker has a stake. It is a chained hash table,
// since a Go map costs several times as much for a key that is added and soon deleted.
type wordTable struct {
	chains  []*word
	count   int
	removed int // since the last resize
	spare   *word
}

func (t *wordTable) chain(key wordKey) **word {
	return &t.chains[scratch.Spread(uint64(key), len(t.chains))]
}

func (t *wordTable) find(key wordKey) *word {
	if t.count == 0 {
		return nil
	}
	w := *t.chain(key)
	for w != nil && w.key != key {
		w = w.next
	}
	return w
}

func (t *wordTable) get(key wordKey) (w *word, isNew bool) {
	if t.count >= len(t.chains)/4 {
		t.resize(max(minChains, 4*len(t.chains)))
	}
	head := t.chain(key)
	for w = *head; w != nil; w = w.next {
		if w.key == key {
			return w, false
		}
	}
	if w = t.spare; w == nil {
		w = new(word)
	} else {
		t.spare = w.next
		w.wordState = wordState{}
	}
	w.key, w.next, *head = key, *head, w
	t.count++
	return w, true
}

func (t *wordTable) remove(w *word) {
	at := t.chain(w.key)
	for *at != w {
		at = &(*at).next
	}
	if *at, t.count = w.next, t.count-1; t.count < maxSpareWords {
		w.next, t.spare = t.spare, w
	}
	// A table that one large transaction left behind would cost every later one a cache miss.
	if len(t.chains) > minChains {
		if t.removed++; t.count < len(t.chains)/32 && t.removed > 4*len(t.chains) {
			t.resize(len(t.chains) / 4)
		}
	}
}

func (t *wordTable) resize(chains int) {
	old := t.chains
	t.chains, t.removed = make([]*word, chains), 0
	for _, w := range old {
		for w != nil {
			next := w.next
			head := t.chain(w.key)
			w.next, *head = *head, w
			w = next
		}
	}
}
