package dispatch

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"time"
)

// A cargo says which line a batch came from, and so what limits it.
type cargo byte

const (
	smallCargo cargo = iota // limited by the window
	largeCargo              // see largeAnswers
	bulkCargo               // see bulkWrites
)

// A flight is a batch that has been sent.
type flight struct {
	calls  []*call
	begun  int // how many of them are Begun
	bytes  int // of their values
	cargo  cargo
	awaits int // the bytes of its large answers

	deliveredBefore int64 // the bytes of its kind of cargo that had been delivered when it left

	started  time.Time
	patience time.Duration // the longest of its calls', so that an impatient one fails no other
	ctx      context.Context
	cancel   context.CancelFunc

	// The lane's lock guards these.
	index     int  // in the lane's flights
	alone     bool // nothing else was in flight when it left
	dismissed bool // it has landed or stalled, and no longer holds up the next batch
}

// suitsCaller reports whether c's caller can send f itself, and be back in time. That
// spares a lone caller the way through another goroutine.
func (f *flight) suitsCaller(c *call) bool {
	return len(f.calls) == 1 && f.calls[0] == c && c.ctx.Done() == nil && c.cutoff.Sub(f.started) >= f.patience
}

// work sends batches until the lane has none to give.
func (l *lane) work(f *flight) {
	defer func() {
		if f != nil { // the store has called runtime.Goexit
			l.handOn(f)
		}
	}()
	for f != nil {
		shared := len(f.calls) > 1
		l.fly(f)
		if shared {
			runtime.Gosched() // the callers that were just answered may come straight back
		}
		l.mu.Lock()
		l.dismiss(f)
		if f = l.launch(); f != nil {
			l.start(l.launch())
		}
		l.mu.Unlock()
	}
}

func (l *lane) flyHere(f *flight) {
	defer l.handOn(f)
	l.fly(f)
}

// handOn leaves the batches after f to other goroutines.
func (l *lane) handOn(f *flight) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.dismiss(f)
	l.start(l.launch())
}

// hasStalled needs the lane's lock.
func (l *lane) hasStalled(f *flight, now time.Time) bool {
	switch f.cargo {
	case largeCargo:
		return l.large.hasStalled(f, now)
	case bulkCargo:
		return l.bulk.hasStalled(f, now)
	default:
		return now.Sub(f.started) >= stallAfter
	}
}

// dismiss needs the lane's lock.
func (l *lane) dismiss(f *flight) {
	switch {
	case f.dismissed:
	case f.cargo == largeCargo:
		l.large.awaited -= f.awaits
	case f.cargo == bulkCargo:
		l.bulk.inFlight -= f.bytes
	default:
		l.senders--
	}
	f.dismissed = true
}

func (l *lane) fly(f *flight) {
	defer l.land(f)
	ops := make([]*Op, len(f.calls))
	for i, c := range f.calls {
		ops[i] = &c.Op
	}
	l.queue.sendDistinct(f.ctx, ops)
}

// land learns from a batch that has come back, and answers its callers.
func (l *lane) land(f *flight) {
	f.cancel()
	now := time.Now()
	answered := slices.ContainsFunc(f.calls, func(c *call) bool { return c.Err == nil })

	l.mu.Lock()
	last := len(l.flights) - 1
	l.flights[f.index], l.flights[last].index = l.flights[last], f.index
	l.flights = slices.Delete(l.flights, last, last+1)
	hadLarge := l.large.learnSizes(f)
	switch f.cargo {
	case smallCargo:
		l.learnFromSmall(f, now, answered, hadLarge)
	case largeCargo:
		l.learnFromLarge(f, now, answered)
	case bulkCargo:
		l.learnFromBulk(f, now, answered)
	}
	f.calls = slices.DeleteFunc(f.calls, func(c *call) (gone bool) {
		gone, c.settled = c.settled, true
		return gone
	})
	l.mu.Unlock()

	for _, c := range f.calls {
		if c.Err != nil && !now.Before(c.cutoff) {
			c.Err = fmt.Errorf("%w: %w", ErrTimedOut, c.Err)
		}
		c.done <- c.Err
	}
}

// learnFromSmall sets the window, the door and the round trip by a batch of small calls that has landed.
func (l *lane) learnFromSmall(f *flight, now time.Time, answered, hadLarge bool) {
	l.window.remove(f, now, answered, len(l.begun)+l.fresh.len() > 0)
	l.large.lastSmall = now
	if !answered {
		return
	}
	l.door.count(now, len(f.calls)-f.begun, l.fresh.len())
	sharedLink := hadLarge || l.large.lastLarge.After(f.started) || l.bulk.lastLanded.After(f.started)
	l.large.learnRoundTrip(max(now.Sub(f.started), 1), f.alone && len(l.flights) == 0 && !sharedLink)
}
