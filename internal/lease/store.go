package lease

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/dispatch"
	"github.com/dedup/dedup/internal/patch"
	"github.com/dedup/dedup/internal/pause"
)

const (
	minPause = 10 * time.Millisecond
	maxPause = 500 * time.Millisecond
)

func backoffUpTo(limit time.Duration) pause.Backoff {
	return pause.Backoff{First: minPause, Limit: limit, Repeatable: true}
}

var errNoRecord = errors.New("the store broke its contract: Create left no record")

// A Store makes a client's calls to one backend.Store, through its queue and with retries.
type Store struct {
	client     *Client
	queue      *dispatch.Queue
	lister     backend.Lister // nil if the store is none
	ownsQueue  bool
	isPrevious bool // it is the store that a move is leaving
	backlog    backlog
}

func (c *Client) addStore(store backend.Store) *Store {
	s := &Store{client: c}
	s.queue, s.ownsQueue = dispatch.QueueOf(store)
	s.lister, _ = store.(backend.Lister)
	c.stores = append(c.stores, s)
	return s
}

// WantsPatch is [dispatch.Queue.WantsPatch].
func (s *Store) WantsPatch(oldSize int) bool { return s.queue.WantsPatch(oldSize) }

// Patch is [dispatch.Queue.Patch].
func (s *Store) Patch(key string, from, to patch.Pieces) dispatch.Op {
	return s.queue.Patch(key, from, to)
}

// Get reads a key.
func (s *Store) Get(ctx context.Context, key string) (current []byte, err error) {
	err = s.Retry(ctx, func(a Attempt) error {
		reply := a.Do(dispatch.Op{Kind: dispatch.Get, Key: key})
		current = reply.Current
		return reply.Err
	})
	return current, err
}

// Send repeats a call until the store answers. With an error, sent reports whether the call may have reached the store.
func (s *Store) Send(ctx context.Context, op dispatch.Op, priority dispatch.Priority) (current []byte, sent bool, err error) {
	err = s.retryWrite(ctx, &op, func(a Attempt) error {
		// Once a write has gone out it must not be refused, since only an answer tells what it did.
		if sent || priority == dispatch.Begun {
			a = a.Begun()
		}
		reply := a.Do(op)
		current = reply.Current
		sent = sent || !reply.SentAt.IsZero()
		return reply.Err
	})
	return current, sent, err
}

// Continue is Send for a call that belongs to work which has begun, and so is never refused under load.
func (s *Store) Continue(ctx context.Context, op dispatch.Op) (current []byte, err error) {
	current, _, err = s.Send(ctx, op, dispatch.Begun)
	return current, err
}

// Retry repeats try until it succeeds or the timeout is over. It returns nil, the
// error of ctx, or an ErrUnavailable. try returns only the store's failures, and
// must be safe to repeat while an earlier attempt is still on its way (invariant 1).
func (s *Store) Retry(ctx context.Context, try func(Attempt) error) error {
	return s.newAttempt(ctx, s.resendAfter()).retry(try)
}

// retryWrite is Retry for a try that sends op. If op is a bulk write, its wait for the link does not count against the timeout.
func (s *Store) retryWrite(ctx context.Context, op *dispatch.Op, try func(Attempt) error) error {
	a := s.newAttempt(ctx, s.resendAfter())
	if op.IsBulk() {
		a.postponed = new(time.Duration)
	}
	return a.retry(try)
}

// resendAfter is how long a call that has been sent may go unanswered before it is sent
// again, in case its connection has gone silent.
func (s *Store) resendAfter() time.Duration { return s.client.config.Timeout / 3 }

// resendWithin is resendAfter, or less where a lease of ttl would not outlast a second try.
func (s *Store) resendWithin(ttl time.Duration) time.Duration {
	return min(s.resendAfter(), renewalInterval(ttl))
}

// An Attempt makes the store calls of one try. They count as new work, which may be refused under load.
type Attempt struct {
	ctx   context.Context
	store *Store
	terms dispatch.Terms
	// postponed sums [dispatch.Reply.Postponed] over the calls of this try. It is nil unless they are bulk writes.
	postponed *time.Duration
}

func (s *Store) newAttempt(ctx context.Context, resendAfter time.Duration) Attempt {
	now := time.Now()
	terms := dispatch.Terms{Asked: now, Deadline: now.Add(s.client.config.Timeout), TryTimeout: resendAfter}
	return Attempt{ctx: ctx, store: s, terms: terms}
}

// Begun returns an attempt whose calls are not refused, because they finish what an earlier call began.
func (a Attempt) Begun() Attempt { return a.dueBy(a.terms.Deadline) }

