package mq

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/mq/internal/callback"
	"github.com/dedup/dedup/mq/internal/failure"
)

// This file calls the Deduper for a batch, and the handler inside that call. It tells the Deduper
// which keys are not done, by giving each an error. outcome.go reads the errors that come back.

var (
	errSplit    = errors.New("mq: the batch has failed, and is split")
	errDeferred = errors.New("mq: the message must follow one that is not done")
	errNoErrs   = errors.New("mq: OnceBatch has not returned an entry in Errs for each key")
)

// An ownFailure is the error of a message that is to blame for it. It has no Unwrap, so that
// neither the Deduper nor outcome.go takes what the handler has returned for an error of their own.
type ownFailure struct{ error }

// A hiddenFinal is a final error under a Deduper that rolls back, where it must make a dead letter. It has no
// Unwrap, since a Guard inside the Deduper would record the error, and then a redrive would not run (invariant 6).
type hiddenFinal struct{ error }

// A try is one call of the Deduper for a batch.
type try[M any] struct {
	*Consumer[M]
	ctx   context.Context // ends at shutdown
	batch []*message[M]

	// begin reports whether the work may begin. From then on, shutdown no longer ends the claim's context (invariant 7).
	begin func() bool
	// hung gets a value if the handler outlasts its MaxRun: the keys that are done all the same.
	hung chan map[string]bool
	// isCounted says that the run is in Consumer.runsBegun, and not yet in runsEnded.
	isCounted atomic.Bool

	run[M] // may be read once the Deduper has returned

	// These are for putOnHold.
	holdPause  time.Duration // the same for the whole batch, so that its messages come back together
	holdLogged bool          // one line in the log is enough for a batch
}

// A run is what came of the handler's call.
type run[M any] struct {
	given     []*message[M]   // what the handler got; empty if it did not run
	givenKeys map[string]bool // their keys; made only if given is not the whole batch

	// At most one of errByIndex and batchErr is set. The indexes here are into given.
	errByIndex map[int]error // the errors of the messages that are to blame
	batchErr   error         // the handler's failure, if that names no message
	acked      []int         // the messages that are done in spite of batchErr

	cancelCause error // why the Guard ended the handler's context, if it did
}

// succeeded reports whether the handler has run, and failed for no message.
func (r *run[M]) succeeded() bool {
	return len(r.given) > 0 && r.batchErr == nil && len(r.errByIndex) == 0
}

// wasGiven reports whether the handler got a message, or a copy of it.
func (t *try[M]) wasGiven(m *message[M]) bool {
	return len(t.given) == len(t.batch) || t.givenKeys[m.key]
}

// try gives each message of a batch an outcome. It needs a slot, and releases that.
func (c *Consumer[M]) try(ctx context.Context, batch []*message[M]) {
	defer c.releaseSlot()
	if first := batch[0]; first.invalid != nil { // an invalid message is always alone
		first.outcome = outcome{failure: Permanent(first.invalid)}
		return
	}
	claim, cancel := context.WithCancel(c.observer.Under(context.WithoutCancel(ctx)))
	t := &try[M]{Consumer: c, ctx: ctx, batch: batch, hung: make(chan map[string]bool, 1)}
	t.begin = context.AfterFunc(ctx, cancel)

	// The Deduper gets a goroutine of its own, which can be left behind if the handler hangs. That is so for
	// every try, because a MaxRun may be the Guard's own, which shows only in the context of the work.
	answer := make(chan []error, 1)
	go func() {
		defer cancel()
		defer t.begin() // stops watching ctx, if the work has not begun
		if c.batcher != nil {
			answer <- t.onceBatch(claim)
		} else {
			answer <- []error{t.once(claim)}
		}
	}()
	select {
	case errs := <-answer:
		t.conclude(errs)
	case doneKeys := <-t.hung:
		t.concludeHang(doneKeys)
	}
}

// once is for a batch of one, and returns the error of its message.
func (t *try[M]) once(claim context.Context) error {
	_, err := t.deduper.Once(claim, t.batch[0].key, func(work context.Context) error {
		mayBegin := t.begin()
		if !mayBegin {
			return errStopped
		}
		t.handleGiven(work, t.batch)
		return t.errByIndex[0]
	}, t.config.Options...)
	return err
}

// onceBatch returns an error for each message.
func (t *try[M]) onceBatch(claim context.Context) []error {
	keys := make([]string, len(t.batch))
	for i, m := range t.batch {
		keys[i] = m.key
	}
	options := t.config.Options
	if slices.ContainsFunc(t.batch, func(m *message[M]) bool { return m.follows }) {
		// If a crash left a message unrecorded and its follower done, the message would run again after that follower.
		options = append(slices.Clip(options), call.NewOption(call.InOrder, 0))
	}
	result, err := t.batcher.OnceBatch(claim, keys, t.workOnBatch, options...)
	if len(result.Errs) != len(keys) {
		// A wrapper has refused the call by itself. Nothing is known to be done.
		return slices.Repeat([]error{errors.Join(errNoErrs, err)}, len(keys))
	}
	return result.Errs
}

