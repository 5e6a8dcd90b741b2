package deduphttp

import (
	"context"
	"errors"
	"maps"
	"net/http"

	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/middleware/internal/outcome"
)

// errFree is the error by which [keyedRoute.record] has the Guard store nothing.
var errFree = errors.New("deduphttp: the handler has given no response that is kept")

// record is the work that [Idempotency] and [Webhook] give to the Guard. It runs the handler, and passes on the mode's verdict:
//
//	Keep     the encoded response, or nothing if there is none to replay. A body that is too large
//	         makes it exceed MaxResult, and then the Guard stores only that the key is done.
//	Free     an error or a panic
//	Unknown  an error or a panic, after MarkUnknown
func (k *keyedRoute) record(ctx context.Context, w http.ResponseWriter, req *request, next http.Handler) ([]byte, error) {
	if k.isResumable() {
		req.outcome.MarkResumable()
	}
	rec := newRecording(w, req)
	out := &watcher{client: w, keepBody: true, isSureToKeep: k.isSureToKeep, beforeHeader: rec.noteHeader}

	// A panic skips the rest of this function, and leaves this verdict. Only Discard overrules it.
	verdict := k.mode.verdict(outcome.CutShort, 0, nil)
	defer func() {
		if verdict == outcome.Unknown && out.ending != outcome.Discarded {
			call.WorkOf(ctx).Call.MarkUnknown()
		}
	}()
	k.serve(ctx, out, req, next)
	verdict = k.mode.verdict(out.ending, out.status, w.Header())

	switch {
	case verdict != outcome.Keep:
		return nil, errFree
	case !out.canBeReplayed():
		return nil, nil
	default:
		return rec.finish(out).encode(), nil
	}
}

// isSureToKeep reports whether an answer with this status will be kept. If the user has a function for that,
// nothing is sure yet: it is asked only once, when the handler has returned and the headers are complete.
func (k *keyedRoute) isSureToKeep(status int) bool {
	return k.keep == nil && k.mode.verdict(outcome.Answered, status, nil) == outcome.Keep
}

// A recording builds the response for the store. It leaves out what outer middleware has added, since that runs again for a retry.
type recording struct {
	client        http.ResponseWriter
	outerHeader   http.Header // of the response, before the handler ran
	requestHeader http.Header // a copy, since middleware that compresses may take out Accept-Encoding
	keepsCookies  bool

	first             response
	announcedTrailers []string
}

func newRecording(w http.ResponseWriter, req *request) *recording {
	return &recording{
		client:        w,
		outerHeader:   w.Header().Clone(),
		requestHeader: maps.Clone(req.Header),
		keepsCookies:  req.caller != everyone, // or one client would get another's session
	}
}

// noteHeader is called just before the status goes out.
func (rec *recording) noteHeader() {
	header := rec.client.Header()
	rec.announcedTrailers = namesIn(header, "Trailer")
	rec.first.header = headerChanges(rec.outerHeader, header)
	if rec.keepsCookies {
		rec.first.header = append(rec.first.header, cookieChanges(rec.outerHeader, header)...)
	}
}

// finish is called once the handler has returned.
func (rec *recording) finish(out *watcher) *response {
	first := &rec.first
	header := rec.client.Header()
	first.status = out.status
	first.body = out.body
	if out.flushedEmpty && len(header["Content-Type"]) == 0 {
		// net/http guessed no type for the first client, so it must not guess one for the replay.
		first.header = append(first.header, headerChange{op: opClear, name: "Content-Type"})
	}
	first.noteVariant(rec.requestHeader)
	first.header = append(first.header, trailerChanges(rec.outerHeader, header, rec.announcedTrailers)...)
	return first
}

// StatusOf returns the status of a recorded response, for a tool that cannot use [Peek] since it lacks the request's parts.
// It takes the value of [dedup.Guard.PeekStored], and reports false unless that has the form of a response.
func StatusOf(result []byte) (status int, ok bool) {
	first, err := decodeResponse(result)
	if err != nil {
		return 0, false
	}
	return first.status, true
}
