package dispatch

import (
	"context"
	"sync"
	"time"
)

// A batchContext is the context under which the store gets a batch. It acts like one from [context.WithDeadline],
// but has no timer of its own: the shard's timer ends it. It also ends when the batch returns, and at Close.
type batchContext struct {
	values   context.Context // never ends
	deadline time.Time
	done     chan struct{}

	mu    sync.Mutex
	err   error
	onEnd []func() // an entry is nil once it has been stopped or started
}

// begin prepares a context that has the values of parent, and does not end with it.
func (c *batchContext) begin(parent context.Context, deadline time.Time) {
	// context.Cause looks for a cause among the values. It may find one even through a parent that never ends.
	if parent != context.Background() {
		parent = context.WithoutCancel(parent)
	}
	c.values = parent
	c.deadline = deadline
	c.done = make(chan struct{})
}

// end ends the context with err, unless it has ended already.
func (c *batchContext) end(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		return
	}
	c.err = err
	close(c.done)
	for _, f := range c.onEnd {
		if f != nil {
			go f()
		}
	}
	clear(c.onEnd)
}

func (c *batchContext) Deadline() (time.Time, bool) { return c.deadline, true }
func (c *batchContext) Done() <-chan struct{}       { return c.done }
func (c *batchContext) Value(key any) any           { return c.values.Value(key) }

func (c *batchContext) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.err
}

// AfterFunc is how package context ends the children of c. Without it, each child would take a goroutine.
func (c *batchContext) AfterFunc(f func()) (stop func() bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		go f()
		return func() bool { return false }
	}
	index := len(c.onEnd)
	c.onEnd = append(c.onEnd, f)
	return func() (hasStopped bool) {
		c.mu.Lock()
		defer c.mu.Unlock()
		hasStopped = c.onEnd[index] != nil
		c.onEnd[index] = nil
		return hasStopped
	}
}

// String keeps a logger that prints the context from reading its fields without the lock.
func (c *batchContext) String() string { return "dispatch.batchContext(" + c.deadline.String() + ")" }
