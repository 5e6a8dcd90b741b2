package outcome

import (
	"context"
	"net/http"
)

// Under ReportOnly a mode only watches. It has an Outcome of its own, which no other mode finds, so that it cannot change their verdicts.

// A Watchable is a [Handler] that a mode can watch without changing anything for its client.
type Watchable interface {
	// ServeWatched runs the chain as if there were no mode. It reports to o what the response does not show.
	ServeWatched(r *http.Request, o *Outcome) Response
}

// A Response is what a handler that was only watched has answered.
type Response struct {
	Status int   // 101 after a Hijack, and 0 if the handler has given none
	Size   int64 // of the body
	Header http.Header
}

type watchKey struct{}

// A watch ties an outcome to a request that is only watched.
type watch struct {
	binding
	outer *watch
}

// Watch returns a context in which o is among those that [Watching] finds for r and its copies.
func (o *Outcome) Watch(ctx context.Context, r *http.Request) context.Context {
	outer, _ := ctx.Value(watchKey{}).(*watch)
	return context.WithValue(ctx, watchKey{}, &watch{o.bindingTo(r), outer})
}

// Watching returns the outcomes of the modes that watch this very request. [Of] explains why the context alone does not tell.
func Watching(r *http.Request) (outcomes []*Outcome) {
	innermost, _ := r.Context().Value(watchKey{}).(*watch)
	for w := innermost; w != nil; w = w.outer {
		if w.covers(r) {
			outcomes = append(outcomes, w.outcome)
		}
	}
	return outcomes
}

type probeKey struct{}

// ForProbe returns the context in which a mode that only watches calls the user's functions for the caller and the id.
func ForProbe(ctx context.Context) context.Context { return context.WithValue(ctx, probeKey{}, true) }

// IsProbe reports whether ctx is from [ForProbe]. An adapter must then keep the function from changing what the handler gets.
func IsProbe(ctx context.Context) bool { return ctx.Value(probeKey{}) != nil }
