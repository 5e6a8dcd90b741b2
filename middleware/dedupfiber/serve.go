package dedupfiber

import (
	"context"
	"io"
	"net/http"

	"github.com/gofiber/fiber/v3"
	"github.com/valyala/fasthttp"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/middleware/internal/outcome"
	"github.com/dedup/dedup/middleware/internal/parser"
)

// A mode is one of deduphttp's middlewares.
type mode = func(http.Handler) http.Handler

func adapt(protect mode) fiber.Handler {
	return func(c fiber.Ctx) error { return serve(c, protect) }
}

// serve runs the rest of c's chain inside a mode. Fiber sends nothing until the chain has
// returned, so the handlers write to c as always, and deduphttp is shown the result afterwards.
func serve(c fiber.Ctx, protect mode) error {
	if outcome.IsSafe(c.Method()) {
		return c.Next()
	}
	outerCtx := c.Context()
	out := newClient(c)
	rest := &chain{c: c, client: out, cameAsStream: c.Request().IsBodyStream()}
	defer func() {
		if !rest.isWatched && !rest.isAbandoned() {
			c.SetContext(outerCtx)
			out.storeHeader() // a Form hands out its next token also after a panic
		}
	}()

	r := requestOf(c)
	attachBody(c, r)
	r = r.WithContext(parser.With(r.Context(), fiberParser{c}))
	protect(rest).ServeHTTP(out, r)
	return rest.err
}

// A chain is the handlers that come after a mode, for one request. It reports to the mode what their response does not show.
type chain struct {
	c      fiber.Ctx
	client *client
	err    error // what the handlers have returned, or why their stream has failed

	cameAsStream bool // the request's body, which a user's function or a handler may since have read into memory
	isWatched    bool // by ReportOnly, so the error handler must get the context as the handlers leave it
}

var (
	_ outcome.Handler   = (*chain)(nil)
	_ outcome.Watchable = (*chain)(nil)
)

// ServeHTTP is for a request that the mode lets pass untouched.
func (ch *chain) ServeHTTP(http.ResponseWriter, *http.Request) { ch.err = ch.c.Next() }

func (ch *chain) ServeProtected(watched http.ResponseWriter, r *http.Request, o *outcome.Outcome) {
	ch.client.storeHeader()
	ch.c.SetContext(r.Context())
	ch.run(o)
	if ch.err == nil {
		ch.err = ch.client.showResponse(r.Context(), watched, o)
	}
}

// ServeWatched is for ReportOnly. A stream goes out as it does without a mode, so only a size that it has given counts.
func (ch *chain) ServeWatched(r *http.Request, o *outcome.Outcome) outcome.Response {
	ch.isWatched = true
	c := ch.c
	c.SetContext(r.Context()) // by which an inner mode knows of this one
	defer func() {
		// With StreamRequestBody, the mode sees the body only now, and only if Fiber has read it into memory.
		if ch.cameAsStream && !ch.isAbandoned() && !c.Request().IsBodyStream() {
			_, _ = io.Copy(io.Discard, r.Body) // the mode gets the error too
		}
	}()
	ch.run(o)
	if ch.err != nil {
		return outcome.Response{}
	}

	response := c.Response()
	answer := outcome.Response{Status: response.StatusCode(), Header: ch.client.header}
	switch {
	case c.RequestCtx().Hijacked():
		o.LoseBody()
	case response.IsBodyStream():
		answer.Size = int64(max(response.Header.ContentLength(), 0))
	case isUntouched(response):
		answer.Status = 0
	default:
		answer.Size = int64(len(response.Body()))
	}
	return answer
}

// run calls the handlers, and reports what their response will not show.
func (ch *chain) run(o *outcome.Outcome) {
	c := ch.c
	c.Locals(outcomesKey{}, append(outcomesOf(c), o))
	ch.err = c.Next()

	if ch.isAbandoned() {
		o.Cancel(ch.err)
	} else {
		o.CheckDeadline(c.Context())
		ch.client.loadHeader()
	}
	if ch.err != nil {
		// What the client gets is up to the error handler, which runs too late for the mode to see it.
		o.Fail()
	}
}

// isUntouched reports whether a response that is no stream is as it started out.
func isUntouched(response *fasthttp.Response) bool {
	return response.StatusCode() == http.StatusOK && len(response.Body()) == 0
}

// isAbandoned reports whether Fiber's timeout middleware has given up on the handler.
// The handler then goes on using c, which must be left alone.
func (ch *chain) isAbandoned() bool { return ch.err != nil && ch.c.IsAbandoned() }

// showResponse shows deduphttp what the handlers have answered, by writing it to watched.
// The client drops those writes, since Fiber's response has it all already. The error is that of a stream which has failed.
func (c *client) showResponse(ctx context.Context, watched http.ResponseWriter, o *outcome.Outcome) error {
	c.hasResponse = true
	response := c.ctx.Response()
	isStream := response.IsBodyStream()
	switch {
	case c.ctx.RequestCtx().Hijacked(), isStream && response.Header.ContentLength() > dedup.MaxResult:
		o.LoseBody()
		watched.WriteHeader(response.StatusCode())
		return nil
	case isStream:
		if err := bufferStream(ctx, response); err != nil {
			o.LoseBody()
			watched.WriteHeader(response.StatusCode())
			return err
		}
	case isUntouched(response):
		// If the handler was cancelled, it must not seem to have succeeded.
		c.hasResponse = false
		return nil
	}

	body := response.Body()
	if len(body) > 0 {
		// This stores Fiber's default type too. Otherwise net/http would guess a type when it serves the replay, as with Peek.
		c.header.Set("Content-Type", string(response.Header.ContentType()))
	}
	watched.WriteHeader(response.StatusCode())
	_, _ = watched.Write(body) // cannot fail, since nothing is written
	return nil
}
