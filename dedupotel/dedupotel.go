// Package dedupotel reports a Guard's events to OpenTelemetry, as spans and metrics.
//
// Their attributes are the operation, the outcome and the backend; the route, the consumer and the task, if there is one;
// the reason of a refusal; and error.type if the operation failed. They hold no key, no token and no path,
// nor an error's text, which may quote any of those.
package dedupotel

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/dedup/dedup"
)

const scope = "github.com/dedup/dedup/dedupotel"

// Options configures [NewObserver]. A provider that is nil is the global one.
type Options struct {
	TracerProvider trace.TracerProvider
	MeterProvider  metric.MeterProvider
}

// NewObserver returns an observer for [dedup.WithObserver].
//
// Each event becomes a span named as in "dedup.acquire", under the caller's span. It is
// made when the call has ended, so the spans of a Do's work stand beside it, not under it.
// A look of [dedup.Task.Resume] has no span, since an idle process makes one every few seconds.
//
// The metrics are the histogram dedup.operation.duration, and the counters
// dedup.leases.lost, dedup.results.unrecorded, dedup.requests.failed_open and dedup.store.losses.
//
// The counters dedup.requests.handled and dedup.messages.handled say what the middleware and the consumers have done, by dedup.route
// or dedup.consumer. They include the refusals that never reach a Guard, each with its dedup.reason. These events have no span.
//
// Each task's name has three gauges. dedup.tasks.unfinished and dedup.tasks.oldest_age are from Resume's latest look.
// Every process sees the same tasks, so take their maximum, and never their sum. They have no value before the second
// look, nor once none has succeeded for a minute, or for three times the time between looks if that is longer.
// dedup.tasks.since_look is the time since a look last succeeded. It grows while the store is down, after Resume
// has returned, and in a process that calls Do and has never run Resume. Take its minimum.
// The gauges do not tell namespaces apart, so Guards that have a task's name in common each need a MeterProvider of their own.
//
// error.type is the outcome, if that is failed, unrecorded, no_result, lease_lost,
// overdue, data_lost, unavailable, invalid or error. Those spans have the status Error, and no others do.
func NewObserver(opts Options) (dedup.Observer, error) {
	meter := cmp.Or(opts.MeterProvider, otel.GetMeterProvider()).Meter(scope)
	o := &observer{tracer: cmp.Or(opts.TracerProvider, otel.GetTracerProvider()).Tracer(scope)}
	var errs [8]error
	o.duration, errs[0] = meter.Float64Histogram("dedup.operation.duration", metric.WithUnit("s"),
		metric.WithDescription("The time of a call; for do, task and resume, with waiting and the work itself"),
		metric.WithExplicitBucketBoundaries(.0001, .00025, .0005, .001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 60))
	o.lost, errs[1] = meter.Int64Counter("dedup.leases.lost", metric.WithUnit("{lease}"),
		metric.WithDescription("Running work that was cancelled, because it lost its lease or was overdue"))
	o.unrecorded, errs[2] = meter.Int64Counter("dedup.results.unrecorded", metric.WithUnit("{result}"),
		metric.WithDescription("Work that succeeded, and whose result is not known to be stored"))
	o.failedOpen, errs[3] = meter.Int64Counter("dedup.requests.failed_open", metric.WithUnit("{request}"),
		metric.WithDescription("Requests that were let through unchecked while the store was down"))
	o.dataLost, errs[4] = meter.Int64Counter("dedup.store.losses", metric.WithUnit("{loss}"),
		metric.WithDescription("Restarts and replacements in which the store's server lost records"))
	o.requests, errs[5] = meter.Int64Counter("dedup.requests.handled", metric.WithUnit("{request}"),
		metric.WithDescription("Requests that the middleware has let run, replayed or refused"))
	o.messages, errs[6] = meter.Int64Counter("dedup.messages.handled", metric.WithUnit("{try}"),
		metric.WithDescription("Tries of messages that a consumer has run, skipped as duplicates, held or given up"))
	o.tasks, errs[7] = newTaskGauges(meter)
	if err := errors.Join(errs[:]...); err != nil {
		return nil, err
	}
	return o.observe, nil
}

