package fcp

import "github.com/hdtx/hdtx/internal/scratch"

const minChains = 1024

// wordTable finds the words in which the worker has a stake. It is a chained hash table,
// since a Go map costs several times as much for a key that is added and soon deleted.
type wordTable struct {
	chains  []*word
	count   int
	removed int // since the last resize
	spare   scratch.Pool[word]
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
	if w = t.find(key); w != nil {
		return w, false
	}
	if t.count >= len(t.chains)/4 {
		t.resize(max(minChains, 4*len(t.chains)))
	}
	w = t.spare.Get()
	w.wordState = wordState{}
	w.key = key
	t.link(w)
	t.count++
	return w, true
}

func (t *wordTable) link(w *word) {
	head := t.chain(w.key)
	w.next, *head = *head, w
}

func (t *wordTable) remove(w *word) {
	at := t.chain(w.key)
	for *at != w {
		at = &(*at).next
	}
	*at = w.next
	t.count--
	t.spare.Put(w)
	// A table that one large transaction left behind would cost every later one a cache miss.
	if t.removed++; t.count < len(t.chains)/32 && len(t.chains) > minChains && t.removed > 4*len(t.chains) {
		t.resize(len(t.chains) / 4)
	}
}

func (t *wordTable) resize(chains int) {
	old := t.chains
	t.chains, t.removed = make([]*word, chains), 0
	for _, w := range old {
		for w != nil {
			next := w.next
			t.link(w)
			w = next
		}
	}
}
