package dedupfiber

import (
	"context"
	"net/http"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/middleware/internal/outcome"
)

// showResponse shows deduphttp what the handlers have answered. Its error is that of a stream.
func (c *client) showResponse(ctx context.Context, watched http.ResponseWriter, reports *outcome.Outcome) error {
	c.hasResponse = true
	response := c.ctx.Response()
	isStream := response.IsBodyStream()
	switch {
	case c.ctx.RequestCtx().Hijacked(), isStream && response.Header.ContentLength() > dedup.MaxResult:
		reports.LoseBody()
		watched.WriteHeader(response.StatusCode())
		return nil
	case isStream:
		if err := bufferStream(ctx, response); err != nil {
			reports.LoseBody()
			watched.WriteHeader(response.StatusCode())
			return err
		}
	case response.StatusCode() == http.StatusOK && len(response.Body()) == 0:
		// This is how a response starts out. If the handler was cancelled, it must not seem to have succeeded.
		c.hasResponse = false
		return nil
	}

	body := response.Body()
	if len(body) > 0 {
		// Left out, Fiber's default would be guessed from the body where net/http serves the replay, as with Peek.
		c.header.Set("Content-Type", string(response.Header.ContentType()))
	}
	watched.WriteHeader(response.StatusCode())
	_, _ = watched.Write(body) // cannot fail, since nothing is written
	return nil
}
