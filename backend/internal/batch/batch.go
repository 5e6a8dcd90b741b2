// Package batch lets concurrent calls share round trips. A lone call goes straight
// out, and what arrives while two batches are in flight makes up the next. No call
// ever waits for a batch to fill.
package batch

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/attempt"
)

const (
	// With two batches in flight, the server works on one while this process reads the other.
	maxSenders = 2
	// maxFlights also counts the batches that have stalled.
	maxFlights = 8
	maxQueued  = 16384
	// maxBytes limits the values in a batch of several calls.
	maxBytes = 1 << 20
	// maxWait is the cutoff of a call that has none. A silent connection must not keep its key for ever.
	maxWait = time.Minute
)

var (
	errClosed     = fmt.Errorf("store is %w", backend.ErrClosed)
	errOverloaded = fmt.Errorf("%w: %d calls are waiting for the server", attempt.ErrNotSent, maxQueued)
	errNoAnswer   = errors.New("the call got no answer")
)

// Config configures a [Batcher].
type Config struct {
	// Send gives each call its Answer. It applies the calls that share a key in their order.
	Send     func(ctx context.Context, calls []*Call)
	MaxCalls int
	// Punctual means that Send returns by its context's deadline.
	Punctual bool
}

// A Batcher batches the calls to one server. It runs no goroutine while it is idle.
type Batcher struct {
	config Config
	open   context.Context
	close  context.CancelFunc
	spare  sync.Pool // of *Call

	mu      sync.Mutex
	queue   []*Call
	held    int // this many calls at the head of the queue wait for their key, and need no second look
	flights []*flight
	senders int              // the goroutines that will come back for the queue soon
	holders map[string]*Call // for each key in flight, the unsettled call with the latest cutoff
	alarm   *time.Timer
	alarmAt time.Time // zero while it is not set
}

// A flight is a batch that has been sent.
type flight struct {
	calls   []*Call
	started time.Time
	cutoff  time.Time // the latest of its calls', so that an impatient one fails no other
	stalled bool      // its sender no longer counts
}

// New returns a Batcher.
func New(config Config) *Batcher {
	b := &Batcher{config: config, holders: map[string]*Call{}}
	b.open, b.close = context.WithCancel(context.Background())
	b.spare.New = func() any { return &Call{done: make(chan error, 1)} }
	return b
}

// Do runs op in a batch. If ctx ends first, the error is an [attempt.ErrNotSent]
// or an [attempt.Pending]. Calls on one key are applied in the order in which
// they came, except that one which has passed its cutoff may be overtaken.
func (b *Batcher) Do(ctx context.Context, op Op) (current []byte, err error) {
	c := b.newCall(ctx, op)
	f, err := b.enqueue(c)
	switch {
	case err != nil:
		return nil, err
	case f == nil:
	case len(f.calls) > 1 || f.calls[0] != c:
		go b.work(b.open, f)
	case c.leave == nil && b.config.Punctual:
		b.flyHere(attempt.Detach(ctx, b.open), f)
	default:
		go b.work(attempt.Detach(ctx, b.open), f) // a client's hooks see the trace of a lone call
	}

	if c.leave == nil {
		err = <-c.done
	} else {
		select {
		case err = <-c.done:
		case <-c.leave:
			return nil, b.abandon(c, ctx.Err())
		}
	}
	if err != nil {
		return nil, err
	}
	current, err = c.Result(op)
	b.recycle(c)
	return current, err
}

// Close fails all calls, and ends the contexts of the batches in flight.
func (b *Batcher) Close() {
	b.close()
	b.mu.Lock()
	defer b.mu.Unlock()
	b.failAll(func(*Call) error { return errClosed })
	if b.alarm != nil {
		b.alarm.Stop()
	}
}

func (b *Batcher) newCall(ctx context.Context, op Op) *Call {
	c := b.spare.Get().(*Call)
	c.Op, c.Answer = op.Clone(), Answer{Err: errNoAnswer}
	if c.leave, c.cutoff = attempt.Limits(ctx); c.cutoff.IsZero() {
		c.cutoff = time.Now().Add(maxWait)
	}
	return c
}

