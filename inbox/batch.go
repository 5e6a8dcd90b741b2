package inbox

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/call"
)

var errRolledBack = errors.New("inbox: the work was rolled back, since another key of its batch has failed")

// ClaimBatch is [Inbox.Claim] for up to [dedup.MaxBatch] keys, which it sends together. It returns the indexes
// of the keys that it is the first to mark, in ascending order. Of a key that is given twice, it has the first.
// After any error, also a [dedup.ErrMismatch] for one of the keys, roll tx back.
//
// Batches that overlap do not deadlock, in whatever order they have their keys. Transactions that
// claim more than once can, so claim all of a transaction's keys in one call. On MySQL,
// two that wait for a third can also deadlock when that one rolls back.
func (in *Inbox[Tx]) ClaimBatch(ctx context.Context, tx Tx, keys []string) (first []int, err error) {
	checked, err := call.CheckKeys(keys)
	if err != nil {
		return nil, err
	}
	c, err := in.claimAll(ctx, tx, ownedByCaller, keys, checked)
	return c.first, in.failure(err)
}

// A batchClaim is what came of an attempt to mark many keys.
type batchClaim struct {
	first []int
	pending
}

// A hashed is a key's hash, and its index in a batch.
type hashed struct {
	hash  [sha256.Size]byte
	index int
}

func (in *Inbox[Tx]) claimAll(ctx context.Context, tx Tx, by owner, keys []string, checked call.Keys) (c batchClaim, err error) {
	sorted := make([]*hashed, len(checked.Distinct))
	for n, i := range checked.Distinct {
		sorted[n] = &hashed{[sha256.Size]byte(hashOf(keys[i])), i}
	}
	slices.SortFunc(sorted, func(a, b *hashed) int { return bytes.Compare(a.hash[:], b.hash[:]) })
	asked := make([]byte, 0, len(sorted)*sha256.Size)
	for _, h := range sorted {
		asked = append(asked, h.hash[:]...)
	}

	bound, err := in.bindingsOf(ctx, tx, keys...)
	if err != nil {
		return batchClaim{}, err
	}
	var marked []byte
	marked, c.pending, err = in.table.claimAll(ctx, tx, by, asked, bound)
	if err != nil {
		return batchClaim{}, err
	}
	for hash := range slices.Chunk(marked, sha256.Size) {
		n, found := slices.BinarySearchFunc(sorted, hash, func(h *hashed, hash []byte) int { return bytes.Compare(h.hash[:], hash) })
		if !found {
			return batchClaim{}, errors.New("the table dedup_inbox has changed a key's hash")
		}
		c.first = append(c.first, sorted[n].index)
		delete(bound, string(hash))
	}
	// The bindings that are left are those of duplicates.
	for hash, binding := range bound {
		if err := in.checkBinding(ctx, tx, []byte(hash), binding); err != nil {
			return batchClaim{}, err
		}
	}
	slices.Sort(c.first)
	return c, nil
}

// OnceBatch is [Inbox.Once] for up to [dedup.MaxBatch] keys. It begins a transaction, claims them as
// [Inbox.ClaimBatch] does, runs fn once for those that are new, and commits. If there are none, fn does
// not run. It waits for keys that another transaction has claimed, and accepts no options.
//
// The error is nil only if every key is done, and it is safe to call again with the same keys.
// If fn fails, panics, or sets the Batch's Errs for any of its new keys, all is rolled back.
func (in *Inbox[Tx]) OnceBatch(ctx context.Context, keys []string, fn func(context.Context, dedup.Batch) error, opts ...dedup.CallOption) (dedup.Batch, error) {
	checked, err := call.CheckKeys(keys)
	// One transaction records its keys in any order that package mq could ask for.
	_, wrongOption := call.Apply(call.Settings{}, "an inbox", opts, call.InOrder)
	if err == nil && (wrongOption != nil || fn == nil) {
		err = errArguments
	}
	if err != nil || len(keys) == 0 {
		return failAll(keys, err)
	}
	for {
		b, err := in.tryBatch(ctx, keys, checked, fn)
		// As in transact, a claim that has waited for another transaction may have to look again.
		if len(b.First) > 0 || codeOf(err) != serializationFailure {
			checked.Share(b.Errs)
			return b, err
		}
	}
}

func failAll(keys []string, err error) (dedup.Batch, error) {
	return dedup.Batch{Errs: slices.Repeat([]error{err}, len(keys))}, err
}

func (in *Inbox[Tx]) tryBatch(ctx context.Context, keys []string, checked call.Keys, fn func(context.Context, dedup.Batch) error) (b dedup.Batch, err error) {
	tx, end, err := in.table.begin(ctx)
	if err != nil {
		return failAll(keys, in.unavailable(ctx, err))
	}
	defer func() {
		reconnect := len(b.First) == 0 && codeOf(err) == readOnly
		isLost := end(reconnect)
		if isLost {
			for _, i := range b.First {
				b.Errs[i] = afterLostConnection(ctx, b.Errs[i])
			}
		}
	}()
	c, err := in.claimAll(ctx, tx, ownedByInbox, keys, checked)
	if err != nil {
		return failAll(keys, in.unavailable(ctx, err))
	}
	if len(c.first) == 0 && !c.unconfirmed {
		return failAll(keys, nil)
	}

	named := make([]error, len(keys))
	if len(c.first) > 0 {
		err = fn(context.WithValue(call.ForBatch(ctx), txKey[Tx]{in}, tx), dedup.Batch{First: slices.Clone(c.first), Errs: named})
	}
	ofWork := err               // the error of each new key that has none of its own
	confirmed := !c.unconfirmed // the marks of the duplicates would outlive a failover
	if err == nil && slices.ContainsFunc(c.first, func(i int) bool { return named[i] != nil }) {
		ofWork = errRolledBack
	} else if err == nil {
		confirmed, ofWork = in.commitBatch(ctx, tx, c)
	}

	var ofEarlier error // the error of each duplicate
	if !confirmed {
		ofEarlier = fmt.Errorf("%w: inbox: the standby is not known to have the mark", dedup.ErrUnavailable)
	}
	b, _ = failAll(keys, ofEarlier)
	b.First = c.first
	for _, i := range c.first {
		b.Errs[i] = cmp.Or(named[i], ofWork)
		err = cmp.Or(err, named[i])
	}
	return b, cmp.Or(err, ofWork, ofEarlier)
}

// commitBatch also reports whether the marks that the claim has met would outlive a failover.
func (in *Inbox[Tx]) commitBatch(ctx context.Context, tx Tx, c batchClaim) (confirmed bool, err error) {
	waits := true
	if c.unconfirmed && len(c.first) > 0 { // the work may have lowered synchronous_commit
		waits, err = in.table.awaitsStandby(ctx, tx)
	}
	if err == nil {
		err = in.commit(ctx, tx, c.pending)
	}
	if err != nil {
		return !c.unconfirmed, commitError(ctx, len(c.first) > 0, err)
	}
	return waits, nil
}
