package dedupfiber

import (
	"context"
	"net/http"
	"net/url"
	"strings"

	"github.com/gofiber/fiber/v3"

	"github.com/dedup/dedup/middleware/internal/outcome"
)

type contextKey struct{}

// outcomesKey finds the outcomes of the modes that the request has passed, for [Discard]. They are in Locals, since
// middleware may replace the context, and a request that a handler makes in process may inherit it.
type outcomesKey struct{}

func outcomesOf(c fiber.Ctx) []*outcome.Outcome {
	return fiber.Locals[[]*outcome.Outcome](c, outcomesKey{})
}

// requestOf returns the request for deduphttp, without its body. It carries c, for [onRequest] to find.
//
// Every string is a copy. Fiber's own point into buffers that the next request
// overwrites, and a logger or an OnRefusal may keep what it was given.
func requestOf(c fiber.Ctx) *http.Request {
	r := &http.Request{
		Method:     strings.Clone(c.Method()),
		RequestURI: strings.Clone(c.OriginalURL()),
		Pattern:    c.Route().Path,
		Proto:      string(c.Request().Header.Protocol()),
		Host:       string(c.Request().Host()),
		RemoteAddr: c.RequestCtx().RemoteAddr().String(),
		TLS:        c.RequestCtx().TLSConnectionState(),
		Header:     http.Header{},
		Body:       http.NoBody,
	}
	r.ProtoMajor, r.ProtoMinor, _ = http.ParseHTTPVersion(r.Proto)
	for name, value := range c.Request().Header.All() {
		r.Header.Add(string(name), string(value))
	}
	var err error
	r.URL, err = url.ParseRequestURI(r.RequestURI)
	if err != nil {
		// Fiber serves paths that net/http would refuse, such as /100%.
		path, query, _ := strings.Cut(r.RequestURI, "?")
		r.URL = &url.URL{Path: path, RawQuery: query}
	}
	return r.WithContext(context.WithValue(c.Context(), contextKey{}, c))
}

// onRequest turns a user's function of Fiber's context into the one that deduphttp calls.
// A nil function stays nil, so that deduphttp refuses it when the route is set up.
func onRequest(f func(fiber.Ctx) string) func(*http.Request) string {
	if f == nil {
		return nil
	}
	return func(r *http.Request) string {
		c := r.Context().Value(contextKey{}).(fiber.Ctx)
		if outcome.IsProbe(r.Context()) {
			// A Bind that fails may set a 400, which would become the status of the handler's response.
			status := c.Response().StatusCode()
			defer c.Status(status)
		}
		return strings.Clone(f(c))
	}
}
