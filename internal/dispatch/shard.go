package dispatch

import (
	"container/heap"
	"context"
	"sync"
	"time"
)

// A shard holds the calls to one server, from their arrival to their answer.
type shard struct {
	queue    *Queue
	callPool sync.Pool // of *call

	mu sync.Mutex

	// These are the small calls, and what limits them.
	begunCalls   dueHeap
	newCalls     fifo
	admission    admission // to newCalls
	window       window
	smallSenders int       // goroutines that have a small batch, and will soon come back for the next
	lastSmall    time.Time // when a small batch last returned

	large largeAnswers
	bulk  bulkWrites

	inFlight   []*batch // of all kinds, in no order
	roundTrip  idleRoundTrip
	lastSerial uint64 // see call.serial
	timer      sharedTimer
}

func newShard(q *Queue) *shard {
	s := &shard{queue: q, window: newWindow(q.config.MaxBatch)}
	s.callPool.New = func() any { return &call{done: make(chan error, 1)} }
	s.timer.fire = s.onTimer
	return s
}

func (s *shard) do(ctx context.Context, op *Op, terms *Terms) Reply {
	c := s.newCall(ctx, op, terms)
	own, err := s.submit(c)
	if err != nil {
		s.recycle(c)
		return Reply{Err: err}
	}
	if own != nil {
		s.sendInline(own)
	}
	return s.await(ctx, c)
}

func (s *shard) newCall(ctx context.Context, op *Op, terms *Terms) *call {
	c := s.callPool.Get().(*call)
	c.Op = *op
	c.Terms = *terms
	c.ctx = ctx
	c.cutoff = terms.Deadline
	if terms.Priority == Begun && op.IsBulk() {
		c.bulkBytes = op.size()
	}
	return c
}

// recycle is only for a call that succeeded or was never queued. A queue or a batch may still refer to any other.
func (s *shard) recycle(c *call) {
	*c = call{done: c.done}
	s.callPool.Put(c)
}

// submit queues a call, and starts the batches that may now be sent.
// It returns a batch instead if the caller is to send that batch on its own goroutine.
func (s *shard) submit(c *call) (own *batch, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.enqueue(c); err != nil {
		return nil, err
	}
	b := s.nextBatch()
	if b != nil && s.queue.config.HonorsDeadline && b.canBeSentBy(c) {
		return b, nil
	}
	s.startSenders(b)
	return nil, nil
}

// submitAll queues all the calls before it forms a batch, so that they can share one.
func (s *shard) submitAll(calls []*call) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if calls[0].Priority == Begun && len(calls) <= s.queue.config.MaxBatch {
		s.group(calls)
	}
	for _, c := range calls {
		if err := s.enqueue(c); err != nil {
			c.fail(err)
		}
	}
	s.startSenders(s.nextBatch())
}

// group gives calls adjacent places in one queue, which is that of the bulk writes if any of the calls is one.
// It needs the shard's lock.
func (s *shard) group(calls []*call) {
	bulkBytes := 0
	for _, c := range calls {
		bulkBytes += c.bulkBytes
	}
	for i, c := range calls {
		s.lastSerial++
		c.serial = s.lastSerial
		c.followers = len(calls) - 1 - i
		c.bulkBytes = min(bulkBytes, maxBatchBytes)
	}
}

// enqueue puts a call into the right queue, or refuses it. It needs the shard's lock.
func (s *shard) enqueue(c *call) error {
	switch {
	case s.queue.closed.Load():
		return s.queue.errClosed
	case c.bulkBytes > 0:
		s.bulk.push(c)
	case c.Priority == Begun:
		heap.Push(&s.begunCalls, c)
	default:
		waiting, admission := &s.newCalls, &s.admission
		if s.large.isExpectedFor(c.Key) {
			waiting, admission = &s.large.waiting, &s.large.admission
		}
		if err := admission.admit(c, waiting.len()); err != nil {
			return err
		}
		waiting.push(c)
	}
	s.timer.fireBy(c.Asked, c.cutoff)
	return nil
}