// dueBy is Begun for calls that must be applied by a certain time. The queue sends the most urgent first.
func (a Attempt) dueBy(due time.Time) Attempt {
	a.terms.Priority = dispatch.Begun
	a.terms.Due = due
	return a
}

// Do makes one call.
func (a Attempt) Do(op dispatch.Op) dispatch.Reply {
	reply := a.store.queue.Do(a.ctx, op, a.currentTerms())
	if a.postponed != nil {
		*a.postponed += reply.Postponed
	}
	reply.Err = a.failureOf(op.Kind, &reply)
	return reply
}

// GetAll reads distinct keys at once, in one round trip where they are on one server. The store may read them in any order.
func (a Attempt) GetAll(keys ...string) (values [][]byte, err error) {
	values = make([][]byte, len(keys))
	get := func(i int) dispatch.Op { return dispatch.Op{Kind: dispatch.Get, Key: keys[i]} }
	a.doEach(len(keys), get, func(i int, reply dispatch.Reply) {
		values[i] = reply.Current
		err = cmp.Or(err, reply.Err)
	})
	return values, err
}

// doEach makes count calls on distinct keys, all at once, and then hands over each reply.
func (a Attempt) doEach(count int, opOf func(i int) dispatch.Op, onReply func(i int, reply dispatch.Reply)) {
	if count == 1 { // This spares a lone caller the slices, and lets the queue send on the caller's goroutine.
		onReply(0, a.Do(opOf(0)))
		return
	}
	ops := make([]dispatch.Op, count)
	for i := range ops {
		ops[i] = opOf(i)
	}
	for i, reply := range a.store.queue.DoAll(a.ctx, ops, a.terms) {
		reply.Err = a.failureOf(ops[i].Kind, &reply)
		onReply(i, reply)
	}
}

func (a Attempt) currentTerms() dispatch.Terms {
	if a.postponed == nil {
		return a.terms
	}
	return a.terms.Postponed(*a.postponed)
}

// failureOf returns the error of a reply, which during a move says which store has failed.
// A Create that left no record fails too: nobody has won then, and nothing would keep a duplicate out.
func (a Attempt) failureOf(kind dispatch.Kind, reply *dispatch.Reply) error {
	err := reply.Err
	if kind == dispatch.Create && err == nil && reply.Current == nil {
		err = errNoRecord
	}
	return a.store.explain(err)
}

func (s *Store) explain(err error) error {
	if err != nil && s.isPrevious {
		return fmt.Errorf("the previous store: %w", err)
	}
	return err
}

// retry is [Store.Retry] under the attempt's own terms.
func (a Attempt) retry(try func(Attempt) error) error {
	life := a.store.client.life
	isWanted := func() bool { return a.ctx.Err() == nil && !life.isAborted() }
	backoff := backoffUpTo(maxPause)
	var cause error
	for isWanted() {
		err := try(a)
		if err == nil {
			return nil
		}
		if a.postponed != nil {
			a.terms = a.currentTerms()
			*a.postponed = 0
		}
		cause = moreTelling(cause, err)
		wait := backoff.Next()
		if isWanted() && (stopsRetries(err) || wait >= time.Until(a.terms.Deadline)) {
			return Unavailable(cause)
		}
		pause.Sleep(a.ctx, wait)
		a.terms.Asked = time.Now()
		// An unanswered call is sent again only once. If the store is merely slow, the second call has all the time that is left.
		if errors.Is(err, dispatch.ErrTimedOut) {
			a.terms.TryTimeout = a.terms.Deadline.Sub(a.terms.Asked)
		}
	}
	if a.ctx.Err() == nil || context.Cause(a.ctx) == errClosed { //nolint:errorlint // only Close gives this very value
		return errClosed
	}
	return a.ctx.Err()
}

// moreTelling picks the failure to report. That time ran out says less than an earlier failure does, such as a refused connection.
func moreTelling(earlier, latest error) error {
	ranOutOfTime := errors.Is(latest, dispatch.ErrTimedOut) ||
		errors.Is(latest, dispatch.ErrTooLate) && !errors.Is(earlier, dispatch.ErrTimedOut)
	if ranOutOfTime && earlier != nil {
		return earlier
	}
	return latest
}

// stopsRetries reports whether a call that has failed with err should not be sent again at once.
// It would fail in the same way, or after a refusal for overload it would add to the load.
func stopsRetries(err error) bool {
	return errors.Is(err, backend.ErrFull) || errors.Is(err, backend.ErrClosed) || errors.Is(err, backend.ErrInvalid) ||
		errors.Is(err, dispatch.ErrOverloaded)
}
