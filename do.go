package dedup

import (
	"cmp"
	"context"
	"time"

	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/internal/codec"
	"github.com/dedup/dedup/internal/lease"
	"github.com/dedup/dedup/internal/record"
	"github.com/dedup/dedup/internal/seal"
)

// A Result is what [Do] has to say besides its error.
type Result[T any] struct {
	Value T
	// Ran means that this call ran fn. An error from Do is then fn's own,
	// whatever it wraps.
	Ran bool
	// Replayed means that Value, or the [FinalError] from Do, is an earlier call's.
	Replayed bool
	// RecordErr means that fn finished, but its outcome is not known to be stored
	// in full. If it is an [ErrNoResult], the key is marked as done all the same.
	// Otherwise a duplicate may run fn again.
	RecordErr error
}

// Do runs fn once for key, and gives every duplicate the first result for as
// long as the retention lasts. It accepts [Retention], [Lease], [MaxRun], [Wait],
// [Fingerprint] and [Resumable].
//
// A duplicate that comes while fn runs gets [ErrInFlight]. If fn fails or panics,
// nothing is recorded, and the next call runs it again. Once fn has succeeded, Do
// returns a nil error whatever the store does, because an error invites a retry.
// To record an error and replay it, as with a declined card, mark it as [Final].
//
// fn's context ends with ctx. It also ends, with the cause [ErrLeaseLost], before
// the key can pass to someone else. If the process dies after fn's effect and
// before the record, fn runs again when the lease is over. For work with
// effects elsewhere, see [StepKey] and [Step].
//
// Do not call Do inside a transaction that may roll back: the record would stay.
// Begin and commit inside fn.
//
// With the default codec, encoding/json, a duplicate gets an equal value or [ErrNoResult].
// If a replay would lose a part, such as an unexported field that holds something, the
// first caller gets its value, and a RecordErr that names the part. A replay does have zero
// in fields that are shadowed or tagged `json:"-"`, what a type's own marshaler keeps, and
// JSON's own types in an `any`, such as float64 for an int. A struct of which no field would
// be kept is an [ErrInvalid], and fn does not run. You may add or drop a field of T
// while results are stored. To rename one makes them ErrNoResult, and so does what looks the same:
// to drop one and add another, or to drop one beside an empty omitempty field that could hold its value.
func Do[T any](ctx context.Context, g *Guard, key string, fn func(context.Context) (T, error), opts ...CallOption) (Result[T], error) {
	var value T
	j := job{
		typeErr: codec.CheckType[T](g.config.codec),
		encode:  func() ([]byte, error) { return codec.Encode(g.config.codec, &value) },
		decode: func(data []byte) (err error) {
			value, err = codec.Decode[T](g.config.codec, data)
			return err
		},
	}
	if fn != nil {
		j.run = func(ctx context.Context) (err error) {
			value, err = fn(ctx)
			return err
		}
	}
	err := g.do(ctx, key, &j, opts)
	return Result[T]{Value: value, Ran: j.ran, Replayed: j.replayed, RecordErr: j.recordErr}, err
}

// Once is [Do] for work without a result. ran reports whether this call ran fn,
// so false with a nil error means that the work was done before. Trouble with
// the record goes to the log and the observer.
func (g *Guard) Once(ctx context.Context, key string, fn func(context.Context) error, opts ...CallOption) (ran bool, err error) {
	j := job{run: fn}
	err = g.do(ctx, key, &j, opts)
	return j.ran, err
}

// RollsBack returns false: a Guard cannot undo work that fails. Package mq asks this of a Guard,
// an inbox, or your wrapper of either.
func (g *Guard) RollsBack() bool { return false }

func (g *Guard) do(ctx context.Context, key string, j *job, opts []CallOption) error {
	start, err := g.observationStart(), errPanicked
	defer func() { g.observeJob(ctx, OpDo, j, start, err) }()
	err = g.client.Admit(func() error {
		if err := checkKey("key", key); err != nil {
			return err
		}
		if j.run == nil {
			return invalid("the function is nil")
		}
		if j.typeErr != nil {
			return invalid("%v", j.typeErr)
		}
		s, err := g.callSettings("Do or Once", g.config.Lease, opts, call.Retention, call.Lease, call.MaxRun, call.Wait, call.Fingerprint, call.Resumable, call.Host, call.Private)
		if err != nil {
			return err
		}
		return g.runOrReplay(ctx, key, j, s)
	})
	return err
}

