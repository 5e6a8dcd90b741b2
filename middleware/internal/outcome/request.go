package outcome

import (
	"bytes"
	"context"
	"net/http"
	"net/url"
	"reflect"
	"strings"
)

// IsSafe reports whether a method has no effects, so that its requests need no protection.
func IsSafe(method string) bool {
	switch method {
	case http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace, "QUERY":
		return true
	}
	return false
}

type contextKey struct{}

// A binding ties an outcome to its request, as that was when it was bound.
type binding struct {
	outcome          *Outcome
	url              *url.URL
	header           http.Header
	requestURI, path string
}

// Bind returns a context in which o is the outcome of r and of its copies.
func (o *Outcome) Bind(ctx context.Context, r *http.Request) context.Context {
	return context.WithValue(ctx, contextKey{}, &binding{o, r.URL, r.Header, r.RequestURI, r.URL.Path})
}

// Of returns the outcome of r, or nil unless a mode protects this very request. The items that a batch's
// handler makes in process have the batch's context too, and one that fails must not free the whole batch.
func Of(r *http.Request) *Outcome {
	b, ok := r.Context().Value(contextKey{}).(*binding)
	if !ok || !b.covers(r) {
		return nil
	}
	return b.outcome
}

func (b *binding) covers(r *http.Request) bool {
	switch {
	case r.URL == b.url: // also if middleware has rewritten it in place
		return true
	case r.RequestURI != b.requestURI || !strings.HasSuffix(b.path, r.URL.Path):
		return false
	case r.URL.Path == b.path:
		return true
	}
	// The path has lost a prefix. So has that of an item "/orders" of the batch "/batch/orders",
	// but an item has both a body and headers of its own.
	body, ok := r.Body.(*Body)
	hasItsBody := ok && body.outcome == b.outcome
	hasItsHeader := reflect.ValueOf(r.Header).Pointer() == reflect.ValueOf(b.header).Pointer()
	return hasItsBody || hasItsHeader
}

// A Body is a protected request's, once a mode has read it in full.
type Body struct {
	bytes.Reader
	outcome *Outcome
}

// NewBody returns an unread body for a copy of the protected request.
func (o *Outcome) NewBody(content []byte) *Body {
	body := &Body{outcome: o}
	body.Reset(content)
	return body
}

// Close does nothing.
func (*Body) Close() error { return nil }
