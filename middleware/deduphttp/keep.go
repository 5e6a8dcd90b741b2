package deduphttp

import (
	"context"
	"maps"
	"net/http"
	"slices"

	"github.com/dedup/dedup/internal/call"
)

// This file decides what [Idempotency] and [Webhook] keep of a handler's run.

// record runs the handler, and returns its response for the store. That is empty if
// there is none to replay, and over MaxResult if the body is.
func (i *idempotency) record(ctx context.Context, w http.ResponseWriter, req *request, next http.Handler) ([]byte, error) {
	var first response
	var announced []string // as trailers
	outer := w.Header().Clone()
	asked := maps.Clone(req.Header) // since middleware that compresses may take out Accept-Encoding
	out := &watcher{client: w, keepBody: true, isSureToKeep: i.isSureToKeep, beforeHeader: func() {
		first.header, announced = headerChanges(outer, w.Header()), namesIn(w.Header(), "Trailer")
		if req.caller != everyone {
			first.header = append(first.header, cookieChanges(outer, w.Header())...)
		}
	}}
	if i.isResumable() {
		req.outcome.KeepSteps()
	}
	defer func() { // also after a panic
		// Steps make a second run safe, and an event must be handled at least once.
		if out.wasCutShort() && !i.isResumable() && i.webhook == nil {
			call.From(ctx).MarkInDoubt()
		}
	}()
	i.serve(ctx, out, req, next)

	switch {
	case out.ending == failed && i.keepServerErrors && !out.wasCutShort():
		return nil, nil
	case out.ending != answered || !i.keeps(out.status, w.Header()):
		return nil, errNotKept
	case out.status == http.StatusSwitchingProtocols || out.facts.Unkept || out.missesLength():
		return nil, nil
	}
	if out.flushedEmpty && len(w.Header()["Content-Type"]) == 0 {
		first.header = append(first.header, headerChange{op: opClear, name: "Content-Type"})
	}
	first.noteVariant(asked)
	first.header = append(first.header, trailerChanges(outer, w.Header(), announced)...)
	first.status, first.body = out.status, out.body
	return first.encode(), nil
}

// keeps reports whether the handler must not run again after this response.
func (i *idempotency) keeps(status int, header http.Header) bool {
	switch {
	case i.webhook != nil && status/100 != 2:
		return false
	case status >= http.StatusInternalServerError && (i.keep == nil || i.isResumable()):
		return i.keepServerErrors
	case i.keep != nil:
		return i.keep(status, header)
	}
	return !slices.Contains(passingStatuses, status)
}

// passingStatuses are those below 500 after which the same request may succeed.
var passingStatuses = []int{http.StatusUnauthorized, http.StatusRequestTimeout, http.StatusTooEarly, http.StatusTooManyRequests}

// isSureToKeep does not ask the user's function, which sees the headers only once the handler has returned.
func (i *idempotency) isSureToKeep(status int) bool { return i.keep == nil && i.keeps(status, nil) }
