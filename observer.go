package dedup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/call"
)

// An Observer hears of each finished call, and of trouble in the background.
// It is called concurrently and on the caller's time, so it must be quick.
// ctx has the values of the call's context, and may have ended.
type Observer func(ctx context.Context, e Event)

// An Event describes one finished operation. It holds no key and no token,
// unless a function given to [Do] put one in its error.
type Event struct {
	Op       Op
	Outcome  Outcome
	Backend  string // such as "redis"; "custom" if the store has no name
	Start    time.Time
	Duration time.Duration // for OpDo, OpStep, OpTask and OpResume, with waiting and the work itself
	Err      error

	// Route is set under the middleware, also for the calls that its handler makes. It is a pattern such as "POST /orders/{id}",
	// or the name of a gRPC method, and never a request's path. It is empty if the middleware runs before the router.
	Route string
	// Consumer is the name of the consumer, likewise.
	Consumer string
	// Reason names the refusal for OutcomeRefused, such as "missing-key". The names are few and fixed.
	Reason string

	// Task is the name of the [Task], for OpTask, OpResume, OpCancel and OpLook.
	Task string
	// Unfinished is how many tasks of that name were listed at this look and at the one before, and Oldest is the age
	// of the oldest among them. One that has not been read yet counts from when it was first listed. They are set only for an OpLook with OutcomeOK.
	Unfinished int
	Oldest     time.Duration
}

// An Op names an operation.
type Op string

// Most operations are the methods of the same name.
const (
	OpPing       Op = "ping"
	OpReady      Op = "ready"
	OpAcquire    Op = "acquire"
	OpExtend     Op = "extend"
	OpRelease    Op = "release"
	OpIssue      Op = "issue"
	OpConsume    Op = "consume"
	OpDo         Op = "do" // Do, Once, and each key of OnceBatch
	OpStep       Op = "step"
	OpTask       Op = "task"   // Task.Do
	OpResume     Op = "resume" // one attempt that Task.Resume has made
	OpLook       Op = "look"   // one look of Task.Resume for unfinished tasks
	OpCancel     Op = "cancel"
	OpInspect    Op = "inspect" // Inspect and Peek
	OpForget     Op = "forget"
	OpFence      Op = "fence"
	OpTransition Op = "transition"
	OpRenew      Op = "renew"     // reported only when running work loses its lease, or is overdue
	OpRecord     Op = "record"    // a recording that went on after its Do returned
	OpRestore    Op = "restore"   // the store's server lost records, and this process has put its own back
	OpFailOpen   Op = "fail_open" // see [Guard.ReportFailOpen]
	OpRequest    Op = "request"   // what the middleware has done with a request, whether or not it has asked the Guard
	OpMessage    Op = "message"   // what a consumer has made of one try of a message, likewise
)

// An Outcome says how an operation ended.
type Outcome string

// Most outcomes are the errors of the same name.
const (
	OutcomeOK           Outcome = "ok"
	OutcomeReplayed     Outcome = "replayed"   // the work had been done before
	OutcomeFailed       Outcome = "failed"     // the work returned an error or panicked
	OutcomeFinal        Outcome = "final"      // the work returned a Final error
	OutcomeUnrecorded   Outcome = "unrecorded" // the work succeeded; see Result.RecordErr
	OutcomeDuplicate    Outcome = "duplicate"
	OutcomeInFlight     Outcome = "in_flight"
	OutcomeMismatch     Outcome = "mismatch"
	OutcomeFinished     Outcome = "finished"
	OutcomeInvalidToken Outcome = "invalid_token"
	OutcomeNoResult     Outcome = "no_result"
	OutcomeWrongState   Outcome = "wrong_state" // a StateError
	OutcomeLeaseLost    Outcome = "lease_lost"
	OutcomeOverdue      Outcome = "overdue"   // work was cancelled after the default hour, and keeps its key
	OutcomeDataLost     Outcome = "data_lost" // see OpRestore
	OutcomeUnavailable  Outcome = "unavailable"
	OutcomeInvalid      Outcome = "invalid"
	OutcomeCanceled     Outcome = "canceled" // the caller's context ended
	OutcomeError        Outcome = "error"    // anything else, such as an unreadable record
	OutcomeRefused      Outcome = "refused"  // a request was turned away, or a message was given up; see Event.Reason
	OutcomeKeyless      Outcome = "keyless"  // a request was let through without a key, which was optional
)

