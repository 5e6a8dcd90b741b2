package dedup

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/internal/codec"
	"github.com/dedup/dedup/internal/record"
	"github.com/dedup/dedup/internal/seal"
)

// A job is the work of one Do, Once, Step or attempt at a task, without the type of its result. It runs the work, and turns
// the outcome into what is stored, and back.
type job struct {
	run     func(context.Context) error
	encode  func() ([]byte, error) // nil for Once, but see keep
	decode  func([]byte) error     // likewise
	typeErr error                  // why no result of this type can be stored

	keys      seal.Keys
	place     seal.Place // where the outcome is stored
	callKey   string     // as the user gave it; empty for a step or a task
	taskName  string     // for the observers
	isPrivate bool       // the outcome is sealed also if the Guard has no keys

	// These say what has come of the job.
	ran, replayed bool
	finished      bool   // the work has an outcome: a result or a final error
	final         []byte // that error, as stored
	recordErr     error
}

var errPanicked = errors.New("dedup: the work panicked or called runtime.Goexit")

var errCutShort = unknownOutcome(fmt.Errorf("%w: the work was cut short", ErrNoResult))

// keep gives the job of a Once a result, which is stored like a []byte from Do.
func (j *job) keep(r *call.Result) {
	r.IsKept = true
	j.encode = func() ([]byte, error) { return codec.Encode(codec.JSON{}, &r.Bytes) }
	j.decode = func(data []byte) error {
		r.Bytes = data
		return nil
	}
}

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

// outcome returns what to store for finished work. If the result cannot be stored, the work is still
// recorded as done, and resultErr says why.
func (j *job) outcome() (tag record.Tag, content []byte, resultErr error) {
	if j.final != nil {
		tag, content = j.seal(record.Final, j.final)
		return tag, content, nil
	}
	if j.encode == nil {
		return record.Done, nil, nil
	}
	result, err := j.encode()
	if err != nil {
		return record.Done, nil, err
	}
	tag, content = j.seal(record.Result, result)
	return tag, content, nil
}

func (j *job) seal(tag record.Tag, content []byte) (record.Tag, []byte) {
	keys := j.keys
	if len(keys) == 0 && j.isPrivate {
		keys = seal.Keys{seal.OwnKey(j.callKey)}
	}
	return keys.Seal(j.place, tag, content)
}

// unseal also tries the call's own key, whatever the options, since the process that stored the outcome may have had no other.
func (j *job) unseal(tag record.Tag, content []byte) (record.Tag, []byte, error) {
	clearTag, opened, err := j.keys.Open(j.place, tag, content)
	if err != nil && j.callKey != "" {
		return seal.Keys{seal.OwnKey(j.callKey)}.Open(j.place, tag, content)
	}
	return clearTag, opened, err
}

// replay answers a duplicate from a stored outcome. It returns nil, the stored final error, or why there is neither.
func (j *job) replay(tag record.Tag, content []byte) error {
	if tag == record.Unknown {
		return errCutShort
	}
	// Once has no result to decode, so it needs no encryption key to learn that the work has succeeded.
	if j.decode == nil && !tag.IsFinal() {
		j.replayed = true
		return nil
	}
	tag, content, err := j.unseal(tag, content)
	if err != nil {
		return err
	}
	var final error
	switch tag {
	case record.Final:
		final, err = decodeFinal(content)
	case record.Done:
		err = ErrNoResult
	default:
		err = j.decode(content)
	}
	if err != nil {
		return err
	}
	j.replayed = true
	return final
}

func (g *Guard) observeJob(ctx context.Context, op Op, j *job, start time.Time, err error) {
	event := Event{Op: op, Task: j.taskName, Start: start, Err: err}
	switch {
	case j.recordErr != nil:
		event.Outcome = OutcomeUnrecorded
		event.Err = j.recordErr
	case j.final != nil:
		event.Outcome = OutcomeFinal
	case j.ran && err != nil:
		event.Outcome = OutcomeFailed
	case j.replayed:
		event.Outcome = OutcomeReplayed
		event.Err = nil
	default:
		event.Outcome = outcomeOf(err)
	}
	g.report(ctx, event)
}
