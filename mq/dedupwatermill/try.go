package dedupwatermill

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/call"
)

// This file calls the Deduper, and the handler inside that call. delivery.go reads what has come of it.

var (
	errStopped  = errors.New("dedupwatermill: the message's context ended before its handler began")
	errPanicked = errors.New("dedupwatermill: the handler panicked")
	errNacked   = errors.New("dedupwatermill: the handler called Nack")
	errPoisoned = errors.New("dedupwatermill: a PoisonQueue has taken the message")

	errNilOutput     = invalid("the handler returned a nil message")
	errInboxOutput   = invalid("the handler returned messages, which an inbox cannot keep; write them to an outbox table in its transaction")
	errWrapperOutput = invalid("the handler returned messages, which this wrapper of a Guard cannot keep; " +
		"give the wrapper the method RollsBack, and pass the options of Once on")
	errOutputsNotRead = fmt.Errorf("%w: the wrapper has not passed the call and its options to its Guard, which keeps the outputs", dedup.ErrNoResult)
)

// A hiddenFinal is a final error that must not be recorded. It has no Unwrap, so that no Guard inside the Deduper finds it.
type hiddenFinal struct{ error }

// A try is one call of the Deduper.
type try struct {
	err     error              // the Deduper's, or why a duplicate's outputs cannot be read
	outputs []*message.Message // the handler's, from this try or an earlier one
	kept    call.Result        // those outputs as stored

	// The rest is set if the handler ran.
	ran         bool
	handlerErr  error
	isNacked    bool
	isPoisoned  bool  // by a PoisonQueue inside the middleware
	cancelCause error // why the Guard ended the handler's context, if it did
	refusal     error // why the outputs cannot be accepted
	failure     error // why the work must not be recorded, or nil
}

func (d *delivery) try() *try {
	// The message's context can end the claim, but not an inbox's transaction once the work has begun.
	// Otherwise a handler that calls Ack, at which a subscriber ends that context, would be rolled back.
	claim, cancel := context.WithCancel(d.observer.Under(context.WithoutCancel(d.ctx)))
	defer cancel()
	stopWatching := context.AfterFunc(d.waiting, cancel)
	defer stopWatching()

	t := new(try)
	work := func(ctx context.Context) error {
		stopWatching()
		if d.waiting.Err() != nil {
			return errStopped
		}
		return d.run(ctx, t)
	}
	var opts []dedup.CallOption // An inbox takes none.
	if !d.rollsBack {
		opts = append(opts, call.NewKeep(&t.kept))
	}
	_, t.err = d.deduper.Once(claim, d.key, work, opts...)
	if !t.ran && t.err == nil {
		t.outputs, t.err = d.replay(t.kept)
	}
	return t
}

// replay returns the outputs of a message that was done before.
func (d *delivery) replay(kept call.Result) ([]*message.Message, error) {
	mayHaveOutputs := !d.rollsBack && message.PublishTopicFromCtx(d.ctx) != ""
	if mayHaveOutputs && !kept.IsKept {
		return nil, errOutputsNotRead
	}
	// The router publishes after Timeout has cancelled the delivery's context, and some publishers refuse such a context.
	return decodeOutputs(context.WithoutCancel(d.ctx), kept.Bytes)
}

// run calls the handler, fills in t, and returns what the Deduper is to hear.
func (d *delivery) run(work context.Context, t *try) error {
	t.ran = true
	// These stand if the handler panics, and a wrapper recovers.
	t.handlerErr = errPanicked
	t.failure = errPanicked

	wasPoisoned := watchForPoison(d.msg)
	t.outputs, t.handlerErr = d.callHandler(work)
	t.isPoisoned = wasPoisoned()
	t.isNacked = isClosed(d.msg.Nacked())
	t.cancelCause = context.Cause(work)

	t.failure = t.failureOfHandler(d.rollsBack)
	if t.failure != nil {
		return t.failure
	}
	if len(t.outputs) == 0 {
		return t.handlerErr // nil, or a final error for the Guard to record
	}
	t.refusal = t.checkOutputs(work)
	if t.refusal != nil {
		t.failure = t.refusal
		return t.failure
	}
	// A record has room for outputs or for a final error. The error is only ever logged, so the outputs take it.
	t.kept.Bytes = encodeOutputs(t.outputs)
	return nil
}

