package task

import (
	"context"
	"slices"

	"github.com/dedup/dedup/internal/lease"
	"github.com/dedup/dedup/internal/record"
)

// Found is a task as it stands, and whether its claim is held. During a move that may be a state of which nobody must be told yet.
type Found struct {
	State
	Key       string // as stored
	IsClaimed bool
	Err       error // why this one task cannot be read
}

// Find reads tasks and their claims, and writes nothing. As a rule that takes one round trip to each store.
func Find(ctx context.Context, client *lease.Client, storedKeys []string) ([]Found, error) {
	found, err := readWithClaims(ctx, client, storedKeys)
	if err != nil {
		return nil, err
	}
	// A claim may have been read after its record, and a task that ended in between would seem to have stopped.
	// So an open task without a claim is read again, unless its record itself says that it has stopped.
	var doubtful []int
	var doubtfulKeys []string
	for i, f := range found {
		if f.IsOpen() && !f.IsClaimed && !f.hasFailed() {
			doubtful = append(doubtful, i)
			doubtfulKeys = append(doubtfulKeys, f.Key)
		}
	}
	if len(doubtful) == 0 {
		return found, nil
	}
	again, err := readWithClaims(ctx, client, doubtfulKeys)
	if err != nil {
		return nil, err
	}
	for j, i := range doubtful {
		found[i] = again[j]
	}
	return found, nil
}

// hasFailed reports whether the latest attempt at an open task has stored its end.
func (s State) hasFailed() bool { return s.Attempts > 0 && s.Unended == 0 }

// readWithClaims reads the new store first (invariant 7).
func readWithClaims(ctx context.Context, client *lease.Client, storedKeys []string) ([]Found, error) {
	count := len(storedKeys)
	keys := slices.Grow(slices.Clone(storedKeys), count)
	for _, key := range storedKeys {
		keys = append(keys, record.ClaimKeyOf(key))
	}
	found := make([]Found, count)
	pairs := make([]pair, count)
	for s, store := range slices.Backward(client.Stores()) {
		var values [][]byte
		err := store.Retry(ctx, func(a lease.Attempt) (err error) {
			values, err = a.GetAll(keys...)
			return err
		})
		if err != nil {
			return nil, err
		}
		records, claims := values[:count], values[count:]
		for i := range found {
			f := &found[i]
			f.IsClaimed = f.IsClaimed || claims[i] != nil
			if f.Err == nil {
				pairs[i][s], f.Err = stateOf(records[i])
			}
		}
	}
	for i := range found {
		f := &found[i]
		f.Key = storedKeys[i]
		switch {
		case f.Err != nil:
		case client.IsMoving():
			f.State, _ = pairs[i].merge()
		default:
			f.State = pairs[i][0]
		}
	}
	return found, nil
}
