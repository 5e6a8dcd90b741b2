package dedup

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"time"

	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/internal/codec"
	"github.com/dedup/dedup/internal/lease"
	"github.com/dedup/dedup/internal/record"
	"github.com/dedup/dedup/internal/task"
)

// A Task is work with steps whose key and input are stored, so that any process can finish it. A handler
// calls [Task.Do], and each process runs [Task.Resume]. It is safe for concurrent use.
//
// A task is no job queue: Do runs the work at once, on its caller's goroutine. A store that loses data loses accepted tasks.
//
// Tasks with different names share no keys, and none with [Do]. A task inside another call should take its key
// from a [Step]. It lives on when that call fails or is cancelled.
type Task[In, Out any] struct {
	guard    *Guard
	name     string
	prefix   record.TaskPrefix
	settings call.Settings
	run      func(context.Context, In) (Out, error)
}

// NewTask returns the task that has this name in all processes. The name has 1 to 128 bytes, and is stored: after
// a rename, nobody finishes the tasks with the old one. opts are [Retention], [Lease], [MaxRun] and [Wait].
//
// run is called until it returns nil or a [Final] error, so check the input before Do. It runs from the top each
// time, and should do its work in [Step] or under a [StepKey]. It gets the input as decoded from the store, and must
// need none of its context's values, since the next attempt may be in another process.
//
// The store must be a [backend.Lister], as all of this module's are.
func NewTask[In, Out any](g *Guard, name string, run func(context.Context, In) (Out, error), opts ...CallOption) (*Task[In, Out], error) {
	switch {
	case g == nil:
		return nil, invalid("the Guard is nil")
	case name == "" || len(name) > task.MaxName:
		return nil, invalid("a task's name has %d bytes, and must have 1 to %d", len(name), task.MaxName)
	case run == nil:
		return nil, invalid("the function is nil")
	}
	if err := errors.Join(codec.CheckType[In](g.config.codec), codec.CheckType[Out](g.config.codec)); err != nil {
		return nil, invalid("the task %q: %v", name, err)
	}
	if err := g.checkListers(); err != nil {
		return nil, err
	}
	settings, err := g.callSettings("NewTask", g.config.Lease, opts, call.Retention, call.Lease, call.MaxRun, call.Wait)
	if err != nil {
		return nil, err
	}
	return &Task[In, Out]{guard: g, name: name, prefix: g.keyPrefix.TaskPrefix(name), settings: settings, run: run}, nil
}

func (g *Guard) checkListers() error {
	for _, store := range g.client.Stores() {
		if !store.CanList() {
			return invalid("tasks need a store that is a backend.Lister; a wrapper must pass List on")
		}
	}
	return nil
}

// Do stores the task with its input, and then runs it, unless it is running or has ended. It gives an outcome only once that is stored.
//
//	Do returns                     Which means                                  HTTP
//	nil, or a [Final] error        the task has ended, perhaps as cancelled     201, or 402
//	another error, and Accepted    Resume will finish it; do not retry          202
//	ErrMismatch, ErrInvalid        nothing was stored                           422, 400
//	anything else                  it may be stored, and then it will be run    503
//
// Test in that order, since an error of the work may wrap anything. After the last kind, only a retry or [Task.Cancel] gives certainty.
// An accepted task that Resume leaves, as one that is older than its For, waits for a person however it was last tried.
// With Accepted, [ErrNoResult] and [ErrEncrypted] may also mean that the task has ended, and its outcome cannot be shown.
//
// Once the task is accepted, the work does not end because ctx is cancelled, as when a client
// hangs up. It does end at ctx's deadline, with its lease, at MaxRun and at Close.
//
// The input has at most 64 KiB once encoded. The key and the input take their size from the room for results. An input
// that encoding/json would not give back equal is an [ErrInvalid], such as an int in an `any`. A time keeps its offset but not
// its zone's name. Any other codec, and a list's own marshaler, is taken at its word. A retry is an [ErrMismatch] unless both inputs decode to equal
// values. If In has no place for a part of the stored input that is set, as in an old process during a deploy, Do runs
// nothing and returns an error.
func (t *Task[In, Out]) Do(ctx context.Context, key string, in In) (Result[Out], error) {
	g := t.guard
	c := t.newCall(t.storedKey(key))
	start := g.observationStart()
	err := errPanicked // The observers are told this unless the call returns.
	defer func() { g.observeJob(ctx, OpTask, &c.job, start, err) }()
	err = g.client.Admit(func() error {
		seen, err := c.accept(ctx, key, &in)
		if err != nil {
			return err
		}
		return c.runOrReplay(ctx, seen)
	})
	isAccepted := c.isAccepted && !c.isGone
	return Result[Out]{Value: c.output, Ran: c.ran, Replayed: c.replayed, RecordErr: c.recordErr, Accepted: isAccepted}, err
}

// storedKey is part of the stored format.
func (t *Task[In, Out]) storedKey(key string) string { return t.prefix.Key(Key(t.name, key)) }

