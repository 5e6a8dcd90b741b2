package dispatch

import (
	"container/heap"
	"context"
	"slices"
	"time"
)

// This file decides which calls make up the next batch. All of it needs the shard's lock.

const (
	// minSenders is how many small batches may be in flight to a nearby server. With two, the server works
	// on one while this process reads the answers to the other. More would only make each batch smaller.
	minSenders = 2
	// minBatchCost is Config.BatchCost for a fast server, such as Redis. A distant server gets
	// one more batch in flight for each BatchCost in its round trip.
	minBatchCost = 150 * time.Microsecond
	// stallAfter is when a small batch counts as stalled, so that the next batch no longer waits for it.
	stallAfter = 50 * time.Millisecond
	// maxBatchBytes limits the values in a batch of several calls.
	maxBatchBytes = 1 << 20
	// minBatchTimeout is the least time that the store gets for a batch, however soon its callers give up (invariant 4).
	minBatchTimeout = 500 * time.Millisecond
)

// nextBatch takes a batch from the queues, or returns nil if none may be sent now.
// The batch counts as in flight, so the caller must have it sent.
func (s *shard) nextBatch() *batch {
	// Small and large batches take turns, since there may be room for only one batch of New calls.
	first, second := (*shard).nextLargeBatch, (*shard).nextSmallBatch
	if s.large.hadLastTurn {
		first, second = second, first
	}
	if b := first(s); b != nil {
		return b
	}
	if b := second(s); b != nil {
		return b
	}
	return s.nextBulkBatch()
}

func (s *shard) smallCallsWaiting() int { return len(s.begunCalls) + s.newCalls.len() }

func (s *shard) nextSmallBatch() *batch {
	maxBatch := s.queue.config.MaxBatch
	waiting := s.smallCallsWaiting()
	// If enough senders are busy, one of them will soon be back, and will take a fuller batch.
	enoughSenders := minSenders + int(s.window.fastest/max(s.queue.config.BatchCost, minBatchCost))
	if waiting < maxBatch && s.smallSenders >= enoughSenders {
		return nil
	}
	maySendNew := s.newCalls.len() > 0 && s.hasBatchSlot(New) && s.window.hasRoom(New) && !s.bulk.isBackedUp()
	maySend := maySendNew
	if len(s.begunCalls) > 0 { // New calls never overtake these (invariant 1)
		maySend = s.hasBatchSlot(Begun) && s.window.hasRoom(Begun)
	}
	if !maySend {
		return nil
	}

	b := &batch{kind: smallBatch, started: time.Now()}
	b.calls = slices.Grow(b.inline.calls[:0], min(waiting, maxBatch))
	for len(s.begunCalls) > 0 && s.fits(b, s.begunCalls[0]) {
		s.addToBatch(b, heap.Pop(&s.begunCalls).(*call))
	}
	if maySendNew && len(s.begunCalls) == 0 {
		for s.newCalls.len() > 0 && s.fits(b, s.newCalls.first()) {
			s.addToBatch(b, s.newCalls.pop())
		}
	}
	if len(b.calls) == 0 {
		return nil
	}
	s.smallSenders++
	s.window.add(b)
	s.markInFlight(b)
	return b
}

// fits reports whether b has room for c, and places for the rest of c's group. An empty batch takes any call.
func (s *shard) fits(b *batch, c *call) bool {
	if len(b.calls) == 0 {
		return true
	}
	return len(b.calls)+c.followers < s.queue.config.MaxBatch && b.bytes+c.size() <= maxBatchBytes
}

// hasBatchSlot reports whether Config.MaxInFlight allows another batch of the given priority. A fifth of the
// slots are reserved for Begun calls, so that claims which hang cannot take all of the store's connections.
func (s *shard) hasBatchSlot(p Priority) bool {
	limit := max(s.queue.config.MaxInFlight, minSenders)
	if p == New {
		limit -= max(limit/5, 1)
	}
	// A sender keeps its slot for a moment after its batch has returned. Otherwise the first of that
	// batch's callers to make another call would take the slot for a batch of one.
	return max(len(s.inFlight), s.smallSenders) < limit
}

// addToBatch adds a call to a batch, unless its caller has stopped waiting or has too little time left.
func (s *shard) addToBatch(b *batch, c *call) {
	switch {
	case c.ended || c.ctx.Err() != nil:
		return
	case !c.cutoff.After(b.started):
		c.fail(errPastCutoff)
		return
	case c.Priority == New && isTooLate(c, b.started, s.window.latest):
		c.fail(ErrTooLate)
		return
	}
	c.sentAt = b.started
	c.cutoff = earlier(c.Deadline, b.started.Add(c.TryTimeout))
	s.timer.fireBy(b.started, c.cutoff)

	b.calls = append(b.calls, c)
	b.bytes += c.size()
	b.rewritten += c.rewritten
	b.timeout = max(b.timeout, c.TryTimeout, minBatchTimeout)
	if c.Priority == Begun {
		b.begun++
	}
}

// markInFlight gives a complete batch its context, and adds it to the batches in flight.
func (s *shard) markInFlight(b *batch) {
	parent := context.Background()
	if len(b.calls) == 1 {
		parent = b.calls[0].ctx // so that the hooks of the store's client see the trace of a lone call
	}
	b.ctx.begin(parent, b.started.Add(b.timeout))
	s.timer.fireBy(b.started, b.ctx.deadline)
	if b.kind != bulkBatch {
		s.large.hadLastTurn = b.kind == largeBatch
	}
	b.index = len(s.inFlight)
	s.inFlight = append(s.inFlight, b)
}
