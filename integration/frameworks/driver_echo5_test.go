package frameworks

import (
	"context"
	"html/template"
	"log/slog"
	"mime/multipart"
	"net/http"
	"testing"

	"github.com/labstack/echo/v5"
	"github.com/labstack/echo/v5/middleware"

	"github.com/dedup/dedup/middleware/dedupecho"
)

func serveEcho5(t *testing.T, a *app) string {
	user := func(c *echo.Context) string { return echo5Call{c: c}.User() }
	checkout := dedupecho.NewForm(a.guard, user, "checkout")

	e := echo.New()
	e.Logger = slog.New(slog.DiscardHandler)
	e.HTTPErrorHandler = func(c *echo.Context, err error) { _ = a.render(echo5Call{c, checkout}, err) }
	e.Use(middleware.Gzip(), middleware.Recover(), func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c *echo.Context) error {
			c.Set("user", c.Request().Header.Get("X-User"))
			a.enter(echo5Call{c, checkout})
			return next(c)
		}
	})
	e.GET("/token", checkout.IssueToken)
	var modes []echo.MiddlewareFunc
	for _, m := range a.modes {
		switch m.kind {
		case kindIdempotency:
			modes = append(modes, dedupecho.Idempotency(a.guard, user, m.options...))
		case kindLock:
			modes = append(modes, dedupecho.Lock(a.guard, user, "order", m.lockOptions...))
		case kindForm:
			modes = append(modes, checkout.Protect)
		case kindWebhook:
			id := func(c *echo.Context) string { return m.id(echo5Call{c, checkout}) }
			modes = append(modes, dedupecho.Webhook(a.guard, "shop", id, m.options...))
		}
	}
	e.Any("/:name", func(c *echo.Context) error { return a.run(echo5Call{c, checkout}) }, modes...)
	return serveHTTP(t, e)
}

type echo5Call struct {
	c    *echo.Context
	form *dedupecho.Form
}

func (e echo5Call) Context() context.Context                            { return e.c.Request().Context() }
func (e echo5Call) Writer() http.ResponseWriter                         { return e.c.Response() }
func (e echo5Call) Body() string                                        { return readAll(e.c.Request().Body) }
func (e echo5Call) FormValue(name string) string                        { return e.c.FormValue(name) }
func (e echo5Call) FormFile(name string) (*multipart.FileHeader, error) { return e.c.FormFile(name) }
func (e echo5Call) User() string                                        { return e.c.Get("user").(string) }
func (e echo5Call) SetHeader(name, value string)                        { e.c.Response().Header().Set(name, value) }
func (e echo5Call) JSON(status int, value any) error                    { return e.c.JSON(status, value) }
func (e echo5Call) Status(status int) error                             { return e.c.NoContent(status) }
func (e echo5Call) Redirect(location string) error {
	return e.c.Redirect(http.StatusSeeOther, location)
}
func (e echo5Call) Stream(chunks ...string) error       { return streamTo(e.c.Response(), chunks) }
func (e echo5Call) Discard()                            { dedupecho.Discard(e.c) }
func (e echo5Call) HiddenInput() (template.HTML, error) { return e.form.HiddenInput(e.c) }

// SetCookie uses a hook, as sessions do.
func (e echo5Call) SetCookie(name, value string) {
	response, _ := echo.UnwrapResponse(e.c.Response())
	response.Before(func() { e.c.SetCookie(&http.Cookie{Name: name, Value: value}) })
}

func (e echo5Call) SetContext(ctx context.Context) { e.c.SetRequest(e.c.Request().WithContext(ctx)) }
