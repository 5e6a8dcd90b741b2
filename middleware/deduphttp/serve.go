package deduphttp

import (
	"context"
	"net/http"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/middleware/internal/outcome"
)

// Discard says that the request has failed and may run again, whatever its status, as when an API
// answers 200 {"code":50001}. Call it from the handler, with the request that it got.
//
// The client gets the response as it is, but [Idempotency] and [Webhook] free the key, also after a panic
// or a cancellation, and a [Lock] is released. A [Form] sends the next token, if the call comes before the status is written.
//
// r may be the protected request or a copy of it, also one whose path has lost a prefix. For a request that the handler
// has made, or has cloned for another path and body, Discard does nothing.
// So one item of a batch cannot have the whole batch run again.
func Discard(r *http.Request) {
	outcome.Of(r).Discard()
	for _, o := range outcome.Watching(r) {
		o.Discard()
	}
}

// serve runs the handler for a mode that has won its key. It leaves the ending in w, also after a panic.
// The comment of package outcome explains the endings, and what each mode makes of them.
func (rt *route) serve(ctx context.Context, w *watcher, req *request, next http.Handler) {
	req.hasRun = true
	rt.observe(req.Request, dedup.Event{Outcome: dedup.OutcomeOK})
	w.handlerCtx = ctx
	w.outcome = req.outcome
	panicked := true // or called runtime.Goexit
	defer func() { w.finish(panicked) }()

	w.run(next, req.copyWith(req.holding(ctx)))
	req.outcome.Cancel(context.Cause(ctx))
	facts := req.outcome.Facts()
	if !w.committed && !facts.Failed {
		if facts.Cancelled != nil {
			// The handler may have given up, so net/http's implicit 200 must not stand.
			p := problemBecause(ProblemInterrupted, facts.Cancelled)
			rt.refuse(w.wrap(), req.copyWith(ctx), rt.problemWith(req, p))
		}
		w.commit(http.StatusOK) // net/http sends this if nothing is written
	}
	panicked = false
}

// run calls the handler. If that aborts because it was told that its client has gone, as httputil.ReverseProxy does,
// it counts as having returned.
func (w *watcher) run(handler http.Handler, r *http.Request) {
	defer func() {
		if w.toldOfHangUp {
			p := recover()
			if p != nil && p != http.ErrAbortHandler { //nolint:errorlint // net/http compares it so too
				panic(p)
			}
		}
	}()
	w.outcome.Serve(handler, w.wrap(), r)
}

// finish sets the ending.
func (w *watcher) finish(panicked bool) {
	if !w.committed {
		// After an error or a panic, outer code writes the response. That still needs the headers of a failure.
		w.commitHeader()
	}
	w.ending, w.isBodyLost = w.outcome.Finish(outcome.Observed{
		Panicked:    panicked,
		Interrupted: w.refusal == ProblemInterrupted,
		Refused:     w.refusal != "",
		Hijacked:    w.status == http.StatusSwitchingProtocols,
	})
}

// canBeReplayed reports whether the watcher has seen a whole response. Call it once the handler is over.
func (w *watcher) canBeReplayed() bool {
	return w.ending.HasResponse() && w.status != http.StatusSwitchingProtocols && !w.isBodyLost && !missesLength(w.status, w.length, w.size)
}