func (g *Guard) runOrReplay(ctx context.Context, key string, j *job, s call.Settings) error {
	var waitUntil time.Time
	if s.Wait > 0 {
		waitUntil = time.Now().Add(s.Wait)
	}
	storedKey := g.storedKey(record.KindDo, key)
	j.keys, j.place = g.config.keys, seal.Place{Key: storedKey}
	j.callKey, j.private = key, s.Private
	l, other, err := g.client.Claim(ctx, storedKey, leaseTerms(s))
	if other != nil {
		var answer error
		isAnswer := func(standing []byte) bool {
			answer = g.answerDuplicate(ctx, key, j, s, standing)
			return answer != ErrInFlight //nolint:errorlint // a codec's error may wrap anything
		}
		if !isAnswer(other) && s.Wait > 0 {
			l, err = g.client.Wait(ctx, storedKey, leaseTerms(s), time.Until(waitUntil), isAnswer)
		}
		if l == nil && err == nil {
			return answer
		}
	}
	if err != nil {
		return err
	}
	return g.execute(ctx, key, j, s, l)
}

// answerDuplicate takes the record that stands. It returns ErrInFlight itself while that is a claim.
func (g *Guard) answerDuplicate(ctx context.Context, key string, j *job, s call.Settings, standing []byte) error {
	r, err := record.DecodeWork(standing)
	switch {
	case err != nil:
		return err
	case !r.Fingerprint.Matches(s.Fingerprint) && r.Tag == record.Claim && s.Resumable:
		return g.judgeClaim(ctx, key, r, s.Fingerprint)
	case !r.Fingerprint.Matches(s.Fingerprint):
		return ErrMismatch
	case r.Tag == record.Claim:
		return ErrInFlight
	default:
		return j.replay(r.Tag, r.Result)
	}
}

// execute runs the work under l, and then records it or frees the key.
func (g *Guard) execute(ctx context.Context, key string, j *job, s call.Settings, l *lease.Lease) (err error) {
	scope := &call.Scope{Context: ctx, Namespace: g.config.Namespace, Key: key, Fingerprint: s.Fingerprint.Content()}
	work, keeper := l.Keep(scope)
	defer keeper.Stop()
	defer func() { // also after a panic or Goexit, which leave err nil
		if j.finished {
			return
		}
		if scope.IsInDoubt() {
			keeper.Finish()
			g.recordUnknown(ctx, l, s.Retention)
			return
		}
		if err != nil && scope.Journal != nil {
			g.removeJournal(ctx, key, scope.Journal.RemoveIfUnused)
		}
		if err := l.Release(context.WithoutCancel(ctx)); err != nil {
			g.config.logger.WarnContext(ctx, "dedup: the key of failed work stays blocked until the store is back or its lease is over", "key", l.Key(), "error", err)
		}
	}()
	if s.Resumable {
		if work, err = g.openJournal(work, scope, l, s); err != nil {
			return err
		}
	}
	if err := g.client.Err(); err != nil {
		return err
	}
	if err = j.perform(work); !j.finished {
		return err
	}
	keeper.Finish()

	var afterwards func(context.Context)
	if s.Resumable {
		afterwards = func(ctx context.Context) { g.removeJournal(ctx, key, scope.Journal.Remove) }
	}
	tag, result, loss := j.outcome()
	// A key that is not marked as done is the graver trouble.
	if j.recordErr = cmp.Or(l.Record(ctx, tag, result, s.Retention, afterwards), loss); j.recordErr != nil {
		g.config.logger.ErrorContext(ctx, "dedup: work succeeded, but its result is not known to be stored in full", "key", l.Key(), "error", j.recordErr)
	}
	return err
}

// recordUnknown keeps the key of work that was cut short, so that no duplicate repeats its effect.
func (g *Guard) recordUnknown(ctx context.Context, l *lease.Lease, retention time.Duration) {
	g.config.logger.WarnContext(ctx, "dedup: work was cut short and may have had its effect, so its key stays taken", "key", l.Key())
	if err := l.Record(ctx, record.Unknown, nil, retention, nil); err != nil {
		g.config.logger.ErrorContext(ctx, "dedup: that work was cut short is not known to be stored; a duplicate may run it again", "key", l.Key(), "error", err)
	}
}
