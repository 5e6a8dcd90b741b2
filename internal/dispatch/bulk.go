package dispatch

import (
	"bytes"
	"container/heap"
	"slices"
	"time"
)

// This file paces the writes that are limited by the link's bytes, and not by the server's
// operations. A lane's methods here need its lock.

const (
	// bulkSize is the size from which a Begun call is a bulk write. A full window of smaller ones is a few
	// tenths of a second on a narrow link.
	bulkSize = 1 << 10

	// The budget is the bytes that may be in flight. It starts at what 20 Mbit/s carry in 50 ms. Its
	// upper limit bounds the harm when a link suddenly narrows.
	minBulkBudget = 128 << 10
	maxBulkBudget = 4 << 20
	// budgetLife is how long a budget is trusted while no write is answered.
	budgetLife = time.Second

	// bulkStallAfter is when a batch stops counting against the budget. Its connection may have gone
	// silent, but a batch that is merely slow looks the same, and to send more would slow it further.
	bulkStallAfter = 2 * time.Second

	// maxBulkWaiting is the length of the line from which New calls wait, since they would add to it.
	maxBulkWaiting = 128

	// handicapPerByte lets a write overtake a larger one that came a little earlier. A result of
	// 2 KiB passes those of 500 KiB unless they have waited for 8 s, so none waits for ever.
	handicapPerByte = time.Second / (64 << 10)

	// maxTripsPerWrite is ZooKeeper's number of round trips for a Swap.
	maxTripsPerWrite = 4
)

// IsBulk reports whether op, as a Begun call, waits for room on the link.
func (op *Op) IsBulk() bool { return op.size() >= bulkSize }

func (op *Op) size() int { return len(op.Old) + len(op.Value) }

func (op *Op) hasWritten() bool {
	return op.Err == nil && op.Value != nil && bytes.Equal(op.Current, op.Value)
}

// bulkWrites holds the calls that carry many bytes, which are mostly results and journals.
type bulkWrites struct {
	line byDue

	flights   int
	inFlight  int   // bytes, without those of flights that have stalled
	delivered int64 // bytes so far
	budget    int   // bytes that the link carries in a write's round trips and queueingAllowed

	fastest    time.Duration // of the batches that were answered
	lastAnswer time.Time
	lastLanded time.Time // with or without an answer
}

// add lines up a call by its age and size. When its lease ends does not matter here, since renewals keep the lease while the call waits.
func (b *bulkWrites) add(c *call) {
	c.linedUp = time.Now()
	c.Due = c.Asked.Add(time.Duration(c.bulkBytes) * handicapPerByte)
	heap.Push(&b.line, c)
}

func (b *bulkWrites) isBackedUp() bool { return len(b.line) >= maxBulkWaiting }

// restartClock puts off a call's deadline by the time that it has spent in the line, up to the latest answer to another write.
// A store that takes one write after another is not unavailable, however long the line is.
func (b *bulkWrites) restartClock(c *call) {
	waited := b.lastAnswer.Sub(c.linedUp) - c.postponed
	if c.settled || waited <= 0 {
		return
	}
	c.Terms = c.Postponed(waited)
	c.cutoff = c.Deadline
	c.postponed += waited
}

func (b *bulkWrites) hasStalled(f *flight, now time.Time) bool {
	return min(now.Sub(f.started), now.Sub(b.lastAnswer)) >= bulkStallAfter
}

// maxBulkFlights leaves half of the batches to small calls.
func (l *lane) maxBulkFlights() int { return l.queue.config.MaxInFlight / 2 }

// hasFlightForBulk lets the first batch of bulk writes use the batches that are reserved for
// Begun calls. Otherwise claims that hang would keep all results waiting.
func (l *lane) hasFlightForBulk() bool {
	if l.bulk.flights == 0 {
		return l.hasFlightFor(Begun)
	}
	return l.bulk.flights < l.maxBulkFlights() && l.hasFlightFor(New)
}

