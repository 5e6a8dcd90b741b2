package dispatch

import "time"

// An alarm does with one timer what would otherwise take one for each call and batch.
type alarm struct {
	ring    func()
	timer   *time.Timer
	at      time.Time // zero while it is not set
	notSoon time.Time // it does not ring before this
}

// set makes sure that the alarm rings by the given time, and in time to notice a stall.
func (a *alarm) set(now, by time.Time) {
	if !a.at.IsZero() && !by.Before(a.at) {
		return
	}
	at := earlier(by, now.Add(stallAfter))
	if at.Before(a.notSoon) {
		at = a.notSoon
	}
	if !a.at.IsZero() && !at.Before(a.at) {
		return
	}
	if a.at = at; a.timer == nil {
		a.timer = time.AfterFunc(time.Until(at), a.ring)
	} else {
		a.timer.Reset(time.Until(at))
	}
}

func (a *alarm) stop() {
	if a.timer != nil {
		a.timer.Stop()
	}
}

// restPerCall spaces the rings, since each one looks at every call. A long line's calls
// thus fail a little late, by 16 ms at the most.
const restPerCall = 250 * time.Nanosecond

// ring fails the calls whose time is up, and launches what stalled batches were holding up.
func (l *lane) ring() {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	calls := len(l.begun) + l.fresh.len() + l.large.line.len() + len(l.bulk.line) + l.window.calls
	l.alarm.at, l.alarm.notSoon = time.Time{}, now.Add(time.Duration(min(calls, maxQueued))*restPerCall)
	for _, c := range l.bulk.line {
		l.bulk.restartClock(c)
	}
	l.settleAll(func(c *call) error {
		if !c.cutoff.After(now) {
			return errPastCutoff
		}
		l.alarm.set(now, c.cutoff)
		return nil
	})
	for _, f := range l.flights {
		if l.hasStalled(f, now) {
			l.dismiss(f)
		}
	}
	l.start(l.launch())
}
