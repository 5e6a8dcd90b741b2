package lease

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/dispatch"
	"github.com/dedup/dedup/internal/record"
)

var errSuperseded = fmt.Errorf("%w: another call has taken the key", ErrLost)

// Record replaces the claim with a record of the given tag, and ends the lease. If the store is
// unavailable for a whole timeout, Record says so and goes on trying in the background (invariant 7).
// It takes only the values of ctx: work that is done is recorded, whether or not its caller still waits.
//
// afterwards, unless it is nil, runs once the record stands.
func (l *Lease) Record(ctx context.Context, tag record.Tag, result []byte, retention time.Duration, afterwards func(context.Context)) error {
	done := l.recordOf(tag, result)
	if l.previous == nil {
		return l.record(ctx, done, retention, afterwards)
	}
	afterwards = onSecondCall(afterwards)
	err := l.record(ctx, done, retention, afterwards)
	if errors.Is(err, errSuperseded) {
		_ = l.previous.release(context.WithoutCancel(ctx)) // which goes on in the background if it fails
		return err
	}
	// If the new store is down, a record in the previous one still spares a second run (invariant 11).
	return cmp.Or(err, l.previous.record(ctx, done, retention, afterwards))
}

func onSecondCall(fn func(context.Context)) func(context.Context) {
	var called atomic.Bool
	return func(ctx context.Context) {
		if called.Swap(true) && fn != nil {
			fn(ctx)
		}
	}
}

func (l *Lease) record(ctx context.Context, done []byte, retention time.Duration, afterwards func(context.Context)) error {
	err := l.recordNowOrLater(ctx, done, retention, afterwards)
	if err == nil && afterwards != nil {
		afterwards(ctx)
	}
	return err
}

func (l *Lease) recordNowOrLater(ctx context.Context, done []byte, retention time.Duration, afterwards func(context.Context)) error {
	c, start := l.client, time.Now()
	defer c.watches.poke(l.key)
	defer l.stopKeepers()
	err := l.tryRecord(context.WithoutCancel(ctx), done, retention)
	if mayPass(err) && c.life.alive.Err() == nil {
		l.recordLater(ctx, start, err, done, retention, afterwards)
	}
	return err
}

func (l *Lease) recordOf(tag record.Tag, result []byte) []byte {
	return record.Work{Tag: tag, Owner: l.owner, Fingerprint: l.terms.Fingerprint, Result: result}.Encode()
}

// mayPass reports whether a record could succeed later. One that never can would only fill the backlog.
func mayPass(err error) bool {
	return errors.Is(err, ErrUnavailable) && !errors.Is(err, backend.ErrInvalid) && !errors.Is(err, backend.ErrClosed)
}

func (l *Lease) recordLater(ctx context.Context, start time.Time, err error, done []byte, retention time.Duration, afterwards func(context.Context)) {
	c := l.client
	c.backlog.add(err)
	c.life.carryOn(ctx, func(ctx context.Context) {
		defer c.backlog.done()
		for mayPass(err) && time.Since(start) < min(retention, maxBacklogAge) && sleep(ctx, maxPause) {
			err = l.tryRecord(ctx, done, retention)
		}
		if err != nil {
			c.config.Logger.ErrorContext(ctx, "dedup: gave up on recording a result; a duplicate may run the work again", "key", l.key, "error", err)
		} else {
			c.config.Logger.InfoContext(ctx, "dedup: recorded a result late", "key", l.key)
		}
		c.config.OnLateRecord(ctx, start, err)
		if err == nil && afterwards != nil {
			afterwards(ctx)
		}
	})
}

func (l *Lease) tryRecord(ctx context.Context, done []byte, retention time.Duration) error {
	var reply dispatch.Reply
	swap := l.recording(done, retention)
	create := dispatch.Op{Kind: dispatch.Create, Key: l.key, Value: done, TTL: retention}
	err := l.client.retryWrite(ctx, &swap, func(a Attempt) error {
		a = a.dueBy(l.safeUntil())
		if reply.Err != nil {
			swap.Old = l.standing() // it may have been renewed since the last try
		}
		op := swap
		if swap.IsBulk() && l.left() <= 0 {
			op = create // the claim is probably gone, and a Swap would carry all those bytes in vain
		}
		for {
			reply = a.Do(op)
			if reply.Err == nil && reply.Current == nil {
				// The claim has lapsed, but the result still spares a second run.
				reply = a.Do(create)
			}
			// If another claim of ours stands, a renewal or a stray got there first.
			if reply.Err != nil || !l.adopt(reply.Current) {
				return reply.Err
			}
			op = swap
			op.Old = l.standing()
		}
	})
	if err == nil && !bytes.Equal(reply.Current, done) {
		return errSuperseded
	}
	return err
}
