package dispatch

import (
	"container/heap"
	"context"
	"time"
)

// This file decides what goes into the next batch. All of it needs the lane's lock.

const (
	// With two batches in flight, a nearby server works on one while this process reads the other.
	// More would only make each of them smaller.
	minSenders = 2
	// senderSpacing is about what a batch costs the two machines. A server that is further
	// away gets one more batch in flight for each such span of its round trip.
	senderSpacing = 150 * time.Microsecond
	// stallAfter is when a batch stops holding up the next. Its connection may have gone silent.
	stallAfter = 50 * time.Millisecond
	// maxBytes limits the values in a batch of several calls.
	maxBytes = 1 << 20
	// minFlightTime is how long a batch lasts at least, however soon its callers give up.
	minFlightTime = 500 * time.Millisecond
)

// launch takes the next batch from the lines, or returns nil if none may go now.
func (l *lane) launch() *flight {
	// The two lines of New calls take turns, since there may be only one flight for both.
	first, second := (*lane).launchLarge, (*lane).launchSmall
	if l.large.wentLast {
		first, second = second, first
	}
	if f := first(l); f != nil {
		return f
	}
	if f := second(l); f != nil {
		return f
	}
	return l.launchBulk()
}

func (l *lane) launchSmall() *flight {
	config := &l.queue.config
	waiting := len(l.begun) + l.fresh.len()
	worthWaiting := waiting < config.MaxBatch && l.senders >= minSenders+int(l.window.fastest/senderSpacing)
	takesBegun := len(l.begun) > 0 && l.hasFlightFor(Begun) && l.window.hasRoom(Begun)
	takesNew := l.fresh.len() > 0 && l.hasFlightFor(New) && l.window.hasRoom(New) && !l.bulk.isBackedUp()
	if worthWaiting || !takesBegun && (!takesNew || len(l.begun) > 0) {
		return nil
	}

	f := &flight{calls: make([]*call, 0, min(waiting, config.MaxBatch)), started: time.Now()}
	for len(l.begun) > 0 && l.fits(f, l.begun[0]) {
		l.board(f, heap.Pop(&l.begun).(*call))
	}
	for takesNew && len(l.begun) == 0 && l.fresh.len() > 0 && l.fits(f, l.fresh.first()) {
		l.board(f, l.fresh.pop())
	}
	if len(f.calls) == 0 {
		return nil
	}
	l.senders++
	l.window.add(f)
	l.takeOff(f)
	return f
}

func (l *lane) fits(f *flight, c *call) bool {
	return len(f.calls) == 0 || len(f.calls)+c.followers < l.queue.config.MaxBatch && f.bytes+c.size() <= maxBytes
}

// hasFlightFor keeps a fifth of the batches for Begun calls, so that claims which hang
// cannot take all of the store's connections.
func (l *lane) hasFlightFor(p Priority) bool {
	limit := max(l.queue.config.MaxInFlight, minSenders)
	if p == New {
		limit -= max(limit/5, 1)
	}
	// A sender whose batch has landed keeps its place, or the first of its callers to come back would take that alone.
	return max(len(l.flights), l.senders) < limit
}

// board puts a call into a batch, unless its caller has left or has too little time left.
func (l *lane) board(f *flight, c *call) {
	switch {
	case c.settled || c.ctx.Err() != nil:
		return
	case !c.cutoff.After(f.started):
		c.settle(errPastCutoff)
		return
	case c.Priority == New && tooLate(c, f.started, l.window.latest):
		c.settle(ErrTooLate)
		return
	case c.Priority == Begun:
		f.begun++
	}
	c.sentAt, c.cutoff = f.started, earlier(c.Deadline, f.started.Add(c.Patience))
	f.calls, f.bytes = append(f.calls, c), f.bytes+c.size()
	f.patience = max(f.patience, c.Patience, minFlightTime)
	l.alarm.set(f.started, c.cutoff)
}

func (l *lane) takeOff(f *flight) {
	values := context.Background()
	if len(f.calls) == 1 {
		values = context.WithoutCancel(f.calls[0].ctx) // a client's hooks see the trace of a lone call
	}
	f.ctx, f.cancel = context.WithDeadline(values, f.started.Add(f.patience))
	if f.cargo != bulkCargo {
		l.large.wentLast = f.cargo == largeCargo
	}
	f.index, l.flights = len(l.flights), append(l.flights, f)
}

// start gives f a goroutine, and likewise each further batch that may go now.
func (l *lane) start(f *flight) {
	for ; f != nil; f = l.launch() {
		first := f
		l.queue.senders.Go(func() { l.work(first) })
	}
}
