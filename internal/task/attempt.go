package task

import (
	"context"
	"fmt"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/codec"
	"github.com/dedup/dedup/internal/journal"
	"github.com/dedup/dedup/internal/lease"
	"github.com/dedup/dedup/internal/patch"
	"github.com/dedup/dedup/internal/record"
)

// An Attempt makes the writes of one run of a task: those of its steps, and then Fail or Close.
type Attempt struct {
	*journal.Journal
	task record.Task // as it was taken over
}

// Attempt is given the state from a [Record.Change] under l that has changed the task, and has left it open.
func (r Record) Attempt(l *lease.Lease, taken State) Attempt {
	steps := journal.New(journal.Takeover{
		Lease: l, Stores: r.Client.Stores(), Key: r.Key, TTL: backend.Forever,
		Frame: frameOf(taken.Task), Reserved: reservedBy(taken.Task),
		Value: taken.values[0], Writes: taken.Writes, Steps: taken.Steps,
	})
	return Attempt{steps, taken.Task}
}

// Fail ends the attempt, and leaves the task open.
func (a Attempt) Fail(ctx context.Context, lastError record.Content, due time.Time) error {
	failed := a.task
	failed.LastError = lastError
	failed.Due = due
	failed.Unended = 0
	return a.End(ctx, frameOf(failed), backend.Forever)
}

// Close ends the attempt and the task. If there is no room for the result, the task is done without one, and dropped says why.
func (a Attempt) Close(ctx context.Context, outcome record.Content) (dropped, err error) {
	done := a.task
	done.LastError = record.Content{}
	done.Unended = 0
	done.Steps = nil
	done.Outcome = outcome
	// A final error always fits, since a task stores no detail with it.
	if excess := done.Size() - backend.MaxValue; excess > 0 {
		size := len(outcome.Bytes)
		dropped = fmt.Errorf("%w: it has %d bytes, and the task's key and input leave room for %d", codec.ErrNoResult, size, size-excess)
		done.Outcome = record.Content{Tag: record.Done}
	}
	return dropped, a.End(ctx, frameOf(done), ttlOf(done))
}

// A frame is the [journal.Frame] of a task.
type frame struct {
	record.Task
	request, ending []byte // the task's body, which is encoded once for all writes
}

func frameOf(t record.Task) *frame {
	request, ending := t.Body()
	return &frame{t, request, ending}
}

func (f *frame) AppendFront(pieces patch.Pieces, writes uint64) patch.Pieces {
	t := f.Task
	t.Writes = writes
	return append(pieces, t.Head(), f.request, f.ending)
}

func (f *frame) HasSteps() bool { return f.IsOpen() }

// Owns is false for a closed record, whoever has written it (invariant 2).
func (f *frame) Owns(value []byte) bool {
	t, err := record.DecodeTask(value)
	return err == nil && t.Owner == f.Owner && t.IsOpen()
}
