package dispatch

import (
	"container/heap"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"
)

var (
	// ErrOverloaded is the refusal of a [New] call.
	ErrOverloaded = errors.New("overloaded")
	// ErrTimedOut is wrapped, together with the cause, in the error of a call that had no answer by its cutoff.
	ErrTimedOut = errors.New("no answer in time")

	errPastCutoff = fmt.Errorf("%w: %w", ErrTimedOut, context.DeadlineExceeded)
)

// A Priority says whether a call may be refused.
type Priority byte

const (
	// New is for a call that asks for more work, such as a claim.
	New Priority = iota
	// Begun is for a call that keeps or ends work, such as a renewal, a record or a release.
	Begun
)

// Terms say how urgent a call is, and how long its caller waits.
type Terms struct {
	Priority   Priority
	Asked      time.Time     // when the caller made the call: now, or a moment ago
	Due        time.Time     // when a Begun call must have been applied, such as the end of the lease that it renews
	Deadline   time.Time     // when the caller stops waiting, whether or not the call was sent
	TryTimeout time.Duration // how long the caller waits for the answer once the call is sent
}

// Postponed returns the terms that the call would have had if it had been made so much later.
func (t Terms) Postponed(by time.Duration) Terms {
	t.Asked = t.Asked.Add(by)
	t.Deadline = t.Deadline.Add(by)
	return t
}

// A Reply is the outcome of a call.
type Reply struct {
	Current []byte
	Fence   uint64
	Err     error

	// SentAt is when the call left the queue, so the store got it no earlier. It is zero if the store will never get the call.
	SentAt time.Time
	// Postponed is how long a bulk write was queued while the store answered other bulk writes.
	// Its deadline was extended by as much.
	Postponed time.Duration
	// LateResult is set if the caller's context ended after the call was sent.
	// It receives the call's own error, or nil, by the call's cutoff.
	LateResult <-chan error
}

// A call is an Op in a shard, from its arrival to its answer.
type call struct {
	Op
	Terms
	ctx  context.Context
	done chan error // receives one value; after nil, the Op holds its answer

	// The Begun calls of one DoAll form a group, which is sent in one batch. These are 0 for any other call.
	serial    uint64 // orders the calls that are due at the same time, which keeps a group's calls adjacent
	followers int    // how many calls of the group come after this one

	// bulkBytes is the size of a bulk write, or of all the bulk writes in its group. It is 0 for a call in any other queue.
	bulkBytes int

	// The shard's lock guards these.
	queuedAt  time.Time     // set only for a bulk write
	postponed time.Duration // see Reply.Postponed
	sentAt    time.Time     // zero while the call is queued
	cutoff    time.Time     // when the call fails if it has no answer
	ended     bool          // done has its value or is about to get it, or nobody will ever read done
}

// fail ends the call with err, unless it has ended already. It needs the shard's lock.
func (c *call) fail(err error) {
	if !c.ended {
		c.ended = true
		c.done <- err
	}
}

// timeLeft returns how long the caller will still wait.
func (c *call) timeLeft(now time.Time) time.Duration {
	if deadline, ok := c.ctx.Deadline(); ok && deadline.Before(c.Deadline) {
		return deadline.Sub(now)
	}
	return c.Deadline.Sub(now)
}

// A fifo holds calls in the order of their arrival.
type fifo struct {
	calls []*call
	head  int // the calls before this index have been popped
}

func (f *fifo) len() int { return len(f.calls) - f.head }

func (f *fifo) push(c *call) { f.calls = append(f.calls, c) }

func (f *fifo) first() *call { return f.calls[f.head] }

func (f *fifo) pop() *call {
	c := f.first()
	f.head++
	if f.head >= f.len() { // waiting until half of the slice is unused keeps the average cost of a pop constant
		f.compact()
	}
	return c
}

func (f *fifo) compact() {
	f.calls = slices.Delete(f.calls, 0, f.head)
	f.head = 0
}

func (f *fifo) deleteFunc(unwanted func(*call) bool) {
	f.compact()
	f.calls = slices.DeleteFunc(f.calls, unwanted)
}

// A dueHeap is a [heap.Interface] of calls, with the call that is due first at index 0.
type dueHeap []*call

func (h dueHeap) Len() int      { return len(h) }
func (h dueHeap) Swap(i, j int) { h[i], h[j] = h[j], h[i] }
func (h *dueHeap) Push(c any)   { *h = append(*h, c.(*call)) }

func (h dueHeap) Less(i, j int) bool {
	if order := h[i].Due.Compare(h[j].Due); order != 0 {
		return order < 0
	}
	return h[i].serial < h[j].serial
}

func (h *dueHeap) Pop() any {
	last := len(*h) - 1
	c := (*h)[last]
	*h = slices.Delete(*h, last, last+1)
	return c
}

func (h *dueHeap) deleteFunc(unwanted func(*call) bool) {
	before := len(*h)
	*h = slices.DeleteFunc(*h, unwanted)
	if len(*h) < before {
		heap.Init(h)
	}
}
