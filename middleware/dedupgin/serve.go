package dedupgin

import (
	"context"
	"net/http"

	"github.com/gin-gonic/gin"

	"github.com/dedup/dedup/middleware/internal/outcome"
)

// A mode is one of deduphttp's middlewares.
type mode = func(http.Handler) http.Handler

func adapt(protect mode) gin.HandlerFunc {
	return func(c *gin.Context) { serve(c, protect) }
}

// serve runs the rest of c's chain inside a mode. A response takes this way:
//
//	handler → handlerWriter → deduphttp → client → outer middleware
func serve(c *gin.Context, protect mode) {
	if outcome.IsSafe(c.Request.Method) {
		return // Gin goes on with the chain
	}
	leave := rejoin(c)
	defer leave()
	outerRequest := c.Request
	out := &client{ResponseWriter: c.Writer}
	rest := &chain{c: c, client: out}
	defer func() {
		c.Writer = out.ResponseWriter
		if !rest.isWatched {
			c.Request = outerRequest
		}
		// After a refusal, a replay or a recovered panic, Gin would run the remaining handlers unprotected.
		if !rest.finished {
			c.Abort()
		}
	}()

	r := requestOf(c)
	restoreBody(c, r)
	protect(rest).ServeHTTP(out, r)

	// This may send the headers, so it waits until the mode has added those of a failure.
	if rest.failed != nil {
		rest.failed.sendStatus(out)
	}
}

// A chain is the handlers that come after a mode, for one request. It reports to the mode what their response does not show.
type chain struct {
	c      *gin.Context
	client *client

	isWatched bool           // by ReportOnly, so outer middleware must get the request as the handlers leave it
	finished  bool           // the handlers have run and returned
	failed    *handlerWriter // the handlers' writer, if they have reported an error in place of a response
}

var (
	_ outcome.Handler   = (*chain)(nil)
	_ outcome.Watchable = (*chain)(nil)
)

// ServeHTTP is for a request that the mode lets pass untouched.
func (ch *chain) ServeHTTP(_ http.ResponseWriter, r *http.Request) {
	ch.c.Request = r
	ch.c.Next()
	ch.finished = true
}

func (ch *chain) ServeProtected(watched http.ResponseWriter, r *http.Request, o *outcome.Outcome) {
	c := ch.c
	// A deadline must not end c.Stream, or the fragment would be stored. Without a mode it does not end c.Stream either.
	stream, endStream := context.WithCancel(context.WithoutCancel(r.Context()))
	defer endStream()
	w := &handlerWriter{client: ch.client, watched: watched, outcome: o, stream: stream, endStream: endStream}
	c.Writer = w
	c.Request = markRouted(c, r, w)
	earlierError := c.Errors.Last()
	c.Next()
	ch.finished = true

	o.CheckDeadline(c.Request.Context())
	hasNewError := len(c.Errors) > 0 && c.Errors.Last() != earlierError
	switch {
	case hasNewError && !w.hasAnswered():
		// What the client gets is up to outer middleware, which runs too late for the mode to see it.
		o.Fail()
		ch.failed = w
	case !w.started && (c.Writer.Size() > 0 || ch.client.Size() > 0):
		// A body was written, but not through w, as after HandleContext for a route without a mode.
		o.LoseBody()
		watched.WriteHeader(c.Writer.Status())
	default:
		w.sendStatus(watched)
	}
}

// ServeWatched is for ReportOnly. The handlers write to outer middleware, as they do without a mode.
func (ch *chain) ServeWatched(r *http.Request, o *outcome.Outcome) outcome.Response {
	c := ch.c
	ch.isWatched = true
	w := &watchedWriter{ResponseWriter: c.Writer, outcome: o}
	c.Writer = w
	c.Request = r
	earlierError := c.Errors.Last()
	c.Next()
	ch.finished = true

	o.CheckDeadline(c.Request.Context())
	answer := outcome.Response{Status: w.Status(), Size: int64(max(w.Size(), 0)), Header: w.Header()}
	hasAnswered := answer.Size > 0 || w.Written() && answer.Status == http.StatusNoContent
	if c.Errors.Last() != earlierError && !hasAnswered {
		o.Fail()
	}
	switch {
	case w.isHijacked:
		answer.Status = http.StatusSwitchingProtocols
	case !w.hasStatus && !w.Written() && answer.Status == http.StatusOK:
		answer.Status = 0 // Gin starts each request with a 200
	}
	return answer
}

// A client is the writer that deduphttp answers to.
type client struct{ gin.ResponseWriter }

func (c *client) Unwrap() http.ResponseWriter { return c.ResponseWriter }
