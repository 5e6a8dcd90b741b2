package dedup

import (
	"context"

	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/internal/codec"
	"github.com/dedup/dedup/internal/journal"
	"github.com/dedup/dedup/internal/record"
	"github.com/dedup/dedup/internal/seal"
)

// A Status is where the key of a [Do] or [Guard.Once] stands.
type Status string

// The statuses of a key.
const (
	StatusAbsent  Status = "absent"  // the next call runs the work
	StatusRunning Status = "running" // claimed, by a process that may have died
	StatusDone    Status = "done"    // the next call is a replay

	// StatusUnfinished means that a [Resumable] call has failed or died, and that its retry
	// goes on from there. Only [Peek] tells it from StatusAbsent.
	StatusUnfinished Status = "unfinished"
)

// Inspect returns the status of the key of a [Do] or [Guard.Once].
func (g *Guard) Inspect(ctx context.Context, key string) (status Status, err error) {
	err = g.call(ctx, OpInspect, func() error {
		keys, err := g.callKeys(ctx, key)
		if err != nil {
			return err
		}
		stored, err := g.read(ctx, keys)
		status = stored.status
		return err
	})
	return status, err
}

// Progress is what [Peek] finds.
type Progress[T any] struct {
	Status Status
	// Value is the result of work that is done.
	Value T
	// Steps are those of a [Resumable] call that is not done, in the order in which they were begun.
	Steps []StepProgress
}

// A StepProgress names a [Step] that has been begun.
type StepProgress struct {
	Name string
	Done bool
}

// Peek reads the result of a [Do], or how far its work has come, and runs nothing. It does not
// compare fingerprints, so check that whoever asks may see this key.
//
// With [StatusDone], the error is what a duplicate would get: nil, a [*FinalError], [ErrEncrypted], or
// [ErrNoResult], which is also the answer for a [Guard.Once]. It comes with [ErrUnknownOutcome] if an
// HTTP or gRPC handler was cut short. With any other error, the status is empty.
func Peek[T any](ctx context.Context, g *Guard, key string) (p Progress[T], err error) {
	var r record.Work
	var keys record.CallKeys
	err = g.call(ctx, OpInspect, func() (err error) {
		if keys, err = g.callKeys(ctx, key); err != nil {
			return err
		}
		journals, err := g.readJournals(ctx, keys)
		if err != nil {
			return err
		}
		stored, err := g.read(ctx, keys)
		if r = stored.work; err != nil || stored.status == StatusDone {
			p.Status = stored.status
			return err
		}
		unfinished, exists, err := journal.Merge(journals)
		if err != nil {
			return err
		}
		for _, s := range unfinished.Steps {
			p.Steps = append(p.Steps, StepProgress{s.Name, s.IsFinished()})
		}
		if p.Status = stored.status; p.Status == StatusAbsent && exists {
			p.Status = StatusUnfinished
		}
		return nil
	})
	if p.Status != StatusDone {
		return p, err
	}
	j := job{keys: g.config.keys, place: seal.Place{Key: keys.Record}, callKey: key, decode: func(data []byte) (err error) {
		p.Value, err = codec.Decode[T](g.config.codec, data)
		return err
	}}
	err = j.replay(r.Tag, r.Result)
	return p, err
}

// storedCall is what the store has for the key of a Do or Once.
type storedCall struct {
	status Status
	work   record.Work
}

func (g *Guard) callKeys(ctx context.Context, key string) (record.CallKeys, error) {
	if keys, isSet := call.StoredKeys(ctx); isSet {
		return keys, nil
	}
	if err := checkKey("key", key); err != nil {
		return record.CallKeys{}, err
	}
	return g.keyPrefix.CallKeys(key), nil
}

func (g *Guard) read(ctx context.Context, keys record.CallKeys) (storedCall, error) {
	value, err := g.client.Look(ctx, keys.Record)
	if err != nil {
		return storedCall{}, err
	}
	return decodeCall(value)
}

func decodeCall(value []byte) (storedCall, error) {
	if value == nil {
		return storedCall{status: StatusAbsent}, nil
	}
	r, err := record.DecodeWork(value)
	if err != nil {
		return storedCall{}, err
	}
	if r.Tag == record.Claim {
		return storedCall{StatusRunning, r}, nil
	}
	return storedCall{StatusDone, r}, nil
}

// readJournals must come before the record is read. In the other order, work that finishes in between
// would show neither a record nor a journal, and one that starts would seem to have stopped.
func (g *Guard) readJournals(ctx context.Context, keys record.CallKeys) ([][]byte, error) {
	if keys.Journal == "" {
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