// errorOutcomes is in order of precedence, since some errors wrap a cause.
var errorOutcomes = []struct {
	err     error
	outcome Outcome
}{
	{ErrDuplicate, OutcomeDuplicate},
	{ErrUnavailable, OutcomeUnavailable},
	{ErrNoResult, OutcomeNoResult},
	{ErrInFlight, OutcomeInFlight},
	{ErrMismatch, OutcomeMismatch},
	{ErrFinished, OutcomeFinished},
	{ErrInvalidToken, OutcomeInvalidToken},
	{ErrLeaseLost, OutcomeLeaseLost},
	{ErrInvalid, OutcomeInvalid},
	{context.Canceled, OutcomeCanceled},
	{context.DeadlineExceeded, OutcomeCanceled},
}

func outcomeOf(err error) Outcome {
	if err == nil {
		return OutcomeOK
	}
	for _, known := range errorOutcomes {
		if errors.Is(err, known.err) {
			return known.outcome
		}
	}
	if errors.As(err, new(*StateError)) {
		return OutcomeWrongState
	}
	return OutcomeError
}

// ReportFailOpen tells the observers that the caller got cause, an [ErrUnavailable],
// and lets its request through unchecked. The Guard itself never does so.
func (g *Guard) ReportFailOpen(ctx context.Context, cause error) {
	g.observe(ctx, OpFailOpen, outcomeOf(cause), g.observationStart(), cause)
}

// Observe passes an adapter's own event to the observers, such as an [OpRequest]. It fills in the backend, and
// the time if that is zero. Package mq asks this of a Guard, or of your wrapper of one.
func (g *Guard) Observe(ctx context.Context, event Event) {
	if event.Start.IsZero() {
		event.Start = g.observationStart()
	}
	g.report(ctx, event)
}

// observationStart reads the clock only if someone listens.
func (g *Guard) observationStart() time.Time {
	if len(g.config.observers) == 0 {
		return time.Time{}
	}
	return time.Now()
}

func (g *Guard) observe(ctx context.Context, op Op, outcome Outcome, start time.Time, err error) {
	g.report(ctx, Event{Op: op, Outcome: outcome, Start: start, Err: err})
}

// report fills in the event's origin, backend and duration, and tells the observers.
func (g *Guard) report(ctx context.Context, event Event) {
	if len(g.config.observers) == 0 {
		return
	}
	origin := call.OriginOf(ctx)
	if origin.IsSilent {
		return
	}
	event.Route = cmp.Or(event.Route, origin.Route)
	event.Consumer = cmp.Or(event.Consumer, origin.Consumer)
	event.Backend = g.storeName
	event.Duration = time.Since(event.Start)
	for _, observer := range g.config.observers {
		observer(ctx, event)
	}
}

func (g *Guard) observeLost(ctx context.Context, start time.Time, cause error) {
	g.observe(ctx, OpRenew, OutcomeLeaseLost, start, cause)
}

func (g *Guard) observeOverdue(ctx context.Context, start time.Time, cause error) {
	g.observe(ctx, OpRenew, OutcomeOverdue, start, cause)
}

func (g *Guard) observeLateRecord(ctx context.Context, start time.Time, err error) {
	outcome := OutcomeOK
	if err != nil {
		outcome = OutcomeUnrecorded
	}
	g.observe(ctx, OpRecord, outcome, start, err)
}

func (g *Guard) observeFence(ctx context.Context, start time.Time, err error) {
	g.observe(ctx, OpFence, outcomeOf(err), start, err)
}

// watchLosses passes on the losses of a store that reports them, until the Guard is closed.
func (g *Guard) watchLosses(store backend.Store) {
	if reporter, ok := store.(backend.LossReporter); ok {
		g.stopWatching = append(g.stopWatching, reporter.OnLoss(g.reportLoss))
	}
}

func (g *Guard) reportLoss(loss backend.Loss) {
	const message = "dedup: the store's server has lost records; those that no running process remembers may run again"
	g.config.logger.Error(message, "restored", loss.Restored, "failed", loss.Failed)
	err := fmt.Errorf("%s; this process has restored %d, and failed to restore %d", message, loss.Restored, loss.Failed)
	g.observe(context.Background(), OpRestore, OutcomeDataLost, loss.Began, err)
}
