package deduphttp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"runtime/debug"
	"sync"
	"sync/atomic"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/middleware/internal/digest"
	"github.com/dedup/dedup/middleware/internal/outcome"
	"github.com/dedup/dedup/middleware/internal/parser"
)

// A trial is one request under [ReportOnly], as far as that needs the request's own goroutines. It has three moments:
//
//  1. Before the handler, it calls the user's functions, since a framework's context is not safe to use later.
//  2. Once the body has arrived, it starts a [check]. That is when the mode would claim its key.
//  3. After the handler, it gives the check the mode's verdict.
//
// A request that the mode would refuse without the store has no check.
type trial struct {
	*route
	mode    rehearsable
	outer   *trial          // of another mode that watches this request, or the request whose handler has made it
	req     *request        // a copy from before the handler, which may change the original
	ctx     context.Context // for the report
	id      sentID
	outcome outcome.Outcome

	// isSelfContained means that the digest needs nothing that goes with the request, such as a framework's buffer or an upload's file.
	isSelfContained bool

	decided sync.Once // which sets one of the next two
	check   *check
	without error // why there is no check: a refusal, errKeyless, errUnchecked or errReentry

	order atomic.Pointer[string] // of the check, for inner modes to compare
}

var (
	errKeyless   = errors.New("deduphttp: the request has no key, and needs none")
	errUnchecked = errors.New("deduphttp: the request could not be checked")
)

type trialKey struct{}

// beginTrial also returns the request for the handler.
func (rt *route) beginTrial(r *http.Request, mode rehearsable) (*trial, *http.Request) {
	t := &trial{route: rt, mode: mode, ctx: context.WithoutCancel(r.Context())}
	t.outer, _ = r.Context().Value(trialKey{}).(*trial)
	t.req = &request{Request: r.Clone(t.ctx), guard: rt.guard, ctx: r.Context(), outcome: outcome.Of(r)}
	t.req.Body = nil

	unread, err := t.identifyRequest(r)
	ctx := t.outcome.Watch(unread.Context(), unread)
	watched := unread.WithContext(context.WithValue(ctx, trialKey{}, t))
	content, isAtHand := contentOf(watched, rt.maxBody)
	switch {
	case err != nil:
		t.decide(err)
	case max(r.ContentLength, int64(len(content))) > rt.maxBody:
		t.decide(bodyTooLarge(rt.maxBody))
	case isAtHand || digest.HasParsedForm(r, nil):
		t.bodyArrived(content, nil)
	case r.ContentLength == 0 && r.RequestURI != "": // in a request that a server has not read, 0 may mean unknown
		t.bodyArrived(nil, nil)
	default:
		t.isSelfContained = parser.From(ctx) == nil
		watched.Body = &bodyTap{ReadCloser: watched.Body, declared: r.ContentLength, limit: rt.maxBody, arrived: t.bodyArrived}
	}
	return t, watched
}

// identifyRequest finds the id and the caller, and returns r with its body unread. Its error is why there will be no check.
func (t *trial) identifyRequest(r *http.Request) (*http.Request, error) {
	var idErr error
	ahead := lookAhead(outcome.ForProbe(r.Context()), r, t.maxBody, func(probe *http.Request) {
		idErr = t.survive(func() { t.id = t.mode.idOf(probe) })
	})
	r = ahead.restore(r)
	if t.mode.isKeyless(r, t.id, ahead) {
		return r, errKeyless
	}
	r, callerErr := t.identifyCaller(r)
	return r, cmp.Or(callerErr, ahead.refusal(), idErr)
}

// identifyCaller returns r with its body unread. A real mode does not put back what the Caller reads, and its error shows that.
func (t *trial) identifyCaller(r *http.Request) (*http.Request, error) {
	var panicErr, refusal error
	var wouldLoseBody bool
	ahead := lookAhead(outcome.ForProbe(r.Context()), r, t.maxBody, func(probe *http.Request) {
		given := probe.Body
		panicErr = t.survive(func() { t.req.caller, refusal = t.identify(probe) })
		wouldLoseBody = probe.Body == given && digest.IsBodyTaken(probe, nil)
	})
	err := cmp.Or(panicErr, ahead.refusal(), refusal)
	hasRead := len(ahead.read) > 0 && !ahead.isShared
	if err == nil && hasRead && wouldLoseBody {
		err = digest.ErrBodyTaken
	}
	return ahead.restore(r), err
}

// survive calls a function of the user's, and turns its panic into an error. A mode that only reports must not fail a request.
func (t *trial) survive(f func()) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("panic: %v", p)
			t.log(t.ctx, slog.LevelError, "dedup: a function has panicked under ReportOnly", t.req.Request, "error", err, "stack", string(debug.Stack()))
		}
	}()
	f()
	return nil
}

