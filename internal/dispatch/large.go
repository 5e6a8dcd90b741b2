package dispatch

import "time"

const (
	// largeValue is the size from which one answer takes about as long as a whole batch of small ones.
	largeValue = 32 << 10
	// maxLargeKeys bounds the keys that are remembered.
	maxLargeKeys = 1 << 14

	// While small calls are about, this many bytes of large answers may be awaited at once, and as many again
	// for each largeSpacing of the round trip. Otherwise as many may as come promptly, up to maxLargeBytes.
	largeBytes    = 384 << 10
	largeSpacing  = 4 * time.Millisecond
	maxLargeBytes = 8 << 20
	// largeStallAfter is how long no large answer must have come before a flight counts as stalled.
	// On a narrow link one that is merely slow still takes up the link, and to send more would hold up renewals.
	largeStallAfter = 500 * time.Millisecond
	// maxLargeFlights also counts those that have stalled.
	maxLargeFlights = 64
)

// largeAnswers holds the New calls whose answers are expected to be large, which are mostly
// replays. A key is known for that once this process has written or read a large value in it.
type largeAnswers struct {
	sizes map[string]int
	line  fifo
	door  door // this line is held back on purpose, so its speed says nothing of the other's

	flights   int
	awaited   int   // bytes, without those of flights that have stalled
	delivered int64 // bytes so far
	prompt    int   // bytes that the link carries in a round trip and queueingAllowed
	// roundTrip is that of small calls on an idle link. It can rise, since a server can move away,
	// but only with the second slow sample in a row. After a mere hiccup, the larger budget would
	// fill the link, and no later sample could bring it down.
	roundTrip, lastSample time.Duration

	lastSmall, lastLarge time.Time // when a batch of each kind last landed
	restUntil            time.Time
	wentLast             bool // the latest batch to leave was a large one
}

func (a *largeAnswers) hasStalled(f *flight, now time.Time) bool {
	return min(now.Sub(f.started), now.Sub(a.lastLarge)) >= largeStallAfter
}

func (a *largeAnswers) expected(key string) bool { return a.sizes[key] > 0 }

// smallCallsAreAbout also counts those in flight, which may be stuck behind large answers.
func (l *lane) smallCallsAreAbout(now time.Time) bool {
	return len(l.flights) > l.large.flights || now.Sub(l.large.lastSmall) < stallAfter
}

// launchLarge takes a batch from the line of large answers, or returns nil if none may go now.
func (l *lane) launchLarge() *flight {
	a, config := &l.large, &l.queue.config
	if a.line.len() == 0 || len(l.begun) > 0 || !l.hasFlightFor(New) {
		return nil
	}
	now, budget := time.Now(), max(a.prompt, largeBytes)
	if l.smallCallsAreAbout(now) {
		budget = min(largeBytes*(1+int(a.roundTrip/largeSpacing)), budget)
	}
	if a.awaited >= budget || a.flights >= min(max(config.MaxInFlight/2, 1), maxLargeFlights) {
		return nil
	}
	if now.Before(a.restUntil) {
		l.alarm.set(now, a.restUntil)
		return nil
	}
	f := &flight{cargo: largeCargo, started: now, deliveredBefore: a.delivered}
	for a.line.len() > 0 && len(f.calls) < config.MaxBatch {
		before, key := len(f.calls), a.line.first().Key
		isDuplicate := before > 0 && f.calls[before-1].Key == key // which shares the answer
		if !isDuplicate && f.awaits >= min(budget-a.awaited, maxBytes) {
			break
		}
		if l.board(f, a.line.pop()); !isDuplicate && len(f.calls) > before {
			f.awaits += a.sizes[key]
		}
	}
	if len(f.calls) == 0 {
		return nil
	}
	a.flights++
	a.awaited += f.awaits
	l.takeOff(f)
	return f
}

// learnSizes notes which keys of a batch that has landed have large values, and reports whether any has.
func (a *largeAnswers) learnSizes(f *flight) (found bool) {
	for _, c := range f.calls {
		switch {
		case len(c.Current) >= largeValue:
			if a.sizes == nil || len(a.sizes) >= maxLargeKeys {
				a.sizes = map[string]int{}
			}
			a.sizes[c.Key], found = len(c.Current), true
		case f.cargo == largeCargo && c.Err == nil:
			delete(a.sizes, c.Key)
		}
	}
	return found
}

// learnRoundTrip takes the time of a batch of small calls.
func (a *largeAnswers) learnRoundTrip(took time.Duration, linkWasIdle bool) {
	if linkWasIdle || took < a.roundTrip || a.roundTrip == 0 {
		a.roundTrip, a.lastSample = min(took, a.lastSample), took
	}
}

// learnFromLarge sets the budget by a batch of large answers that has landed.
func (l *lane) learnFromLarge(f *flight, now time.Time, answered bool) {
	a, took := &l.large, max(now.Sub(f.started), 1)
	a.flights--
	a.lastLarge = now
	if answered {
		a.delivered += int64(f.awaits)
		a.door.count(now, len(f.calls), a.line.len())
	}
	a.prompt = min(promptBytes(a.delivered-f.deliveredBefore, took, a.roundTrip), maxLargeBytes)
	// A large answer takes up the server, and on some stores the only connection. While small
	// calls are about, it leaves them twice the time that it took.
	if l.smallCallsAreAbout(now) {
		a.restUntil = now.Add(min(2*(took-a.roundTrip), stallAfter))
	}
}

// promptBytes returns what the link carries in a round trip and queueingAllowed. The bytes that were
// delivered while a batch was away show the link's speed, or at least a speed that it has reached.
// So a budget follows what is really in use, and at most doubles with each round trip.
//
// If 500 KiB took 200 ms on a link with a round trip of 5 ms, then 200 KiB are prompt.
func promptBytes(delivered int64, took, roundTrip time.Duration) int {
	return int(float64(delivered) * min(float64(roundTrip+queueingAllowed)/float64(took), 2))
}
