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

// MaxResult is the size in bytes of the largest result that [Do] stores, once encoded.
const MaxResult = codec.MaxResult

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
	// Accepted means that a [Task] is stored with this input, and that [Task.Resume] takes the place of a retry. Only [Task.Do] sets it.
	Accepted bool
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

var doOptions = []call.OptionName{
	call.Retention, call.Lease, call.MaxRun, call.Wait, call.Fingerprint, call.Resumable, call.Host, call.Private, call.Detail, call.Keep,
}

func (g *Guard) do(ctx context.Context, key string, j *job, opts []CallOption) error {
	start := g.observationStart()
	err := errPanicked // The observers are told this unless the call returns.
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
		settings, err := g.callSettings("Do or Once", g.config.Lease, opts, doOptions...)
		if err != nil {
			return err
		}
		j.keys = g.config.keys
		j.place = seal.Place{Key: g.storedKey(record.KindDo, key)}
		j.callKey = key
		j.isPrivate = settings.Private
		if settings.Result != nil && j.encode == nil {
			j.keep(settings.Result)
		}
		return g.runOrReplay(ctx, j, settings)
	})
	return err
}

// runOrReplay claims the job's key. It runs the job if it wins, and otherwise answers from the record in the way.
func (g *Guard) runOrReplay(ctx context.Context, j *job, s call.Settings) error {
	var waitUntil time.Time
	if s.Wait > 0 {
		waitUntil = time.Now().Add(s.Wait)
	}
	claim := g.client.Claim(ctx, j.place.Key, leaseTerms(s))
	if claim.Err != nil {
		return claim.Err
	}
	if claim.Lease != nil {
		return g.execute(ctx, j, s, claim.Lease)
	}

	answer := g.answerDuplicate(ctx, j, s, claim.Other)
	if !isStillRunning(answer) || s.Wait == 0 {
		return answer
	}
	won, err := g.client.Wait(ctx, j.place.Key, leaseTerms(s), time.Until(waitUntil), func(standing []byte) bool {
		if standing == nil {
			return false
		}
		answer = g.answerDuplicate(ctx, j, s, standing)
		return !isStillRunning(answer)
	})
	if err != nil {
		return err
	}
	if won != nil {
		return g.execute(ctx, j, s, won)
	}
	return answer
}

// answerDuplicate returns what a call gets that has found the record standing. A result goes into the job.
func (g *Guard) answerDuplicate(ctx context.Context, j *job, s call.Settings, standing []byte) error {
	r, err := record.DecodeWork(standing)
	if err != nil {
		return err
	}
	isSameRequest := r.Fingerprint.Matches(s.Fingerprint)
	switch {
	case !isSameRequest && r.Tag == record.Claim && s.Resumable:
		return g.answerOtherClaim(ctx, j.place.Key, r, s.Fingerprint)
	case !isSameRequest:
		return ErrMismatch
	case r.Tag == record.Claim:
		return ErrInFlight
	default:
		return j.replay(r.Tag, r.Result)
	}
}

// isStillRunning reports whether answerDuplicate has found a claim, whose end a caller may wait for.
func isStillRunning(answer error) bool {
	return answer == ErrInFlight //nolint:errorlint // a codec's error may wrap anything, ErrInFlight too
}

// execute runs the job under l, and then records its outcome or frees the key.
func (g *Guard) execute(ctx context.Context, j *job, s call.Settings, l *lease.Lease) (err error) {
	running := &call.Call{Namespace: g.config.Namespace, Key: j.callKey, Fingerprint: s.Fingerprint.Content()}
	kept, keeper := l.Keep(ctx)
	defer keeper.Stop()
	work := keptWork(ctx, l, keeper).Begin(running)
	work.Detailer = cmp.Or(s.Detailer, work.Detailer)
	workCtx := work.Under(kept)

	var steps *steps // nil unless the call is Resumable
	// This also runs after a panic or Goexit, which leave err nil.
	defer func() {
		switch {
		case j.finished:
		case running.IsUnknown():
			keeper.Finish()
			g.recordUnknown(ctx, l, s.Retention)
		default:
			if err != nil && steps != nil {
				steps.removeIfUnused(ctx)
			}
			g.releaseFailed(ctx, l)
		}
	}()

	var onRecorded func(context.Context)
	if s.Resumable {
		steps, err = g.openSteps(workCtx, l, s)
		if err == nil {
			// The process may have been paused, and have found no journal only because a successor has finished.
			err = l.Err()
		}
		if err != nil {
			return notBegun(workCtx, err)
		}
		if s.KeepsOverdue {
			steps.refreshWith(keeper, s.MaxRun)
		}
		running.Steps = steps
		onRecorded = func(ctx context.Context) {
			keeper.Stop() // This cancels a refresh of the journal, which the removal would wait for.
			steps.remove(ctx)
		}
	}
	if err := g.client.Err(); err != nil {
		return err
	}
	err = j.perform(workCtx)
	if !j.finished {
		return err
	}
	keeper.Finish()

	tag, result, resultErr := j.outcome()
	storeErr := l.Record(ctx, tag, result, s.Retention, onRecorded)
	// A key that is not marked as done is worse than a result that is left out, so that error comes first.
	j.recordErr = cmp.Or(storeErr, resultErr)
	if j.recordErr != nil {
		g.config.logger.ErrorContext(ctx, logUnrecorded, "key", l.Key(), "error", j.recordErr)
	}
	return err
}

// keptWork returns the work of ctx, with keeper as the innermost one. l is its lease, or nil for a batch.
func keptWork(ctx context.Context, l *lease.Lease, keeper *lease.Keeper) call.Work {
	work := call.WorkOf(ctx)
	work.Lease = l
	work.GivenUpAt = keeper.GivesUpAt()
	return work
}

// A single call and a batch log these in the same words.
const (
	logUnrecorded = "dedup: work succeeded, but its result is not known to be stored in full"
	logUnreleased = "dedup: the key of failed work stays blocked until the store is back or its lease is over"
)

// releaseFailed frees the key of work that has failed, also if its caller has hung up.
func (g *Guard) releaseFailed(ctx context.Context, l *lease.Lease) {
	if err := l.Release(context.WithoutCancel(ctx)); err != nil {
		g.config.logger.WarnContext(ctx, logUnreleased, "key", l.Key(), "error", err)
	}
}

// recordUnknown keeps the key of work that was cut short, so that no duplicate repeats its effect.
func (g *Guard) recordUnknown(ctx context.Context, l *lease.Lease, retention time.Duration) {
	log := g.config.logger
	log.WarnContext(ctx, "dedup: work was cut short and may have had its effect, so its key stays taken", "key", l.Key())
	if err := l.Record(ctx, record.Unknown, nil, retention, nil); err != nil {
		log.ErrorContext(ctx, "dedup: that work was cut short is not known to be stored; a duplicate may run it again", "key", l.Key(), "error", err)
	}
}