// await waits until a submitted call has ended, or ctx has.
func (s *shard) await(ctx context.Context, c *call) Reply {
	var err error
	if cancelled := ctx.Done(); cancelled == nil {
		err = <-c.done // which is cheaper than a select
	} else {
		select {
		case err = <-c.done:
		case <-cancelled:
			return s.abandon(c)
		}
	}
	if err != nil {
		return Reply{Err: err, SentAt: c.sentAt, Postponed: c.postponed}
	}
	reply := Reply{Current: c.Current, Fence: c.Fence, SentAt: c.sentAt, Postponed: c.postponed}
	s.recycle(c)
	return reply
}

// abandon returns the reply for a caller whose context has ended. A call that was sent goes on (invariant 4).
func (s *shard) abandon(c *call) Reply {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c.sentAt.IsZero() {
		c.ended = true // which keeps it from being sent
		return Reply{Err: c.ctx.Err()}
	}
	return Reply{Err: c.ctx.Err(), SentAt: c.sentAt, LateResult: c.done}
}

func (s *shard) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failCalls(func(*call) error { return s.queue.errClosed })
	for _, b := range s.inFlight {
		b.ctx.end(context.Canceled)
	}
	s.timer.stop()
}

// failCalls fails each call, queued or in flight, for which errorFor returns an error.
// It also removes all calls that have ended from the queues. It needs the shard's lock.
func (s *shard) failCalls(errorFor func(*call) error) {
	visit := func(c *call) (hasEnded bool) {
		if c.ended {
			return true
		}
		if err := errorFor(c); err != nil {
			c.fail(err)
		}
		return c.ended
	}
	s.begunCalls.deleteFunc(visit)
	s.newCalls.deleteFunc(visit)
	s.large.waiting.deleteFunc(visit)
	s.bulk.waiting.deleteFunc(visit)
	for _, b := range s.inFlight {
		for _, c := range b.calls {
			visit(c)
		}
	}
}

// timerGapPerCall sets the least time between two runs of onTimer, each of which visits every call.
// So the calls in a long queue time out a little late: by 16 ms at the most, with maxQueued calls.
const timerGapPerCall = 250 * time.Nanosecond

// onTimer fails the calls that are past their cutoff, ends the contexts of the batches that are past their
// deadline, and starts the batches that were waiting for a stalled one.
func (s *shard) onTimer() {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	calls := s.smallCallsWaiting() + s.large.waiting.len() + len(s.bulk.waiting) + s.window.calls
	s.timer.firesAt = time.Time{}
	s.timer.notBefore = now.Add(time.Duration(min(calls, maxQueued)) * timerGapPerCall)

	for _, c := range s.bulk.waiting {
		s.bulk.extendDeadline(c)
	}
	s.failCalls(func(c *call) error {
		if !c.cutoff.After(now) {
			return errPastCutoff
		}
		s.timer.fireBy(now, c.cutoff)
		return nil
	})
	for _, b := range s.inFlight {
		if s.hasStalled(b, now) {
			s.release(b)
		}
		if b.ctx.deadline.After(now) {
			s.timer.fireBy(now, b.ctx.deadline)
		} else {
			b.ctx.end(context.DeadlineExceeded)
		}
	}
	s.startSenders(s.nextBatch())
}

// A sharedTimer serves all the calls and batches of a shard, since a timer for each would cost too much.
type sharedTimer struct {
	fire      func()
	timer     *time.Timer
	firesAt   time.Time // zero while the timer is not set
	notBefore time.Time // see timerGapPerCall
}

// fireBy makes sure that the timer fires by the deadline, and soon enough to notice a stalled batch.
func (t *sharedTimer) fireBy(now, deadline time.Time) {
	if t.willFireBy(deadline) {
		return
	}
	at := earlier(deadline, now.Add(stallAfter))
	if at.Before(t.notBefore) {
		at = t.notBefore
	}
	if t.willFireBy(at) {
		return
	}
	t.firesAt = at
	if t.timer == nil {
		t.timer = time.AfterFunc(time.Until(at), t.fire)
	} else {
		t.timer.Reset(time.Until(at))
	}
}

func (t *sharedTimer) willFireBy(deadline time.Time) bool {
	return !t.firesAt.IsZero() && !deadline.Before(t.firesAt)
}

func (t *sharedTimer) stop() {
	if t.timer != nil {
		t.timer.Stop()
	}
}

func earlier(a, b time.Time) time.Time {
	if a.Before(b) {
		return a
	}
	return b
}
