package dedup

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/attempt"
)

const (
	minPause = 10 * time.Millisecond
	maxPause = 500 * time.Millisecond
)

// retry repeats try until it succeeds or the timeout is over. It returns nil, the
// error of ctx, or an ErrUnavailable. try returns only the store's failures, and
// must be safe to repeat while an earlier attempt is still on its way.
//
// An attempt is cut off after patience, in case its connection has gone silent.
// That happens once: if the store is merely slow, the next has all the time left.
func (g *Guard) retry(ctx context.Context, patience time.Duration, try func(context.Context) error) error {
	now := time.Now()
	deadline := now.Add(g.config.timeout)
	pauses := backoff{limit: maxPause}
	var cause error
	for ; ctx.Err() == nil && g.life.alive.Err() == nil; now = time.Now() {
		cutoff := now.Add(patience)
		if cutoff.After(deadline) {
			cutoff = deadline
		}
		limited := attempt.New(ctx, cutoff)
		err := try(limited)
		limited.Release()
		if err == nil {
			return nil
		}
		if time.Now().Before(cutoff) {
			cause = err
		} else {
			patience = g.config.timeout
			if cause == nil { // an earlier refusal says more than a deadline does
				cause = fmt.Errorf("no answer in time: %w", err)
			}
		}
		pause := pauses.next()
		if ctx.Err() == nil && (permanent(err) || pause >= time.Until(deadline)) {
			return unavailable(cause)
		}
		sleep(ctx, pause)
	}
	if ctx.Err() == nil || context.Cause(ctx) == errClosed { //nolint:errorlint // only Close gives this very value
		return errClosed
	}
	return ctx.Err()
}

// roundTrip is retry for a single store call.
func (g *Guard) roundTrip(ctx context.Context, call func(context.Context) ([]byte, error)) (current []byte, err error) {
	err = g.retry(ctx, g.patience(), func(ctx context.Context) (err error) {
		current, err = call(ctx)
		return err
	})
	return current, err
}

func (g *Guard) get(ctx context.Context, storedKey string) ([]byte, error) {
	return g.roundTrip(ctx, func(ctx context.Context) ([]byte, error) { return g.store.Get(ctx, storedKey) })
}

func (g *Guard) patience() time.Duration { return g.config.timeout / 3 }

func permanent(err error) bool {
	return errors.Is(err, backend.ErrFull) || errors.Is(err, backend.ErrClosed) || errors.Is(err, backend.ErrInvalid)
}

// A backoff yields pauses that double up to a limit, with jitter.
type backoff struct{ last, limit time.Duration }

func (b *backoff) next() time.Duration {
	b.last = min(max(2*b.last, minPause), b.limit)
	return b.last/2 + rand.N(b.last/2+1)
}

// sleep reports false if ctx has ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
