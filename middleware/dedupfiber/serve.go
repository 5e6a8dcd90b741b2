package dedupfiber

import (
	"net/http"

	"github.com/gofiber/fiber/v3"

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
func serve(c fiber.Ctx, protect mode) (err error) {
	if outcome.IsSafe(c.Method()) {
		return c.Next()
	}
	outerCtx, out := c.Context(), newClient(c)
	// Fiber's timeout middleware returns an error while the handler goes on using c, which must then be left alone.
	isAbandoned := func() bool { return err != nil && c.IsAbandoned() }
	defer func() {
		if !isAbandoned() {
			c.SetContext(outerCtx)
			out.storeHeader() // a Form hands out its next token also after a panic
		}
	}()

	r := requestOf(c)
	attachBody(c, r)
	r = r.WithContext(parser.With(r.Context(), fiberParser{c}))
	protect(http.HandlerFunc(func(watched http.ResponseWriter, r *http.Request) {
		if watched == http.ResponseWriter(out) { // the mode lets this request pass
			err = c.Next()
			return
		}
		reports := outcome.Of(r)
		out.storeHeader()
		c.SetContext(r.Context())
		c.Locals(outcomesKey{}, append(outcomesOf(c), reports))
		err = c.Next()
		if isAbandoned() {
			reports.Cancel(err)
		} else {
			reports.CheckDeadline(c.Context())
			out.loadHeader()
		}
		if err != nil {
			// What the client gets is up to the error handler, which runs too late for us to see it.
			reports.Fail()
			return
		}
		err = out.showResponse(r.Context(), watched, reports)
	})).ServeHTTP(out, r)
	return err
}
