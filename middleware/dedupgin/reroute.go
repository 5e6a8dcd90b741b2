package dedupgin

import (
	"context"
	"net/http"

	"github.com/gin-gonic/gin"
)

// Engine.HandleContext routes a request again. It clears c's keys and puts Gin's own writer back,
// so what the new route writes would pass by a mode that is still waiting for the response.

// routedKey finds a routed in the request's context. It is among c's keys too, until the request is routed again.
type routedKey struct{}

// A routed is a request that the innermost mode has handed to the rest of a chain.
type routed struct {
	ctx        *gin.Context
	requestURI string
	writer     *handlerWriter
}

// markRouted returns the request for the handlers.
func markRouted(c *gin.Context, r *http.Request, w *handlerWriter) *http.Request {
	c.Set(routedKey{}, true)
	return r.WithContext(context.WithValue(r.Context(), routedKey{}, routed{c, r.RequestURI, w}))
}

// rejoin leads the response of a request that was routed again through the mode that is waiting for it,
// and from there to the outer middleware of the new route. leave undoes that, once the response is written.
func rejoin(c *gin.Context) (leave func()) {
	waiting, _ := c.Request.Context().Value(routedKey{}).(routed)
	if waiting.ctx != c || waiting.requestURI != c.Request.RequestURI || c.GetBool(routedKey{}) {
		return func() {}
	}
	c.Set(routedKey{}, true)
	c.Request = c.Request.WithContext(waiting.writer.outcome.Bind(c.Request.Context(), c.Request))

	out := waiting.writer.outermostClient()
	ofOldRoute, ofNewRoute := out.ResponseWriter, c.Writer
	out.ResponseWriter = ofNewRoute
	c.Writer = waiting.writer
	return func() {
		out.ResponseWriter = ofOldRoute
		c.Writer = ofNewRoute
	}
}

// outermostClient goes past the modes that are stacked on this one, since each answers to the next one's writer.
func (w *handlerWriter) outermostClient() *client {
	if outer, isStacked := w.ResponseWriter.(*handlerWriter); isStacked {
		return outer.outermostClient()
	}
	return w.client
}
