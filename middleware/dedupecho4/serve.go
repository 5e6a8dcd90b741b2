package dedupecho4

import (
	"bufio"
	"net"
	"net/http"

	"github.com/labstack/echo/v4"

	"github.com/dedup/dedup/middleware/internal/outcome"
)

// A mode is one of deduphttp's middlewares.
type mode = func(http.Handler) http.Handler

func adapt(protect mode) echo.MiddlewareFunc {
	return func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c echo.Context) error { return serve(c, protect, next) }
	}
}

// serve runs next inside a mode. A response takes this way:
//
//	handler → an echo.Response of its own → deduphttp → client → outer middleware
//
// So what outer middleware adds in a Before hook is not taken for the handler's, and is not stored.
func serve(c echo.Context, protect mode, next echo.HandlerFunc) error {
	if outcome.IsSafe(c.Request().Method) {
		return next(c)
	}
	outerRequest := c.Request()
	outerResponse := c.Response()
	rest := &chain{c: c, next: next, outer: outerResponse}
	defer func() {
		if !rest.isWatched {
			c.SetRequest(outerRequest)
		}
		c.SetResponse(outerResponse)
	}()

	protect(rest).ServeHTTP(&client{ResponseWriter: outerResponse}, requestOf(c))
	return rest.err
}

// A chain is the handlers that come after a mode, for one request. It reports to the mode what their response does not show.
type chain struct {
	c     echo.Context
	next  echo.HandlerFunc
	outer *echo.Response // outer middleware's
	err   error          // what next has returned

	isWatched bool // by ReportOnly, so the error handler must get the request as the handlers leave it
}

var (
	_ outcome.Handler   = (*chain)(nil)
	_ outcome.Watchable = (*chain)(nil)
)

// ServeHTTP is for a request that the mode lets pass untouched.
func (ch *chain) ServeHTTP(_ http.ResponseWriter, r *http.Request) {
	ch.c.SetRequest(r)
	ch.err = ch.next(ch.c)
}

func (ch *chain) ServeProtected(watched http.ResponseWriter, r *http.Request, o *outcome.Outcome) {
	c := ch.c
	inner := echo.NewResponse(watched, c.Echo())
	inner.Status = http.StatusOK // as Echo starts a request
	defer passOnHooks(inner, ch.outer)
	c.SetRequest(r)
	c.SetResponse(inner)
	ch.err = ch.next(c)
	ch.report(inner, o)
}

// ServeWatched is for ReportOnly. The handlers write to outer middleware, as they do without a mode.
func (ch *chain) ServeWatched(r *http.Request, o *outcome.Outcome) outcome.Response {
	ch.isWatched = true
	c := ch.c
	response := ch.outer
	response.Before(func() { o.CheckPanic(response.Status) })
	c.SetRequest(r)
	ch.err = ch.next(c)
	ch.report(response, o)

	answer := outcome.Response{Size: response.Size, Header: response.Header()}
	if response.Committed {
		answer.Status = response.Status
	}
	return answer
}

// report is called once the handlers have returned.
func (ch *chain) report(response *echo.Response, o *outcome.Outcome) {
	o.CheckDeadline(ch.c.Request().Context())
	// Echo's error handler runs too late for the mode to see what it sends. It may also add the body that a 4xx lacks.
	isBare4xx := response.Size == 0 && response.Status/100 == 4
	if ch.err != nil && (!response.Committed || isBare4xx) {
		o.Fail()
	}
}

// passOnHooks has the Before hooks of an unused inner response run when the outer one is written, as for
// an error. Session middleware sets its cookies in such hooks. Echo keeps the hooks private, and only WriteHeader runs them.
func passOnHooks(inner, outer *echo.Response) {
	if !inner.Committed {
		inner.Writer = headersOnly{outer}
		outer.Before(func() { inner.WriteHeader(outer.Status) })
	}
}

// headersOnly lets hooks set the headers of a response whose status someone else writes.
type headersOnly struct{ http.ResponseWriter }

func (headersOnly) WriteHeader(int) {}

// A client is the writer that deduphttp answers to. It can do what an echo.Response can.
type client struct{ http.ResponseWriter }

func (c *client) Flush() {
	_ = http.NewResponseController(c.ResponseWriter).Flush() // Echo's Flush has no error to return
}

func (c *client) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	return http.NewResponseController(c.ResponseWriter).Hijack()
}

func (c *client) Unwrap() http.ResponseWriter { return c.ResponseWriter }
