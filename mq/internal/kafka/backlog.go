package kafka

import (
	"context"

	"github.com/dedup/dedup/mq"
)

const (
	// DefaultPrefetch is large, since behind one slow record it is all that keeps the other handlers busy.
	DefaultPrefetch = 10_000

	// FullBytes bounds a partition's backlog of large records, which Prefetch alone would not.
	FullBytes = 4 << 20
)

// A Backlog has a partition's records, from the first that is not finished. Its zero value is empty. It needs its owner's lock.
//
// A record has the type R. P is what its owner needs in order to commit past it, kept apart since a DeadLetter may overwrite the record.
type Backlog[R, P any] struct {
	waiting []mq.Delivery[R] // those that have not gone to the stream
	entries []Entry[P]       // of all
	bytes   int
	passed  int64
}

// An Entry is what a [Backlog] knows of a record until it is finished.
type Entry[P any] struct {
	Position P
	Bytes    int
}

// Add puts a record at the end.
func (b *Backlog[R, P]) Add(delivery mq.Delivery[R], entry Entry[P]) {
	b.waiting = append(b.waiting, delivery)
	b.entries = append(b.entries, entry)
	b.bytes += entry.Bytes
}

// Take returns up to room records that the stream has not had yet.
func (b *Backlog[R, P]) Take(room int) []mq.Delivery[R] {
	taken := make([]mq.Delivery[R], min(room, len(b.waiting)))
	copy(taken, b.waiting)
	clear(b.waiting[:len(taken)]) // so that a finished record can be collected
	b.waiting = b.waiting[len(taken):]
	return taken
}

// Pass removes the records up to the one that has the index last in the stream, and returns their entries.
func (b *Backlog[R, P]) Pass(last int64) []Entry[P] {
	finished := b.entries[:last+1-b.passed]
	b.entries = b.entries[len(finished):]
	b.passed = last + 1
	for _, entry := range finished {
		b.bytes -= entry.Bytes
	}
	return finished
}

// Len counts the records.
func (b *Backlog[R, P]) Len() int { return len(b.entries) }

// Bytes is the sum of the records' sizes.
func (b *Backlog[R, P]) Bytes() int { return b.bytes }

// NextIndex returns the index that the next record to be added will have in the stream.
func (b *Backlog[R, P]) NextIndex() int64 { return b.passed + int64(len(b.entries)) }

// Feed adds what take returns to a stream, until ctx ends or take reports false. When take has nothing, Feed waits for changed.
func Feed[R any](ctx context.Context, stream *mq.Stream[R], changed <-chan struct{}, take func(room int) (_ []mq.Delivery[R], more bool)) {
	for room := stream.Room(); room > 0; room = stream.Room() {
		deliveries, more := take(room)
		if !more {
			return
		}
		if len(deliveries) > 0 {
			stream.Add(deliveries...)
			continue
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}

// Wake signals on a channel with room for one, and does not wait.
func Wake(waiter chan<- struct{}) {
	select {
	case waiter <- struct{}{}:
	default:
	}
}
