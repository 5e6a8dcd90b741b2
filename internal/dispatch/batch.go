package dispatch

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"time"
)

// This file sends a batch to the store, and gives the answers to its callers.

// A batchKind says which queues a batch came from, and so which limit it counts against.
type batchKind byte

const (
	smallBatch batchKind = iota // see window
	largeBatch                  // see largeAnswers
	bulkBatch                   // see bulkWrites
)

// A batch holds the calls that are sent to the store together.
type batch struct {
	kind  batchKind
	calls []*call
	begun int // how many of the calls are Begun
	bytes int // of the values that the calls send, or make the server write again

	rewritten       int   // how many of the bytes are not sent
	rewrittenBefore int64 // like deliveredBefore, for those bytes

	answerBytes     int   // of the answers that a large batch expects
	deliveredBefore int64 // the bytes that batches of this kind had delivered when this one started; 0 for a small batch

	started time.Time
	timeout time.Duration // the longest TryTimeout among the calls, so that a call in a hurry fails no other
	ctx     batchContext

	// The shard's lock guards these.
	index        int  // in shard.inFlight
	startedAlone bool // no other small batch was in flight when this one started
	released     bool // see shard.release

	// These back the slices of a batch of one call, so that it is one allocation.
	inline struct {
		calls [1]*call
		ops   [1]*Op
	}
}

func (b *batch) sentBytes() int { return b.bytes - b.rewritten }

// elapsed returns the time since the batch started. It is never 0, since it is used as a divisor, and 0 means "not measured".
func (b *batch) elapsed(now time.Time) time.Duration { return max(now.Sub(b.started), 1) }

// canBeSentBy reports whether c's caller can send b on its own goroutine, which saves a lone caller two
// switches between goroutines. The caller cannot leave while it sends, so its context must be one that
// never ends, and b must time out no later than c does.
func (b *batch) canBeSentBy(c *call) bool {
	isOnlyCall := len(b.calls) == 1 && b.calls[0] == c
	return isOnlyCall && c.ctx.Done() == nil && c.cutoff.Sub(b.started) >= b.timeout
}

// startSenders starts a goroutine for b, and one for each further batch that may be sent now.
// It does nothing if b is nil. It needs the shard's lock.
func (s *shard) startSenders(b *batch) {
	for b != nil {
		s.queue.senders.Add(1)
		go s.runSender(b) // WaitGroup.Go would add two frames for growStack to move
		b = s.nextBatch()
	}
}

// runSender sends b, and then further batches until the shard has none to send.
func (s *shard) runSender(b *batch) {
	growStack()
	defer s.queue.senders.Done()
	defer func() {
		if b != nil { // the store has called runtime.Goexit
			s.releaseAndStartNext(b)
		}
	}()
	for b != nil {
		hasSeveralCalls := len(b.calls) > 1
		s.send(b)
		if hasSeveralCalls {
			runtime.Gosched() // the callers that were just answered may have their next calls ready for the next batch
		}
		s.mu.Lock()
		s.release(b)
		b = s.nextBatch()
		if b != nil {
			s.startSenders(s.nextBatch())
		}
		s.mu.Unlock()
	}
}

// sendInline sends b on its caller's goroutine, and leaves any further batches to other goroutines.
func (s *shard) sendInline(b *batch) {
	defer s.releaseAndStartNext(b)
	s.send(b)
}

func (s *shard) releaseAndStartNext(b *batch) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.release(b)
	s.startSenders(s.nextBatch())
}

// release stops counting b against the senders or the byte budget of its kind, because b has returned or
// stalled. A stalled batch is released again when it returns, which does nothing. It needs the shard's lock.
func (s *shard) release(b *batch) {
	if b.released {
		return
	}
	b.released = true
	switch b.kind {
	case smallBatch:
		s.smallSenders--
	case largeBatch:
		s.large.bytesInFlight -= b.answerBytes
	case bulkBatch:
		s.bulk.link.inFlight -= b.sentBytes()
		s.bulk.server.inFlight -= b.rewritten
	}
}

// hasStalled needs the shard's lock.
func (s *shard) hasStalled(b *batch, now time.Time) bool {
	switch b.kind {
	case largeBatch:
		return s.large.hasStalled(b, now)
	case bulkBatch:
		return s.bulk.hasStalled(b, now)
	default:
		return now.Sub(b.started) >= stallAfter
	}
}

func (s *shard) send(b *batch) {
	defer s.complete(b) // even if the store calls runtime.Goexit
	ops := slices.Grow(b.inline.ops[:0], len(b.calls))
	for _, c := range b.calls {
		ops = append(ops, &c.Op)
	}
	s.queue.sendDistinct(&b.ctx, ops)
}

// complete adjusts the shard's limits by a batch that has returned, and answers its callers.
func (s *shard) complete(b *batch) {
	b.ctx.end(context.Canceled)
	now := time.Now()
	answered := slices.ContainsFunc(b.calls, func(c *call) bool { return c.Err == nil })

	s.mu.Lock()
	s.removeFromInFlight(b)
	hadLargeAnswer := s.large.rememberSizes(b)
	switch b.kind {
	case smallBatch:
		s.observeSmallBatch(b, now, answered, hadLargeAnswer)
	case largeBatch:
		s.observeLargeBatch(b, now, answered)
	case bulkBatch:
		s.observeBulkBatch(b, now, answered)
	}
	// Some calls have timed out already. Marking the others as ended lets this goroutine answer them without the lock.
	b.calls = slices.DeleteFunc(b.calls, func(c *call) bool { return c.ended })
	for _, c := range b.calls {
		c.ended = true
	}
	s.mu.Unlock()

	for _, c := range b.calls {
		if c.Err != nil && !now.Before(c.cutoff) {
			c.Err = fmt.Errorf("%w: %w", ErrTimedOut, c.Err)
		}
		c.done <- c.Err
	}
}

// removeFromInFlight moves the last batch in flight to the place of b. It needs the shard's lock.
func (s *shard) removeFromInFlight(b *batch) {
	last := len(s.inFlight) - 1
	moved := s.inFlight[last]
	moved.index = b.index
	s.inFlight[b.index] = moved
	s.inFlight = slices.Delete(s.inFlight, last, last+1)
}

// observeSmallBatch updates the window, the admission and the round trip. It needs the shard's lock.
func (s *shard) observeSmallBatch(b *batch, now time.Time, answered, hadLargeAnswer bool) {
	othersWait := s.smallCallsWaiting() > 0
	s.window.remove(b, now, answered, othersWait)
	s.lastSmall = now
	if !answered {
		return
	}
	s.admission.observe(now, len(b.calls)-b.begun, s.newCalls.len())

	linkCarriedMuch := hadLargeAnswer || s.large.lastReturn.After(b.started) || s.bulk.lastReturn.After(b.started)
	linkWasIdle := b.startedAlone && len(s.inFlight) == 0 && !linkCarriedMuch
	s.roundTrip.observe(b.elapsed(now), linkWasIdle)
}
