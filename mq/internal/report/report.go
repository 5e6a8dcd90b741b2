// Package report tells an observer what a consumer has made of each try of a message, in the same words for every adapter.
package report

import (
	"context"
	"errors"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/call"
)

// A Reason says why a message is given up. The reasons are labels of metrics, which users' alerts name.
type Reason string

// The reasons.
const (
	NoID              Reason = "no-id"
	InvalidID         Reason = "invalid-id" // it is too long, or a function that describes the message has panicked
	TooManyDeliveries Reason = "too-many-deliveries"
	Permanent         Reason = "permanent"
	MaxAttempts       Reason = "max-attempts"
	LastDelivery      Reason = "last-delivery" // a shutdown has kept the message from running, and its broker will not deliver it again
)

// An Observer reports for one consumer.
type Observer struct {
	origin  call.Origin
	observe dedup.Observer // nil if nobody listens
}

// NewObserver returns one that reports to own, or if that is nil to the observers of the Deduper, if that has any.
func NewObserver(consumer string, own dedup.Observer, deduper any) *Observer {
	o := &Observer{origin: call.Origin{Consumer: consumer}}
	guard, hasObservers := deduper.(interface {
		Observe(context.Context, dedup.Event)
	})
	switch {
	case own != nil:
		o.observe = func(ctx context.Context, event dedup.Event) {
			event.Start = time.Now()
			own(ctx, event)
		}
	case hasObservers:
		o.observe = guard.Observe // which reads the clock only if someone listens
	}
	return o
}

// Under returns a child of ctx in which the events of a Guard name the consumer.
func (o *Observer) Under(ctx context.Context) context.Context { return o.origin.Under(ctx) }

// Report fills in the event's operation and consumer.
func (o *Observer) Report(ctx context.Context, event dedup.Event) {
	if o.observe == nil {
		return
	}
	event.Op = dedup.OpMessage
	event.Consumer = o.origin.Consumer
	o.observe(ctx, event)
}

// Refused reports a message that is given up.
func (o *Observer) Refused(ctx context.Context, reason Reason, err error) {
	o.Report(ctx, dedup.Event{Outcome: dedup.OutcomeRefused, Reason: string(reason), Err: err})
}

// Tried reports what a Deduper has answered for a message.
func (o *Observer) Tried(ctx context.Context, ran bool, err error) {
	event := dedup.Event{Err: err}
	isFinal := false
	if err != nil {
		_, isFinal = dedup.AsFinal(err)
	}
	switch {
	case ran && err == nil:
		event.Outcome = dedup.OutcomeOK
	case ran && isFinal:
		event.Outcome = dedup.OutcomeFinal
	case ran:
		event.Outcome = dedup.OutcomeFailed
	case err == nil || isFinal:
		event = dedup.Event{Outcome: dedup.OutcomeReplayed}
	case errors.Is(err, dedup.ErrInFlight):
		event.Outcome = dedup.OutcomeInFlight
	case errors.Is(err, dedup.ErrUnavailable):
		event.Outcome = dedup.OutcomeUnavailable
	default:
		event.Outcome = dedup.OutcomeError
	}
	o.Report(ctx, event)
}
