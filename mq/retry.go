package mq

import (
	"context"
	"errors"
	"time"

	"github.com/dedup/dedup/internal/pause"
	"github.com/dedup/dedup/mq/internal/callback"
	"github.com/dedup/dedup/mq/internal/failure"
)

// This file has what follows when a message is to blame for a failure: another attempt, at the broker or
// in place, or a dead letter. The argument fail is always that of [Broker].

// ignoreFailure stands in for a Broker's Fail where there is none.
func ignoreFailure(error) {}

// afterFailure uses up the attempt of a message that has failed. It returns a verdict, or
// waits until the next attempt is due in place and reports false.
func (c *Consumer[M]) afterFailure(ctx context.Context, m *message[M], fail func(error)) (_ Verdict, settled bool) {
	c.observeFailure(ctx, m)
	err := m.outcome.failure
	log := c.logOf(m).With("attempt", m.attempt)
	delay := c.backoff(m.attempt)
	switch {
	case !c.isOutOfAttempts(m):
		log.WarnContext(ctx, "dedup: the handler failed, and will run again", "error", err)
	case c.config.DeadLetter != nil:
		isSafe := c.deadLetter(ctx, m, err, fail)
		if isSafe {
			log.ErrorContext(ctx, "dedup: a message became a dead letter", "error", err)
			return Verdict{Action: DeadLettered}, true
		}
		// Shutdown has come, so the message goes back. Another call of DeadLetter would only delay the shutdown.
		if m.Last {
			return c.loseLastDelivery(ctx, m, fail), true
		}
	case m.Last && errors.As(err, new(failure.Permanent)):
		// No retry can mend it, and enough such messages would fill what the broker lets a consumer hold.
		log.ErrorContext(ctx, "dedup: a message has failed its last delivery for good, and is left to the broker for want of a DeadLetter",
			"error", err)
		return Verdict{Action: Redeliver}, true
	default:
		log.ErrorContext(ctx, "dedup: a message cannot be handled, and stays unacknowledged for want of a DeadLetter", "error", err)
		delay = c.config.MaxBackoff
	}
	if asked, ok := errors.AsType[failure.Later](err); ok {
		delay = max(delay, asked.Delay)
	}
	return c.retryAfter(ctx, m, delay)
}

// retryAfter leaves the delay before a message's next attempt to the broker if it can, and else waits in place.
func (c *Consumer[M]) retryAfter(ctx context.Context, m *message[M], delay time.Duration) (_ Verdict, settled bool) {
	brokerCanDelay := m.Attempt > 0
	if brokerCanDelay && c.mayHandBack(m) {
		return Verdict{Action: Redeliver, Delay: delay}, true
	}
	due := time.Now().Add(delay)
	isRunning := pause.Sleep(ctx, delay)
	if !isRunning && brokerCanDelay && !m.Last {
		return Verdict{Action: Redeliver, Delay: max(time.Until(due), 0)}, true
	}
	m.attempt++
	m.hadFreeRun = false
	// The search for this message is over. It may share a full batch again, but only with others that have failed.
	m.class.history = hasFailed
	if m.invalid == nil {
		m.class.limit = c.config.MaxBatch
	}
	return Verdict{}, false
}

// backoff returns the pause that Config sets after the given number of failures in a row.
func (c *Consumer[M]) backoff(failures int) time.Duration {
	return pause.Backoff{First: c.config.Backoff, Limit: c.config.MaxBackoff}.After(failures)
}

// attemptsAreDeliveries reports whether the broker, as a rule, makes the message's next attempt by delivering it again.
func (m *message[M]) attemptsAreDeliveries() bool { return m.Attempt > 0 && !m.ordered }

// isOutOfAttempts reports whether a message that has just failed has had its last attempt.
func (c *Consumer[M]) isOutOfAttempts(m *message[M]) bool {
	if errors.As(m.outcome.failure, new(failure.Permanent)) || m.attempt >= c.config.MaxAttempts {
		return true
	}
	if c.config.DeadLetter == nil {
		return false // the message has nowhere else to go, so its attempts go on in place, past the broker's limit
	}
	// Where attempts are deliveries, the broker's limit is the user's wish for fewer attempts.
	atLimit := m.attemptsAreDeliveries() && m.Limit > 0 && m.attempt >= m.Limit
	return m.Last || atLimit
}

// mayHandBack reports whether a message would run again, and in its order, if it went back to the broker now.
// With a limit of 5 and a DeadLetter, deliveries 1 to 3 may go back. The fifth would be exhausted; see suspect.go.
func (c *Consumer[M]) mayHandBack(m *message[M]) bool {
	if m.ordered || m.Last {
		return false
	}
	if c.config.DeadLetter == nil {
		return true // every delivery is run then
	}
	return m.Count+1 < max(c.exhaustedAt(m), firstSuspectDelivery)
}

// staysForBrokersLimit reports whether a message that has failed is retried in place only because of its broker's limit.
func (c *Consumer[M]) staysForBrokersLimit(m *message[M]) bool {
	becomesDeadLetter := c.config.DeadLetter != nil && c.isOutOfAttempts(m)
	return m.attemptsAreDeliveries() && !becomesDeadLetter && !c.mayHandBack(m)
}

// deadLetter calls Config.DeadLetter until that succeeds, and reports false if ctx ends first.
func (c *Consumer[M]) deadLetter(ctx context.Context, m *message[M], cause error, fail func(error)) (isSafe bool) {
	for calls := 1; ; calls++ {
		err := c.callDeadLetter(ctx, m.Message, Failure{ID: m.ID, Err: cause})
		if err == nil {
			return true
		}
		c.config.Logger.ErrorContext(ctx, "dedup: holding a message that could not be made a dead letter", "error", err, "failure", cause)
		if ctx.Err() != nil {
			return false
		}
		if errors.Is(err, ErrDeadLetterClosed) {
			fail(err)
		}
		// A last delivery has nowhere else to go, so it gets one more call if shutdown ends the pause.
		isRunning := pause.Sleep(ctx, c.backoff(calls))
		if !isRunning && !m.Last {
			return false
		}
	}
}

func (c *Consumer[M]) callDeadLetter(ctx context.Context, message M, failure Failure) error {
	select {
	case c.deadLetterSlots <- struct{}{}:
		defer func() { <-c.deadLetterSlots }()
	case <-ctx.Done(): // a shutdown has no time for the calls to take turns
	}
	return callback.DeadLetter(ctx, func(ctx context.Context) error { return c.config.DeadLetter(ctx, message, failure) })
}
