package mq

import (
	"context"
	"errors"
	"slices"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/call"
)

// A batch's keys get these errors from its work, and so do their copies.
var (
	errSplit    = errors.New("mq: the batch has failed, and is split")
	errHeldBack = errors.New("mq: the message must follow one that is not done")
)

// An ownFailure is the error of a message that is to blame for it. It has no Unwrap, so the Guard takes it for nothing else.
type ownFailure struct{ error }

// onceBatch returns an error for each message.
func (t *try[M]) onceBatch(claim context.Context) []error {
	keys := make([]string, len(t.batch))
	for i, m := range t.batch {
		keys[i] = m.key
	}
	options := t.config.Options
	if slices.ContainsFunc(t.batch, func(m *message[M]) bool { return m.follows }) {
		// If a crash left a message unrecorded and its follower done, it would run again after that follower.
		options = append(slices.Clip(options), call.NewOption(call.InOrder, 0))
	}
	result, err := t.batcher.OnceBatch(claim, keys, t.workOnBatch, options...)
	if len(result.Errs) != len(keys) {
		// A wrapper has refused the call by itself. Nothing is known to be done.
		return slices.Repeat([]error{errors.Join(errNoErrs, err)}, len(keys))
	}
	return result.Errs
}

var errNoErrs = errors.New("mq: OnceBatch has not returned an entry in Errs for each key")

func (t *try[M]) workOnBatch(ctx context.Context, b dedup.Batch) error {
	if !t.begin() {
		return errStopped
	}
	t.holdBackFollowers(b)
	indexes := slices.DeleteFunc(slices.Clone(b.First), func(i int) bool { return b.Errs[i] != nil })
	if len(indexes) == 0 {
		return nil
	}
	given := make([]*message[M], len(indexes))
	t.claimed = make(map[string]bool, len(indexes))
	for place, i := range indexes {
		given[place] = t.batch[i]
		t.claimed[t.batch[i].key] = true
	}

	t.call(ctx, given)
	if t.whole != nil {
		for place, i := range indexes {
			if !t.isAcked(place) {
				b.Errs[i] = errSplit
			}
		}
		return nil
	}
	for place, err := range t.named {
		if isUndone(err) {
			err = ownFailure{err}
		}
		b.Errs[indexes[place]] = err
	}
	t.holdBackFollowers(b)
	return nil
}

// holdBackFollowers gives up the claim of each message that must follow one which is not done.
// A failure of its own does not count then, since that may come from running out of turn.
func (t *try[M]) holdBackFollowers(b dedup.Batch) {
	if !t.ordered || !slices.ContainsFunc(b.Errs, isUndone) {
		return
	}
	// A copy of a message can stand in another line than the first.
	lines, keys := map[string]bool{}, map[string]bool{}
	for i, m := range t.batch {
		if _, claimed := slices.BinarySearch(b.First, i); claimed && lines[m.order] {
			b.Errs[i] = errHeldBack
		}
		if isUndone(b.Errs[i]) || keys[m.key] {
			lines[m.order], keys[m.key] = true, true
		}
	}
}

func isUndone(err error) bool {
	if err == nil {
		return false
	}
	_, isFinal := dedup.AsFinal(err)
	return !isFinal
}
