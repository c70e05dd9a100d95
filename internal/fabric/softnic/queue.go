package softnic

// Queue is a first-in, first-out ring that allocates only to grow. The zero value is empty.
type Queue[T any] struct {
	items       []T // a power of two of them
	head, count int
}

// Len returns the number of items.
func (q *Queue[T]) Len() int { return q.count }

// At returns the i-th oldest item. The pointer is good until the next Push.
func (q *Queue[T]) At(i int) *T { return &q.items[(q.head+i)&(len(q.items)-1)] }

// Push adds the newest item.
func (q *Queue[T]) Push(item T) {
	if q.count == len(q.items) {
		grown := make([]T, max(16, 2*q.count))
		copy(grown[copy(grown, q.items[q.head:]):], q.items[:q.head])
		q.items, q.head = grown, 0
	}
	*q.At(q.count) = item
	q.count++
}

// Drop removes the n oldest items.
func (q *Queue[T]) Drop(n int) {
	q.head = (q.head + n) & (len(q.items) - 1)
	q.count -= n
}