// workOnBatch is the work of OnceBatch. It reports failures key by key, in b.Errs. A Guard then records
// the keys that have no error and frees the others, and an inbox rolls all back if any has one.
func (t *try[M]) workOnBatch(ctx context.Context, b dedup.Batch) error {
	mayBegin := t.begin()
	if !mayBegin {
		return errStopped
	}
	t.deferFollowers(b) // of the keys that are in flight elsewhere, or could not be claimed

	// given[n] is t.batch[indexes[n]].
	indexes := slices.DeleteFunc(slices.Clone(b.First), func(i int) bool { return b.Errs[i] != nil })
	if len(indexes) == 0 {
		return nil
	}
	given := make([]*message[M], len(indexes))
	for n, i := range indexes {
		given[n] = t.batch[i]
	}
	t.handleGiven(ctx, given)

	if t.batchErr != nil {
		for n, i := range indexes {
			if _, isAcked := slices.BinarySearch(t.acked, n); !isAcked {
				b.Errs[i] = errSplit
			}
		}
		return nil
	}
	for n, err := range t.errByIndex {
		if isUnfinished(err) { // a final error stays as it is, for the Guard to record
			err = ownFailure{err}
		}
		b.Errs[indexes[n]] = err
	}
	t.deferFollowers(b) // of the messages that the handler has named
	return nil
}

// deferFollowers gives up the claim of each message that must follow an unfinished one (invariant 5).
// That replaces a failure of the follower's own, which may come from running out of turn.
func (t *try[M]) deferFollowers(b dedup.Batch) {
	if !t.batch[0].ordered || !slices.ContainsFunc(b.Errs, isUnfinished) {
		return
	}
	blockedGroups := map[string]bool{}
	unfinishedKeys := map[string]bool{} // a copy of an unfinished message blocks its own group, which may be another
	for i, m := range t.batch {
		_, isClaimed := slices.BinarySearch(b.First, i)
		if isClaimed && blockedGroups[m.group] {
			b.Errs[i] = errDeferred
		}
		if isUnfinished(b.Errs[i]) || unfinishedKeys[m.key] {
			blockedGroups[m.group] = true
			unfinishedKeys[m.key] = true
		}
	}
}

// isUnfinished reports whether a key with this error is still to be done. A final error finishes a key, as success does.
func isUnfinished(err error) bool {
	if err == nil {
		return false
	}
	_, isFinal := dedup.AsFinal(err)
	return !isFinal
}

// handleGiven runs the handler on the messages whose keys are claimed, and fills in t.run.
func (t *try[M]) handleGiven(work context.Context, given []*message[M]) {
	t.given = given
	if len(given) < len(t.batch) {
		t.givenKeys = make(map[string]bool, len(given))
		for _, m := range given {
			t.givenKeys[m.key] = true
		}
	}
	if err := given[0].knownFailure(); err != nil { // such a message is always alone
		t.errByIndex = map[int]error{0: err}
		return
	}
	err := t.runHandler(work, given)
	t.cancelCause = context.Cause(work)
	if err != nil {
		t.assignBlame(err)
	}
}

func (t *try[M]) runHandler(work context.Context, given []*message[M]) error {
	messages := make([]M, len(given))
	for i, m := range given {
		messages[i] = m.Message
	}
	first := given[0]
	if isRetryInPlace := first.attempt > max(first.Attempt, 1); !isRetryInPlace {
		t.runsBegun.Add(1)
		t.isCounted.Store(true)
	}
	defer t.countEnd()
	work, stopWatching := t.watchForHang(work, given)
	defer stopWatching()
	return callback.Recovered(func() error { return t.handle(work, messages) })
}

// countEnd counts the run as ended, once. A handler that hangs ends twice: when it is left behind, and when it returns.
func (t *try[M]) countEnd() {
	wasCounted := t.isCounted.Swap(false)
	if wasCounted {
		t.runsEnded.Add(1)
	}
}

// assignBlame sorts the handler's error into t.errByIndex, t.batchErr and t.acked.
func (t *try[M]) assignBlame(err error) {
	if afterAcks, ok := err.(*failure.AfterAcks); ok { //nolint:errorlint // an adapter returns it as it is
		err = afterAcks.Err
		if t.heedsAcks() {
			t.acked = afterAcks.Acked
		}
	}
	if len(t.acked) == len(t.given) {
		t.logOf(t.given[0]).WarnContext(t.ctx, "dedup: the handler failed after it had acknowledged its whole batch, which is done",
			"messages", len(t.given), "error", err)
		return
	}
	named, whole := failure.Blame(err, len(t.given))
	t.batchErr = whole
	t.errByIndex = make(map[int]error, len(named)) // a copy, since the handler may return one Partial many times
	for n, err := range named {
		if _, isFinal := dedup.AsFinal(err); isFinal && t.rollsBack {
			err = hiddenFinal{err}
		}
		t.errByIndex[n] = err
	}
}

// heedsAcks reports whether a message that the handler has acknowledged is done, whatever becomes of its batch.
func (c *Consumer[M]) heedsAcks() bool { return c.batcher != nil && !c.rollsBack }
