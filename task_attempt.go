package dedup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/internal/codec"
	"github.com/dedup/dedup/internal/journal"
	"github.com/dedup/dedup/internal/lease"
	"github.com/dedup/dedup/internal/pause"
	"github.com/dedup/dedup/internal/record"
	"github.com/dedup/dedup/internal/seal"
	"github.com/dedup/dedup/internal/task"
)

// This file has one attempt at a task, which is the same for Do and Resume.

// maxTaskPause is the longest time from one attempt until Resume may make the next.
const maxTaskPause = 5 * time.Minute

// dueAfter returns when a task is due that has had so many attempts.
func dueAfter(attempts uint32) time.Time {
	pauses := pause.Backoff{First: time.Second, Limit: maxTaskPause, Repeatable: true}
	return time.Now().Add(pauses.After(int(attempts)))
}

// A taskCall is what Do, Peek or Resume does with one key.
type taskCall[In, Out any] struct {
	job
	task   *Task[In, Out]
	record task.Record
	sealer task.Sealer

	input      In
	output     Out       // zero unless the task's stored outcome is a result
	isAccepted bool      // the store has had the task with this input
	isGone     bool      // the store has lost it since
	due        time.Time // when the next attempt is, if this call has made one that failed
}

func (t *Task[In, Out]) newCall(storedKey string) *taskCall[In, Out] {
	g := t.guard
	c := &taskCall[In, Out]{task: t, record: g.taskRecord(storedKey), sealer: g.taskSealer(storedKey)}
	c.taskName = t.name
	c.keys = g.config.keys
	c.place = seal.Place{Key: storedKey}
	c.run = func(ctx context.Context) (err error) {
		c.output, err = t.run(ctx, c.input)
		// A step around this task must not be undone, since the task lives on.
		return endNoEffect(err)
	}
	c.encode = func() ([]byte, error) { return codec.Encode(g.config.codec, &c.output) }
	c.decode = func(data []byte) (err error) {
		c.output, err = codec.Decode[Out](g.config.codec, data)
		return err
	}
	return c
}

func (g *Guard) taskRecord(storedKey string) task.Record {
	return task.Record{Client: g.client, Key: storedKey}
}

func (g *Guard) taskSealer(storedKey string) task.Sealer {
	return task.Sealer{Keys: g.config.keys, StoredKey: storedKey}
}

// callOfTask returns the call from which the keys of a task's steps are derived. That is part of the stored format.
func (g *Guard) callOfTask(seed record.Seed) *call.Call {
	// No namespace has a colon, so no plain call has these keys.
	return &call.Call{Namespace: g.config.Namespace + ":task", Key: string(seed[:])}
}

// answer returns what a call gets that does not run the task. A result goes into the call.
func (c *taskCall[In, Out]) answer(found task.State) error {
	switch {
	case found.IsOpen():
		return ErrInFlight
	case found.Outcome.Tag == record.Cancelled:
		c.replayed = true
		return &FinalError{Code: "cancelled", Message: "the task was cancelled"}
	default:
		return c.replay(found.Outcome.Tag, found.Outcome.Bytes)
	}
}

func (c *taskCall[In, Out]) reread(ctx context.Context, seen task.State) (task.State, error) {
	now, err := c.record.Reread(ctx, seen)
	c.isGone = errors.Is(err, task.ErrGone)
	return now, err
}

