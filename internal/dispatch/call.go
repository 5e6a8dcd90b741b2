package dispatch

import (
	"context"
	"errors"
	"fmt"
	"time"
)

var (
	// ErrOverloaded is the refusal of a [New] call.
	ErrOverloaded = errors.New("overloaded")
	// ErrTimedOut comes beside the cause of a call that had no answer by its cutoff.
	ErrTimedOut = errors.New("no answer in time")

	errPastCutoff = fmt.Errorf("%w: %w", ErrTimedOut, context.DeadlineExceeded)
)

// A Kind names a method of [backend.Store].
type Kind byte

// The methods of a store.
const (
	Create Kind = iota + 1
	Swap
	Delete
	Get
	Fence
)

// An Op is a method with its arguments, and then its answer.
type Op struct {
	Kind       Kind
	Key        string
	Old, Value []byte
	TTL        time.Duration
	// LatestOld, if set, gives a bulk write its Old just as it is sent, since the record may have
	// changed during its wait. It is called under the lane's lock.
	LatestOld func() []byte

	Current []byte
	Fence   uint64
	Err     error
}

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
	Priority Priority
	Asked    time.Time     // now, or a moment ago
	Due      time.Time     // of a Begun call: when harm is done if it has not been applied
	Deadline time.Time     // for the answer, with the time in the queue
	Patience time.Duration // for the answer, from when the call is sent
}

// Postponed returns the terms of the same call, had it been asked for so much later.
func (t Terms) Postponed(by time.Duration) Terms {
	t.Asked, t.Deadline = t.Asked.Add(by), t.Deadline.Add(by)
	return t
}

// A Reply is what came of a call.
type Reply struct {
	Current []byte
	Fence   uint64
	Err     error

	// SentAt is no later than the store got the call. It is zero if the store never will.
	SentAt time.Time
	// Postponed is how long a bulk write waited in a line that moved. Its deadline was put off by as much.
	Postponed time.Duration
	// Outcome is set if the caller's context ended while the call was on its way.
	// It gets the call's own error, or nil, by the call's cutoff.
	Outcome <-chan error
}

// A call is an Op on its way through a lane.
type call struct {
	Op
	Terms
	ctx  context.Context
	done chan error // gets one value; after nil, the Op has its answer

	// These keep the Begun calls of one DoAll together. They are 0 for any other call.
	serial    uint64 // orders the calls that are due at the same time
	followers int    // how many more belong in its batch

	// bulkBytes is the size of a bulk write, or of all the calls that it is kept together with. It is 0 for any other call.
	bulkBytes int

	// The lane's lock guards these.
	linedUp   time.Time     // when a bulk write joined its line
	postponed time.Duration // see Reply
	sentAt    time.Time     // zero while it is queued
	cutoff    time.Time     // when it fails: its deadline, or the end of its patience once it is sent
	settled   bool          // done has its value, or is about to, or nobody will ever read it
}

// settle fails the call, unless it has ended already. It needs the lane's lock.
func (c *call) settle(err error) {
	if !c.settled {
		c.settled = true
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
