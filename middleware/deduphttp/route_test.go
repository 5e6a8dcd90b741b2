package deduphttp_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/middleware/deduphttp"
)

func TestHandlerRunsOnceOnTheUntouchedBody(t *testing.T) {
	inEachMode(t, func(s *site, purchase func() *http.Request) {
		s.work = func(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) }
		s.want(purchase(), "200 item=tea$")
		s.send(purchase())
		s.wantRuns(1)
	})
}

func TestSafeMethodsPassThrough(t *testing.T) {
	inEachMode(t, func(s *site, purchase func() *http.Request) {
		for _, method := range []string{"GET", "GET", "HEAD", "OPTIONS", "TRACE", "QUERY"} {
			r := purchase()
			r.Method, r.Header = method, nil
			s.want(r, "200 run")
		}
		for _, method := range []string{"POST", "PUT", "PATCH", "DELETE"} {
			r := purchase()
			r.Method, r.Header = method, nil
			s.want(r, "401 unknown-caller")
		}
	})
}

func TestHangUpDoesNotCancel(t *testing.T) {
	// The second comes while the store has yet to reply.
	for _, after := range []time.Duration{0, 50 * time.Millisecond, time.Second} {
		inEachMode(t, func(s *site, purchase func() *http.Request) {
			s.store.delay, s.work = 100*time.Millisecond, takes(time.Minute)
			ctx, hangUp := context.WithCancel(s.Context())
			time.AfterFunc(after, hangUp)
			s.want(purchase().WithContext(ctx), "200 done")
		})
	}
}

func TestOuterDeadlineDoesCancel(t *testing.T) {
	inEachMode(t, func(s *site, purchase func() *http.Request) {
		s.work = takes(time.Minute)
		ctx, cancel := context.WithTimeout(s.Context(), time.Second)
		defer cancel()
		s.want(purchase().WithContext(ctx), "503 interrupted")

		if s.work = nil; purchase().Header.Get(deduphttp.TokenHeader) == "" {
			s.want(purchase(), unlessKeyed(purchase(), "200 run 2"))
		}
	})
}

func TestBodyThatIsRefusedClaimsNothing(t *testing.T) {
	inEachMode(t, func(s *site, purchase func() *http.Request) {
		with := func(length int64, body io.Reader) *http.Request {
			r := purchase()
			r.ContentLength, r.Body = length, io.NopCloser(body)
			return r
		}
		broken := iotest.ErrReader(io.ErrUnexpectedEOF)
		s.want(with(9, broken), "413 body-too-large: The request body is over the limit of 8 bytes.")
		s.want(with(-1, io.MultiReader(strings.NewReader("item=teas"), broken)), "413 body-too-large")
		s.want(with(8, io.MultiReader(strings.NewReader("item"), broken)), "400 unreadable-body")
		s.want(purchase(), "200 run 1")
	}, deduphttp.MaxBody(int64(len("item=tea"))))
}

func TestOutageFailsClosed(t *testing.T) {
	inEachMode(t, func(s *site, purchase func() *http.Request) {
		must(s, s.store.Close())
		if got := describe(s.send(purchase())); !strings.HasPrefix(got, "503 unavailable") || strings.Contains(got, "memory") {
			s.Errorf("got %q", got)
		}
		if s.wantRuns(0); !strings.Contains(s.log.String(), "memory: store is closed") {
			s.Errorf("the log lacks the cause: %s", &s.log)
		}
	})
}

func TestTheLogHasTheRoutesPatternAndNotItsPath(t *testing.T) {
	inEachMode(t, func(s *site, purchase func() *http.Request) {
		must(s, s.store.Close())
		mux := http.NewServeMux()
		mux.Handle("POST /reset/{token}", s)
		for _, router := range []http.Handler{mux, s} {
			r := purchase()
			r.URL.Path, r.RequestURI = "/reset/s3cret", "/reset/s3cret"
			router.ServeHTTP(httptest.NewRecorder(), r)
		}
		if log := s.log.String(); strings.Contains(log, "s3cret") || strings.Count(log, "ERROR") != 2 || !strings.Contains(log, "/reset/{token}") {
			s.Errorf("the log has %s", log)
		}
	})
}

