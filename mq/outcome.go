package mq

import (
	"errors"
	"math/bits"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/internal/pause"
	"github.com/dedup/dedup/mq/internal/failure"
)

// This file turns what the Deduper has answered into an outcome for each message of a try.

// holdBackoff gives the pauses of a message that is on hold.
var holdBackoff = pause.Backoff{First: 50 * time.Millisecond, Limit: time.Second}

// An outcome says what is next for a message that has been tried. Unless one of the
// first three fields is set, the message is tried again after pause, and uses up no attempt.
type outcome struct {
	done     bool
	handBack bool  // the message goes back to the broker, as its handler hangs
	failure  error // the message is to blame, and uses up an attempt; see afterFailure
	pause    time.Duration

	// These only tell the window how much of a batch was in vain.
	deferred   bool // the message must follow one that is not done
	rolledBack bool // the handler got through the message, and an inbox undid that for another's sake
}

// tryAgain is the outcome of a message that is tried again at once, at no cost.
var tryAgain = outcome{}

// conclude is given the Deduper's error for each message of the batch.
func (t *try[M]) conclude(errs []error) {
	for i, m := range t.batch {
		if t.wasGiven(m) {
			m.class.suspect = false // the process has outlived its run
		}
		m.outcome = t.outcomeOf(m, errs[i])
	}
	t.observeTry(errs)
	if t.batcher != nil {
		t.paceSplits()
	}
	if t.batchErr != nil {
		t.config.Logger.WarnContext(t.ctx, "dedup: the handler failed, and its batch is split",
			"source", t.batch[0].Source, "messages", len(t.given), "error", t.batchErr)
	}
}

// outcomeOf decides what is next for a message, and updates what the message must remember until then.
func (t *try[M]) outcomeOf(m *message[M], err error) outcome {
	if err == nil {
		return outcome{done: true}
	}
	if final, isFinal := dedup.AsFinal(err); isFinal {
		t.logOf(m).WarnContext(t.ctx, "dedup: a message has ended in a final error, and is done", "code", final.Code, "error", err)
		return outcome{done: true}
	}
	if errors.Is(err, errDeferred) {
		return outcome{deferred: true}
	}
	if !t.wasGiven(m) {
		return t.putOnHold(m, err)
	}
	if errors.Is(err, call.ErrConnectionLost) && !m.hadFreeRun && m.knownFailure() == nil && !t.askedForDelay() {
		// An inbox's connection may have died in the commit, and the next claim tells whether that has succeeded.
		m.hadFreeRun = true
		return tryAgain
	}
	if own, isNamed := errors.AsType[ownFailure](err); isNamed {
		return t.outcomeOfOwnFailure(m, own.error)
	}

	// No message is named, or another one is. If the handler has succeeded, err is from an inbox's commit.
	isAlone := len(t.given) == 1
	switch {
	case t.batchErr != nil:
		return t.split(m)
	case t.succeeded() && !isAlone:
		return t.split(m) // one message can fail the commit of all, as by a deferred constraint
	case t.succeeded():
		// Either the commit has failed, or only its reply. The next claim tells which; see knownFailure.
		m.commitErr = err
		m.class.limit = 1
		return tryAgain
	case isAlone:
		return t.outcomeOfOwnFailure(m, err) // Once returns the handler's error as it is
	default:
		return outcome{rolledBack: true}
	}
}

// askedForDelay reports whether the handler has returned a [RetryAfter], which holds whatever else has happened.
func (r *run[M]) askedForDelay() bool {
	for _, err := range r.errByIndex {
		if errors.As(err, new(failure.Later)) {
			return true
		}
	}
	return errors.As(r.batchErr, new(failure.Later))
}

// putOnHold is for a message whose key this try did not get, because the key is in flight elsewhere or the store is down.
func (t *try[M]) putOnHold(m *message[M], err error) outcome {
	isWorthLogging := !errors.Is(err, dedup.ErrInFlight) && t.ctx.Err() == nil
	if isWorthLogging && !m.holdLogged {
		if !t.holdLogged {
			t.logOf(m).WarnContext(t.ctx, "dedup: holding a message", "error", err)
		}
		m.holdLogged = true
		t.holdLogged = true
	}
	m.holds++
	m.class.history = max(m.class.history, wasOnHold)
	if t.holdPause == 0 {
		t.holdPause = holdBackoff.After(m.holds)
	}
	return outcome{pause: t.holdPause}
}

