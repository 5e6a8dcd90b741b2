package frameworks

import (
	"bufio"
	"context"
	"html/template"
	"mime/multipart"
	"net"
	"net/http"
	"testing"

	"github.com/gofiber/fiber/v3"
	"github.com/gofiber/fiber/v3/middleware/compress"
	"github.com/gofiber/fiber/v3/middleware/recover"

	"github.com/dedup/dedup/middleware/dedupfiber"
)

func serveFiber(t *testing.T, a *app) string { return listen(t, newFiber(a, fiber.Config{})) }

func serveFiberStreaming(t *testing.T, a *app) string {
	return listen(t, newFiber(a, fiber.Config{StreamRequestBody: true}))
}

func newFiber(a *app, config fiber.Config) *fiber.App {
	user := func(c fiber.Ctx) string { return fiberCall{c: c}.User() }
	checkout := dedupfiber.NewForm(a.guard, user, "checkout")

	config.ErrorHandler = func(c fiber.Ctx, err error) error { return a.render(fiberCall{c, checkout}, err) }
	router := fiber.New(config)
	router.Use(compress.New(), recover.New(), func(c fiber.Ctx) error {
		c.Locals("user", c.Get("X-User"))
		a.enter(fiberCall{c, checkout})
		return c.Next()
	})
	router.Get("/token", checkout.IssueToken)
	for _, m := range a.modes {
		switch m.kind {
		case kindIdempotency:
			router.Use(dedupfiber.Idempotency(a.guard, user, m.options...))
		case kindLock:
			router.Use(dedupfiber.Lock(a.guard, user, "order", m.lockOptions...))
		case kindForm:
			router.Use(checkout.Protect)
		case kindWebhook:
			id := func(c fiber.Ctx) string { return m.id(fiberCall{c, checkout}) }
			router.Use(dedupfiber.Webhook(a.guard, "shop", id, m.options...))
		}
	}
	router.All("/:name", func(c fiber.Ctx) error { return a.run(fiberCall{c, checkout}) })
	return router
}

func listen(t *testing.T, router *fiber.App) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		_ = router.Listener(listener, fiber.ListenConfig{DisableStartupMessage: true}) // a request fails if this does
	}()
	// Shutdown would poll for idle connections, 100 ms at a time.
	t.Cleanup(func() {
		listener.Close()
		<-stopped
	})
	return "http://" + listener.Addr().String()
}

type fiberCall struct {
	c    fiber.Ctx
	form *dedupfiber.Form
}

func (f fiberCall) Context() context.Context                            { return f.c.Context() }
func (f fiberCall) Body() string                                        { return string(f.c.Body()) }
func (f fiberCall) FormValue(name string) string                        { return f.c.FormValue(name) }
func (f fiberCall) FormFile(name string) (*multipart.FileHeader, error) { return f.c.FormFile(name) }
func (f fiberCall) User() string                                        { return fiber.Locals[string](f.c, "user") }
func (f fiberCall) SetHeader(name, value string)                        { f.c.Set(name, value) }
func (f fiberCall) SetCookie(name, value string)                        { f.c.Cookie(&fiber.Cookie{Name: name, Value: value}) }
func (f fiberCall) JSON(status int, value any) error                    { return f.c.Status(status).JSON(value) }
func (f fiberCall) Discard()                                            { dedupfiber.Discard(f.c) }
func (f fiberCall) HiddenInput() (template.HTML, error)                 { return f.form.HiddenInput(f.c) }

func (f fiberCall) Status(status int) error {
	f.c.Status(status)
	return nil
}

func (f fiberCall) Redirect(location string) error {
	return f.c.Redirect().Status(http.StatusSeeOther).To(location)
}

func (f fiberCall) Stream(chunks ...string) error {
	return f.c.SendStreamWriter(func(w *bufio.Writer) {
		for _, chunk := range chunks {
			if _, err := w.WriteString(chunk); err != nil || w.Flush() != nil {
				return
			}
		}
	})
}

func (f fiberCall) SetContext(ctx context.Context) { f.c.SetContext(ctx) }