// accept creates the task, or finds the one that has its key. Unless that is cancelled, it must have the same input.
func (c *taskCall[In, Out]) accept(ctx context.Context, key string, in *In) (task.State, error) {
	t := c.task
	config := &t.guard.config
	if err := checkKey("key", key); err != nil {
		return task.State{}, err
	}
	encoded, err := codec.EncodeInput(config.codec, in)
	if err != nil {
		return task.State{}, invalid("the task's input cannot be stored: %v", err)
	}

	offered := record.Task{
		Name:      t.name,
		Seed:      sha256.Sum256([]byte(Key("task", config.Namespace, t.name, key, string(encoded.Data)))),
		Began:     time.Now(),
		Due:       dueAfter(1), // This call is about to make the first attempt.
		Retention: t.settings.Retention,
		Request:   c.sealer.SealRequest(record.Request{Key: key, Input: encoded.Data, NeedsZeros: encoded.NeedsZeros}),
	}
	found, err := c.record.Create(ctx, offered)
	if err != nil || found.Outcome.Tag == record.Cancelled {
		return found, err
	}
	// An open task is opened even if its input is the same. Without the encryption key, no attempt could read its steps.
	isSameInput := found.Seed == offered.Seed
	if !isSameInput || found.IsOpen() {
		if err := c.useStoredInput(found, encoded, isSameInput); err != nil {
			return found, err
		}
	}
	c.isAccepted = true
	return found, nil
}

var errOtherInput = fmt.Errorf("%w: the task was accepted with another input", ErrMismatch)

// useStoredInput checks that offered equals the input of found, and makes that the call's input.
func (c *taskCall[In, Out]) useStoredInput(found task.State, offered codec.Input[In], hasSameBytes bool) error {
	request, err := c.openRequest(found)
	if err != nil {
		return err
	}
	c.input, err = offered.Value()
	if err != nil {
		return unreadableInput(err)
	}
	if hasSameBytes {
		return nil
	}
	stored, err := c.task.decodeInput(request)
	if err != nil {
		return err
	}
	if !codec.SameInput(c.task.guard.config.codec, stored, c.input) {
		return errOtherInput
	}
	c.input = stored
	return nil
}

func (c *taskCall[In, Out]) openRequest(found task.State) (record.Request, error) {
	request, err := c.sealer.OpenRequest(found.Request)
	if err != nil {
		return request, unreadableInput(err)
	}
	return request, nil
}

func (t *Task[In, Out]) decodeInput(request record.Request) (In, error) {
	in, err := codec.DecodeInput[In](t.guard.config.codec, request.Input, request.NeedsZeros)
	if err != nil {
		return in, unreadableInput(err)
	}
	return in, nil
}

func unreadableInput(cause error) error {
	return fmt.Errorf("dedup: this process cannot read the task's stored input: %w", cause)
}

// runOrReplay is for a task that has been accepted.
func (c *taskCall[In, Out]) runOrReplay(ctx context.Context, seen task.State) error {
	if !seen.IsOpen() {
		return c.answer(seen)
	}
	work, cancel := withDeadlineOnly(ctx)
	defer cancel()
	claim := c.task.guard.client.Claim(work, c.record.ClaimKey(), leaseTerms(c.task.settings))
	if claim.Err != nil {
		return claim.Err
	}
	won := claim.Lease
	if won == nil && c.task.settings.Wait > 0 {
		var err error
		won, seen, err = c.wait(ctx, seen)
		if err != nil {
			return err
		}
	}
	if won == nil {
		return c.answer(seen)
	}
	return c.attempt(work, won, seen, func(task.State) bool { return true })
}

func withDeadlineOnly(ctx context.Context) (context.Context, context.CancelFunc) {
	detached := context.WithoutCancel(ctx)
	if deadline, ok := ctx.Deadline(); ok {
		return context.WithDeadline(detached, deadline)
	}
	return detached, func() {}
}

// wait follows the claim of another attempt. It returns a lease if that has failed and this call is to go
// on from there, with the state from before the lease was won. Otherwise it returns the latest state.
func (c *taskCall[In, Out]) wait(ctx context.Context, seen task.State) (*lease.Lease, task.State, error) {
	t := c.task
	var readErr error
	// A closed task answers all of its waiters at once, and none of them needs the claim.
	hasEnded := func(claim []byte) bool {
		if claim != nil {
			return false
		}
		seen, readErr = c.reread(ctx, seen)
		return readErr != nil || !seen.IsOpen()
	}
	won, err := t.guard.client.Wait(ctx, c.record.ClaimKey(), leaseTerms(t.settings), t.settings.Wait, hasEnded)
	if err != nil || readErr != nil {
		return nil, seen, errors.Join(err, readErr)
	}
	if won == nil && seen.IsOpen() {
		// The holder may have closed the task, and died before it released the claim.
		seen, err = c.reread(ctx, seen)
	}
	return won, seen, err
}
