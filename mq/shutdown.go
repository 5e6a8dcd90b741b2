package mq

import (
	"context"
	"errors"
	"time"

	"github.com/dedup/dedup/internal/pause"
	"github.com/dedup/dedup/mq/internal/report"
)

// This file has what a shutdown does with the messages that are not running. Most go back to the broker.
// A message on its last delivery would be lost that way, so it gets more time, and then becomes a dead letter.

// lastChance is how long after shutdown a message on its last delivery may still begin.
// It is ample for a claim, and short enough for a shutdown during an outage.
const lastChance = 5 * time.Second

var errStopped = errors.New("mq: the consumer was stopped")

// awaitShutdown hands back the messages for which no worker is waiting, such as suspects behind a running one.
func (s *Stream[M]) awaitShutdown() {
	<-s.running.Done()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.advance()
}

// handBackIfStopped settles the ready messages that a shutdown leaves no time for. It needs s.mu.
func (s *Stream[M]) handBackIfStopped() {
	if s.running.Err() == nil {
		return
	}
	isTooLate := func(c class) bool { return s.contextOf(c).Err() != nil }
	for {
		m := s.schedule.takeOne(isTooLate)
		switch {
		case m == nil:
			return
		case m.Last:
			s.giveUpLastDelivery(m)
		default:
			s.finish(m, Verdict{Action: Redeliver})
		}
	}
}

// giveUpLastDelivery needs s.mu.
func (s *Stream[M]) giveUpLastDelivery(m *message[M]) {
	// Its group need not wait for the dead letter, since nothing in the group will run any more.
	s.schedule.remove(m)
	ctx := s.lastChanceContext()
	s.goroutines.Go(func() {
		verdict := s.consumer.afterLastChance(ctx, m, s.broker.Fail)
		s.mu.Lock()
		defer s.mu.Unlock()
		s.queueVerdict(m, verdict)
	})
}

// contextOf returns the context that ends when the messages of a class may no longer begin. It needs s.mu.
func (s *Stream[M]) contextOf(c class) context.Context {
	if c.last {
		return s.lastChanceContext()
	}
	return s.running
}

// lastChanceContext returns the context that ends when a message on its last delivery may no
// longer begin. Most streams never need that context, so the first call makes it. It needs s.mu.
func (s *Stream[M]) lastChanceContext() context.Context {
	if s.lastCtx == nil {
		var cancel context.CancelFunc
		s.lastCtx, cancel = context.WithCancel(s.open)
		s.goroutines.Go(func() {
			defer cancel()
			s.awaitLastChance()
		})
	}
	return s.lastCtx
}

// awaitLastChance returns lastChance after shutdown. With no DeadLetter a last delivery is then lost,
// so the wait is repeated as long as handlers have run during it: the message may merely be waiting for a slot.
func (s *Stream[M]) awaitLastChance() {
	<-s.running.Done()
	c := s.consumer
	for {
		endedBefore := c.runsEnded.Load()
		isOpen := pause.Sleep(s.open, lastChance)
		handlersHaveRun := c.runsBegun.Load() > endedBefore
		if !isOpen || c.config.DeadLetter != nil || !handlersHaveRun {
			return
		}
	}
}

// afterLastChance makes a dead letter of a message on its last delivery that a shutdown has kept from running.
func (c *Consumer[M]) afterLastChance(ctx context.Context, m *message[M], fail func(error)) Verdict {
	c.observer.Refused(ctx, report.LastDelivery, errStopped)
	if c.config.DeadLetter == nil {
		return c.loseLastDelivery(ctx, m, fail)
	}
	isSafe := c.deadLetter(ctx, m, errStopped, fail)
	if !isSafe {
		return c.loseLastDelivery(ctx, m, fail)
	}
	c.logOf(m).ErrorContext(ctx, "dedup: shutdown came during a message's last delivery", "dead_letter", true)
	return Verdict{Action: DeadLettered}
}

// loseLastDelivery reports a message that goes back to a broker which will not deliver it again.
func (c *Consumer[M]) loseLastDelivery(ctx context.Context, m *message[M], fail func(error)) Verdict {
	c.logOf(m).ErrorContext(ctx, "dedup: shutdown came during a message's last delivery", "dead_letter", false)
	fail(ErrLastDelivery)
	return Verdict{Action: Redeliver}
}
