package journal

import (
	"bytes"
	"context"
	"slices"
	"time"

	"github.com/dedup/dedup/internal/dispatch"
	"github.com/dedup/dedup/internal/lease"
	"github.com/dedup/dedup/internal/record"
)

// Open creates the journal, or takes over the one that stands (invariant 2). l is the lease on the call's key.
func Open(ctx context.Context, client *lease.Client, l *lease.Lease, terms Terms) (*Journal, error) {
	j := &Journal{lease: l, terms: terms, owner: record.NewNonce(), turn: make(chan struct{}, 1), writtenAt: time.Now()}
	for _, store := range slices.Backward(client.Stores()) {
		j.copies = append(j.copies, &storedCopy{client: store})
	}
	// With one store, a Create does for the read. With two, it could put an intruder's copy beside the journal.
	for i := 0; i < len(j.copies) && len(j.copies) > 1; i++ {
		var err error
		if j.copies[i].standing, err = j.send(ctx, j.copies[i], dispatch.Op{Kind: dispatch.Get}); err != nil {
			return nil, err
		}
	}
	for {
		ours, err := j.successor(ctx)
		if err != nil {
			return nil, err
		}
		if stands, err := j.offer(ctx, ours.Encode()); err != nil {
			return nil, err
		} else if stands {
			j.adopt(ours)
			return j, nil
		}
	}
}

// successor returns the journal that is to replace what stands. Its count of writes is 0 only if it is a new one.
func (j *Journal) successor(ctx context.Context) (record.Journal, error) {
	var values [][]byte
	for _, c := range slices.Backward(j.copies) {
		values = append(values, c.standing)
	}
	found, exists, err := Merge(values)
	switch {
	case err != nil:
		return found, err
	case !exists:
		return record.Journal{Owner: j.owner, Fingerprint: j.terms.Fingerprint}, nil
	}
	if err := j.lease.Confirm(ctx); err != nil {
		return found, err
	}
	if !found.Fingerprint.Matches(j.terms.Fingerprint) {
		return found, ErrMismatch
	}
	j.reseal(found.Steps)
	j.writes++
	found.Owner, found.Writes = j.owner, j.writes
	return found, nil
}

// offer writes value over what was last seen in each store, and reports whether it stands in all.
func (j *Journal) offer(ctx context.Context, value []byte) (stands bool, err error) {
	for _, c := range j.copies {
		op := dispatch.Op{Kind: dispatch.Swap, Old: c.standing, Value: value}
		if c.standing == nil {
			op.Kind = dispatch.Create
		}
		if c.standing, err = j.send(ctx, c, op); err != nil || !bytes.Equal(c.standing, value) {
			return false, err
		}
	}
	return true, nil
}

func (j *Journal) adopt(r record.Journal) {
	j.writes, j.created = r.Writes, r.Writes == 0
	j.terms.Fingerprint = r.Fingerprint // which may name a host where this attempt's does not (invariant 4)
	for _, s := range r.Steps {
		j.steps = append(j.steps, &step{Step: s})
	}
}
