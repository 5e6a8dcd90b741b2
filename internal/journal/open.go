package journal

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/dedup/dedup/internal/dispatch"
	"github.com/dedup/dedup/internal/lease"
	"github.com/dedup/dedup/internal/patch"
	"github.com/dedup/dedup/internal/record"
	"github.com/dedup/dedup/internal/seal"
)

// This file has the record in which a Resumable call keeps its steps. A task has a record of its own kind: see package task.

// ErrMismatch is dedup.ErrMismatch.
var ErrMismatch = errors.New("dedup: key reused with another fingerprint")

// Terms say where a journal is, and for which request.
type Terms struct {
	Key         string // as stored
	Fingerprint record.Fingerprint
	TTL         time.Duration
	Keys        seal.Keys // the Guard's
}

// A callFrame is the [Frame] of a Resumable call.
type callFrame struct {
	owner       record.Nonce
	fingerprint record.Fingerprint
}

func (f callFrame) AppendFront(pieces patch.Pieces, writes uint64) patch.Pieces {
	return append(pieces, record.Journal{Owner: f.owner, Writes: writes, Fingerprint: f.fingerprint}.Head())
}

func (callFrame) HasSteps() bool { return true }

func (f callFrame) Owns(value []byte) bool {
	r, err := record.DecodeJournal(value)
	return err == nil && r.Owner == f.owner
}

// An opening is one call of Open.
type opening struct {
	Terms
	lease    *lease.Lease
	stores   []*lease.Store
	standing [][]byte // what was last seen in each of the stores
	owner    record.Nonce
	writes   uint64
}

// Open creates the journal, or takes over the one that stands (invariant 2). l is the lease on the call's key.
func Open(ctx context.Context, client *lease.Client, l *lease.Lease, terms Terms) (*Journal, error) {
	began := time.Now()
	stores := client.Stores()
	o := opening{Terms: terms, lease: l, stores: stores, standing: make([][]byte, len(stores)), owner: record.NewNonce()}
	// With one store, a Create also serves as the read. With two, it could put a copy for the
	// wrong request into one store while the other has the journal.
	if client.IsMoving() {
		if err := o.readCopies(ctx); err != nil {
			return nil, err
		}
	}
	for {
		ours, err := o.successor(ctx)
		if err != nil {
			return nil, err
		}
		value := ours.Encode()
		stands, err := o.offer(ctx, value)
		if err != nil {
			return nil, err
		}
		if !stands {
			continue
		}
		// The stored fingerprint may name a host where this attempt's does not (invariant 4).
		frame := callFrame{o.owner, ours.Fingerprint}
		// The count goes on from that of the last offer over another journal, even if ours is a new one, so that no count is used twice.
		j := New(Takeover{
			Lease: l, Stores: stores, Key: terms.Key, TTL: terms.TTL, SentAt: began,
			Frame: frame, Value: value, Writes: o.writes, Steps: ours.Steps,
		})
		j.isCreator = ours.Writes == 0
		return j, nil
	}
}

func (o *opening) readCopies(ctx context.Context) (err error) {
	for i, store := range slices.Backward(o.stores) {
		o.standing[i], err = store.Continue(ctx, dispatch.Op{Kind: dispatch.Get, Key: o.Key})
		if err != nil {
			return err
		}
	}
	return nil
}

// successor returns the journal that is to replace what stands. Its count of writes is 0 only if it is a new one.
func (o *opening) successor(ctx context.Context) (record.Journal, error) {
	found, exists, err := Merge(o.standing)
	switch {
	case err != nil:
		return found, err
	case !exists:
		return record.Journal{Owner: o.owner, Fingerprint: o.Fingerprint}, nil
	}
	if err := o.lease.Confirm(ctx); err != nil {
		return found, err
	}
	if !found.Fingerprint.Matches(o.Fingerprint) {
		return found, ErrMismatch
	}
	Reseal(o.Keys, o.Key, found.Steps, 0)
	o.writes++
	found.Owner = o.owner
	found.Writes = o.writes
	return found, nil
}

// offer writes value over what was last seen in each store, and reports whether it stands in all.
func (o *opening) offer(ctx context.Context, value []byte) (stands bool, err error) {
	for i, store := range slices.Backward(o.stores) {
		o.standing[i], err = store.Continue(ctx, dispatch.Replace(o.Key, o.standing[i], value, o.TTL))
		if err != nil || !bytes.Equal(o.standing[i], value) {
			return false, err
		}
	}
	return true, nil
}

// Reseal seals the outcome of each step under the key that seals today. Each takeover restarts the
// journal's TTL, so a call that is retried for long enough would otherwise outlive the key of its steps.
// storedKey and reserved are those of the [Takeover].
//
// A step that no key opens stays as it is. So does a step in clear that has no room to grow.
func Reseal(keys seal.Keys, storedKey string, steps []record.Step, reserved int) {
	room := roomAfter(steps, reserved)
	for i, s := range steps {
		tag, sealed := keys.Reseal(seal.Place{Key: storedKey, Step: s.Name}, s.Tag, s.Result)
		growth := len(sealed) - len(s.Result)
		if growth <= room {
			steps[i] = record.Step{Tag: tag, Name: s.Name, Result: sealed}
			room -= growth
		}
	}
}
