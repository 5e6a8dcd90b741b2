package dedup

import (
	"context"

	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/internal/lease"
)

// This file is for a Transition that names the owner of a call's key; see [call.NewOwnerOf].
//
// An owner is stored before its call's record. So if there is a record and the step then succeeds, the record never had an owner.
// That holds in whichever order the two are read, as long as the record is read before the step is written.

// readWithOwned reads the state and the owned record in one round trip.
func (t *transition) readWithOwned(a lease.Attempt) (answer, storeErr error) {
	values, err := a.GetAll(t.key, t.ownedKey)
	if err != nil {
		return nil, err
	}
	t.standing = values[0]
	return t.noteOwned(values[1]), nil
}

// lookAtOwned reads the owned record, if t has one, during a move. It may then be in either store.
func (g *Guard) lookAtOwned(ctx context.Context, t *transition) (answer, storeErr error) {
	if t.ownedKey == "" {
		return nil, nil
	}
	value, err := g.client.Look(ctx, t.ownedKey)
	if err != nil {
		return nil, err
	}
	return t.noteOwned(value), nil
}

// noteOwned is given the owned record, or nil. It fails if that cannot be decoded.
func (t *transition) noteOwned(value []byte) error {
	found, err := decodeCall(value)
	if err != nil {
		return err
	}
	if found.status != StatusAbsent {
		t.to = call.AnyOwner
	}
	return nil
}
