package dispatch

import (
	"bytes"
	"container/heap"
	"slices"
	"time"
)

// This file paces bulk writes, whose limit is their bytes and not their number
// (invariants 7 and 8). The methods of shard and bulkWrites need the shard's lock.

const (
	// bulkSize is the size from which a Begun call is a bulk write. A full window of smaller calls takes
	// a few tenths of a second on a narrow link.
	bulkSize = 1 << 10

	// The budget is the bytes that may be in flight. It starts at what 20 Mbit/s carry in 50 ms. Its
	// upper limit bounds the harm when a link suddenly narrows.
	minBulkBudget = 128 << 10
	maxBulkBudget = 4 << 20
	// budgetLife is how long a budget is trusted while no bulk write is answered.
	budgetLife = time.Second

	// bulkStallAfter is when a bulk batch counts as stalled. It is long, because a batch that is merely
	// slow looks like one on a dead connection, and to send more would slow it further.
	bulkStallAfter = 2 * time.Second

	// While maxBulkWaiting bulk writes are queued, small New calls are held back, since new work would bring more writes.
	maxBulkWaiting = 128

	// delayPerByte makes a larger write due later, so that a small one can overtake it. A result of 2 KiB
	// overtakes one of 500 KiB unless that has waited for 8 s, so no write waits for ever.
	delayPerByte = time.Second / (64 << 10)

	// maxTripsPerWrite is the most round trips that a store needs for a write: those of a Swap on ZooKeeper.
	maxTripsPerWrite = 4
)

// IsBulk reports whether op is large enough to be a bulk write, if it is made as a Begun call.
func (op *Op) IsBulk() bool { return op.size() >= bulkSize }

func (op *Op) hasWritten() bool {
	return op.Err == nil && op.Value != nil && bytes.Equal(op.Current, op.Value)
}

// bulkWrites holds the Begun calls that send many bytes, which are mostly results and journals.
type bulkWrites struct {
	waiting dueHeap

	batches int // in flight
	// The link carries the bytes that are sent, and the server writes a patch's value again. Each has a budget
	// of its own, or quick answers to patches would let a burst of large results into a narrow link.
	link, server bulkBudget

	fastest    time.Duration // of the batches that were answered
	lastAnswer time.Time
	lastReturn time.Time // of a bulk batch, with or without an answer
}

// A bulkBudget limits the bytes in flight to what is delivered in a write's round trips plus queueingAllowed.
type bulkBudget struct {
	limit     int
	inFlight  int   // without the bytes of stalled batches
	delivered int64 // bytes so far
}

func (b *bulkBudget) room() int { return b.limit - b.inFlight }

// learn takes a batch that has delivered so many bytes, and the value that b.delivered had at its start.
func (b *bulkBudget) learn(bytes int, deliveredBefore int64, took, roundTrips time.Duration) {
	b.delivered += int64(bytes)
	prompt := promptBytes(b.delivered-deliveredBefore, took, roundTrips)
	b.limit = min(max(prompt, minBulkBudget), maxBulkBudget)
}

// hasRoomBeyond reports whether both budgets have room left, once they have taken b.
func (w *bulkWrites) hasRoomBeyond(b *batch) bool {
	return b.sentBytes() < w.link.room() && b.rewritten < w.server.room()
}

// push queues a call by its age and size. It replaces the call's Due, the end of its lease,
// because renewals keep the lease alive while the call waits.
func (w *bulkWrites) push(c *call) {
	c.queuedAt = time.Now()
	c.Due = c.Asked.Add(time.Duration(c.bulkBytes) * delayPerByte)
	heap.Push(&w.waiting, c)
}

func (w *bulkWrites) isBackedUp() bool { return len(w.waiting) >= maxBulkWaiting }

// extendDeadline gives a call back the time that it was queued, up to the latest answer to another bulk write.
// A store that takes one write after another is not unavailable, however long the queue is.
func (w *bulkWrites) extendDeadline(c *call) {
	waited := w.lastAnswer.Sub(c.queuedAt) - c.postponed
	if c.ended || waited <= 0 {
		return
	}
	c.Terms = c.Postponed(waited)
	c.cutoff = c.Deadline
	c.postponed += waited
}

func (w *bulkWrites) hasStalled(b *batch, now time.Time) bool {
	return min(now.Sub(b.started), now.Sub(w.lastAnswer)) >= bulkStallAfter
}

// hasBulkSlot reports whether another bulk batch may be in flight.
func (s *shard) hasBulkSlot() bool {
	// The first may use a slot that is reserved for Begun calls. Otherwise claims that hang would keep all results waiting.
	if s.bulk.batches == 0 {
		return s.hasBatchSlot(Begun)
	}
	// Half of the slots are left to small calls.
	return s.bulk.batches < s.queue.config.MaxInFlight/2 && s.hasBatchSlot(New)
}

