// Package retry decides when the HTTP, gRPC and Connect clients make another try. A client says how each try ended. This package
// paces the tries of one call, and keeps the retries of all calls to one host within a budget.
package retry

import (
	"context"
	"time"

	"github.com/dedup/dedup/internal/pause"
)

// DefaultLimit outlasts the default lease of a server that has crashed.
const DefaultLimit = time.Minute

const (
	firstPause = 100 * time.Millisecond
	maxPause   = 5 * time.Second
)

// An Outcome is how one try ended.
type Outcome int

const (
	// Final means that the result goes to the caller, whether it is a success or not.
	Final Outcome = iota
	// InFlight means that the server works, and that an earlier try still holds the key.
	InFlight
	// Unavailable means that the server has said that it cannot serve the call now, or was too slow to say anything.
	Unavailable
	// Disconnected means that the connection could not be made, or was lost.
	Disconnected
)

// A Policy belongs to one client, and is safe for concurrent use.
type Policy struct {
	limit   time.Duration
	budgets *budgets
}

// NewPolicy returns a policy under which a retry may begin for so long after the first try of its call.
func NewPolicy(limit time.Duration) *Policy {
	return &Policy{limit: limit, budgets: newBudgets(limit)}
}

// A Call is the tries of one request.
type Call struct {
	budgets *budgets
	host    string
	until   time.Time
	backoff pause.Backoff

	isRetry     bool // the current try is not the first
	isBudgeted  bool // the budget admitted the current try, which therefore costs something if it fails
	disconnects int  // how many of the budgeted tries were Disconnected
}

// Start begins a call to host, whose first try is always allowed.
func (p *Policy) Start(host string) Call {
	return Call{
		budgets: p.budgets,
		host:    host,
		until:   time.Now().Add(p.limit),
		backoff: pause.Backoff{First: firstPause, Limit: maxPause},
	}
}

// AwaitRetry is given the outcome of each try, and the delay that the server has asked for. It returns true when it is time for
// the next try, and false if there will be none. Its error is that of ctx, if that ended during a pause.
func (c *Call) AwaitRetry(ctx context.Context, outcome Outcome, asked time.Duration) (bool, error) {
	// A try that its own caller has ended says nothing about the host.
	if ctx.Err() != nil {
		c.giveUp()
		return false, nil
	}
	c.record(outcome)
	if outcome == Final {
		return false, nil
	}

	// To wait for a call in flight is free. Such a retry runs no handler, and the caller has no other way to its answer.
	c.isRetry = true
	c.isBudgeted = outcome != InFlight
	isDue, err := c.wait(ctx, asked, c.balanceNeededAfter(outcome))
	if !isDue {
		c.giveUp()
	}
	return isDue, err
}

// record tells the budget how a try ended, and charges it for a retry that the server has refused.
func (c *Call) record(outcome Outcome) {
	c.budgets.record(c.host, outcome, !c.isRetry)
	if !c.isBudgeted {
		return
	}
	switch outcome {
	case Unavailable:
		c.budgets.charge(c.host, 1)
	case Disconnected:
		c.disconnects++
	case Final, InFlight:
	}
}

// giveUp charges for the retries that were disconnected. They are free for a call that gets its answer in the end: a bad
// network needs many of them, and unlike an overloaded server it gets no worse by them.
func (c *Call) giveUp() {
	c.budgets.charge(c.host, c.disconnects)
}

// balanceNeededAfter returns how many retries the budget must cover: the next one, and those that the call has yet to pay for.
func (c *Call) balanceNeededAfter(outcome Outcome) int {
	retries := c.disconnects + 1
	if outcome == Disconnected {
		return retries - overdraft
	}
	return retries
}

// wait pauses until the call may make its next try. It reports false if the time or the budget is over before that.
func (c *Call) wait(ctx context.Context, asked time.Duration, balanceNeeded int) (isDue bool, err error) {
	if deadline, has := ctx.Deadline(); has && deadline.Before(c.until) {
		c.until = deadline
	}
	for {
		if c.isBudgeted && c.budgets.isSpent(c.host, balanceNeeded) {
			return false, nil
		}
		delay := max(c.backoff.Next(), asked)
		if delay >= time.Until(c.until) {
			return false, nil
		}
		asked = 0 // a call that then misses its turn has waited long enough for the server

		if !pause.Sleep(ctx, delay) {
			return false, ctx.Err()
		}
		if !c.isBudgeted {
			return true, nil
		}
		isAdmitted := c.budgets.admit(c.host, balanceNeeded)
		if isAdmitted {
			return true, nil
		}
	}
}