func TestMessage(t *testing.T) {
	inEachMode(t, func(s *site, purchase func() *http.Request) {
		s.work = takes(time.Second)
		defer s.inBackground(purchase(), "200 done")()
		resp := s.send(purchase())
		if got := describe(resp); !strings.HasPrefix(got, "409 ") || !strings.HasSuffix(got, `: 请勿重复提交 "<b>"`) {
			s.Errorf("got %q", got)
		}
		s.wantHeader(resp, "Cache-Control", "no-store")
		s.want(post("/pay", "", "User", ""), "401 unknown-caller: 请先登录$")
	}, deduphttp.Message(`请勿重复提交 "<b>"`), deduphttp.Message("请先登录", deduphttp.ProblemUnknownCaller))
}

func TestOnRefusalReplacesTheResponse(t *testing.T) {
	inEachMode(t, func(s *site, purchase func() *http.Request) {
		must(s, s.store.Close())
		s.want(purchase(), "418 503 tea true$")
	}, deduphttp.OnRefusal(func(w http.ResponseWriter, r *http.Request, p *deduphttp.Problem) {
		w.WriteHeader(http.StatusTeapot)
		fmt.Fprintf(w, "%d %s %v", p.Status, r.FormValue("item"), errors.Is(p.Err, dedup.ErrUnavailable))
	}))
}

func TestUploadsOnDiskAreRemoved(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("TMPDIR", dir)
	count := func() int {
		files, err := os.ReadDir(dir)
		must(t, err)
		return len(files)
	}
	s := newSite(t)
	s.protect = deduphttp.Lock(s.g, user, "upload")
	s.work = func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.ParseMultipartForm(0), count()) }
	if s.want(upload("x", "@photo=cat"), "200 <nil> 1"); count() != 0 {
		t.Error("the upload is still there")
	}
}

func TestWrongArgumentsPanic(t *testing.T) {
	g := newSite(t).g
	for cause, build := range map[string]func(){
		"Guard is nil":        func() { deduphttp.Idempotency(nil, user) },
		"pass Everyone":       func() { deduphttp.Idempotency(g, nil) },
		"prefix is empty":     func() { deduphttp.Lock(g, user, "") },
		"form is empty":       func() { deduphttp.NewForm(g, user, "") },
		"exclude each other":  func() { deduphttp.Lock(g, user, "p", deduphttp.Fields("a"), deduphttp.RouteOnly()) },
		"LockKey goes with":   func() { deduphttp.Lock(g, user, "p", deduphttp.Fields("a"), deduphttp.LockKey(user)) },
		"one or more names":   func() { deduphttp.Fields() },
		"Window is 0s":        func() { deduphttp.Window(0) },
		"MaxBody is -1":       func() { deduphttp.MaxBody(-1) },
		`problem type "typo"`: func() { deduphttp.Lock(g, user, "p", deduphttp.Message("m", "typo")) },
	} {
		if message := storetest.PanicOf(build); !strings.Contains(message, cause) {
			t.Errorf("panicked with %q, want %q", message, cause)
		}
	}
}

func TestUnknownCallerGetsAChallenge(t *testing.T) {
	const challenge = `Bearer realm="api"`
	asPage := deduphttp.OnRefusal(func(w http.ResponseWriter, _ *http.Request, p *deduphttp.Problem) { w.WriteHeader(p.Status) })
	for _, opts := range [][]deduphttp.Option{nil, {asPage}} {
		inEachMode(t, func(s *site, purchase func() *http.Request) {
			s.wantHeader(s.want(tea("User", ""), "401"), "WWW-Authenticate", challenge)

			w := httptest.NewRecorder()
			w.Header().Set("WWW-Authenticate", "Basic realm=shop")
			s.ServeHTTP(w, tea("User", ""))
			s.wantHeader(w.Result(), "WWW-Authenticate", "Basic realm=shop")

			must(s, s.store.Close())
			s.wantHeader(s.want(purchase(), "503"), "WWW-Authenticate", "")
		}, opts...)
	}
	onSite(t, func(s *site) {
		w, r := httptest.NewRecorder(), tea("User", "")
		_, err := deduphttp.NewForm(s.g, user, "pay").HiddenInput(w, r)
		p, _ := errors.AsType[*deduphttp.Problem](err)
		p.ServeHTTP(w, r)
		s.wantHeader(w.Result(), "WWW-Authenticate", challenge)
	})
}
