package dedup

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/dedup/dedup/internal/record"
	"github.com/dedup/dedup/internal/seal"
)

// A job is the work of one Do, Once or Step, without the type of its result.
type job struct {
	keys   seal.Keys
	place  seal.Place
	run    func(context.Context) error
	encode func() ([]byte, error) // nil for Once
	decode func([]byte) error     // nil for Once

	typeErr error // why no result of this type can be stored

	callKey string // empty for a step
	private bool   // the outcome is sealed also if there are no keys

	ran, replayed bool
	finished      bool   // the work has an outcome: a result or a final error
	final         []byte // that error, as stored
	recordErr     error
}

var errPanicked = errors.New("dedup: the work panicked or called runtime.Goexit")

var errCutShort = unknownOutcome(fmt.Errorf("%w: the work was cut short", ErrNoResult))

// perform runs the work, and returns its error.
func (j *job) perform(ctx context.Context) error {
	j.ran = true
	err := j.run(ctx)
	if err != nil {
		j.final = encodeFinal(ctx, err)
	}
	j.finished = err == nil || j.final != nil
	return err
}

// outcome returns what to store for finished work, and why its result is not part of that.
func (j *job) outcome() (tag record.Tag, result []byte, loss error) {
	switch tag = record.Result; {
	case j.final != nil:
		tag, result = record.Final, j.final
	case j.encode == nil:
		return record.Done, nil, nil
	default:
		if result, loss = j.encode(); loss != nil {
			return record.Done, nil, loss
		}
	}
	keys := j.keys
	if len(keys) == 0 && j.private {
		keys = seal.Keys{seal.OwnKey(j.callKey)}
	}
	tag, result = keys.Seal(j.place, tag, result)
	return tag, result, nil
}

// unseal also tries the call's own key, whatever the options: the process that stored the outcome may have had no other.
func (j *job) unseal(tag record.Tag, content []byte) (record.Tag, []byte, error) {
	clearTag, opened, err := j.keys.Open(j.place, tag, content)
	if err != nil && j.callKey != "" {
		return seal.Keys{seal.OwnKey(j.callKey)}.Open(j.place, tag, content)
	}
	return clearTag, opened, err
}

// replay answers a duplicate from a stored outcome.
func (j *job) replay(tag record.Tag, result []byte) (err error) {
	if tag == record.Unknown {
		return errCutShort
	}
	// To know that work has succeeded, Once needs no key.
	if j.decode != nil || tag.IsFinal() {
		if tag, result, err = j.unseal(tag, result); err != nil {
			return err
		}
	}
	var final error
	switch {
	case tag == record.Final:
		final, err = decodeFinal(result)
	case j.decode == nil:
	case tag == record.Done:
		err = ErrNoResult
	default:
		err = j.decode(result)
	}
	if j.replayed = err == nil; j.replayed {
		return final
	}
	return err
}

func (g *Guard) observeJob(ctx context.Context, op Op, j *job, start time.Time, err error) {
	switch {
	case j.recordErr != nil:
		g.observe(ctx, op, OutcomeUnrecorded, start, j.recordErr)
	case j.final != nil:
		g.observe(ctx, op, OutcomeFinal, start, err)
	case j.ran && err != nil:
		g.observe(ctx, op, OutcomeFailed, start, err)
	case j.replayed:
		g.observe(ctx, op, OutcomeReplayed, start, nil)
	default:
		g.observe(ctx, op, outcomeOf(err), start, err)
	}
}