// decide says that there will be no check, unless that is decided already.
func (t *trial) decide(reason error) { t.decided.Do(func() { t.without = reason }) }

// bodyArrived starts the check, unless refusal says that the body is too large or broken.
// It may be called on any goroutine of the handler's, and does nothing once the handler has returned.
func (t *trial) bodyArrived(body []byte, refusal error) {
	t.decided.Do(func() {
		t.without = refusal
		if refusal == nil {
			t.without = t.startCheck(body)
		}
	})
}

func (t *trial) startCheck(body []byte) error {
	t.req.body = body
	p, err := t.mode.planCheck(t.req, t.id)
	t.req.body = nil // a check may stay open for long
	if err != nil {
		return err
	}
	for outer := t.outer; outer != nil; outer = outer.outer {
		order := outer.order.Load()
		if order != nil && *order == p.order && outer.guard == t.guard {
			return errReentry
		}
	}
	t.order.Store(&p.order)
	hasRoom := t.reporter.checks.tryAcquire()
	if !hasRoom {
		return errUnchecked
	}
	t.check = newCheck(t.route, p.order)
	awaitDigest := t.startDigest(p, body)
	go func() {
		defer t.reporter.checks.release()
		report, err := t.check.run(awaitDigest, p.ask)
		t.send(report, err)
	}()
	return nil
}

// startDigest leaves the digest to the check's goroutine if it can, and otherwise works it out at once.
func (t *trial) startDigest(p plan, body []byte) (await func() error) {
	if p.digest == nil {
		return func() error { return nil }
	}
	isInBackground := t.isSelfContained && t.reporter.digests.tryAcquire()
	if !isInBackground {
		err := p.digest(body)
		return func() error { return err }
	}
	return func() error {
		defer t.reporter.digests.release()
		err := p.digest(body)
		body = nil // a check may stay open for long
		return err
	}
}

// end is called when the handler is over. r is the request that the handler got.
func (t *trial) end(r *http.Request, answer outcome.Response, panicked bool) {
	if t.id.refusal != nil {
		t.decide(t.id.refusal) // which holds whatever is in the rest of the body
	}
	t.decide(errUnchecked)

	t.outcome.CheckDeadline(r.Context())
	facts := t.outcome.Facts()
	report := Report{Method: t.req.Method, Path: t.req.path(), Pattern: r.Pattern, Status: answer.Status}
	if report.Method == http.MethodConnect {
		report.Pattern = t.req.Pattern // A ServeMux that redirects this method gives its path as the pattern.
	}
	if !panicked && !facts.Failed {
		report.Status = cmp.Or(answer.Status, http.StatusOK) // net/http sends this if nothing is written
	}
	if t.check != nil {
		t.check.finish(report, t.endOf(answer, panicked))
		return
	}
	if errors.Is(t.without, errReentry) {
		return // the outer mode reports this request
	}
	hasRoom := t.reporter.reporting.tryAcquire()
	if !hasRoom {
		t.send(report, t.without)
		return
	}
	go func() {
		defer t.reporter.reporting.release()
		t.send(report, t.without)
	}()
}

// endOf works out what [route.serve] and the mode would have made of the handler's answer.
func (t *trial) endOf(answer outcome.Response, panicked bool) handlerEnd {
	facts := t.outcome.Facts()
	hasGivenUp := answer.Status == statusClientClosed || answer.Status == 0 && !facts.Failed
	isHijacked := answer.Status == http.StatusSwitchingProtocols
	ending, isBodyLost := t.outcome.Finish(outcome.Observed{
		Panicked:    panicked,
		Interrupted: hasGivenUp && facts.Cancelled != nil,
		Refused:     answer.Header.Get(refusalHeader) != "",
		Hijacked:    isHijacked,
	})
	end := handlerEnd{status: cmp.Or(answer.Status, http.StatusOK)}
	isWhole := !isHijacked && !isBodyLost && !missesLength(end.status, announcedLength(answer.Header), answer.Size)
	end.canBeReplayed = ending.HasResponse() && isWhole && answer.Size <= dedup.MaxResult
	_ = t.survive(func() { end.verdict = t.mode.verdict(ending, end.status, answer.Header) }) // A panic leaves the key free.
	return end
}

// send calls the user's function. Unless err is nil, it says what the mode would have done.
func (t *trial) send(report Report, err error) {
	switch {
	case errors.Is(err, errKeyless):
		report.Would = wouldRun
	case errors.Is(err, errUnchecked):
		report.Would = wouldUnchecked
	case err != nil:
		p := problemOf(err)
		report.Would = p.Type.name()
		if p.Type == ProblemInternal { // whose name says nothing of the cause
			t.log(t.ctx, slog.LevelError, "dedup: would refuse a request", t.req.Request, "error", p.Err)
		}
	}
	_ = t.survive(func() { t.reporter.report(t.ctx, report) }) // The panic is logged.
}
