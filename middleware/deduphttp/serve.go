package deduphttp

import (
	"context"
	"net/http"
)

// An ending is how a handler has left its request. Each mode decides from it what becomes of its key.
type ending int

const (
	panicked    ending = iota // or called runtime.Goexit
	answered                  // with a response, which the mode judges by its status
	failed                    // with an error, which a framework renders once the mode has returned
	interrupted               // its context ended, and it gave no answer
	refused                   // by an inner mode, so it has not run
	discarded
)

// serve runs the handler, and leaves in w how that has ended, also after a panic.
func (rt *route) serve(ctx context.Context, w *watcher, req *request, next http.Handler) {
	w.handlerCtx, w.outcome = ctx, req.outcome
	returned := false
	defer func() { w.finish(returned) }()

	w.run(next, req.copyWith(req.holding(ctx)))
	req.outcome.Cancel(context.Cause(ctx))
	switch facts := req.outcome.Facts(); {
	case w.status != 0 || facts.Failed:
	case facts.Cancelled != nil:
		// It may have given up, so net/http's implicit 200 must not stand.
		p := newProblem(ProblemInterrupted)
		p.Err = facts.Cancelled
		rt.refuse(w.wrap(), req.copyWith(ctx), rt.problemWith(req, p))
		w.commit(http.StatusOK) // in case OnRefusal has written nothing
	default:
		w.commit(http.StatusOK)
	}
	returned = true
}

func (w *watcher) run(handler http.Handler, r *http.Request) {
	defer func() {
		// A handler that aborts because its client has gone has not failed.
		if w.toldOfHangUp {
			p := recover()
			if p != nil && p != http.ErrAbortHandler { //nolint:errorlint // net/http compares it so too
				panic(p)
			}
		}
	}()
	handler.ServeHTTP(w.wrap(), r)
}

// finish sets the ending.
func (w *watcher) finish(returned bool) {
	// After an error or a panic, outer code answers. That gets the headers of a failure.
	w.commit(http.StatusInternalServerError)
	w.facts = w.outcome.Finish()
	switch {
	case w.facts.Discarded:
		w.ending = discarded
	case !returned:
		w.ending = panicked
	case w.refusal == ProblemInterrupted:
		w.ending = interrupted
	case w.refusal != "":
		w.ending = refused
	case w.facts.Failed && w.status != http.StatusSwitchingProtocols: // no error reaches a hijacked connection
		w.ending = failed
	default:
		w.ending = answered
	}
}

// wasCutShort reports whether the handler was stopped, or left running, at a point that it did not choose.
// Unless its response is kept, nobody knows whether it has had its effect.
func (w *watcher) wasCutShort() bool {
	switch w.ending {
	case refused, discarded:
		return false
	case panicked, interrupted:
		return true
	}
	return w.facts.Panicked || w.facts.Cancelled != nil
}