// watchForPoison returns a function that reports whether a PoisonQueue has taken msg since. That hides the
// handler's error, and shows only in the metadata. A dead letter that is sent again and fails as before
// would look unchanged, so its own handler's name is first taken off it, for the PoisonQueue to put back.
func watchForPoison(msg *message.Message) func() bool {
	marks := func() (reason, handlerName string) {
		return msg.Metadata[middleware.ReasonForPoisonedKey], msg.Metadata[middleware.PoisonedHandlerKey]
	}
	if _, handlerName := marks(); handlerName == message.HandlerNameFromCtx(msg.Context()) {
		delete(msg.Metadata, middleware.PoisonedHandlerKey)
	}
	earlierReason, earlierName := marks()
	return func() bool {
		reason, handlerName := marks()
		return reason != "" && (reason != earlierReason || handlerName != earlierName)
	}
}

// callHandler gives the handler a context with the values of work, which ends with work or with the delivery.
func (d *delivery) callHandler(work context.Context) ([]*message.Message, error) {
	ctx, cancel := context.WithCancelCause(work)
	defer cancel(nil)
	deadline, hasDeadline := d.ctx.Deadline()
	if hasDeadline {
		var release context.CancelFunc
		ctx, release = context.WithDeadline(ctx, deadline)
		defer release()
	}
	delivered := d.ctx
	passOnEnd := func() {
		// A deadline ends ctx by itself, and so the handler sees DeadlineExceeded rather than Canceled.
		if errors.Is(delivered.Err(), context.Canceled) {
			cancel(context.Cause(delivered))
		}
	}
	passOnEnd()
	stopWatching := context.AfterFunc(delivered, passOnEnd)
	defer stopWatching()

	// Retry and PoisonQueue go on to use the message, and must not find a context that has ended here.
	defer d.msg.SetContext(d.msg.Context())
	d.msg.SetContext(ctx)
	return d.handler(d.msg)
}

// failureOfHandler returns nil if the handler has finished the message, with success or with a final error.
func (t *try) failureOfHandler(rollsBack bool) error {
	switch {
	case t.handlerErr != nil && !isFinal(t.handlerErr):
		return t.handlerErr
	case t.isNacked:
		return errNacked
	case t.isPoisoned:
		return errPoisoned
	case t.handlerErr != nil && rollsBack:
		return hiddenFinal{t.handlerErr}
	default:
		return nil
	}
}

func (t *try) checkOutputs(work context.Context) error {
	innermost := call.WorkOf(work).Call
	isInInbox := innermost != nil && innermost.Namespace == ""
	switch {
	case isInInbox:
		return errInboxOutput
	case !t.kept.IsKept:
		return errWrapperOutput
	case slices.Contains(t.outputs, nil):
		return errNilOutput
	default:
		return nil
	}
}

// isFinished reports whether the run's work stands. Under a Guard it does even if the store has not taken the record.
func (t *try) isFinished() bool {
	return t.failure == nil && (t.err == nil || isFinal(t.err))
}

// metOutage reports whether the run lost its lease, or its inbox's connection.
func (t *try) metOutage() bool {
	lostLease := t.cancelCause == dedup.ErrLeaseLost //nolint:errorlint // MaxRun wraps it, and is the handler's fault
	return lostLease || errors.Is(t.err, call.ErrConnectionLost)
}

func (t *try) metClosingGuard() bool { return errors.Is(t.cancelCause, backend.ErrClosed) }
