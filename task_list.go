package dedup

import (
	"context"
	"iter"
	"maps"
	"slices"
	"time"

	"github.com/dedup/dedup/internal/record"
	"github.com/dedup/dedup/internal/task"
)

// This file has the ways to look at tasks, none of which runs one.

// Peek reads the outcome of a task, or how far it has come. It does not compare inputs, so check that whoever asks may see this key.
//
// With [StatusDone], the error is what a retry would get: nil, a [*FinalError], [ErrEncrypted] or [ErrNoResult].
// A cancelled task is done, and has the steps that [Task.Cancel] gave. With any other error, the status is empty.
func (t *Task[In, Out]) Peek(ctx context.Context, key string) (Progress[Out], error) {
	return t.peek(ctx, t.storedKey(key), checkKey("key", key))
}

// peek returns refusal, unless that is nil.
func (t *Task[In, Out]) peek(ctx context.Context, storedKey string, refusal error) (Progress[Out], error) {
	g := t.guard
	c := t.newCall(storedKey)
	var found task.Found
	err := g.call(ctx, OpInspect, func() (err error) {
		if refusal != nil {
			return refusal
		}
		found, err = findTask(ctx, c.record)
		return err
	})
	if err != nil {
		return Progress[Out]{}, err
	}
	progress := Progress[Out]{Steps: g.stepsOfTask(found.State)}
	switch {
	case !found.Exists:
		progress.Status = StatusAbsent
	case !found.IsOpen():
		progress.Status = StatusDone
		err = c.answer(found.State)
		progress.Value = c.output
	case found.IsClaimed:
		progress.Status = StatusRunning
	default:
		progress.Status = StatusUnfinished
	}
	return progress, err
}

// findTask returns a state that the caller may be told of.
func findTask(ctx context.Context, r task.Record) (task.Found, error) {
	all, err := task.Find(ctx, r.Client, []string{r.Key})
	if err != nil {
		return task.Found{}, err
	}
	found := all[0]
	if r.Client.IsMoving() {
		found.State, found.Err = r.Settle(ctx)
	}
	return found, found.Err
}

func (g *Guard) stepsOfTask(found task.State) (steps []StepProgress) {
	c := g.callOfTask(found.Seed)
	for _, s := range found.Steps {
		steps = append(steps, StepProgress{Name: s.Name, Done: s.IsFinished(), Key: stepKeyOf(c, s.Name)})
	}
	return steps
}

// Pending is a task that has been accepted, and has not ended.
type Pending[In any] struct {
	Key       string
	Input     In
	Began     time.Time // by the clock of the process that accepted it
	Attempts  int
	LastError string // the first KiB of the latest error that an attempt has returned
	Running   bool   // claimed, by a process that may have died
	Steps     []StepProgress
}

// Unfinished gives the tasks of this name that have not ended, in no useful order. It reads a few at a time, as the loop gets to them.
//
// If this process cannot read a task, it gives an error with what it could read, and goes on.
// After an [ErrUnavailable] or ctx's error, it stops.
func (t *Task[In, Out]) Unfinished(ctx context.Context) iter.Seq2[Pending[In], error] {
	return func(yield func(Pending[In], error) bool) {
		for found, err := range t.guard.listedTasks(ctx, t.prefix) {
			if err == nil && !found.IsOpen() {
				continue
			}
			var pending Pending[In]
			if err == nil {
				pending, err = t.pendingOf(found)
			}
			if !yield(pending, err) {
				return
			}
		}
	}
}

func (t *Task[In, Out]) pendingOf(found task.Found) (Pending[In], error) {
	s := t.guard.describe(found)
	pending := Pending[In]{Began: s.Began, Attempts: s.Attempts, LastError: s.LastError, Running: s.Running, Steps: s.Steps}
	request, err := t.newCall(found.Key).openRequest(found.State)
	if err != nil {
		return pending, err
	}
	pending.Key = request.Key
	pending.Input, err = t.decodeInput(request)
	return pending, err
}

// A StoredTask is a [Pending] task as a tool sees it that knows neither its type nor, perhaps, the encryption keys.
type StoredTask struct {
	StoredKey string // as a log prints it, and [Guard.CancelStored] takes it
	Name      string
	Began     time.Time
	Attempts  int
	LastError string // "(encrypted)" if none of the Guard's keys opens it
	Running   bool
	Steps     []StepProgress
	Copies    Copies
}

// Copies says how a task stands in the two stores of a move. It is empty if they agree, or there is no move.
type Copies string

// The last deploy of a move must wait until no task has one of the first two.
const (
	CopiesOnlyPrevious Copies = "only in the previous store"
	CopiesDiffer       Copies = "different in the two stores"
	CopiesOnlyNew      Copies = "only in the new store"
)

var copiesInWords = map[task.Copies]Copies{
	task.OnlyInPrevious: CopiesOnlyPrevious,
	task.OnlyInNew:      CopiesOnlyNew,
	task.Different:      CopiesDiffer,
	task.Orphan:         CopiesDiffer,
}

// ListStored is [Task.Unfinished] for the tasks of all names in the Guard's namespace. It writes nothing.
// During a move it also gives a task that only one of the stores has as ended.
func (g *Guard) ListStored(ctx context.Context) iter.Seq2[StoredTask, error] {
	return func(yield func(StoredTask, error) bool) {
		for found, err := range g.listedTasks(ctx, "") {
			described := StoredTask{StoredKey: found.Key}
			if err == nil {
				described = g.describe(found)
			}
			hasEnded := err == nil && !found.IsOpen() && described.Copies != CopiesDiffer
			if hasEnded {
				continue
			}
			if !yield(described, err) {
				return
			}
		}
	}
}

func (g *Guard) describe(found task.Found) StoredTask {
	return StoredTask{
		StoredKey: found.Key,
		Name:      found.Name,
		Began:     found.Began,
		Attempts:  int(found.Attempts),
		LastError: g.taskSealer(found.Key).OpenLastError(found.LastError),
		Running:   found.IsClaimed,
		Steps:     g.stepsOfTask(found.State),
		Copies:    copiesInWords[found.Copies],
	}
}

// listedTasks reads each listed task whose key starts with only. It may have been closed since. An error that is
// not about one task comes last, and without a stored key.
func (g *Guard) listedTasks(ctx context.Context, only record.TaskPrefix) iter.Seq2[task.Found, error] {
	return func(yield func(task.Found, error) bool) {
		listed, err := g.listTasks(ctx, only)
		if err != nil {
			yield(task.Found{}, err)
			return
		}
		for storedKeys := range slices.Chunk(slices.Sorted(maps.Keys(listed)), tasksPerRead) {
			var all []task.Found
			err := g.client.Admit(func() (err error) {
				all, err = task.Find(ctx, g.client, storedKeys)
				return err
			})
			if err != nil {
				yield(task.Found{}, err)
				return
			}
			for _, found := range all {
				if !yield(found, found.Err) {
					return
				}
			}
		}
	}
}

// tasksPerRead lets reads share their round trips. Even the largest records then take only 16 MiB for each read.
const tasksPerRead = 32

func (g *Guard) listTasks(ctx context.Context, only record.TaskPrefix) (listed map[string]task.StoreSet, err error) {
	err = g.client.Admit(func() (err error) {
		if err := g.checkListers(); err != nil {
			return err
		}
		listed, err = task.List(ctx, g.client, g.keyPrefix, only)
		return err
	})
	return listed, err
}
