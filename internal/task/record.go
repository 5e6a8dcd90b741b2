package task

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/dispatch"
	"github.com/dedup/dedup/internal/lease"
	"github.com/dedup/dedup/internal/record"
)

// ErrGone means that the task which was read is no longer in the store, although nobody has seen it closed.
var ErrGone = lease.Unavailable(errors.New("the store no longer has this task"))

// A Record is the place of one task in a client's stores.
type Record struct {
	Client *lease.Client
	Key    string // as stored
}

// A State is what the stores had for a task when they were read.
type State struct {
	record.Task
	Exists bool
	Copies Copies

	values [][]byte // what each store had, with the previous store's first
}

// IsOpen reports whether there is a task, and it has no outcome.
func (s State) IsOpen() bool { return s.Exists && s.Task.IsOpen() }

// value is for the state of one store. It returns nil if that has no task.
func (s State) value() []byte {
	if !s.Exists {
		return nil
	}
	return s.values[0]
}

// ClaimKey returns the stored key of the task's claim.
func (r Record) ClaimKey() string { return record.ClaimKeyOf(r.Key) }

// Settle reads the task for a caller who will answer or act by it. During a move it first repairs the copies (invariant 7).
func (r Record) Settle(ctx context.Context) (State, error) {
	if !r.Client.IsMoving() {
		return r.readIn(ctx, r.Client.Stores()[0])
	}
	p, err := r.readPair(ctx)
	if err != nil {
		return State{}, err
	}
	return r.settlePair(ctx, p)
}

// Create stores t as a new task unless the key has one. It returns the one that stands, as Settle does.
func (r Record) Create(ctx context.Context, t record.Task) (State, error) {
	t.ID = record.NewNonce()
	t.Owner = t.ID
	if r.Client.IsMoving() {
		return r.createInBoth(ctx, t)
	}
	return r.createIn(ctx, r.Client.Stores()[0], t)
}

func (r Record) readIn(ctx context.Context, store *lease.Store) (State, error) {
	value, err := store.Get(ctx, r.Key)
	if err != nil {
		return State{}, err
	}
	return stateOf(value)
}

func (r Record) createIn(ctx context.Context, store *lease.Store, t record.Task) (State, error) {
	value, _, err := store.Send(ctx, dispatch.Replace(r.Key, nil, t.Encode(), ttlOf(t)), dispatch.New)
	if err != nil {
		return State{}, err
	}
	return stateOf(value)
}

func stateOf(value []byte) (State, error) {
	if value == nil {
		return State{}, nil
	}
	t, err := record.DecodeTask(value)
	if err != nil {
		return State{}, err
	}
	return State{Task: t, Exists: true, values: [][]byte{value}}, nil
}

func ttlOf(t record.Task) time.Duration {
	if t.IsOpen() {
		return backend.Forever
	}
	return t.Retention
}

// A Change returns what is to become of an open task, or reports false to leave it. It may be called again with a later state.
type Change func(State) (next record.Task, isWanted bool)

// Change takes an open task over, as change says (invariant 3). seen must have been read before l was won.
// If the task has been closed meanwhile, or change leaves it, isChanged is false and now is what stands.
func (r Record) Change(ctx context.Context, l *lease.Lease, seen State, change Change) (now State, isChanged bool, err error) {
	for seen.IsOpen() {
		next, isWanted := change(seen)
		if !isWanted {
			break
		}
		next.Owner = record.NewNonce()
		next.Writes++
		next.HasTwin = r.Client.IsMoving()
		now, isChanged, err = r.swap(ctx, seen, next)
		if err != nil || isChanged {
			return now, isChanged, err
		}

		seen, err = r.Reread(ctx, seen)
		if err == nil && seen.IsOpen() {
			err = l.Confirm(ctx)
		}
		if err != nil {
			return State{}, false, err
		}
	}
	return seen, false, nil
}

// swap writes next over what was seen in each store, and reports whether it stands in all.
func (r Record) swap(ctx context.Context, seen State, next record.Task) (now State, stands bool, err error) {
	value := next.Encode()
	stores := r.Client.Stores()
	for i, store := range slices.Backward(stores) {
		current, err := store.Continue(ctx, dispatch.Replace(r.Key, seen.values[i], value, ttlOf(next)))
		if err != nil || !bytes.Equal(current, value) {
			return State{}, false, err
		}
	}
	return State{Task: next, Exists: true, values: slices.Repeat([][]byte{value}, len(stores))}, true, nil
}

// Reread is Settle for a task that was seen before. It returns [ErrGone] if the key has none, or another.
func (r Record) Reread(ctx context.Context, seen State) (State, error) {
	now, err := r.Settle(ctx)
	if err != nil {
		return State{}, err
	}
	if !now.Exists || now.ID != seen.ID {
		return State{}, ErrGone
	}
	return now, nil
}

// Cancelled returns t closed as cancelled. Of its contents it keeps only which steps were begun, and which of those are done.
func Cancelled(t record.Task) record.Task {
	t.Outcome = record.Content{Tag: record.Cancelled}
	t.Request = record.Content{}
	t.LastError = record.Content{}
	t.Steps = slices.Clone(t.Steps)
	for i, s := range t.Steps {
		if s.IsFinished() {
			t.Steps[i] = record.Step{Tag: record.Done, Name: s.Name}
		}
	}
	return t
}
