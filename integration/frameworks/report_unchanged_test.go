package frameworks

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"runtime"
	"strings"
	"testing"

	"github.com/gofiber/fiber/v3"

	"github.com/dedup/dedup/deduptest"
	"github.com/dedup/dedup/middleware/dedupfiber"
	"github.com/dedup/dedup/middleware/deduphttp"
)

func watchedWebhook(r reports, id func(call) string, options ...deduphttp.IdempotencyOption) mode {
	return mode{kind: kindWebhook, id: id, options: append(options, r.option())}
}

// Gin remembers the form that it has parsed, also an empty one from a body that was over MaxBody.
func TestTheHandlerGetsAFormThatWasTooLargeForTheIDsFunction(t *testing.T) {
	onEach(t, all, func(t *testing.T, f framework) {
		r := newReports()
		id := func(c call) string { return c.FormValue("id") }
		c := f.start(t, &app{
			modes:  []mode{watchedWebhook(r, id, deduphttp.MaxBody(10))},
			handle: func(c call) error { return c.JSON(http.StatusOK, id(c)) },
		})
		c.send(request{body: "id=7&note=over+the+limit", header: header{"Content-Type": typeForm}}).wantBody(t, `"7"`)
		r.want(t, "body-too-large")
	})
}

// Gin's Bind answers with a 400 and aborts the chain if it fails.
func TestGinsFunctionCannotAnswerUnderReportOnly(t *testing.T) {
	r := newReports()
	id := func(c call) string {
		var event struct{ ID string }
		_ = ginOf(c).BindJSON(&event)
		ginOf(c).Set("note", " and the note")
		return event.ID
	}
	c := ginFramework.start(t, &app{
		modes:  []mode{watchedWebhook(r, id)},
		handle: func(c call) error { return c.JSON(http.StatusOK, c.Body()+ginOf(c).GetString("note")) },
	})
	c.send(request{body: "ping"}).want(t, http.StatusOK).wantBody(t, `"ping and the note"`)
	r.want(t, "missing-key")
}

// With auto-handling, Fiber's Bind sets the status 400 if it fails.
func TestFibersFunctionCannotSetTheStatusUnderReportOnly(t *testing.T) {
	r := newReports()
	id := func(c call) string {
		var event struct{ ID string }
		_ = fiberOf(c).Bind().WithAutoHandling().JSON(&event)
		return event.ID
	}
	a := &app{
		guard:  deduptest.New(t).Guard,
		modes:  []mode{watchedWebhook(r, id)},
		handle: func(c call) error { return fiberOf(c).SendString("pong") },
	}
	newClient(t, listen(t, newFiber(a, fiber.Config{}))).send(request{body: "ping"}).want(t, http.StatusOK).wantBody(t, "pong")
	r.want(t, "missing-key")
}

// An error handler may need the form to show it again, or the language that middleware has put into the context.
func TestTheErrorHandlerGetsTheRequestAsTheHandlerLeftIt(t *testing.T) {
	type languageKey struct{}
	onEach(t, adapted, func(t *testing.T, f framework) {
		c := f.start(t, &app{
			modes: []mode{idempotency(newReports().option())},
			handle: func(c call) error {
				c.(interface{ SetContext(context.Context) }).SetContext(context.WithValue(c.Context(), languageKey{}, "fr"))
				return fmt.Errorf("out of %s", c.FormValue("item"))
			},
			onError: func(c call) {
				c.SetHeader("Saw", fmt.Sprint(c.FormValue("item"), " ", c.Context().Value(languageKey{})))
			},
		})
		got := c.send(request{body: "item=tea", header: header{"Content-Type": typeForm}})
		if saw := got.header.Get("Saw"); saw != "tea fr" {
			t.Errorf("the error handler saw %q", saw)
		}
	})
}

func TestFibersStreamOverTheBodyLimitReachesTheHandlerUnderReportOnly(t *testing.T) {
	r := newReports()
	a := &app{
		guard: deduptest.New(t).Guard,
		modes: []mode{idempotency(r.option(), deduphttp.KeyFrom(func(r *http.Request) string { return readAll(r.Body) }))},
		handle: func(c call) error {
			size, err := io.Copy(io.Discard, fiberOf(c).Request().BodyStream())
			return c.JSON(http.StatusOK, fmt.Sprint(size, err))
		},
	}
	c := newClient(t, listen(t, newFiber(a, fiber.Config{StreamRequestBody: true, BodyLimit: 16})))
	for _, chunked := range []bool{true, false, true} {
		c.send(request{body: strings.Repeat("x", 100_000), chunked: chunked}).wantBody(t, `"100000 \u003cnil\u003e"`)
		r.want(t, "body-too-large")
	}
}

// The server parses an upload before any handler runs, and keeps a large one on disk.
func TestFibersUploadOverMaxBodyIsNotCopiedUnderReportOnly(t *testing.T) {
	const size = 4 << 20
	allocated := func() uint64 {
		var stats runtime.MemStats
		runtime.ReadMemStats(&stats)
		return stats.TotalAlloc
	}
	r := newReports()
	router := fiber.New(fiber.Config{BodyLimit: 2 * size})
	router.Post("/orders", func(c fiber.Ctx) error {
		before := allocated()
		must(t, c.Next())
		return c.JSON(allocated()-before < size/2)
	}, dedupfiber.Idempotency(deduptest.New(t).Guard, dedupfiber.Everyone, r.option()), func(c fiber.Ctx) error {
		_, err := c.FormFile("scan")
		return err
	})
	newClient(t, listen(t, router)).send(request{
		header: header{"Content-Type": "multipart/form-data; boundary=b"},
		body:   "--b\r\nContent-Disposition: form-data; name=scan; filename=a\r\n\r\n" + strings.Repeat("x", size) + "\r\n--b--\r\n",
	}).wantBody(t, "true")
	r.want(t, "body-too-large")
}
