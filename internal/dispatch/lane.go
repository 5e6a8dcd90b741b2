package dispatch

import (
	"container/heap"
	"context"
	"sync"
	"time"
)

// A lane holds the calls to one server, from their arrival to their answer.
type lane struct {
	queue *Queue
	spare sync.Pool // of *call

	mu      sync.Mutex
	begun   byDue
	fresh   fifo // New calls
	large   largeAnswers
	bulk    bulkWrites
	door    door
	window  window
	flights []*flight
	senders int    // goroutines that are in a flight of small calls, and will soon come back for more
	serial  uint64 // the latest that a call was given
	alarm   alarm
}

func newLane(q *Queue) *lane {
	l := &lane{queue: q, window: newWindow(q.config.MaxBatch)}
	l.spare.New = func() any { return &call{done: make(chan error, 1)} }
	l.alarm.ring = l.ring
	return l
}

func (l *lane) do(ctx context.Context, op *Op, terms *Terms) Reply {
	c := l.newCall(ctx, op, terms)
	own, err := l.enqueue(c)
	if err != nil {
		l.recycle(c)
		return Reply{Err: err}
	}
	if own != nil {
		l.flyHere(own)
	}
	return l.await(ctx, c)
}

func (l *lane) newCall(ctx context.Context, op *Op, terms *Terms) *call {
	c := l.spare.Get().(*call)
	c.Op, c.Terms, c.ctx, c.cutoff = *op, *terms, ctx, terms.Deadline
	if terms.Priority == Begun && op.IsBulk() {
		c.bulkBytes = op.size()
	}
	return c
}

// await returns what comes of a call that is in a line.
func (l *lane) await(ctx context.Context, c *call) Reply {
	var err error
	if gone := ctx.Done(); gone == nil {
		err = <-c.done
	} else {
		select {
		case err = <-c.done:
		case <-gone:
			return l.leave(c)
		}
	}
	if err != nil {
		return Reply{Err: err, SentAt: c.sentAt, Postponed: c.postponed}
	}
	reply := Reply{Current: c.Current, Fence: c.Fence, SentAt: c.sentAt, Postponed: c.postponed}
	l.recycle(c)
	return reply
}

// recycle is only for a call that was answered or never queued. Any other may still be in use.
func (l *lane) recycle(c *call) {
	*c = call{done: c.done}
	l.spare.Put(c)
}

// enqueue returns a flight if the caller is to send it.
func (l *lane) enqueue(c *call) (own *flight, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := l.lineUp(c); err != nil {
		return nil, err
	}
	f := l.launch()
	if f != nil && l.queue.config.HonorsDeadline && f.suitsCaller(c) {
		return f, nil
	}
	l.start(f)
	return nil, nil
}

// lineUp puts a call into its line, or refuses it. It needs the lane's lock.
func (l *lane) lineUp(c *call) error {
	switch {
	case l.queue.closed.Load():
		return l.queue.errClosed
	case c.bulkBytes > 0:
		l.bulk.add(c)
	case c.Priority == Begun:
		heap.Push(&l.begun, c)
	default:
		line, door := &l.fresh, &l.door
		if l.large.expected(c.Key) {
			line, door = &l.large.line, &l.large.door
		}
		if err := door.admit(c, line.len()); err != nil {
			return err
		}
		line.push(c)
	}
	l.alarm.set(c.Asked, c.cutoff)
	return nil
}

// leave answers a caller whose context has ended.
func (l *lane) leave(c *call) Reply {
	l.mu.Lock()
	defer l.mu.Unlock()
	if c.sentAt.IsZero() {
		c.settled = true // which keeps it from being sent
		return Reply{Err: c.ctx.Err()}
	}
	return Reply{Err: c.ctx.Err(), SentAt: c.sentAt, Outcome: c.done}
}

func (l *lane) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.settleAll(func(*call) error { return l.queue.errClosed })
	for _, f := range l.flights {
		f.cancel()
	}
	l.alarm.stop()
}

// settleAll fails each call for which why gives a reason, and drops the settled ones from the lines.
func (l *lane) settleAll(why func(*call) error) {
	isOver := func(c *call) bool {
		if !c.settled {
			if err := why(c); err != nil {
				c.settle(err)
			}
		}
		return c.settled
	}
	l.begun.drop(isOver)
	l.fresh.drop(isOver)
	l.large.line.drop(isOver)
	l.bulk.line.drop(isOver)
	for _, f := range l.flights {
		for _, c := range f.calls {
			isOver(c)
		}
	}
}

func earlier(a, b time.Time) time.Time {
	if a.Before(b) {
		return a
	}
	return b
}
