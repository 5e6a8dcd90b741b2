package frameworks

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/middleware/deduphttp"
)

// receipt is long enough for every framework to compress.
var receipt = strings.Repeat("tea ", 100)

func created(c call) error { return c.JSON(http.StatusCreated, receipt) }

// aPanic is the one failure after which Idempotency keeps its key.
const aPanic = "a panic"

// outcomes holds the ways in which a handler ends. Each is final or a failure in every mode,
// but for a 4xx that the handler writes: Idempotency keeps that, and the others count it as failed.
var outcomes = []struct {
	name   string
	status int
	kept   bool // by Idempotency
	handle handler
}{
	{"JSON", 201, true, created},
	{"a status and no body", 202, true, func(c call) error { return c.Status(http.StatusAccepted) }},
	{"no content", 204, true, func(c call) error { return c.Status(http.StatusNoContent) }},
	{"nothing", 200, true, func(call) error { return nil }},
	{"a redirect", 303, true, func(c call) error { return c.Redirect("/orders/7") }},
	{"a stream", 200, true, func(c call) error { return c.Stream("<html>", receipt, "</html>") }},
	{"headers and a cookie", 201, true, func(c call) error {
		c.SetHeader("Location", "/orders/7")
		c.SetCookie("session", "secret")
		return created(c)
	}},
	{"a written 402", 402, true, func(c call) error { return c.JSON(http.StatusPaymentRequired, receipt) }},
	{"a written 503", 503, false, func(c call) error { return c.JSON(http.StatusServiceUnavailable, receipt) }},
	{"a bare 503", 503, false, func(c call) error { return c.Status(http.StatusServiceUnavailable) }},
	{"an error", 500, false, func(call) error { return errors.New("no database") }},
	{"an error with 402", 402, false, func(call) error { return failure(http.StatusPaymentRequired) }},
	{"an error with 503", 503, false, func(call) error { return failure(http.StatusServiceUnavailable) }},
	{"an error with 200", 200, false, func(call) error { return failure(http.StatusOK) }},
	{"a bare 402 and an error", 402, false, func(c call) error {
		_ = c.Status(http.StatusPaymentRequired)
		return failure(http.StatusPaymentRequired)
	}},
	{"an error and a cookie", 402, false, func(c call) error {
		c.SetCookie("session", "secret")
		return failure(http.StatusPaymentRequired)
	}},
	{"JSON that does not encode", 500, false, func(c call) error { return c.JSON(http.StatusCreated, func() {}) }},
	{aPanic, 500, false, func(call) error { panic("bug") }},
	{"Discard", 201, false, func(c call) error {
		c.Discard()
		return created(c)
	}},
}

// The same app without a mode shows what the first client must get, and how often an error must be rendered.
func TestAReplayIsWhatTheFirstClientGotOrTheKeyIsFreed(t *testing.T) {
	stacks := map[string][]mode{"alone": {idempotency()}, "around a lock": {idempotency(), lock()}}
	onEach(t, all, func(t *testing.T, f framework) {
		for _, o := range outcomes {
			for _, encoding := range []string{"identity", "gzip"} {
				t.Run(o.name+"/"+encoding, func(t *testing.T) {
					r, bare := request{header: header{"Accept-Encoding": encoding}}, &app{handle: o.handle}
					unprotected := f.start(t, bare).send(r).want(t, o.status)
					for name, modes := range stacks {
						a := &app{modes: modes, handle: o.handle}
						c := f.start(t, a)
						first, second := c.send(r), c.send(r)
						first.wantSame(t, name+", the first answer", unprotected, "Dedup-Ran")
						if saysRan := first.header.Get("Dedup-Ran") == "true"; o.kept && saysRan || o.status >= 500 && !saysRan {
							t.Errorf("%s, the first answer is %v", name, first)
						}
						if o.name == aPanic {
							second.wantRefusal(t, deduphttp.ProblemNoResponse, http.StatusGone)
							a.wantRuns(t, 1)
							continue
						}
						second.wantSame(t, name+", the second answer", first, perRequest...)

						runs := int32(2)
						if o.kept {
							runs = 1
						}
						a.wantRuns(t, runs)
						if got, want := a.rendered.Load(), runs*bare.rendered.Load(); got != want || second.isReplay() != o.kept {
							t.Errorf("%s: %d errors were rendered, want %d, and the second answer is %v", name, got, want, second)
						}
					}
				})
			}
		}
	})
}

func TestAReplayHasItsOwnOuterHeadersAndTheHandlersCookie(t *testing.T) {
	onEach(t, all, func(t *testing.T, f framework) {
		c := f.start(t, &app{modes: []mode{idempotency()}, handle: func(c call) error {
			c.SetCookie("session", "secret")
			c.SetHeader("Cache-Control", "private")
			return created(c)
		}, outer: func(c call) { c.SetHeader("Cache-Control", "public") }})
		c.post()
		replay := c.post()
		cookies := replay.header.Values("Set-Cookie")
		slices.Sort(cookies)
		if len(cookies) != 2 || !strings.HasPrefix(cookies[0], "session=secret") || !strings.HasPrefix(cookies[1], "visit=2") ||
			!slices.Equal(replay.header.Values("X-Request-Id"), []string{"2"}) ||
			!slices.Equal(replay.header.Values("Cache-Control"), []string{"private"}) {
			t.Errorf("the replay is %v", replay)
		}
	})
}

