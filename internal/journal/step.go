package journal

import (
	"context"
	"errors"
	"fmt"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/codec"
	"github.com/dedup/dedup/internal/record"
)

// Together these keep a journal within backend.MaxValue. The names have room of their own,
// so that large results cannot keep a later step from beginning.
const (
	MaxSteps   = 250
	MaxName    = 128
	maxResults = codec.MaxResult - 32<<10
)

// roomAfter returns how many bytes the results of these steps leave for more, beside those that the frame has reserved.
func roomAfter(steps []record.Step, reserved int) int {
	room := maxResults - reserved
	for _, s := range steps {
		room -= len(s.Result)
	}
	return room
}

// NoteUse notes that the work may have had an effect, so the journal must keep its fingerprint.
func (j *Journal) NoteUse() {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.used = true
}

// Begin returns the step as earlier attempts left it, with no tag if none began it. Unless it
// is finished, the caller must now run it, and then call Finish, Fail or Undo.
func (j *Journal) Begin(ctx context.Context, name string) (record.Step, error) {
	before, changes, err := j.take(ctx, name)
	if err != nil || before.IsFinished() {
		return before, err
	}
	err = j.save(ctx, changes)
	if err == nil {
		err = j.lease.Err() // invariant 3
	}

	j.mu.Lock()
	defer j.mu.Unlock()
	isCancelled := ctx.Err() != nil && errors.Is(err, ctx.Err())
	if err == nil {
		err = j.failure // A concurrent step's write may have failed meanwhile.
	} else if !isCancelled {
		j.failure = err // invariant 5
	}
	if err != nil {
		j.steps.byName[name].taken = false
		// The step has never run, so a later write need not say that it may have.
		if before.Tag == 0 {
			j.steps.drop(name)
		}
	}
	return before, err
}

// take marks a step as running in this attempt. It returns the step as it was, and how many changes the store must have before the step runs.
func (j *Journal) take(ctx context.Context, name string) (before record.Step, changes uint64, err error) {
	err = j.lease.Err()
	j.mu.Lock()
	defer j.mu.Unlock()
	j.used = true
	s := j.steps.byName[name]
	switch {
	case s != nil && s.taken:
		return before, 0, fmt.Errorf("%w: the step %q is already running or finished in this attempt; give each step a name of its own", backend.ErrInvalid, name)
	case s == nil && len(j.steps.inOrder) >= MaxSteps:
		return before, 0, fmt.Errorf("%w: the step %q is one too many: a call may have %d", backend.ErrInvalid, name, MaxSteps)
	case j.failure != nil:
		return before, 0, fmt.Errorf("dedup: the step %q does not run after an earlier one has failed to be stored: %w", name, j.failure)
	case err != nil:
		return before, 0, err
	case ctx.Err() != nil:
		return before, 0, ctx.Err()
	case s == nil:
		s = j.steps.add(record.Step{Tag: record.Begun, Name: name})
	default:
		before = s.Step
	}
	s.taken = true
	// A step that was begun before is written again all the same. That shows that the store is up.
	j.changes++
	return before, j.changes, nil
}

// Fail leaves a step begun, and lets it run again.
func (j *Journal) Fail(name string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.steps.byName[name].taken = false
}

// Undo stores that a step was never begun, also if ctx has ended. It is for a step's first run, if that had no effect.
func (j *Journal) Undo(ctx context.Context, name string) error {
	j.mu.Lock()
	j.steps.drop(name)
	j.changes++
	changes := j.changes
	j.mu.Unlock()
	return j.saveAfterRun(ctx, changes)
}

// Finish stores a copy of the outcome of a step, also if ctx has ended. If there is no room for its
// result, the step is stored without one, and dropped says why.
func (j *Journal) Finish(ctx context.Context, outcome record.Step) (dropped, err error) {
	changes, dropped := j.setOutcome(outcome)
	return dropped, j.saveAfterRun(ctx, changes)
}

func (j *Journal) saveAfterRun(ctx context.Context, changes uint64) error {
	err := j.save(context.WithoutCancel(ctx), changes)
	if err != nil {
		j.stop(err) // invariant 5
	}
	return err
}

func (j *Journal) setOutcome(outcome record.Step) (changes uint64, dropped error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	room := max(j.steps.room, 0)
	if len(outcome.Result) > room {
		dropped = fmt.Errorf("%w: it has %d bytes, and %d are left of the %d that a call's steps share",
			codec.ErrNoResult, len(outcome.Result), room, maxResults-j.reserved)
		outcome.Result = nil
		if outcome.Tag.IsFinal() {
			outcome.Tag = record.Begun // To store it as done would turn a decline into a success.
		} else {
			outcome.Tag = record.Done
		}
	}
	j.steps.set(j.steps.byName[outcome.Name], outcome)
	j.changes++
	return j.changes, dropped
}
