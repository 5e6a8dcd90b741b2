package frameworks

import (
	"context"
	"errors"
	"html/template"
	"io"
	"mime/multipart"
	"net/http"
	"testing"

	"github.com/gin-contrib/gzip"
	"github.com/gin-gonic/gin"

	"github.com/dedup/dedup/middleware/dedupgin"
)

func init() { gin.SetMode(gin.TestMode) }

func serveGin(t *testing.T, a *app) string {
	user := func(c *gin.Context) string { return c.GetString("user") }
	checkout := dedupgin.NewForm(a.guard, user, "checkout")

	router := gin.New()
	router.Use(gzip.Gzip(gzip.DefaultCompression), func(c *gin.Context) {
		if c.Next(); len(c.Errors) > 0 {
			_ = a.render(ginCall{c, checkout, router}, c.Errors.Last())
		}
	}, gin.CustomRecoveryWithWriter(nil, func(c *gin.Context, _ any) {
		_ = c.Error(errors.New("panic"))
	}), func(c *gin.Context) {
		c.Set("user", c.GetHeader("X-User"))
		a.enter(ginCall{c, checkout, router})
	})
	router.GET("/token", checkout.IssueToken)
	for _, m := range a.modes {
		switch m.kind {
		case kindIdempotency:
			router.Use(dedupgin.Idempotency(a.guard, user, m.options...))
		case kindLock:
			router.Use(dedupgin.Lock(a.guard, user, "order", m.lockOptions...))
		case kindForm:
			router.Use(checkout.Protect)
		case kindWebhook:
			id := func(c *gin.Context) string { return m.id(ginCall{c, checkout, router}) }
			router.Use(dedupgin.Webhook(a.guard, "shop", id, m.options...))
		}
	}
	router.Any("/:name", func(c *gin.Context) {
		err := a.run(ginCall{c, checkout, router})
		if status, ok := errors.AsType[failure](err); ok {
			_ = c.AbortWithError(int(status), err)
		} else if err != nil {
			_ = c.Error(err)
		}
	})
	return serveHTTP(t, router)
}

type ginCall struct {
	c      *gin.Context
	form   *dedupgin.Form
	router *gin.Engine
}

func (g ginCall) Context() context.Context                            { return g.c.Request.Context() }
func (g ginCall) Writer() http.ResponseWriter                         { return g.c.Writer }
func (g ginCall) Body() string                                        { return readAll(g.c.Request.Body) }
func (g ginCall) FormValue(name string) string                        { return g.c.PostForm(name) }
func (g ginCall) FormFile(name string) (*multipart.FileHeader, error) { return g.c.FormFile(name) }
func (g ginCall) User() string                                        { return g.c.GetString("user") }
func (g ginCall) SetHeader(name, value string)                        { g.c.Header(name, value) }
func (g ginCall) SetCookie(name, value string)                        { g.c.SetCookie(name, value, 0, "", "", false, false) }
func (g ginCall) Discard()                                            { dedupgin.Discard(g.c) }
func (g ginCall) HiddenInput() (template.HTML, error)                 { return g.form.HiddenInput(g.c) }

func (g ginCall) JSON(status int, value any) error {
	g.c.JSON(status, value)
	return nil
}

func (g ginCall) Status(status int) error {
	g.c.Status(status)
	return nil
}

func (g ginCall) Redirect(location string) error {
	g.c.Redirect(http.StatusSeeOther, location)
	return nil
}

func (g ginCall) Stream(chunks ...string) (err error) {
	g.c.Stream(func(w io.Writer) bool {
		_, err = io.WriteString(w, chunks[0])
		chunks = chunks[1:]
		return err == nil && len(chunks) > 0
	})
	return err
}

func (g ginCall) SetContext(ctx context.Context) { g.c.Request = g.c.Request.WithContext(ctx) }
