package dedup

import (
	"context"

	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/internal/lease"
)

// This file is for a Transition that names the owner of a call's key; see [call.NewOwnerOf].
//
// A webhook's endpoint stores itself as the owner of an event's key, and only then claims that key. But a record may also have
// no owner, as when an earlier release has stored it. Any endpoint may have handled that event, so it gets [call.AnyOwner].
//
// The step goes to AnyOwner whenever the record was seen. If the record has an owner after all, that owner was stored
// first, and the step fails. So the owner and the record may be read in any order, as long as both are read before the write.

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

// noteOwned redirects the step to AnyOwner if value, the owned record, is not nil. It fails if that cannot be decoded.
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
