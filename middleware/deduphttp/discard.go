package deduphttp

import (
	"net/http"

	"github.com/dedup/dedup/middleware/internal/outcome"
)

// Discard says that the request has failed and may run again, whatever its status, as when an API
// answers 200 {"code":50001}. Call it from the handler, with the request that it got.
//
// The client gets the response as it is, but [Idempotency] and [Webhook] free the key, also after a panic
// or a cancellation, and a [Lock] is released. A [Form] sends the next token, if the call comes before the status is written.
//
// r may be the protected request or a copy of it, also one whose path has lost a prefix. For a request that the handler
// has made, or has cloned for another path and body, it does nothing. So one item of a batch cannot have the whole batch run again.
func Discard(r *http.Request) { outcome.Of(r).Discard() }