// yieldsToRenewals reports whether the link is to stay clear for a moment, for a small Begun call that
// a large write has held up. That call may need more round trips, and each could find another write in its way.
func (l *lane) yieldsToRenewals(now time.Time) bool {
	prompt := maxTripsPerWrite*l.large.roundTrip + queueingAllowed
	until := l.bulk.lastLanded.Add(prompt)
	if l.bulk.line[0].bulkBytes < largeValue || !now.Before(until) {
		return false
	}
	isHeldUp := func(f *flight) bool { return f.cargo == smallCargo && f.begun > 0 && now.Sub(f.started) > prompt }
	if !slices.ContainsFunc(l.flights, isHeldUp) {
		return false
	}
	l.alarm.set(now, until)
	return true
}

// launchBulk takes a batch from the line of bulk writes, or returns nil if none may go now.
func (l *lane) launchBulk() *flight {
	b := &l.bulk
	if len(b.line) == 0 || len(l.begun) > 0 || !l.hasFlightForBulk() {
		return nil
	}
	now := time.Now()
	if now.Sub(b.lastAnswer) >= budgetLife {
		b.budget = minBulkBudget
	}
	room := b.budget - b.inFlight
	if room <= 0 || l.yieldsToRenewals(now) {
		return nil
	}

	f := &flight{cargo: bulkCargo, started: now, deliveredBefore: b.delivered}
	isAmidGroup := false // the calls of one DoAll stay together, whatever the budget
	for len(b.line) > 0 && l.fits(f, b.line[0]) {
		isFull := f.bytes >= room || f.bytes > 0 && f.bytes+b.line[0].bulkBytes > maxBytes
		if isFull && !isAmidGroup {
			break
		}
		c := heap.Pop(&b.line).(*call)
		b.restartClock(c)
		if isNearlyOver(c, now) {
			c.settle(errPastCutoff)
		}
		l.board(f, c)
		isAmidGroup = c.followers > 0
	}
	if len(f.calls) == 0 {
		return nil
	}
	f.prepareBulk()
	b.flights++
	b.inFlight += f.bytes
	l.takeOff(f)
	return f
}

// isNearlyOver reports whether a large write has spent nearly all of its time behind others that got no
// answer. It would be given up on the link, and all its bytes sent again by the next try.
func isNearlyOver(c *call, now time.Time) bool {
	return !c.settled && c.bulkBytes >= largeValue && c.Deadline.Sub(now) < (now.Sub(c.linedUp)-c.postponed)/10
}

// prepareBulk brings the calls of f up to date after their wait, and allows for the time that their bytes take.
func (f *flight) prepareBulk() {
	for _, c := range f.calls {
		if c.LatestOld != nil {
			c.Old = c.LatestOld()
		}
		if f.bytes >= largeValue {
			// Only its answer shows that a write was making progress, and to send it again would waste all of that.
			c.cutoff = earlier(c.Deadline, f.started.Add(2*c.Patience))
			f.patience = max(f.patience, c.cutoff.Sub(f.started))
		}
	}
}

// learnFromBulk sets the budget by a batch of bulk writes that has landed.
func (l *lane) learnFromBulk(f *flight, now time.Time, answered bool) {
	b := &l.bulk
	b.flights--
	b.lastLanded = now
	if !answered {
		return
	}
	b.lastAnswer = now
	if !slices.ContainsFunc(f.calls, func(c *call) bool { return c.hasWritten() }) {
		return // a store that compares first has not sent the bytes
	}
	took := max(now.Sub(f.started), 1)
	if took < b.fastest || b.fastest == 0 {
		b.fastest = took
	}
	b.delivered += int64(f.bytes)

	// The fastest write shows how long the link is idle in each, but it also has the time of its own bytes.
	roundTrips := min(max(b.fastest, l.large.roundTrip), maxTripsPerWrite*l.large.roundTrip)
	prompt := promptBytes(b.delivered-f.deliveredBefore, took, roundTrips)
	b.budget = min(max(prompt, minBulkBudget), maxBulkBudget)
}
