package lease

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/dispatch"
)

const (
	minPause = 10 * time.Millisecond
	maxPause = 500 * time.Millisecond
)

var errNoRecord = errors.New("the store broke its contract: Create left no record")

// An Attempt makes the store calls of one try. They are new work, which may be refused under load.
type Attempt struct {
	ctx    context.Context
	client *Client
	terms  dispatch.Terms
	// postponed sums [dispatch.Reply.Postponed] over the calls of this try. It is nil unless they are bulk writes.
	postponed *time.Duration
}

// Begun returns an attempt whose calls are not refused, because they finish what an earlier one began.
func (a Attempt) Begun() Attempt { return a.dueBy(a.terms.Deadline) }

func (a Attempt) dueBy(due time.Time) Attempt {
	a.terms.Priority, a.terms.Due = dispatch.Begun, due
	return a
}

// Do makes one call.
func (a Attempt) Do(op dispatch.Op) dispatch.Reply {
	reply := a.client.queue.Do(a.ctx, op, a.currentTerms())
	if a.postponed != nil {
		*a.postponed += reply.Postponed
	}
	a.checkReply(op.Kind, &reply)
	return reply
}

func (a Attempt) currentTerms() dispatch.Terms {
	if a.postponed == nil {
		return a.terms
	}
	return a.terms.Postponed(*a.postponed)
}

// doAll makes calls on distinct keys at once.
func (a Attempt) doAll(ops []dispatch.Op) []dispatch.Reply {
	replies := a.client.queue.DoAll(a.ctx, ops, a.terms)
	for i := range replies {
		a.checkReply(ops[i].Kind, &replies[i])
	}
	return replies
}

// checkReply fails a Create that left no record. Nobody has won then, and nothing would keep a duplicate out.
// It also says which store has failed.
func (a Attempt) checkReply(kind dispatch.Kind, reply *dispatch.Reply) {
	if kind == dispatch.Create && reply.Err == nil && reply.Current == nil {
		reply.Err = errNoRecord
	}
	if reply.Err != nil && a.client.isPrevious {
		reply.Err = fmt.Errorf("the previous store: %w", reply.Err)
	}
}

// Retry repeats try until it succeeds or the timeout is over. It returns nil, the
// error of ctx, or an ErrUnavailable. try returns only the store's failures, and
// must be safe to repeat while an earlier attempt is still on its way (invariant 1).
func (c *Client) Retry(ctx context.Context, try func(Attempt) error) error {
	return c.newAttempt(ctx, c.patience()).retry(try)
}

// retryWrite is Retry for a try that sends op. If that is a bulk write, its wait for the link does not count against the timeout.
func (c *Client) retryWrite(ctx context.Context, op *dispatch.Op, try func(Attempt) error) error {
	a := c.newAttempt(ctx, c.patience())
	if op.IsBulk() {
		a.postponed = new(time.Duration)
	}
	return a.retry(try)
}

// patience is how long a call that has been sent may go unanswered before it is sent
// again, in case its connection has gone silent.
func (c *Client) patience() time.Duration { return c.config.Timeout / 3 }

// patienceFor is shorter where a lease of ttl would not outlast a second try.
func (c *Client) patienceFor(ttl time.Duration) time.Duration {
	return min(c.patience(), renewalInterval(ttl))
}

// retry loses patience only once. If the store is merely slow, the next attempt has all the time that is left.
func (a Attempt) retry(try func(Attempt) error) error {
	ctx, c := a.ctx, a.client
	pauses := backoff{limit: maxPause}
	var cause error
	for ctx.Err() == nil && c.life.alive.Err() == nil {
		err := try(a)
		if err == nil {
			return nil
		}
		if a.postponed != nil {
			a.terms = a.currentTerms()
			*a.postponed = 0
		}
		timedOut := errors.Is(err, dispatch.ErrTimedOut)
		// An earlier refusal says more than a deadline does, also one that was too near for another try.
		ranOutOfTime := timedOut || errors.Is(err, dispatch.ErrTooLate) && !errors.Is(cause, dispatch.ErrTimedOut)
		if !ranOutOfTime || cause == nil {
			cause = err
		}
		pause := pauses.next()
		if ctx.Err() == nil && c.life.alive.Err() == nil && (isFinal(err) || pause >= time.Until(a.terms.Deadline)) {
			return Unavailable(cause)
		}
		sleep(ctx, pause)
		if a.terms.Asked = time.Now(); timedOut {
			a.terms.Patience = a.terms.Deadline.Sub(a.terms.Asked)
		}
	}
	if ctx.Err() == nil || context.Cause(ctx) == errClosed { //nolint:errorlint // only Close gives this very value
		return errClosed
	}
	return ctx.Err()
}

func (c *Client) newAttempt(ctx context.Context, patience time.Duration) Attempt {
	now := time.Now()
	return Attempt{ctx: ctx, client: c, terms: dispatch.Terms{Asked: now, Deadline: now.Add(c.config.Timeout), Patience: patience}}
}

// Get reads a key.
func (c *Client) Get(ctx context.Context, key string) (current []byte, err error) {
	err = c.Retry(ctx, func(a Attempt) error {
		reply := a.Do(dispatch.Op{Kind: dispatch.Get, Key: key})
		current = reply.Current
		return reply.Err
	})
	return current, err
}

// Send repeats a call until the store answers. With an error, sent reports whether it may have reached the store.
func (c *Client) Send(ctx context.Context, op dispatch.Op, priority dispatch.Priority) (current []byte, sent bool, err error) {
	err = c.retryWrite(ctx, &op, func(a Attempt) error {
		if sent || priority == dispatch.Begun {
			a = a.Begun() // once a write has gone out, only an answer tells what it did
		}
		reply := a.Do(op)
		current, sent = reply.Current, sent || !reply.SentAt.IsZero()
		return reply.Err
	})
	return current, sent, err
}

// isFinal reports whether another try cannot help. After a refusal for overload it would do harm.
func isFinal(err error) bool {
	return errors.Is(err, backend.ErrFull) || errors.Is(err, backend.ErrClosed) || errors.Is(err, backend.ErrInvalid) ||
		errors.Is(err, dispatch.ErrOverloaded)
}

// A backoff yields pauses that double up to a limit, with jitter.
type backoff struct{ last, limit time.Duration }

// next draws its jitter from the clock, so that a run on a simulated clock can be repeated.
func (b *backoff) next() time.Duration {
	b.last = min(max(2*b.last, minPause), b.limit)
	jitter := rand.NewPCG(uint64(time.Now().UnixNano()), uint64(b.last)).Uint64()
	return b.last/2 + time.Duration(jitter%uint64(b.last/2+1))
}

// sleep reports false if ctx has ended.
func sleep(ctx context.Context, d time.Duration) bool {
	// A timer that is due at once is needless, and two of those can crash Go's race detector under testing/synctest.
	if d <= 0 {
		return ctx.Err() == nil
	}
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
