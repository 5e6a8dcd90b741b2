package dedupecho

import (
	"net/http"

	"github.com/labstack/echo/v5"

	"github.com/dedup/dedup/middleware/internal/outcome"
)

// A mode is one of deduphttp's middlewares.
type mode = func(http.Handler) http.Handler

func adapt(protect mode) echo.MiddlewareFunc {
	return func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c *echo.Context) error { return serve(c, protect, next) }
	}
}

// serve runs next inside a mode. A response takes this way:
//
//	handler → an echo.Response of its own → deduphttp → client → outer middleware
//
// So what outer middleware adds in a Before hook is not taken for the handler's, and is not stored.
func serve(c *echo.Context, protect mode, next echo.HandlerFunc) (err error) {
	if outcome.IsSafe(c.Request().Method) {
		return next(c)
	}
	outer := c.Response()
	defer c.SetResponse(outer)
	defer c.SetRequest(c.Request())

	out := &client{ResponseWriter: outer}
	protect(http.HandlerFunc(func(watched http.ResponseWriter, r *http.Request) {
		c.SetRequest(r)
		if watched == http.ResponseWriter(out) { // the mode lets this request pass
			err = next(c)
			return
		}
		inner := echo.NewResponse(watched, c.Logger())
		inner.Status = http.StatusOK // as Echo starts a request
		defer passOnHooks(inner, outer)
		c.SetResponse(inner)

		err = next(c)
		reports := outcome.Of(r)
		reports.CheckDeadline(c.Request().Context())
		// The error handler runs too late for us to see what it sends. It may also add the body that a 4xx lacks.
		isBare4xx := inner.Size == 0 && inner.Status/100 == 4
		if err != nil && (!inner.Committed || isBare4xx) {
			reports.Fail()
		}
	})).ServeHTTP(out, requestOf(c))
	return err
}

// passOnHooks has the Before hooks of an unused inner response run when the outer one is written, as for
// an error. Sessions set their cookies so. Echo keeps the hooks private, and only WriteHeader runs them.
func passOnHooks(inner *echo.Response, outer http.ResponseWriter) {
	if response, err := echo.UnwrapResponse(outer); err == nil && !inner.Committed {
		inner.ResponseWriter = headersOnly{outer}
		response.Before(func() { inner.WriteHeader(response.Status) })
	}
}

// headersOnly lets hooks set the headers of a response whose status someone else writes.
type headersOnly struct{ http.ResponseWriter }

func (headersOnly) WriteHeader(int) {}