// outcomeOfOwnFailure is for a message whose own run has failed. That uses up an attempt (invariant 2), unless an outage or a
// closing Guard was the cause (invariant 3). Only one such run is free, since the handler may itself be the cause.
func (t *try[M]) outcomeOfOwnFailure(m *message[M], err error) outcome {
	if hidden, ok := errors.AsType[hiddenFinal](err); ok {
		err = Permanent(hidden.error)
	}
	// A handler that has asked for a delay gets it, whatever else has happened.
	mayBeFree := m.knownFailure() == nil && !errors.As(err, new(failure.Later))
	m.holds = 0
	m.holdLogged = false
	m.commitErr = nil

	switch {
	case mayBeFree && errors.Is(t.cancelCause, backend.ErrClosed):
		return tryAgain // a closed Guard runs nothing more, so the message stays on hold until shutdown
	case mayBeFree && !m.hadFreeRun && t.metOutage(err):
		m.hadFreeRun = true
		return tryAgain
	default:
		return outcome{failure: err}
	}
}

// metOutage reports whether the handler's error may be the fault of the store or the Guard.
func (t *try[M]) metOutage(err error) bool {
	lostLease := t.cancelCause == dedup.ErrLeaseLost //nolint:errorlint // MaxRun wraps it, and is the handler's fault
	stepFailed := t.resumable && errors.Is(err, dedup.ErrUnavailable)
	guardIsClosing := errors.Is(err, backend.ErrClosed) // it may refuse the handler's own calls before it cancels the handler
	return lostLease || stepFailed || guardIsClosing
}

// split is for a message of a batch that has failed as a whole. Nothing keeps the halves as such:
// each message gets a lower limit, and the schedule forms smaller batches from them (invariant 4).
func (t *try[M]) split(m *message[M]) outcome {
	m.class.limit = splitLimit(len(t.given) - len(t.acked))
	asked, _ := errors.AsType[failure.Later](t.batchErr)
	return outcome{pause: asked.Delay}
}

// splitLimit returns the largest power of two below size, or 1: 256 for 500, and 128 for 256. Powers of two keep the classes few.
func splitLimit(size int) int { return 1 << max(bits.Len(uint(size-1))-1, 0) }

// paceSplits adds a pause to a split if more tries have failed in a row than the search for one failing
// message takes. Then the handler is probably down, and to split at full speed would flood what it calls.
// With a MaxBatch of 500, a search takes up to 2 × 9 tries, so the pauses begin with the 19th failure.
//
// A failure that no retry can mend is no sign of an outage, so a run of bad messages is not slowed down.
func (t *try[M]) paceSplits() {
	metBadMessage := isPermanent(t.batchErr) || len(t.given) == 1 && isPermanent(t.errByIndex[0])
	if len(t.given) == 0 || metBadMessage {
		return
	}
	namedItsFailures := t.batchErr == nil && len(t.given) > 1
	if t.succeeded() || len(t.acked) > 0 || namedItsFailures {
		t.failedInARow.Store(0)
		return
	}
	failedInARow := t.failedInARow.Add(1)
	if t.batchErr == nil {
		return // the message was alone, and has a backoff of its own
	}

	var slowSplits int
	var delay time.Duration
	if longestSearch := 2 * bits.Len(uint(t.config.MaxBatch)); failedInARow > int64(longestSearch) {
		slowSplits = t.batch[0].slowSplits + 1
		delay = t.backoff(slowSplits)
	}
	for _, m := range t.batch {
		if t.wasGiven(m) {
			m.slowSplits = slowSplits
			m.outcome.pause = max(m.outcome.pause, delay)
		}
	}
}

// isPermanent reports whether err is one that no retry can mend: a [Permanent] or a final error.
func isPermanent(err error) bool {
	if err == nil {
		return false
	}
	_, isFinal := dedup.AsFinal(err)
	return isFinal || errors.As(err, new(failure.Permanent)) || errors.As(err, new(hiddenFinal))
}