// pauseForRenewals reports whether the next bulk write must wait a moment, and if so until when. It must if it
// is large, and the previous write has delayed a small Begun call that is still in flight. That call may
// need more round trips, and each of them could otherwise find another large write in its way.
func (s *shard) pauseForRenewals(now time.Time) (until time.Time, mustPause bool) {
	promptTime := maxTripsPerWrite*s.roundTrip.estimate + queueingAllowed
	until = s.bulk.lastReturn.Add(promptTime)
	if s.bulk.waiting[0].bulkBytes < largeValue || !now.Before(until) {
		return until, false
	}
	isDelayed := func(b *batch) bool { return b.kind == smallBatch && b.begun > 0 && now.Sub(b.started) > promptTime }
	return until, slices.ContainsFunc(s.inFlight, isDelayed)
}

// nextBulkBatch takes a batch of bulk writes, or returns nil if none may be sent now.
func (s *shard) nextBulkBatch() *batch {
	bulk := &s.bulk
	if len(bulk.waiting) == 0 || len(s.begunCalls) > 0 || !s.hasBulkSlot() {
		return nil
	}
	now := time.Now()
	if now.Sub(bulk.lastAnswer) >= budgetLife {
		bulk.link.limit, bulk.server.limit = minBulkBudget, minBulkBudget
	}
	if bulk.link.room() <= 0 || bulk.server.room() <= 0 {
		return nil
	}
	if until, mustPause := s.pauseForRenewals(now); mustPause {
		s.timer.fireBy(now, until)
		return nil
	}

	b := &batch{kind: bulkBatch, started: now, deliveredBefore: bulk.link.delivered, rewrittenBefore: bulk.server.delivered}
	isInGroup := false // the calls of a group stay together, whatever the budget
	for len(bulk.waiting) > 0 && s.fits(b, bulk.waiting[0]) {
		nextIsTooLarge := b.bytes > 0 && b.bytes+bulk.waiting[0].bulkBytes > maxBatchBytes
		isFull := !bulk.hasRoomBeyond(b) || nextIsTooLarge
		if isFull && !isInGroup {
			break
		}
		c := heap.Pop(&bulk.waiting).(*call)
		bulk.extendDeadline(c)
		if wouldBeCutOff(c, now) {
			c.fail(errPastCutoff)
		}
		s.addToBatch(b, c)
		isInGroup = c.followers > 0
	}
	if len(b.calls) == 0 {
		return nil
	}
	b.prepareBulk()
	bulk.batches++
	bulk.link.inFlight += b.sentBytes()
	bulk.server.inFlight += b.rewritten
	s.markInFlight(b)
	return b
}

// wouldBeCutOff reports whether a large write has spent nearly all of its time queued behind writes that got no
// answer. Its deadline would end it in mid-transfer, and the next try would send all of its bytes again.
func wouldBeCutOff(c *call, now time.Time) bool {
	if c.ended || c.bulkBytes < largeValue {
		return false
	}
	spent := now.Sub(c.queuedAt) - c.postponed
	return c.Deadline.Sub(now) < spent/10
}

// prepareBulk refreshes the Old of each call after its wait, and gives a batch with many bytes more time.
func (b *batch) prepareBulk() {
	for _, c := range b.calls {
		if c.LatestOld != nil {
			c.Old = c.LatestOld()
		}
		if b.bytes >= largeValue {
			// Nothing shows that a write is making progress until it is answered, and a retry would waste that progress.
			c.cutoff = earlier(c.Deadline, b.started.Add(2*c.TryTimeout))
			b.timeout = max(b.timeout, c.cutoff.Sub(b.started))
		}
	}
}

// observeBulkBatch updates the budgets by a bulk batch that has returned.
func (s *shard) observeBulkBatch(b *batch, now time.Time, answered bool) {
	bulk := &s.bulk
	bulk.batches--
	bulk.lastReturn = now
	if !answered {
		return
	}
	bulk.lastAnswer = now
	if !slices.ContainsFunc(b.calls, func(c *call) bool { return c.hasWritten() }) {
		return // a store that compares before it writes has not sent the bytes, so the time says nothing about the link
	}
	took := b.elapsed(now)
	bulk.fastest = faster(bulk.fastest, took)

	// The fastest batch shows how long the round trips of a write take. Its time includes the transfer
	// of its own bytes, so it is kept between one round trip and the most that any store needs.
	oneTrip := s.roundTrip.estimate
	roundTrips := min(max(bulk.fastest, oneTrip), maxTripsPerWrite*oneTrip)
	bulk.link.learn(b.sentBytes(), b.deliveredBefore, took, roundTrips)
	bulk.server.learn(b.rewritten, b.rewrittenBefore, took, roundTrips)
}
