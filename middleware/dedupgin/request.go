package dedupgin

import (
	"bufio"
	"context"
	"io"
	"net/http"

	"github.com/gin-gonic/gin"

	"github.com/dedup/dedup/middleware/internal/outcome"
)

type contextKey struct{}

// requestOf returns the request for deduphttp. It carries c, for [onRequest] to find.
func requestOf(c *gin.Context) *http.Request {
	r := c.Request.WithContext(context.WithValue(c.Request.Context(), contextKey{}, c))
	r.Pattern = c.FullPath() // for the log and the observers
	return r
}

// onRequest turns a user's function of Gin's context into the one that deduphttp calls.
// A nil function stays nil, so that deduphttp refuses it when the route is set up.
func onRequest(f func(*gin.Context) string) func(*http.Request) string {
	if f == nil {
		return nil
	}
	return func(r *http.Request) string {
		c := r.Context().Value(contextKey{}).(*gin.Context)
		if outcome.IsProbe(r.Context()) {
			return onCopy(c, r, f)
		}
		// A webhook's id may read the body, and only r has one that is still unread.
		outer := c.Request
		defer func() { c.Request = outer }()
		c.Request = r
		return f(c)
	}
}

// onCopy calls f under ReportOnly. On c itself, a failed Bind would answer the client and abort the chain,
// and PostForm would leave the handler an empty form if the body is over MaxBody.
func onCopy(c *gin.Context, r *http.Request, f func(*gin.Context) string) string {
	copied := c.Copy()
	copied.Request = r
	copied.Writer = muteWriter{c.Writer}
	result := f(copied)
	for key, value := range copied.Keys { // The handler may rely on what f has set.
		c.Set(key, value)
	}
	return result
}

// restoreBody gives r the body that c.ShouldBindBodyWith has read in outer middleware. That is
// Gin's way to share a body, but it leaves the bytes in c, where deduphttp would not find them.
func restoreBody(c *gin.Context, r *http.Request) {
	cached, _ := c.Get(gin.BodyBytesKey)
	body, ok := cached.([]byte)
	if !ok || r.Body == nil {
		return
	}
	// The middleware may have put a body back, and perhaps another one, which must then count.
	unread := bufio.NewReader(r.Body)
	if _, err := unread.Peek(1); err != nil {
		r.Body = outcome.HeldBody(body)
		return
	}
	r.Body = io.NopCloser(unread)
}
