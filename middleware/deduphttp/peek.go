package deduphttp

import (
	"context"
	"fmt"
	"net/http"
	"net/url"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/middleware/internal/idemkey"
)

// Peek is [dedup.Peek] for a request that went through [Idempotency], such as a payment whose status
// a client asks for. It takes what the [Caller] said of that request, its method, its path as the client
// sent it, and its idempotency key. The Value of a request that is done writes the first response.
// If there is none, the error is [dedup.ErrNoResult], and also [dedup.ErrUnknownOutcome] if the handler was cut short.
//
// Take caller from what you have authenticated, since whoever names another's gets their response.
// Peek does not compare hosts. Where the host names a tenant, it must be part of the caller.
func Peek(ctx context.Context, g *dedup.Guard, caller, method, path, idempotencyKey string) (p dedup.Progress[http.Handler], err error) {
	id, err := idemkey.Parse(idempotencyKey)
	if err != nil {
		return p, fmt.Errorf("%w: %w", dedup.ErrInvalid, err)
	}
	u, err := url.ParseRequestURI(path)
	if err != nil || caller == "" || method == "" {
		return p, fmt.Errorf("%w: Peek needs a caller, a method, and a path that starts with a slash", dedup.ErrInvalid)
	}
	req := request{Request: &http.Request{Method: method, URL: u}, caller: caller}
	key, err := req.key(idempotencyMode, id)
	if err != nil {
		return p, fmt.Errorf("%w: %w", dedup.ErrInvalid, err)
	}
	stored, err := dedup.Peek[[]byte](ctx, g, key)
	p.Status, p.Steps = stored.Status, stored.Steps
	switch {
	case err != nil || p.Status != dedup.StatusDone:
		return p, err
	case len(stored.Value) == 0:
		return p, dedup.ErrNoResult
	}
	first, err := decodeResponse(stored.Value)
	if err != nil {
		return p, fmt.Errorf("%w: %w", dedup.ErrNoResult, err)
	}
	p.Value = first
	return p, nil
}

// ServeHTTP replays r to another request than its own, so only the encoding and the origin have to fit.
func (r *response) ServeHTTP(w http.ResponseWriter, asking *http.Request) {
	var header http.Header
	if asking != nil {
		header = asking.Header
	}
	fitted, err := r.fit(header)
	if err != nil {
		problemOf(err).ServeHTTP(w, asking)
		return
	}
	fitted.replay(w)
}
