package deduphttp

import (
	"net/http"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/middleware/internal/outcome"
)

// unlessKeyless applies [OptionalKey]. A request without a key goes to next as if there were no middleware.
func (k *keyedRoute) unlessKeyless(protected, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if outcome.IsSafe(r.Method) {
			next.ServeHTTP(w, r)
			return
		}
		var id sentID
		ahead := lookAhead(r.Context(), r, k.maxBody, func(probe *http.Request) { id = k.mode.idOf(probe) })
		unread := ahead.restore(r)
		defer removeUploads(unread, r)

		if !k.isKeyless(r, id, ahead) {
			protected.ServeHTTP(w, unread)
			return
		}
		k.observe(r, dedup.Event{Outcome: dedup.OutcomeKeyless})
		next.ServeHTTP(w, unread)
	})
}

// isKeyless reports whether [OptionalKey] lets r pass. ahead is the look at r's body that has found id.
func (k *keyedRoute) isKeyless(r *http.Request, id sentID, ahead *lookahead) bool {
	if !k.optionalKey || !id.isMissing() {
		return false
	}
	// The key may stand in what could not be read. Such a request is left to the mode, which refuses it.
	switch {
	case ahead.isOverLimit():
		return false
	case ahead.isAtEnd():
		return !k.mode.isBodyTaken(r, ahead.read)
	default:
		return ahead.err == nil
	}
}
