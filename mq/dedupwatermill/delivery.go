package dedupwatermill

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/pause"
	"github.com/dedup/dedup/mq"
	"github.com/dedup/dedup/mq/internal/report"
)

// This file decides what the router hears of a message, and how long the message waits until then.

// leastStay is how long a message stays here if it is likely to come back at once and meet the same fate.
// Many brokers have no pause after a Nack, and would deliver such a message 100,000 times a second.
const leastStay = time.Second

// holdBackoff gives the pauses of a message that waits for its key.
var holdBackoff = pause.Backoff{First: 50 * time.Millisecond, Limit: time.Second}

// A delivery is one call of the middleware.
type delivery struct {
	*route
	msg *message.Message
	key string

	ctx     context.Context // the handler's context ends with this one
	waiting context.Context // the wait for the key ends with this one

	holds      int  // tries that have ended in a pause
	holdLogged bool // one of those has been logged
	hadFreeRun bool // a run has failed in an outage, and was repeated
}

// process tries the message until it has an answer for the router.
func (d *delivery) process() ([]*message.Message, error) {
	if err := d.admit(); err != nil {
		return nil, refuse(err)
	}

	d.waiting = d.ctx
	if d.ctx.Err() != nil {
		// This need not be a shutdown. Timeout leaves its cancelled context on the message for Retry's next attempt, and
		// gochannel can pass on that of a finished request. To hand such a message back untried would repeat for ever.
		var cancel context.CancelFunc
		d.waiting, cancel = context.WithTimeout(context.WithoutCancel(d.ctx), leastStay)
		defer cancel()
	}

	// After a Nack the broker delivers the message again, and the router's Ack does nothing.
	for !isClosed(d.msg.Nacked()) {
		isAcked := isClosed(d.msg.Acked())
		if isAcked {
			// A subscriber ends the context at the Ack, but the work is still to be done, and no broker will ask again.
			d.ctx = context.WithoutCancel(d.ctx)
			d.waiting = d.ctx
		}

		t := d.try()
		d.observe(t)
		switch {
		case !t.ran && isAcked && errors.Is(t.err, backend.ErrClosed):
			return nil, fmt.Errorf("dedupwatermill: the message has had its Ack, and was not handled: %w", t.err)
		case t.ran && !d.mayRunAgain(t):
			return d.answerRun(t)
		case !t.ran && isDone(t.err):
			return d.answerDuplicate(t)
		}
		d.hadFreeRun = d.hadFreeRun || t.ran
		d.hold(t.err)
	}
	return nil, nil
}

// admit gives the message its key, or reports why it cannot be handled.
func (d *delivery) admit() (err error) {
	if d.isStopped.Load() {
		d.observer.Refused(d.ctx, report.Permanent, errWrapperOutput)
		return errWrapperOutput
	}
	d.key, err = d.keyOf(d.msg)
	if errors.Is(err, mq.ErrNoID) {
		d.observer.Refused(d.ctx, report.NoID, err)
	} else if err != nil {
		d.observer.Refused(d.ctx, report.InvalidID, err)
	}
	return err
}

// observe reports a try, unless the end of the wait has cut it short, which says nothing of the store.
func (d *delivery) observe(t *try) {
	switch {
	case t.ran && t.isFinished():
		d.observer.Tried(d.ctx, true, t.handlerErr)
	case t.ran:
		d.observer.Tried(d.ctx, true, cmp.Or(t.failure, t.err))
	case isDone(t.err) || d.waiting.Err() == nil:
		d.observer.Tried(d.ctx, false, t.err)
	}
}

// isDone reports whether the Deduper's error, from a call that ran nothing, means that the work was done before.
func isDone(err error) bool {
	return err == nil || isFinal(err) || errors.Is(err, dedup.ErrNoResult)
}

// mayRunAgain reports whether a run has failed through no fault of the message, so that PoisonQueue must not hear of it.
func (d *delivery) mayRunAgain(t *try) bool {
	if t.isFinished() || t.isPoisoned {
		return false
	}
	waitTookItsTime := d.holds > 0 && hasEnded(d.ctx)
	// Only one run in an outage is free, since the handler may itself be the cause.
	return waitTookItsTime || t.metClosingGuard() || t.metOutage() && !d.hadFreeRun
}

// hold pauses before the next try. If the wait is over, it hands the message back.
func (d *delivery) hold(cause error) {
	isWorthLogging := !errors.Is(cause, dedup.ErrInFlight) && d.waiting.Err() == nil
	if isWorthLogging && !d.holdLogged {
		d.log().WarnContext(d.ctx, "dedup: holding a message", "error", cause)
		d.holdLogged = true
	}
	d.holds++
	mayGoOn := pause.Sleep(d.waiting, holdBackoff.After(d.holds))
	if !mayGoOn {
		d.msg.Nack() // This does nothing after an Ack, and then the message goes on waiting.
	}
}

// answerRun is for a try in which the handler ran.
func (d *delivery) answerRun(t *try) ([]*message.Message, error) {
	switch {
	case t.refusal != nil:
		if errors.Is(t.refusal, errWrapperOutput) {
			d.isStopped.Store(true)
		}
		return nil, refuse(t.refusal)
	case t.isFinished():
		d.logIfFinal(t.handlerErr)
		return detach(t.outputs), nil
	case t.failure == nil:
		return nil, t.err // The handler has succeeded, and an inbox's commit has not.
	case d.rollsBack || t.isNacked:
		return nil, t.handlerErr // The outputs tell of work that is undone, or will run again.
	default:
		return detach(t.outputs), t.handlerErr // IgnoreErrors and PoisonQueue have these published.
	}
}

// answerDuplicate is for a try that has found the work done.
func (d *delivery) answerDuplicate(t *try) ([]*message.Message, error) {
	if errors.Is(t.err, dedup.ErrNoResult) {
		return nil, refuse(fmt.Errorf("the outputs cannot be published again, as when they took over %d bytes: %w", dedup.MaxResult, t.err))
	}
	d.logIfFinal(t.err)
	return t.outputs, nil
}

// detach revives the contexts of outputs that carry the handler's, which ends before the router publishes them.
func detach(outputs []*message.Message) []*message.Message {
	for _, output := range outputs {
		if output != nil && output.Context().Err() != nil {
			output.SetContext(context.WithoutCancel(output.Context()))
		}
	}
	return outputs
}

// refuse returns an error that no retry can mend, after a pause. The pause ignores
// the context, since under a short Timeout that would leave next to nothing of it.
func refuse(cause error) error {
	time.Sleep(leastStay)
	return fmt.Errorf("dedupwatermill: %w", cause)
}

func (d *delivery) logIfFinal(err error) {
	if final, ok := dedup.AsFinal(err); ok {
		d.log().WarnContext(d.ctx, "dedup: a message has ended in a final error, and is done", "code", final.Code, "error", err)
	}
}

func (d *delivery) log() *slog.Logger {
	return slog.With("consumer", d.name, "handler", message.HandlerNameFromCtx(d.ctx),
		"source", message.SubscribeTopicFromCtx(d.ctx), "id", fmt.Sprintf("%.200s", d.id(d.msg)))
}

func isFinal(err error) bool {
	_, ok := dedup.AsFinal(err)
	return ok
}

// hasEnded reads the deadline too, since the handler's own timer for it can fire before that of ctx.
func hasEnded(ctx context.Context) bool {
	deadline, hasDeadline := ctx.Deadline()
	return ctx.Err() != nil || hasDeadline && !time.Now().Before(deadline)
}

func isClosed(signal <-chan struct{}) bool {
	select {
	case <-signal:
		return true
	default:
		return false
	}
}