// attempt takes the task over if isWanted agrees, runs it, and stores how that has ended. It always releases l.
// seen must have been read before l was won.
func (c *taskCall[In, Out]) attempt(ctx context.Context, l *lease.Lease, seen task.State, isWanted func(task.State) bool) (err error) {
	g := c.task.guard
	kept, keeper := l.Keep(ctx)
	var storeErr error // of the latest write to the task
	var isMoot bool    // see releaseClaim
	defer func() { releaseClaim(ctx, l, isMoot, storeErr) }()

	taken, isTaken, err := c.record.Change(kept, l, seen, func(s task.State) (record.Task, bool) {
		return c.withNewAttempt(s.Task), isWanted(s)
	})
	if err != nil {
		storeErr = err
		c.isGone = errors.Is(err, task.ErrGone)
		return notBegun(kept, err)
	}
	if !isTaken {
		return c.answer(taken)
	}

	attempt := c.record.Attempt(l, taken)
	running := g.callOfTask(taken.Seed)
	running.Steps = &steps{Journal: attempt.Journal, guard: g, storedKey: c.record.Key}
	// The work inherits nothing from a call around Do, since an attempt by Resume would differ from it.
	work := call.Work{Lease: l, GivenUpAt: keeper.GivesUpAt()}.Begin(running).Under(kept)

	err = errPanicked // This is stored unless the work returns.
	defer func() {
		keeper.Finish()
		storeErr = c.storeEnd(ctx, attempt, taken, err)
		isMoot = c.finished && storeErr == nil && outlastsClaim(taken, c.task.settings)
		if storeErr != nil || err != nil {
			c.output = *new(Out)
		}
		if storeErr != nil {
			err = c.answerUnstored(ctx, taken, err, storeErr)
		}
	}()
	// The process may have been paused since it won the claim.
	if err := cmp.Or(l.Err(), kept.Err()); err != nil {
		return notBegun(kept, err)
	}
	return c.perform(work)
}

// withNewAttempt counts an attempt before it is made, and sets the time of the next, so that both hold if it kills its process.
func (c *taskCall[In, Out]) withNewAttempt(t record.Task) record.Task {
	t.Attempts++
	t.Unended++
	t.Due = dueAfter(t.Attempts)
	t.Retention = max(t.Retention, c.task.settings.Retention)
	return c.sealer.Reseal(t)
}

// storeEnd closes the task if the work has an outcome, and otherwise stores the work's error.
func (c *taskCall[In, Out]) storeEnd(ctx context.Context, attempt task.Attempt, taken task.State, workErr error) error {
	if !c.finished {
		// Sprint survives an error that is a nil pointer.
		text := cut(fmt.Sprint(workErr), task.MaxLastError)
		c.due = dueAfter(taken.Attempts)
		return attempt.Fail(ctx, c.sealer.SealLastError(text), c.due)
	}
	tag, content, resultErr := c.outcome()
	dropped, storeErr := attempt.Close(ctx, record.Content{Tag: tag, Bytes: content})
	c.recordErr = cmp.Or(storeErr, dropped, resultErr)
	if storeErr == nil && c.recordErr != nil {
		c.task.guard.config.logger.ErrorContext(ctx, logUnrecorded, "key", c.record.Key, "error", c.recordErr)
	}
	return storeErr
}

// answerUnstored returns the error of an attempt whose end is not known to be stored.
func (c *taskCall[In, Out]) answerUnstored(ctx context.Context, taken task.State, workErr, storeErr error) error {
	if errors.Is(storeErr, ErrLeaseLost) || errors.Is(storeErr, journal.ErrGone) {
		// Someone else has closed the task or taken it over, or the store has lost it.
		now, err := c.reread(context.WithoutCancel(ctx), taken)
		if err == nil && !now.IsOpen() {
			c.recordErr = nil
			c.final = nil
			return c.answer(now)
		}
		// While the claim stands, nobody else takes the task over. So a task that cannot be read now may well be lost.
		c.isGone = c.isGone || err != nil && errors.Is(storeErr, journal.ErrGone)
		if c.isGone {
			return unknownOutcome(err)
		}
	}
	if c.finished {
		return unknownOutcome(storeErr) // The next attempt may end otherwise, or the task may be cancelled first.
	}
	return workErr
}

// releaseClaim frees a task's claim, also if the caller has hung up.
//
// The caller does not wait for that if the claim is moot: the task is closed, and Do, Peek and Cancel answer from its record
// for as long as the claim could last. Any other claim must be gone first, or the caller's next call would find it in flight.
// But if the store has just failed with storeErr, that release goes on in the background too, to spare the caller another timeout.
func releaseClaim(ctx context.Context, l *lease.Lease, isMoot bool, storeErr error) {
	if isMoot {
		l.ReleaseLater(ctx)
		return
	}
	ctx, giveUp := context.WithCancel(context.WithoutCancel(ctx))
	defer giveUp()
	if errors.Is(storeErr, ErrUnavailable) {
		giveUp()
	}
	_ = l.Release(ctx) // If this fails for good, the claim still expires, and the record has all that matters.
}

// outlastsClaim reports whether a task, once it is closed, is kept until a claim that nobody releases has expired.
func outlastsClaim(t task.State, s call.Settings) bool { return t.Retention > s.TTL }
