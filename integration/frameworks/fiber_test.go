package frameworks

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/gofiber/fiber/v3"
	"github.com/gofiber/fiber/v3/middleware/timeout"
	"github.com/valyala/fasthttp"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/deduptest"
	"github.com/dedup/dedup/middleware/dedupfiber"
	"github.com/dedup/dedup/middleware/deduphttp"
)

func fiberOf(c call) fiber.Ctx { return c.(fiberCall).c }

func fiberApp(handle fiber.Handler) *app {
	return &app{modes: []mode{idempotency(quiet)}, handle: func(c call) error { return handle(fiberOf(c)) }}
}

func TestFibersContextHasTheKeyAndCtxItselfHasNot(t *testing.T) {
	fiberFramework.start(t, fiberApp(func(c fiber.Ctx) error {
		_, withContext := dedup.StepKey(c.Context(), "charge")
		_, withCtx := dedup.StepKey(c, "charge")
		return c.JSON(withContext == nil && errors.Is(withCtx, dedup.ErrInvalid))
	})).post().wantBody(t, "true")
}

func TestFibersDiscardGoesByTheRequestAndNotItsContext(t *testing.T) {
	c := fiberFramework.start(t, fiberApp(func(c fiber.Ctx) error {
		c.SetContext(context.Background())
		dedupfiber.Discard(c)
		return c.SendString("failed")
	}))
	if c.post(); c.post().isReplay() {
		t.Error("a discarded response was replayed")
	}

	c = fiberFramework.start(t, fiberApp(func(batch fiber.Ctx) error {
		items := fiber.New()
		items.Post("/", func(item fiber.Ctx) error {
			item.SetContext(batch.Context())
			dedupfiber.Discard(item)
			return nil
		})
		_, err := items.Test(httptest.NewRequest(http.MethodPost, "/", nil), fiber.TestConfig{Timeout: time.Minute})
		return errors.Join(err, batch.SendString("done"))
	}))
	if c.post(); !c.post().isReplay() {
		t.Error("an item's Discard has freed its batch")
	}
}

func TestFibersBuffersAreNotKept(t *testing.T) {
	refused := make(chan *http.Request, 2)
	keep := deduphttp.OnRefusal(func(_ http.ResponseWriter, r *http.Request, _ *deduphttp.Problem) { refused <- r })
	c := fiberFramework.start(t, &app{modes: []mode{idempotency(keep)}, handle: func(c call) error {
		c.SetHeader("X-Echo", fiberOf(c).Get("X-Name"))
		return fiberOf(c).Send(fiberOf(c).Body())
	}})
	// All go over one connection, so each overwrites the buffers of the one before.
	send := func(name, key string) answer {
		return c.send(request{path: "/" + name, body: name, header: header{"X-Name": name, "Idempotency-Key": key}})
	}
	send("aaaa", "")
	send("bbbb", "k")
	send("cccc", "k")
	if replay := send("bbbb", "k").wantBody(t, "bbbb"); !replay.isReplay() || replay.header.Get("X-Echo") != "bbbb" {
		t.Errorf("the replay is %v", replay)
	}
	if r := <-refused; r.URL.Path != "/aaaa" || r.Header.Get("X-Name") != "aaaa" {
		t.Errorf("the refused request has become %s %v", r.URL, r.Header)
	}
}

func TestFibersStreamRunsUnderTheKey(t *testing.T) {
	fiberFramework.start(t, fiberApp(func(c fiber.Ctx) error {
		ctx := c.Context()
		return c.SendStream(readFunc(func(p []byte) (int, error) {
			if _, err := dedup.Fence(ctx); err != nil {
				return 0, err
			}
			return copy(p, "held"), io.EOF
		}))
	})).post().wantBody(t, "held")
}

type readFunc func([]byte) (int, error)

func (f readFunc) Read(p []byte) (int, error) { return f(p) }

// The handler has had its effect in each of these, so it must not run again.
func TestFibersResponsesThatCannotBeKeptGiveA410(t *testing.T) {
	const overLimit = 33 << 20
	zeros := func(size int64) io.Reader {
		return io.LimitReader(readFunc(func(p []byte) (int, error) { clear(p); return len(p), nil }), size)
	}
	for name, tt := range map[string]struct {
		status int
		handle fiber.Handler
	}{
		"a stream that fails":     {500, func(c fiber.Ctx) error { return c.SendStream(iotest.ErrReader(io.ErrClosedPipe)) }},
		"a stream that is short":  {500, func(c fiber.Ctx) error { return c.SendStream(strings.NewReader("tea"), 4) }},
		"a long stream":           {500, func(c fiber.Ctx) error { return c.SendStream(zeros(overLimit)) }},
		"a long stream, its size": {200, func(c fiber.Ctx) error { return c.SendStream(zeros(overLimit), overLimit) }},
		"a hijacked connection": {201, func(c fiber.Ctx) error {
			c.RequestCtx().HijackSetNoResponse(true)
			c.RequestCtx().Hijack(func(conn net.Conn) { _, _ = io.WriteString(conn, "HTTP/1.0 201 Created\r\n\r\n") })
			return nil
		}},
	} {
		t.Run(name, func(t *testing.T) {
			c := fiberFramework.start(t, fiberApp(tt.handle))
			c.post().want(t, tt.status)
			c.post().wantRefusal(t, deduphttp.ProblemNoResponse, http.StatusGone)
		})
	}
}

