package dedup

import (
	"context"
	"time"

	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/internal/record"
	"github.com/dedup/dedup/internal/task"
)

// Cancel closes a task that has not ended, so that no further attempt or step begins. It returns nil only if the
// task is cancelled, and that stays true for the retention. [Task.Peek] and a late [Task.Do] then get a
// [*FinalError] with the code "cancelled", whatever their input. That is so also for a key that had no task yet.
//
// A task that has ended gives [ErrFinished], and one that is running [ErrInFlight]. After any other error, call Cancel again.
//
// The steps are those that were begun, and a repeated Cancel gives them again. One that is not Done may have had its effect, and
// that may still be on its way. Effects outside a [Step] are not among them. Nothing undoes
// the steps for you, so cancel and refund in a task of their own.
func (t *Task[In, Out]) Cancel(ctx context.Context, key string) ([]StepProgress, error) {
	return t.guard.cancelTask(ctx, t.name, t.storedKey(key), t.settings, checkKey("key", key))
}

// CancelStored is [Task.Cancel] for a tool that knows only a [StoredTask]'s StoredKey. Any other text is an [ErrInvalid].
// The cancellation is kept for the task's own retention, or the Guard's if that is longer.
func (g *Guard) CancelStored(ctx context.Context, storedKey string) ([]StepProgress, error) {
	refusal := g.checkListers()
	if !g.keyPrefix.IsTask(storedKey) {
		refusal = invalid("that is not the stored key of a task in the namespace %q", g.config.Namespace)
	}
	settings := call.Settings{TTL: g.config.Lease, Retention: g.config.Retention}
	return g.cancelTask(ctx, "", storedKey, settings, refusal)
}

// cancelTask returns refusal, unless that is nil.
func (g *Guard) cancelTask(ctx context.Context, name, storedKey string, s call.Settings, refusal error) (steps []StepProgress, err error) {
	start := g.observationStart()
	err = g.client.Admit(func() error {
		if refusal != nil {
			return refusal
		}
		closed, err := closeAsCancelled(ctx, g.taskRecord(storedKey), name, s)
		if err != nil {
			return err
		}
		if closed.Outcome.Tag != record.Cancelled {
			return ErrFinished
		}
		steps = g.stepsOfTask(closed)
		return nil
	})
	g.report(ctx, Event{Op: OpCancel, Task: name, Outcome: outcomeOf(err), Start: start, Err: err})
	return steps, err
}

// closeAsCancelled returns the closed task, which someone else may have closed first.
func closeAsCancelled(ctx context.Context, r task.Record, name string, s call.Settings) (task.State, error) {
	seen, err := r.Create(ctx, task.Cancelled(record.Task{Name: name, Began: time.Now(), Retention: s.Retention}))
	if err != nil || !seen.IsOpen() {
		return seen, err
	}
	return changeUnderClaim(ctx, r, seen, s, func(open task.State) (record.Task, bool) {
		open.Retention = max(open.Retention, s.Retention)
		return task.Cancelled(open.Task), true
	})
}

// changeUnderClaim changes a task without running it. It returns ErrInFlight while an attempt runs.
func changeUnderClaim(ctx context.Context, r task.Record, seen task.State, s call.Settings, change task.Change) (task.State, error) {
	claim := r.Client.Claim(ctx, r.ClaimKey(), leaseTerms(s))
	if claim.Err != nil {
		return task.State{}, claim.Err
	}
	if claim.Lease == nil {
		return task.State{}, ErrInFlight
	}
	// The claim needs no renewal. If it runs out and someone else takes the task over, the swap fails.
	now, _, err := r.Change(ctx, claim.Lease, seen, change)
	isMoot := err == nil && !now.IsOpen() && outlastsClaim(now, s)
	releaseClaim(ctx, claim.Lease, isMoot, err)
	if err != nil {
		return task.State{}, notBegun(context.Background(), err)
	}
	return now, nil
}
