package batch

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/dedup/dedup/internal/attempt"
)

// One timer does what would otherwise take one for each call and batch.
const (
	// stallAfter is when a batch stops holding up the queue. Its connection may have gone silent.
	stallAfter = 50 * time.Millisecond
	// minAlarm keeps a run of cutoffs from having the queue scanned all the time.
	minAlarm = time.Millisecond
)

// watch makes sure that the alarm rings by cutoff, and in time to notice a stall. It needs b.mu.
func (b *Batcher) watch(cutoff time.Time) {
	if !b.alarmAt.IsZero() && !cutoff.Before(b.alarmAt) {
		return
	}
	now := time.Now()
	wait := min(max(cutoff.Sub(now), minAlarm), stallAfter)
	if at := now.Add(wait); b.alarmAt.IsZero() || at.Before(b.alarmAt) {
		if b.alarmAt = at; b.alarm == nil {
			b.alarm = time.AfterFunc(wait, b.ring)
		} else {
			b.alarm.Reset(wait)
		}
	}
}

func (b *Batcher) ring() {
	b.mu.Lock()
	defer b.mu.Unlock()
	now := time.Now()
	b.alarmAt = time.Time{}
	b.failAll(func(c *Call) error {
		if !c.cutoff.After(now) {
			return context.DeadlineExceeded
		}
		b.watch(c.cutoff)
		return nil
	})
	for _, f := range b.flights {
		if !f.stalled && now.Sub(f.started) >= stallAfter {
			f.stalled = true
			b.senders--
		}
	}
	for f := b.launch(); f != nil; f = b.launch() {
		go b.work(b.open, f)
	}
}

// failAll fails each waiting call for which why gives a reason. It needs b.mu.
func (b *Batcher) failAll(why func(*Call) error) {
	b.held = 0
	b.queue = slices.DeleteFunc(b.queue, func(c *Call) bool {
		if c.hasLeft() {
			return true
		}
		err := why(c)
		if err != nil {
			c.done <- fmt.Errorf("%w: %w", attempt.ErrNotSent, err)
		}
		return err != nil
	})
	for _, f := range b.flights {
		for _, c := range f.calls {
			if c.settled {
				continue
			}
			if err := why(c); err != nil {
				b.settle(c)
				c.done <- err
			}
		}
	}
}