func TestFibersStreamEndsWithTheHandlersContext(t *testing.T) {
	var a *app
	a = fiberApp(func(c fiber.Ctx) error {
		a.fixture.LoseLease(c.Context())
		return c.SendStream(strings.NewReader("tea"))
	})
	fiberFramework.start(t, a).post().want(t, http.StatusInternalServerError)
}

func TestFibersStreamForAGetIsLeftAlone(t *testing.T) {
	arrived := make(chan struct{})
	defer close(arrived)
	c := fiberFramework.start(t, fiberApp(func(c fiber.Ctx) error {
		return c.SendStreamWriter(func(w *bufio.Writer) {
			_, _ = w.WriteString("first")
			_ = w.Flush()
			<-arrived
		})
	}))
	resp, err := c.http.Get(c.url + "/events")
	must(t, err)
	resp.Body.Close()
}

func TestFibersDefaultContentTypeIsStored(t *testing.T) {
	a := fiberApp(func(c fiber.Ctx) error { return c.SendString("<html>") })
	first, r := fiberFramework.start(t, a).post(), httptest.NewRecorder()
	p, err := deduphttp.Peek(t.Context(), a.guard, "ann", http.MethodPost, "/orders", "k")
	must(t, err)
	if p.Value.ServeHTTP(r, nil); r.Header().Get("Content-Type") != first.header.Get("Content-Type") {
		t.Errorf("Peek has the headers %v, and the first answer is %v", r.Header(), first)
	}
}

func TestFibersTrailersAreReplayed(t *testing.T) {
	c := fiberFramework.start(t, fiberApp(func(c fiber.Ctx) error {
		if err := c.Response().Header.SetTrailer("X-Sum"); err != nil {
			return err
		}
		c.Set("X-Sum", "7")
		return c.SendStream(strings.NewReader("tea"))
	}))
	for range 2 {
		if got := c.post().wantBody(t, "tea"); !slices.Equal(got.trailer.Values("X-Sum"), []string{"7"}) {
			t.Errorf("%v has the trailers %v", got, got.trailer)
		}
	}
}

