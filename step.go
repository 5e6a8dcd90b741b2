package dedup

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"

	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/internal/codec"
	"github.com/dedup/dedup/internal/journal"
	"github.com/dedup/dedup/internal/record"
	"github.com/dedup/dedup/internal/seal"
)

// StepKey returns a key for one effect of the running call, to hand to a provider or an inbox.
// It has 32 characters of [A-Za-z0-9_-], is the same in every attempt, and differs between
// namespaces, calls and names. It does not ask the store. A name has 1 to 128 bytes.
//
// ctx must come from [Do], [Guard.Once], a [Task], an inbox, or an adapter that calls one of them; if they
// are nested, the innermost counts.
//
// A call whose key is used again, after [Guard.Forget] or the retention, gets its old step keys. So an inbox
// binds a key that is or contains one to the call's [Fingerprint], and gives another request [ErrMismatch].
// It learns of the call from its context, so pass it ctx or one that is derived from it.
// A task's step keys also depend on its input, so there another request has other keys.
func StepKey(ctx context.Context, name string) (string, error) {
	running := call.WorkOf(ctx).Call
	if running == nil {
		return "", invalid("StepKey needs a context from Do, Once, a task or an inbox")
	}
	if name == "" || len(name) > journal.MaxName {
		return "", invalid("a step's name has %d bytes, and must have 1 to %d", len(name), journal.MaxName)
	}
	key := stepKeyOf(running, name)
	running.AddStepKey(key)
	return key, nil
}

// stepKeyOf is part of the stored format, since providers and inboxes keep these keys.
func stepKeyOf(c *call.Call, name string) string {
	sum := sha256.Sum256([]byte(Key("step", c.Namespace, c.Key, name)))
	return base64.RawURLEncoding.EncodeToString(sum[:24])
}

// StepInfo is what a [Step] tells its function.
type StepInfo struct {
	// Key is the step's [StepKey].
	Key string
	// Interrupted means that the step was begun before and left no result, so its effect may have happened.
	Interrupted bool
}

// Step runs one part of a [Task] or a [Resumable] call, and stores its result. If an earlier attempt
// has finished the step of that name, Step returns that result without running fn.
//
// A step that was cut short, or whose fn returned an error other than a [Final] one, runs
// again as Interrupted. So its effect happens once only if the receiver honours Key, and at most
// once if fn does nothing when it is Interrupted. If fn knows that it has done nothing, it can say so with [NoEffect].
//
// fn runs only after the store has the step as begun. If the store fails, Step returns an
// [ErrUnavailable], or [ErrLeaseLost] if the key has passed on, beside [ErrUnknownOutcome] if fn has run.
// No later step of this attempt runs then.
//
// Steps may run concurrently, but not inside each other, and each needs a name of its own. A renamed
// step runs again. Code between steps runs in every attempt, so read the time and make random ids inside one.
//
// A call has at most 250 steps, whose encoded results share 480 KiB. They go through the codec
// as those of [Do] do. One that does not fit, or whose replay would differ,
// is returned and logged, and every later attempt gets [ErrNoResult] for it.
// A final error that does not fit leaves its step begun.
func Step[T any](ctx context.Context, name string, fn func(context.Context, StepInfo) (T, error)) (T, error) {
	var value T
	work := call.WorkOf(ctx)
	switch {
	case work.Call == nil || work.Call.Steps == nil:
		return value, invalid("Step needs the context of a task or of a call that is Resumable, and not that of a plain call or an inbox inside one")
	case work.InStep:
		return value, invalid("the step %.128q is inside another", name)
	case fn == nil:
		return value, invalid("the function is nil")
	}
	s := stepCall{steps: work.Call.Steps.(*steps), name: name}
	g := s.steps.guard
	if err := codec.CheckType[T](g.config.codec); err != nil {
		return value, invalid("the step %.128q: %v", name, err)
	}
	key, err := StepKey(ctx, name)
	if err != nil {
		return value, err
	}
	s.keys = g.config.keys
	s.place = seal.Place{Key: s.steps.storedKey, Step: name}
	s.encode = func() ([]byte, error) { return codec.Encode(g.config.codec, &value) }
	s.decode = func(data []byte) (err error) {
		value, err = codec.Decode[T](g.config.codec, data)
		return err
	}
	s.run = func(ctx context.Context) (err error) {
		work.InStep = true
		value, err = fn(work.Under(ctx), StepInfo{key, s.interrupted})
		return err
	}

	start := g.observationStart()
	err = errPanicked // The observers are told this unless the step returns.
	defer func() { g.observeJob(ctx, OpStep, &s.job, start, err) }()
	err = s.runOrReplay(ctx)
	return value, err
}

// A stepCall is one call of Step, without the type of its result.
type stepCall struct {
	job
	steps       *steps
	name        string
	interrupted bool
}

// runOrReplay copies a result on its way out of the journal. The caller may change a result of type
// []byte, and the journal may write its own copy again with a later step.
func (s *stepCall) runOrReplay(ctx context.Context) error {
	before, err := s.steps.Begin(ctx, s.name)
	if err != nil {
		return err
	}
	if before.IsFinished() {
		err = s.replay(before.Tag, bytes.Clone(before.Result))
		if errors.Is(err, ErrEncrypted) {
			return fmt.Errorf("%w of the step %q", err, s.name)
		}
		if errors.Is(err, ErrNoResult) {
			return fmt.Errorf("the step %q: %w", s.name, err)
		}
		return err
	}

	s.interrupted = before.Tag == record.Begun
	isUndone := false
	// This also runs after a panic or Goexit.
	defer func() {
		if !s.finished && !isUndone {
			s.steps.Fail(s.name)
		}
	}()
	err = s.perform(ctx)
	isUndone = !s.finished && !s.interrupted && hadNoEffect(err)
	err = endNoEffect(err)
	if isUndone {
		if storeErr := s.steps.Undo(ctx, s.name); storeErr != nil {
			return unknownOutcome(storeErr)
		}
	}
	if !s.finished {
		return err
	}

	tag, result, resultErr := s.outcome()
	dropped, storeErr := s.steps.Finish(ctx, record.Step{Tag: tag, Name: s.name, Result: result})
	s.recordErr = cmp.Or(storeErr, dropped, resultErr)
	if s.recordErr != nil {
		const message = "dedup: a step has finished, but its result is not known to be stored in full"
		s.steps.guard.config.logger.ErrorContext(ctx, message, "step", s.name, "error", s.recordErr)
	}
	if storeErr != nil {
		return unknownOutcome(storeErr)
	}
	return err
}
