package dedup

import (
	"context"

	"github.com/dedup/dedup/internal/codec"
	"github.com/dedup/dedup/internal/journal"
	"github.com/dedup/dedup/internal/record"
	"github.com/dedup/dedup/internal/seal"
)

// A Status is where the key of a [Do], a [Guard.Once] or a [Task] stands.
type Status string

// The statuses of a key.
const (
	StatusAbsent  Status = "absent"  // the next call runs the work
	StatusRunning Status = "running" // claimed, by a process that may have died
	StatusDone    Status = "done"    // the next call is a replay

	// StatusUnfinished means that a [Task] or a [Resumable] call has failed or died, and that the next attempt goes on from there.
	StatusUnfinished Status = "unfinished"
)

// Inspect returns the status of the key of a [Do] or [Guard.Once], as [Peek] does.
func (g *Guard) Inspect(ctx context.Context, key string) (Status, error) {
	found, err := g.inspect(ctx, g.byKey(key))
	return found.status, err
}

// Progress is what [Peek] and [Task.Peek] find.
type Progress[T any] struct {
	Status Status
	// Value is the result of work that is done.
	Value T
	// Steps are those of work that is not done, or of a task that is cancelled, in the order in which they were begun.
	Steps []StepProgress
}

// A StepProgress names a [Step] that has been begun.
type StepProgress struct {
	Name string
	Done bool
	// Key is the step's [StepKey]. It is set only for the steps of a [Task].
	Key string `json:",omitempty"`
}

// Peek reads the result of a [Do], or how far its work has come, and runs nothing. It does not
// compare fingerprints, so check that whoever asks may see this key.
//
// With [StatusDone], the error is what a duplicate would get: nil, a [*FinalError], [ErrEncrypted], or
// [ErrNoResult], which is also the answer for a [Guard.Once]. It comes with [ErrUnknownOutcome] if an
// HTTP or gRPC handler was cut short. With any other error, the status is empty.
func Peek[T any](ctx context.Context, g *Guard, key string) (Progress[T], error) {
	return peek[T](ctx, g, g.byKey(key))
}

// PeekStored is [Peek] for a tool whose user knows only the hashed key that a log has printed, such as
// "shop:d:O_ixV8Qjju_lrkpm7Kgcaw". That may also be a task's, or a lock's, which is running or absent. Any other text is an [ErrInvalid].
//
// The value is the result as the codec has encoded it. A response that the middleware has kept gives
// [ErrEncrypted] unless the Guard has [WithEncryption], since only the request's own key opens it.
// deduphttp.StatusOf and dedupgrpc.CodeOf read one that is opened.
func (g *Guard) PeekStored(ctx context.Context, storedKey string) (Progress[[]byte], error) {
	if g.keyPrefix.IsTask(storedKey) {
		untyped := &Task[[]byte, []byte]{guard: g}
		return untyped.peek(ctx, storedKey, g.checkListers())
	}
	return peek[[]byte](ctx, g, g.byStoredKey(storedKey))
}

func peek[T any](ctx context.Context, g *Guard, of target) (Progress[T], error) {
	found, err := g.inspect(ctx, of)
	progress := Progress[T]{Status: found.status}
	for _, step := range found.steps {
		progress.Steps = append(progress.Steps, StepProgress{Name: step.Name, Done: step.IsFinished()})
	}
	if found.status != StatusDone {
		return progress, err
	}
	j := job{keys: g.config.keys, place: seal.Place{Key: of.stored.Record}, callKey: of.key}
	j.decode = func(data []byte) (err error) {
		progress.Value, err = codec.Decode[T](g.config.codec, data)
		return err
	}
	err = j.replay(found.work.Tag, found.work.Result)
	return progress, err
}

// A target is the call that Inspect, Peek or Forget is asked about.
type target struct {
	key    string // empty if only the stored key is known
	stored record.CallKeys
	err    error // why the argument names no call
}

func (g *Guard) byKey(key string) target {
	if err := checkKey("key", key); err != nil {
		return target{err: err}
	}
	return target{key: key, stored: g.keyPrefix.CallKeys(key)}
}

func (g *Guard) byStoredKey(storedKey string) target {
	stored, ok := g.keyPrefix.Parse(storedKey)
	if !ok {
		return target{err: invalid("that is not the stored key of a call or a lock in the namespace %q", g.config.Namespace)}
	}
	return target{stored: stored}
}

// A storedCall is what the stores have for the key of a Do or Once.
type storedCall struct {
	status Status
	work   record.Work
	steps  []record.Step // of a call that is not done
}

// inspect returns the zero value with an error.
func (g *Guard) inspect(ctx context.Context, of target) (found storedCall, err error) {
	err = g.call(ctx, OpInspect, func() (err error) {
		if of.err != nil {
			return of.err
		}
		found, err = g.readCall(ctx, of.stored)
		return err
	})
	return found, err
}

func (g *Guard) readCall(ctx context.Context, keys record.CallKeys) (storedCall, error) {
	journals, err := g.readJournals(ctx, keys)
	if err != nil {
		return storedCall{}, err
	}
	value, err := g.client.Look(ctx, keys.Record)
	if err != nil {
		return storedCall{}, err
	}
	found, err := decodeCall(value)
	if err != nil || found.status == StatusDone {
		return found, err
	}
	unfinished, exists, err := journal.Merge(journals)
	if err != nil {
		return storedCall{}, err
	}
	found.steps = unfinished.Steps
	if found.status == StatusAbsent && exists {
		found.status = StatusUnfinished
	}
	return found, nil
}

// decodeCall is given a call's record, or nil. It knows nothing of the call's journal.
func decodeCall(value []byte) (storedCall, error) {
	if value == nil {
		return storedCall{status: StatusAbsent}, nil
	}
	r, err := record.DecodeWork(value)
	if err != nil {
		return storedCall{}, err
	}
	if r.Tag == record.Claim {
		return storedCall{status: StatusRunning, work: r}, nil
	}
	return storedCall{status: StatusDone, work: r}, nil
}

// readJournals must come before the record is read. In the other order, work that finishes in between
// would show neither a record nor a journal, and work that starts would seem to have stopped.
func (g *Guard) readJournals(ctx context.Context, keys record.CallKeys) ([][]byte, error) {
	if keys.Journal == "" { // A lock has no journal.
		return make([][]byte, len(g.client.Stores())), nil
	}
	return g.readEach(ctx, keys.Journal)
}

// readEach returns what each store has for a stored key, with the previous store's first.
func (g *Guard) readEach(ctx context.Context, storedKey string) (values [][]byte, err error) {
	for _, store := range g.client.Stores() {
		value, err := store.Get(ctx, storedKey)
		if err != nil {
			return nil, err
		}
		values = append(values, value)
	}
	return values, nil
}