func TestFibersPathNeedNotBeValid(t *testing.T) {
	c := fiberFramework.start(t, &app{modes: []mode{lock()}, handle: created})
	for _, tt := range []struct{ path, status string }{{"/100%", "201"}, {"/100%", "409"}, {"/100%?a=1", "201"}, {"/200%", "201"}} {
		conn, err := net.Dial("tcp", strings.TrimPrefix(c.url, "http://"))
		must(t, err)
		_, _ = io.WriteString(conn, "POST "+tt.path+" HTTP/1.1\r\nHost: shop\r\nX-User: ann\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
		if got := readAll(conn); !strings.HasPrefix(got, "HTTP/1.1 "+tt.status) {
			t.Errorf("%s got %.40q, want %s", tt.path, got, tt.status)
		}
		conn.Close()
	}
}

func TestFibersRequestStream(t *testing.T) {
	fromStream := func(c call) string { return readAll(fiberOf(c).Request().BodyStream()) }
	start := func(t *testing.T, outer func(call)) *client {
		a := &app{modes: []mode{idempotency(quiet)}, outer: outer, guard: deduptest.New(t).Guard}
		a.handle = func(c call) error { return c.JSON(http.StatusOK, fromStream(c)) }
		return newClient(t, listen(t, newFiber(a, fiber.Config{StreamRequestBody: true, BodyLimit: 16})))
	}
	t.Run("reaches the handler", func(t *testing.T) {
		start(t, nil).send(request{body: "tea"}).wantBody(t, `"tea"`)
	})
	t.Run("ends at the BodyLimit", func(t *testing.T) {
		start(t, nil).send(request{body: receipt, chunked: true}).wantRefusal(t, deduphttp.ProblemBodyTooLarge, http.StatusRequestEntityTooLarge)
	})
	t.Run("is left alone if there is no key", func(t *testing.T) {
		a := &app{modes: []mode{idempotency(deduphttp.OptionalKey())}, guard: deduptest.New(t).Guard}
		a.handle = func(c call) error { return c.JSON(http.StatusOK, fromStream(c)) }
		c := newClient(t, listen(t, newFiber(a, fiber.Config{StreamRequestBody: true, BodyLimit: 16})))
		c.send(request{body: receipt, chunked: true, header: header{"Idempotency-Key": ""}}).wantBody(t, `"`+receipt+`"`)
	})
	t.Run("is missed if outer middleware took it", func(t *testing.T) {
		start(t, func(c call) { fromStream(c) }).send(request{body: "tea"}).wantRefusal(t, deduphttp.ProblemInternal, http.StatusInternalServerError)
	})
}

// The handler goes on using c after the timeout has returned. The race detector shows whether we do too.
func TestFibersTimeoutInsideAModeKeepsTheKey(t *testing.T) {
	router, contexts := fiber.New(), make(chan context.Context, 2)
	protect := dedupfiber.Idempotency(deduptest.New(t).Guard, dedupfiber.Everyone)
	answered := make(chan struct{}, 2)
	router.Post("/orders", protect, timeout.New(func(c fiber.Ctx) error {
		c.Set("X-Late", "true")
		<-answered
		contexts <- c.Context()
		return nil
	}, timeout.Config{Timeout: time.Nanosecond}))
	c := newClient(t, listen(t, router))
	c.post().want(t, http.StatusServiceUnavailable)
	c.post().wantRefusal(t, deduphttp.ProblemNoResponse, http.StatusGone)
	answered <- struct{}{}
	if (<-contexts).Err() == nil {
		t.Error("the abandoned handler has been given a context that goes on")
	}
}

func TestFibersRestartRoutingIsNoDuplicate(t *testing.T) {
	for _, m := range []mode{idempotency(), lock(), form(), webhook(call.User)} {
		a := &app{modes: []mode{m}, handle: func(c call) error {
			if fiberOf(c).Path() == "/old" {
				fiberOf(c).Path("/new")
				return fiberOf(c).RestartRouting()
			}
			return c.JSON(http.StatusCreated, c.Body())
		}}
		wantRoutedAgainOnce(t, a, fiberFramework.start(t, a), m)
	}
}

func TestFibersFieldsAreReadAsFiberReadsThem(t *testing.T) {
	zipped := func(text string) string { return string(fasthttp.AppendGzipBytes(nil, []byte(text))) }
	for name, with := range map[string]func(note, rest string) request{
		"a form": func(note, rest string) request {
			return request{body: "note=" + note + "&" + rest, header: header{"Content-Type": typeForm}}
		},
		"a query": func(note, rest string) request {
			return request{path: "/orders?note=" + strings.ReplaceAll(note, " ", ";") + "&" + rest}
		},
		"gzip": func(note, rest string) request {
			return request{body: zipped(`{"note":"` + note + `","` + rest + `":0}`), header: header{"Content-Type": "application/json", "Content-Encoding": "gzip"}}
		},
	} {
		t.Run(name, func(t *testing.T) {
			c := fiberFramework.start(t, &app{modes: []mode{lock(deduphttp.Fields("note"))}, handle: created})
			c.send(with("50% off", "a")).want(t, http.StatusCreated)
			c.send(with("50% off", "b")).want(t, http.StatusConflict)
			c.send(with("60% off", "a")).want(t, http.StatusCreated)

			c = fiberFramework.start(t, &app{modes: []mode{idempotency(deduphttp.CompareFields("note"))}, handle: created})
			c.send(with("50% off", "a")).want(t, http.StatusCreated)
			c.send(with("50% off", "b")).want(t, http.StatusCreated)
			c.send(with("60% off", "a")).want(t, http.StatusUnprocessableEntity)
		})
	}
	bomb := request{body: zipped(`{"note":"` + strings.Repeat("x", 1000) + `"}`), header: header{"Content-Encoding": "gzip"}}
	a := &app{modes: []mode{lock(deduphttp.Fields("note"), deduphttp.MaxBody(100))}, handle: created}
	fiberFramework.start(t, a).send(bomb).want(t, http.StatusBadRequest)
}

func TestFibersReplayReplacesAnOuterHeaderInAnyCase(t *testing.T) {
	router := fiber.New(fiber.Config{DisableHeaderNormalizing: true})
	router.Post("/orders", func(c fiber.Ctx) error {
		c.Set("cache-control", "public")
		return c.Next()
	}, dedupfiber.Idempotency(deduptest.New(t).Guard, dedupfiber.Everyone, waitForRecord...), func(c fiber.Ctx) error {
		c.Set("cache-control", "private")
		return c.SendString("tea")
	})
	c := newClient(t, listen(t, router))
	first := c.post()
	c.post().wantSame(t, "the replay", first, perRequest...)
}
