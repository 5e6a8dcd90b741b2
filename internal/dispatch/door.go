package dispatch

import (
	"fmt"
	"time"
)

const (
	// maxQueued bounds the memory that waiting calls take, also while the store is silent.
	maxQueued = 1 << 16
	// measuringTime is long enough that a short burst is over before anyone is refused for it.
	measuringTime = 500 * time.Millisecond
	// maxMargin keeps one slow answer, as at the end of a stall, from emptying the line.
	maxMargin = 250 * time.Millisecond
)

var (
	errLineFull    = fmt.Errorf("%w: %d calls are waiting for the server", ErrOverloaded, maxQueued)
	errLineTooLong = fmt.Errorf("%w: more calls are waiting than the server can answer in time", ErrOverloaded)
)

// ErrTooLate is for a call that is not sent, since its time is nearly over.
var ErrTooLate = fmt.Errorf("%w: the call's turn came too late for an answer", ErrOverloaded)

// A door refuses the New calls that would wait too long. It measures how fast the line moves
// while there is one. A store that answers nothing is down rather than busy, and may be back
// at any moment, so then calls may wait.
type door struct {
	since      time.Time // the start of this measurement, or zero
	served     int       // New calls since then
	lastAnswer time.Time
	perSecond  float64 // in the last measurement
	measured   bool
}

// admit lets a call wait for a third of its time. The rest is for the estimate's error, and the answer.
func (d *door) admit(c *call, ahead int) error {
	if ahead >= maxQueued {
		return errLineFull
	}
	if d.measured && c.Asked.Sub(d.lastAnswer) < measuringTime && float64(ahead) > d.perSecond*c.timeLeft(c.Asked).Seconds()/3 {
		return errLineTooLong
	}
	return nil
}

// count notes a batch that was answered, with so many New calls in it and so many still waiting.
func (d *door) count(now time.Time, served, waiting int) {
	if waiting == 0 {
		*d = door{} // the quiet that may follow must not count as slowness
		return
	}
	if now.Sub(d.lastAnswer) >= measuringTime {
		*d = door{since: now, lastAnswer: now}
		return
	}
	d.lastAnswer = now
	d.served += served
	if took := now.Sub(d.since); took >= measuringTime {
		*d = door{since: now, lastAnswer: now, perSecond: float64(d.served) / took.Seconds(), measured: true}
	}
}

// tooLate reports whether the caller would probably give up before the answer, which would
// waste the store's time twice: on the claim, and on its release. A call that has hardly
// waited is always sent, since its trouble is not the load.
func tooLate(c *call, now time.Time, roundTrip time.Duration) bool {
	waited, left := now.Sub(c.Asked), c.timeLeft(now)
	return left < waited/2 || left < min(2*roundTrip, maxMargin, 10*waited)
}
