package frameworks

import (
	"context"
	"html/template"
	"io"
	"mime/multipart"
	"net/http"
	"testing"

	"github.com/labstack/echo/v4"
	"github.com/labstack/echo/v4/middleware"

	"github.com/dedup/dedup/middleware/dedupecho4"
)

func serveEcho4(t *testing.T, a *app) string {
	user := func(c echo.Context) string { return echo4Call{c: c}.User() }
	checkout := dedupecho4.NewForm(a.guard, user, "checkout")

	e := echo.New()
	e.Logger.SetOutput(io.Discard)
	e.HTTPErrorHandler = func(err error, c echo.Context) { _ = a.render(echo4Call{c, checkout}, err) }
	e.Use(middleware.Gzip(), middleware.Recover(), func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c echo.Context) error {
			c.Set("user", c.Request().Header.Get("X-User"))
			a.enter(echo4Call{c, checkout})
			return next(c)
		}
	})
	e.GET("/token", checkout.IssueToken)
	var modes []echo.MiddlewareFunc
	for _, m := range a.modes {
		switch m.kind {
		case kindIdempotency:
			modes = append(modes, dedupecho4.Idempotency(a.guard, user, m.options...))
		case kindLock:
			modes = append(modes, dedupecho4.Lock(a.guard, user, "order", m.lockOptions...))
		case kindForm:
			modes = append(modes, checkout.Protect)
		case kindWebhook:
			id := func(c echo.Context) string { return m.id(echo4Call{c, checkout}) }
			modes = append(modes, dedupecho4.Webhook(a.guard, "shop", id, m.options...))
		}
	}
	e.Any("/:name", func(c echo.Context) error { return a.run(echo4Call{c, checkout}) }, modes...)
	return serveHTTP(t, e)
}

type echo4Call struct {
	c    echo.Context
	form *dedupecho4.Form
}

func (e echo4Call) Context() context.Context                            { return e.c.Request().Context() }
func (e echo4Call) Writer() http.ResponseWriter                         { return e.c.Response() }
func (e echo4Call) Body() string                                        { return readAll(e.c.Request().Body) }
func (e echo4Call) FormValue(name string) string                        { return e.c.FormValue(name) }
func (e echo4Call) FormFile(name string) (*multipart.FileHeader, error) { return e.c.FormFile(name) }
func (e echo4Call) User() string                                        { return e.c.Get("user").(string) }
func (e echo4Call) SetHeader(name, value string)                        { e.c.Response().Header().Set(name, value) }
func (e echo4Call) JSON(status int, value any) error                    { return e.c.JSON(status, value) }
func (e echo4Call) Status(status int) error                             { return e.c.NoContent(status) }
func (e echo4Call) Redirect(location string) error {
	return e.c.Redirect(http.StatusSeeOther, location)
}
func (e echo4Call) Stream(chunks ...string) error       { return streamTo(e.c.Response(), chunks) }
func (e echo4Call) Discard()                            { dedupecho4.Discard(e.c) }
func (e echo4Call) HiddenInput() (template.HTML, error) { return e.form.HiddenInput(e.c) }

// SetCookie uses a hook, as sessions do.
func (e echo4Call) SetCookie(name, value string) {
	e.c.Response().Before(func() { e.c.SetCookie(&http.Cookie{Name: name, Value: value}) })
}

func (e echo4Call) SetContext(ctx context.Context) { e.c.SetRequest(e.c.Request().WithContext(ctx)) }
