package mq

import (
	"context"
	"errors"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/mq/internal/failure"
	"github.com/dedup/dedup/mq/internal/report"
)

// observeTry reports the messages of a try that are done or on hold. One that has failed is reported by afterFailure.
func (t *try[M]) observeTry(errs []error) {
	given := t.given // a part of the batch, in the same order
	for i, m := range t.batch {
		hasRun := len(given) > 0 && given[0] == m
		if hasRun {
			given = given[1:]
		}
		isOnHold := !t.wasGiven(m) && m.outcome.pause > 0 && t.ctx.Err() == nil
		if m.outcome.done || isOnHold {
			t.observer.Tried(t.ctx, hasRun, errs[i])
		}
	}
}

// observeFailure reports a message that has used up an attempt.
func (c *Consumer[M]) observeFailure(ctx context.Context, m *message[M]) {
	err := m.outcome.failure
	switch {
	case !c.isOutOfAttempts(m):
		c.observer.Report(ctx, dedup.Event{Outcome: dedup.OutcomeFailed, Err: err})
	case errors.Is(m.invalid, ErrNoID):
		c.observer.Refused(ctx, report.NoID, err)
	case m.invalid != nil:
		c.observer.Refused(ctx, report.InvalidID, err)
	case errors.Is(err, ErrTooManyDeliveries):
		c.observer.Refused(ctx, report.TooManyDeliveries, err)
	case errors.As(err, new(failure.Permanent)):
		c.observer.Refused(ctx, report.Permanent, err)
	default:
		c.observer.Refused(ctx, report.MaxAttempts, err)
	}
}
