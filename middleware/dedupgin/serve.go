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
	request, finished := c.Request, false
	out := &client{ResponseWriter: c.Writer}
	defer func() {
		c.Writer, c.Request = out.ResponseWriter, request
		// After a refusal, a replay or a recovered panic, Gin would run the remaining handlers unprotected.
		if !finished {
			c.Abort()
		}
	}()

	var failed *handlerWriter
	r := requestOf(c)
	restoreBody(c, r)
	protect(http.HandlerFunc(func(watched http.ResponseWriter, r *http.Request) {
		if watched == http.ResponseWriter(out) { // the mode lets this request pass
			c.Request = r
			c.Next()
			finished = true
			return
		}
		// A deadline does not end c.Stream without a mode either, and here the fragment would be stored.
		stream, endStream := context.WithCancel(context.WithoutCancel(r.Context()))
		defer endStream()
		reports := outcome.Of(r)
		w := &handlerWriter{client: out, watched: watched, outcome: reports, stream: stream, endStream: endStream}
		c.Writer = w
		c.Request = markRouted(c, r, w)
		earlierError := c.Errors.Last()
		c.Next()
		finished = true

		reports.CheckDeadline(c.Request.Context())
		hasNewError := len(c.Errors) > 0 && c.Errors.Last() != earlierError
		switch {
		case hasNewError && !w.hasAnswered():
			// What the client gets is up to outer middleware, which runs too late for us to see it.
			reports.Fail()
			failed = w
		case !w.started && (c.Writer.Size() > 0 || out.Size() > 0):
			// The body has passed us by, as after HandleContext for a route without a mode.
			reports.LoseBody()
			watched.WriteHeader(c.Writer.Status())
		default:
			w.sendStatus(watched)
		}
	})).ServeHTTP(out, r)

	// This may send the headers, so it waits until the mode has added those of a failure.
	if failed != nil {
		failed.sendStatus(out)
	}
}

// A client is the writer that deduphttp answers to.
type client struct{ gin.ResponseWriter }

func (c *client) Unwrap() http.ResponseWriter { return c.ResponseWriter }
