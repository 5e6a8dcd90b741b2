package dedupecho

import (
	"context"
	"net/http"

	"github.com/labstack/echo/v5"
)

type contextKey struct{}

// requestOf returns the request for deduphttp. It carries c, for [onRequest] to find.
func requestOf(c *echo.Context) *http.Request {
	r := c.Request().WithContext(context.WithValue(c.Request().Context(), contextKey{}, c))
	r.Pattern = c.Path() // for the log and the observers
	return r
}

// onRequest turns a user's function of Echo's context into the one that deduphttp calls.
// A nil function stays nil, so that deduphttp refuses it when the route is set up.
func onRequest(f func(*echo.Context) string) func(*http.Request) string {
	if f == nil {
		return nil
	}
	return func(r *http.Request) string {
		c := r.Context().Value(contextKey{}).(*echo.Context)
		// A webhook's id may read the body, and only r has one that is still unread.
		outer := c.Request()
		defer c.SetRequest(outer)
		c.SetRequest(r)
		return f(c)
	}
}
