package inbox

import (
	"context"
	"database/sql"
	"errors"
	"fmt"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/internal/record"
)

// This file binds the mark of a step's key to the request that made it.
//
// The mark outlives the Guard's record of the call. Without the binding, a payment of 99,900 cents
// that reuses the idempotency key of one of 100 would find its order done, and succeed on that.

var errAnotherRequest = fmt.Errorf("%w: inbox: another request with this call's key has marked the step's key", dedup.ErrMismatch)

// boundColumnSize is that of the column fingerprint in a mark with a binding, which is its second half.
const boundColumnSize = 32

// fingerprints are what the column fingerprint holds. Either may be empty.
type fingerprints struct {
	own     record.Fingerprint // from the option of Do
	binding record.Fingerprint // from [call.BindingOf]
}

// column is part of the stored format. It is the own fingerprint alone, unless there is a binding.
// Then the binding follows it, and zeros stand for an own fingerprint that is empty.
func (f fingerprints) column() []byte {
	if f.binding == "" {
		return []byte(f.own)
	}
	column := make([]byte, boundColumnSize)
	copy(column, f.own)
	copy(column[boundColumnSize/2:], f.binding)
	return column
}

func fingerprintsIn(column []byte) fingerprints {
	if len(column) != boundColumnSize {
		return fingerprints{own: record.Fingerprint(column)}
	}
	own, binding := column[:boundColumnSize/2], column[boundColumnSize/2:]
	if [boundColumnSize / 2]byte(own) == [boundColumnSize / 2]byte{} {
		own = nil
	}
	return fingerprints{record.Fingerprint(own), record.Fingerprint(binding)}
}

// bindings has the binding of each key that needs one, by the key's hash.
type bindings map[string]record.Fingerprint

// column returns the column fingerprint for a mark of Once or Claim.
func (b bindings) column(hash []byte) []byte {
	return fingerprints{binding: b[string(hash)]}.column()
}

// bindingsOf returns the bindings of keys, or none if the table has no place for them.
func (in *Inbox[Tx]) bindingsOf(ctx context.Context, tx Tx, keys ...string) (bindings, error) {
	var found bindings
	for _, key := range keys {
		binding := call.BindingOf(ctx, key)
		if binding == "" {
			continue
		}
		if found == nil {
			found = bindings{}
		}
		found[string(hashOf(key))] = binding
	}
	if found == nil {
		return nil, nil
	}
	usable, err := in.table.keepsFingerprints(ctx, tx)
	if !usable {
		return nil, err
	}
	return found, err
}

// checkBinding returns errAnotherRequest if the mark that a claim has met is bound to another request.
//
// A mark without a binding passes. It may be an earlier attempt's, in a release that
// stored none, and to refuse it could leave a payment charged and never booked.
func (in *Inbox[Tx]) checkBinding(ctx context.Context, tx Tx, hash []byte, binding record.Fingerprint) error {
	column, err := in.table.readFingerprint(ctx, tx, hash)
	if errors.Is(err, sql.ErrNoRows) {
		return errNoMark
	}
	if err != nil {
		return err
	}
	if earlier := fingerprintsIn(column).binding; earlier != "" && earlier != binding {
		return errAnotherRequest
	}
	return nil
}