func TestEachClientGetsTheEncodingThatItAsksFor(t *testing.T) {
	onEach(t, all, func(t *testing.T, f framework) {
		a := &app{modes: []mode{idempotency()}, handle: created}
		c := f.start(t, a)
		for _, encoding := range []string{"gzip", "", "gzip"} {
			got := c.send(request{header: header{"Accept-Encoding": encoding}}).wantBody(t, `"`+receipt+`"`)
			if got.header.Get("Content-Encoding") != encoding {
				t.Errorf("asked for %q, and got %v", encoding, got)
			}
		}
		a.wantRuns(t, 1)
	})
}

func TestAResponseTooLargeToKeepArrivesOnce(t *testing.T) {
	half := strings.Repeat("x", dedup.MaxResult/2+1)
	onEach(t, all, func(t *testing.T, f framework) {
		c := f.start(t, &app{modes: []mode{idempotency()}, handle: func(c call) error { return c.Stream(half, half) }})
		c.post().wantBody(t, half+half)
		c.post().wantRefusal(t, deduphttp.ProblemNoResponse, http.StatusGone)
	})
}

func TestTheRetryOfAClientThatHungUpGetsTheWholeResponse(t *testing.T) {
	chunks := slices.Repeat([]string{receipt + "\n"}, 50)
	onEach(t, all, func(t *testing.T, f framework) {
		ctx, hangUp := context.WithCancel(t.Context())
		gone, connections := make(chan struct{}), make(chan context.Context, 2)
		a := &app{modes: []mode{idempotency()}, outer: func(c call) { connections <- c.Context() }, handle: func(c call) error {
			hangUp()
			<-gone
			if noticed := (<-connections).Done(); noticed != nil { // Fiber never notices
				<-noticed
			}
			if err := c.Context().Err(); err != nil {
				return err
			}
			return c.Stream(chunks...)
		}}
		c := f.start(t, a)
		if _, err := c.try(ctx, request{}); !errors.Is(err, context.Canceled) {
			t.Errorf("the first request ended with %v", err)
		}
		close(gone)
		c.post().wantBody(t, strings.TrimSpace(strings.Join(chunks, "")))
		a.wantRuns(t, 1)
	})
}

func TestACancelledHandlerThatWritesNothingHasNotSucceeded(t *testing.T) {
	onEach(t, all, func(t *testing.T, f framework) {
		a := &app{modes: []mode{idempotency(quiet)}}
		a.handle = func(c call) error {
			a.fixture.LoseLease(c.Context())
			return nil
		}
		f.start(t, a).post().wantRefusal(t, deduphttp.ProblemInterrupted, http.StatusServiceUnavailable)
	})
}

func TestAnErrorOnceTheContextHasEndedKeepsTheKey(t *testing.T) {
	onEach(t, adapted, func(t *testing.T, f framework) {
		a := &app{modes: []mode{idempotency(quiet)}}
		a.handle = func(c call) error {
			a.fixture.LoseLease(c.Context())
			return c.Context().Err()
		}
		c := f.start(t, a)
		c.post().want(t, http.StatusInternalServerError)
		c.post().wantRefusal(t, deduphttp.ProblemNoResponse, http.StatusGone)
	})
}

// Each framework's middleware for timeouts does so.
func TestAnErrorAfterADeadlineFromInsideTheModeKeepsTheKey(t *testing.T) {
	onEach(t, adapted, func(t *testing.T, f framework) {
		for timeout, retry := range map[time.Duration]int{0: http.StatusGone, time.Hour: http.StatusBadGateway} {
			c := f.start(t, &app{modes: []mode{idempotency()}, handle: func(c call) error {
				ctx, cancel := context.WithTimeout(c.Context(), timeout)
				defer cancel()
				c.(interface{ SetContext(context.Context) }).SetContext(ctx)
				return failure(http.StatusBadGateway)
			}})
			c.post().want(t, http.StatusBadGateway)
			c.post().want(t, retry)
		}
	})
}

// The option says that the handler must not run again, and an error's response cannot be stored.
func TestAnErrorUnderKeepServerErrorsIsNeitherRunAgainNorReplayed(t *testing.T) {
	onEach(t, adapted, func(t *testing.T, f framework) {
		for _, err := range []error{failure(http.StatusInternalServerError), errors.New("no database")} {
			a := &app{modes: []mode{idempotency(deduphttp.KeepServerErrors())}, handle: func(call) error { return err }}
			c := f.start(t, a)
			c.post().wantBody(t, `{"error":"Internal Server Error"}`)
			c.post().wantRefusal(t, deduphttp.ProblemNoResponse, http.StatusGone)
			a.wantRuns(t, 1)
		}
	})
}

func TestKeepIsAskedAboutAResponseAndNotAboutAnError(t *testing.T) {
	always := func(int, http.Header) bool { return true }
	onEach(t, all, func(t *testing.T, f framework) {
		for _, m := range []mode{idempotency(deduphttp.Keep(always)), lock(deduphttp.KeepLock(always))} {
			a := &app{modes: []mode{m}}
			a.handle = func(c call) error {
				if a.runs.Load() == 1 {
					return failure(http.StatusBadGateway)
				}
				return c.JSON(http.StatusServiceUnavailable, receipt)
			}
			c := f.start(t, a)
			c.post().want(t, http.StatusBadGateway)
			c.post().want(t, http.StatusServiceUnavailable)
			c.post()
			a.wantRuns(t, 2)
		}
	})
}