type observer struct {
	tracer                                 trace.Tracer
	duration                               metric.Float64Histogram
	lost, unrecorded, failedOpen, dataLost metric.Int64Counter
	requests, messages                     metric.Int64Counter
	tasks                                  *taskGauges
	labels                                 sync.Map // from kind to *labels; there are few
}

type kind struct {
	op                                     dedup.Op
	outcome                                dedup.Outcome
	backend, route, consumer, task, reason string
}

type labels struct {
	spanName  string
	forSpan   trace.SpanStartOption
	forMetric metric.MeasurementOption
}

func (o *observer) labelsOf(k kind) *labels {
	if known, ok := o.labels.Load(k); ok {
		return known.(*labels)
	}
	attributes := []attribute.KeyValue{
		attribute.String("dedup.operation", string(k.op)),
		attribute.String("dedup.outcome", string(k.outcome)),
		attribute.String("dedup.backend", k.backend),
		attribute.String("dedup.route", k.route),
		attribute.String("dedup.consumer", k.consumer),
		attribute.String("dedup.task", k.task),
		attribute.String("dedup.reason", k.reason),
	}
	attributes = slices.DeleteFunc(attributes, func(a attribute.KeyValue) bool { return a.Value.AsString() == "" })
	if isError(k.outcome) {
		// The semantic conventions want few and predictable values. The outcomes are
		// that, and the Go types of the errors that users' functions return are not.
		attributes = append(attributes, attribute.String("error.type", string(k.outcome)))
	}
	l := &labels{"dedup." + string(k.op), trace.WithAttributes(attributes...), metric.WithAttributes(attributes...)}
	o.labels.Store(k, l)
	return l
}

func (o *observer) observe(ctx context.Context, e dedup.Event) {
	l := o.labelsOf(kind{e.Op, e.Outcome, e.Backend, e.Route, e.Consumer, e.Task, e.Reason})
	if hasSpan(e.Op) {
		ctx = o.addSpan(ctx, e, l)
	}
	if e.Op == dedup.OpLook || e.Op == dedup.OpTask {
		o.tasks.note(e)
	}

	switch e.Op {
	case dedup.OpRenew:
		o.lost.Add(ctx, 1, l.forMetric)
	case dedup.OpRestore:
		o.dataLost.Add(ctx, 1, l.forMetric)
	case dedup.OpFailOpen:
		o.failedOpen.Add(ctx, 1, l.forMetric)
	case dedup.OpRequest:
		o.requests.Add(ctx, 1, l.forMetric)
	case dedup.OpMessage:
		o.messages.Add(ctx, 1, l.forMetric)
	default:
		o.duration.Record(ctx, e.Duration.Seconds(), l.forMetric)
	}
	if e.Outcome == dedup.OutcomeUnrecorded {
		o.unrecorded.Add(ctx, 1, l.forMetric)
	}
}

func hasSpan(op dedup.Op) bool {
	return op != dedup.OpLook && op != dedup.OpRequest && op != dedup.OpMessage
}

// addSpan returns a context with the span, by which a metric's exemplar can point to it.
func (o *observer) addSpan(ctx context.Context, e dedup.Event, l *labels) context.Context {
	ctx, span := o.tracer.Start(ctx, l.spanName, l.forSpan, trace.WithTimestamp(e.Start))
	if isError(e.Outcome) {
		span.SetStatus(codes.Error, "") // the conventions advise against repeating error.type here
	}
	span.End(trace.WithTimestamp(e.Start.Add(e.Duration)))
	return ctx
}

// isError leaves out refusals: to turn a duplicate away is the Guard's job.
func isError(outcome dedup.Outcome) bool {
	switch outcome {
	case dedup.OutcomeFailed, dedup.OutcomeUnrecorded, dedup.OutcomeNoResult, dedup.OutcomeLeaseLost,
		dedup.OutcomeOverdue, dedup.OutcomeDataLost, dedup.OutcomeUnavailable, dedup.OutcomeInvalid, dedup.OutcomeError:
		return true
	}
	return false
}
