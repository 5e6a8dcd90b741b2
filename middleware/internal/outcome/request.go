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

// A Handler is the rest of a framework's chain, as an adapter gives it to a mode. The mode calls ServeHTTP
// for a request that it lets pass untouched, such as one without a key under OptionalKey.
type Handler interface {
	http.Handler

	// ServeProtected runs the chain under the mode's key. It writes the response to w, and reports to o what that does not show.
	ServeProtected(w http.ResponseWriter, r *http.Request, o *Outcome)
}

// Serve runs next for a request whose key a mode holds.
func (o *Outcome) Serve(next http.Handler, w http.ResponseWriter, r *http.Request) {
	if adapter, ok := next.(Handler); ok {
		adapter.ServeProtected(w, r, o)
		return
	}
	next.ServeHTTP(w, r)
}

type contextKey struct{}

// A binding ties an outcome to its request. It holds what the request had at that time.
type binding struct {
	outcome          *Outcome
	url              *url.URL
	header           http.Header
	requestURI, path string
}

// Bind returns a context in which o is the outcome of r and of its copies.
func (o *Outcome) Bind(ctx context.Context, r *http.Request) context.Context {
	return context.WithValue(ctx, contextKey{}, new(o.bindingTo(r)))
}

func (o *Outcome) bindingTo(r *http.Request) binding {
	return binding{o, r.URL, r.Header, r.RequestURI, r.URL.Path}
}

// Of returns the outcome of r, or nil unless a mode protects this very request. It is for Discard and for
// an inner mode, which get nothing but a request.
//
// The context alone does not tell. A batch's handler may make a request for each item and serve it in process.
// Those have the batch's context too, and one item that fails must not free the whole batch.
func Of(r *http.Request) *Outcome {
	b, ok := r.Context().Value(contextKey{}).(*binding)
	if !ok || !b.covers(r) {
		return nil
	}
	return b.outcome
}

// covers reports whether r is the bound request or a copy of it. net/http gives a request no identity, so this
// goes by what a copy shares with its original. The comment of deduphttp.Discard promises these rules.
func (b *binding) covers(r *http.Request) bool {
	switch {
	case r.URL == b.url:
		return true // a copy by WithContext, even if middleware has rewritten the URL in place
	case r.RequestURI != b.requestURI || !strings.HasSuffix(b.path, r.URL.Path):
		return false // a new request, or a copy for another path
	case r.URL.Path == b.path:
		return true // a Clone
	}
	// The path has lost a prefix, as by http.StripPrefix. An item "/orders" of the batch "/batch/orders"
	// looks the same, but an item has both a body and headers of its own.
	body, ok := r.Body.(*Body)
	hasItsBody := ok && body.outcome == b.outcome
	hasItsHeader := reflect.ValueOf(r.Header).Pointer() == reflect.ValueOf(b.header).Pointer()
	return hasItsBody || hasItsHeader
}

// A Body is the body of a protected request, which a mode or a framework has read in full.
type Body struct {
	bytes.Reader
	content []byte
	outcome *Outcome
}

// NewBody returns an unread body for a copy of the protected request.
func (o *Outcome) NewBody(content []byte) *Body {
	body := HeldBody(content)
	body.outcome = o
	return body
}

// HeldBody returns an unread body for a request whose content is in memory already, as an adapter's framework may have it.
func HeldBody(content []byte) *Body {
	body := &Body{content: content}
	body.Reset(content)
	return body
}

// Whole returns all of the content, however much has been read. A Body always has it.
func (b *Body) Whole() (content []byte, ok bool) { return b.content, true }

// Close does nothing.
func (*Body) Close() error { return nil }