// recycle is only for a call that has landed. Any other may still be in use.
func (b *Batcher) recycle(c *Call) {
	*c = Call{done: c.done}
	b.spare.Put(c)
}

// enqueue returns a flight if the caller is to see to a new sender.
func (b *Batcher) enqueue(c *Call) (*flight, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.open.Err() != nil {
		return nil, errClosed
	}
	if len(b.queue) >= maxQueued {
		return nil, errOverloaded
	}
	b.queue = append(b.queue, c)
	b.watch(c.cutoff)
	return b.launch(), nil
}

func (b *Batcher) abandon(c *Call, cause error) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if c.flight == nil {
		return fmt.Errorf("%w: %w", attempt.ErrNotSent, cause) // launch sees that it has left
	}
	return &attempt.Pending{Cause: cause, Outcome: c.done}
}

// launch takes the next batch from the queue, if there is room for one. It needs b.mu.
func (b *Batcher) launch() *flight {
	if len(b.queue) == b.held || b.senders >= maxSenders || len(b.flights) >= maxFlights {
		return nil
	}
	f := &flight{calls: make([]*Call, 0, min(len(b.queue)-b.held, b.config.MaxCalls)), started: time.Now()}
	size, seen := 0, b.held
	for ; seen < len(b.queue) && len(f.calls) < b.config.MaxCalls; seen++ {
		c := b.queue[seen]
		if c.hasLeft() {
			continue
		}
		earlier := b.holders[c.Key]
		if blocked := earlier != nil && earlier.flight != f; blocked || !c.cutoff.After(f.started) {
			if blocked {
				earlier.awaited = true
			}
			b.queue[b.held], b.held = c, b.held+1 // until that flight lands, or for the alarm
			continue
		}
		if size += len(c.Old) + len(c.Value); size > maxBytes && len(f.calls) > 0 {
			break
		}
		if earlier != nil {
			earlier.SharesKey, c.SharesKey = true, true
		}
		if c.cutoff.After(f.cutoff) {
			f.cutoff = c.cutoff
		}
		if earlier == nil || c.cutoff.After(earlier.cutoff) {
			b.holders[c.Key] = c
		}
		c.flight, f.calls = f, append(f.calls, c)
	}
	b.queue = slices.Delete(b.queue, b.held, seen)
	if len(f.calls) == 0 {
		return nil
	}
	b.flights, b.senders = append(b.flights, f), b.senders+1
	return f
}

// work sends batches until the queue has none to give.
func (b *Batcher) work(ctx context.Context, f *flight) {
	for ; f != nil; ctx, f = b.open, b.next(f) {
		b.fly(ctx, f)
		if len(f.calls) > 1 {
			runtime.Gosched() // the callers that were just answered may come straight back
		}
	}
}

// flyHere spares a lone caller, whom nothing can interrupt, the way through another goroutine.
func (b *Batcher) flyHere(ctx context.Context, f *flight) {
	defer func() { // also after a panic in a client's hook, which the caller may survive
		if next := b.next(f); next != nil {
			go b.work(b.open, next)
		}
	}()
	b.fly(ctx, f)
}

func (b *Batcher) fly(ctx context.Context, f *flight) {
	defer b.land(f)
	limited := attempt.New(ctx, f.cutoff)
	defer limited.Release()
	b.config.Send(limited, f.calls)
}

func (b *Batcher) land(f *flight) {
	b.mu.Lock()
	b.flights = slices.DeleteFunc(b.flights, func(other *flight) bool { return other == f })
	f.calls = slices.DeleteFunc(f.calls, func(c *Call) bool { return !b.settle(c) })
	b.mu.Unlock()
	for _, c := range f.calls {
		c.done <- c.Err
	}
}

// next follows a flight that has landed.
func (b *Batcher) next(landed *flight) *flight {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !landed.stalled {
		b.senders--
	}
	return b.launch()
}

// settle frees the call's key, and reports whether the caller is the one to answer it. It needs b.mu.
func (b *Batcher) settle(c *Call) bool {
	if c.settled {
		return false
	}
	if c.settled = true; b.holders[c.Key] == c {
		delete(b.holders, c.Key)
	}
	if c.awaited {
		b.held = 0
	}
	return true
}
